import re
import sys

import keras
import numpy as np
import pytest
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.evaluation import BinaryClassificationEvaluator, MulticlassClassificationEvaluator, RegressionEvaluator
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.tuning import CrossValidator, ParamGridBuilder, TrainValidationSplit

from examples import pipeline as example
from sparktrain.errors import DataError, SettingError
from sparktrain.ml import KerasEstimator, KerasModel
from sparktrain.storage import locate
from tests.support import task
from tests.support.stages import UNUSUAL, settings_of

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("private_tmp")]

MEASURES = [f"x{index}" for index in range(task.FEATURES)]


def table(spark, x, **others):
    rows = zip(*x.T.tolist(), *(values.tolist() for values in others.values()), strict=True)
    return spark.createDataFrame(spark.sparkContext.parallelize(list(rows), 2), [*MEASURES, *others])


def assembled(spark, x, **others):
    return VectorAssembler(inputCols=MEASURES, outputCol="features").transform(table(spark, x, **others))


@pytest.fixture
def default_fs_is_hdfs(spark, hdfs):
    """As on a YARN cluster, where a path with no scheme is on HDFS."""
    configuration = spark.sparkContext._jsc.hadoopConfiguration()
    before = configuration.get("fs.defaultFS")
    configuration.set("fs.defaultFS", hdfs.uri)
    yield
    configuration.set("fs.defaultFS", before)


def test_a_pipeline_learns_and_survives_hdfs_both_fitted_and_not(spark, hdfs, default_fs_is_hdfs, tmp_path, capsys):
    model = task.classifier()
    before = model.get_weights()
    estimator = KerasEstimator(model=model, **UNUSUAL).setFeaturesCol("size x")
    Pipeline(stages=[VectorAssembler(inputCols=MEASURES, outputCol="size x"), estimator]).save(f"{tmp_path}/plan")
    plan = Pipeline.load(f"{tmp_path}/plan")
    assert settings_of(plan.getStages()[1]) == settings_of(estimator)

    # Most labels are wrong, and only the weights say which.
    x, y = task.data(960)
    is_true = np.arange(len(y)) % 3 == 0
    labels, held = np.where(is_true, y, (y + 1) % task.CLASSES) * 1.0, np.arange(len(y)) % 10 == 0
    fitted = plan.fit(table(spark, x, y=labels, w=is_true * 1.0, held=held))
    stage = fitted.stages[1]
    assert task.keeps_up_with_keras(stage.model)
    assert task.same_weights(plan.getStages()[1].getModel().get_weights(), before)
    assert settings_of(stage)[1:] == settings_of(estimator)[1:]
    assert len(stage.history["loss"]) == 7
    assert "7/7" in "".join(capsys.readouterr())

    fitted.save(f"{tmp_path}/fitted")
    assert not (tmp_path / "fitted").exists()
    assert "stages" in locate(f"{hdfs.uri}{tmp_path}/fitted").names()
    loaded = PipelineModel.load(f"{hdfs.uri}{tmp_path}/fitted")
    assert (settings_of(loaded.stages[1]), loaded.stages[1].history) == (settings_of(stage), stage.history)

    x, y = task.data(200, seed=5)
    scored = loaded.transform(table(spark, x, y=y * 1.0))
    assert scored.columns == [*MEASURES, "y", "size x", "odds", "guess"]
    np.testing.assert_allclose([row.odds.toArray() for row in scored.collect()], stage.model(x), atol=1e-5)
    evaluator = MulticlassClassificationEvaluator(labelCol="y", predictionCol="guess", probabilityCol="odds")
    assert evaluator.evaluate(scored) > 0.9


def test_a_grid_of_models_survives_a_save_and_the_better_one_wins(spark, tmp_path):
    def logistic(rate):
        model = keras.Sequential([keras.Input((task.FEATURES,)), keras.layers.Dense(1, kernel_initializer="zeros")])
        model.compile(keras.optimizers.SGD(rate), keras.losses.BinaryCrossentropy(from_logits=True))
        return model

    x, y = task.data()
    rows = assembled(spark, x, label=(y == 0) * 1.0)
    stuck, able = logistic(0.0), logistic(0.05)
    estimator = KerasEstimator(numWorkers=1)
    grid = ParamGridBuilder().addGrid(estimator.model, [stuck, able]).addGrid(estimator.epochs, [3]).build()
    path = str(tmp_path / "100% of a search")
    CrossValidator(estimator=estimator, estimatorParamMaps=grid, evaluator=BinaryClassificationEvaluator()).save(path)

    # One split takes fewer fits than folds do. The example runs CrossValidator.
    loaded = CrossValidator.load(path)
    grid = loaded.getEstimatorParamMaps()
    found = TrainValidationSplit(
        estimator=loaded.getEstimator(), estimatorParamMaps=grid, evaluator=loaded.getEvaluator(), parallelism=2
    ).fit(rows)
    assert found.validationMetrics[0] == 0.5
    assert found.validationMetrics[1] > 0.95
    assert not any(np.any(params[estimator.model].model.get_weights()[0]) for params in grid)

    best = found.bestModel
    assert best.getEpochs() == len(best.history["loss"]) == 3
    # The estimator's Params address its model, as in a grid.
    scored = best.transform(rows, {estimator.predictionCol: "guess"}).collect()
    logits = best.model(x).numpy()[:, 0]
    np.testing.assert_allclose([row.rawPrediction.toArray() for row in scored], np.c_[-logits, logits], atol=1e-4)
    np.testing.assert_allclose([row.probability[1] for row in scored], 1 / (1 + np.exp(-logits)), atol=1e-4)
    assert np.mean([row.guess == row.label for row in scored]) > 0.95


