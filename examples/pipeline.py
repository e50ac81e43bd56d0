"""A Keras classifier in a Spark ML pipeline: cross-validate it, evaluate it, save it and load it again.

pip install '.[examples]'
python examples/pipeline.py --output /tmp/tumours
"""

import argparse

import keras
from pyspark.ml import Pipeline
from pyspark.ml.evaluation import BinaryClassificationEvaluator
from pyspark.ml.feature import StandardScaler, VectorAssembler
from pyspark.ml.tuning import CrossValidator, CrossValidatorModel, ParamGridBuilder
from pyspark.sql import SparkSession
from sklearn.datasets import load_breast_cancer

from sparktrain.ml import KerasEstimator


def network(inputs: int, units: int) -> keras.Model:
    layers = [keras.Input((inputs,)), keras.layers.Dense(units, "relu"), keras.layers.Dense(1, "sigmoid")]
    model = keras.Sequential(layers, name=f"hidden_{units}")
    model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy")
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description="Tune and save a Spark ML pipeline that ends in a Keras model.")
    parser.add_argument("--output", required=True, help="a new folder: a path, or a URI such as hdfs://...")
    output = parser.parse_args().output

    spark = SparkSession.builder.appName("sparktrain pipeline").getOrCreate()
    x, y = load_breast_cancer(return_X_y=True)
    measures = [f"measure_{index}" for index in range(x.shape[1])]
    rows = [(*values, label) for values, label in zip(x.tolist(), y.tolist(), strict=True)]
    train, test = spark.createDataFrame(rows, [*measures, "label"]).coalesce(2).cache().randomSplit([0.8, 0.2], seed=0)

    assembler = VectorAssembler(inputCols=measures, outputCol="measures")
    scaler = StandardScaler(inputCol="measures", outputCol="features", withMean=True)
    estimator = KerasEstimator(featuresCol="features", labelCol="label", epochs=5, batchSize=16, numWorkers=2)
    grid = ParamGridBuilder().addGrid(estimator.model, [network(len(measures), units) for units in (4, 32)]).build()
    evaluator = BinaryClassificationEvaluator()
    search = CrossValidator(
        estimator=Pipeline(stages=[assembler, scaler, estimator]),
        estimatorParamMaps=grid,
        evaluator=evaluator,
        numFolds=2,
        parallelism=2,
    ).fit(train)
    for params, score in zip(grid, search.avgMetrics, strict=True):
        print(f"{params[estimator.model].model.name}: cross-validated AUC {score:.3f}")

    search.save(output)  # The best pipeline, fitted on all of train, and the search that found it.
    predictions = CrossValidatorModel.load(output).transform(test).cache()
    predictions.select("label", "prediction", "probability").show(5, truncate=False)
    print(f"Test AUC: {evaluator.evaluate(predictions):.3f}")


if __name__ == "__main__":
    main()