def test_a_regressor_that_was_never_built_learns_and_predicts_numbers(spark, tmp_path):
    class Line(keras.Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.dense = keras.layers.Dense(1)

        def call(self, x):
            return self.dense(x)

    model = Line()
    model.compile(keras.optimizers.SGD(0.05), "mse")
    KerasEstimator(model=model, featuresCol="a.b", epochs=4, numWorkers=1).save(tmp_path / "line")
    estimator = KerasEstimator.load(tmp_path / "line", custom_objects={"Line": Line})

    x = np.random.default_rng(0).normal(size=(400, task.FEATURES))
    rows = assembled(spark, x, label=x @ np.arange(task.FEATURES) + 5).withColumnRenamed("features", "a.b")
    estimator.fit(rows).write().overwrite().save(tmp_path / "line")
    scored = KerasModel.load(tmp_path / "line", custom_objects={"Line": Line}).transform(rows)
    assert scored.dtypes == [*rows.dtypes, ("prediction", "double")]
    assert RegressionEvaluator(metricName="r2").evaluate(scored) > 0.99
    assert not estimator.getModel().built


def test_invalid_rows_are_dropped_or_kept_as_asked(spark):
    rows = spark.createDataFrame([(0, [1.0, 3.0]), (1, None), (2, [1.0])], "id int, features array<float>").coalesce(1)
    stage = KerasModel(model=keras.Sequential([keras.Input((2,)), keras.layers.Rescaling(2.0)]), handleInvalid="skip")
    assert [(row.id, row.prediction) for row in stage.transform(rows).collect()] == [(0, [2.0, 6.0])]

    scored = stage.setParams(handleInvalid="keep", outputType="probabilities").transform(rows)
    assert [row.prediction for row in scored.collect()] == [1.0, None, None]
    assert scored.schema["probability"].metadata == {"ml_attr": {"num_attrs": 2}}


def test_a_model_that_masks_nan_trains_on_the_rows_that_are_kept(spark):
    x = keras.Input((1,))
    model = keras.Model(x, keras.layers.Dense(1)(keras.ops.cast(keras.ops.isnan(x), "float32")))
    model.compile(keras.optimizers.SGD(0.3), "mse")
    rows = spark.range(640).selectExpr("if(id % 2 = 0, double('nan'), 1D) AS features", "3D * (1 - id % 2) AS label")
    fitted = KerasEstimator(model=model, handleInvalid="keep", epochs=3, numWorkers=1).fit(rows)
    np.testing.assert_allclose(fitted.model(np.array([[np.nan], [1.0]])), [[3], [0]], atol=0.05)
    assert [row.prediction for row in fitted.transform(rows).take(2)] == pytest.approx([3, 0], abs=0.05)

    unmasked = KerasModel(model=keras.Model(x, x * 2), handleInvalid="keep", outputType="logits")
    assert [row.prediction for row in unmasked.transform(rows).take(2)] == [None, 1.0]


def test_several_inputs_come_from_the_columns_of_their_names_and_the_model_runs_once(spark):
    a, b = keras.Input((1,), name="a"), keras.Input((1,), name="b")
    model = keras.Model([a, b], keras.layers.Reshape((1, 2))(keras.layers.Concatenate()([a, b])))
    rows = spark.range(2, numPartitions=1).selectExpr("id * 10.0D AS a", "5.0D AS b")
    for handling in ("error", "skip"):
        scored = KerasModel(model=model, outputType="logits", handleInvalid=handling).transform(rows)
        plan = scored._jdf.queryExecution().executedPlan().toString()
        assert len(re.findall(r"sparktrain_predict\(|MapInArrow", plan)) == 1, plan
    assert [(list(row.rawPrediction), row.prediction) for row in scored.collect()] == [([0, 5], 1), ([10, 5], 0)]


def test_an_output_column_that_is_taken_is_refused_before_training(spark):
    rows = task.frame(spark)
    with pytest.raises(DataError, match=r"already has a column 'probability'.*probabilityCol"):
        KerasEstimator(model=task.classifier()).fit(rows.withColumn("Probability", rows.label))
    with pytest.raises(SettingError, match="probabilityCol and predictionCol are both 'p'"):
        KerasModel(model=task.classifier(), predictionCol="p", probabilityCol="p").transform(rows)


def test_the_example_tunes_saves_and_reloads_a_pipeline(spark, tmp_path, monkeypatch, capsys):
    keras.utils.set_random_seed(0)
    monkeypatch.setattr(sys, "argv", ["pipeline.py", "--output", str(tmp_path / "tumours")])
    try:
        example.main()
    finally:
        spark.catalog.clearCache()
    assert float(capsys.readouterr().out.rpartition("Test AUC: ")[2]) > 0.95
