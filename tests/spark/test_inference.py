"""predict and evaluate on real Spark."""

import datetime
import os
from decimal import Decimal

import keras
import numpy as np
import pytest
from keras import layers
from pyspark.ml.feature import OneHotEncoder
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as sql

from sparktrain import SparkModel
from sparktrain.errors import DataError, ModelError
from sparktrain.spark.scoring import predict
from tests.support import task

pytestmark = pytest.mark.slow

X, Y = task.data()


def network(units=1, activation="sigmoid"):
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((task.FEATURES,)), layers.Dense(5, "tanh"), layers.Dense(units, activation)])


@pytest.fixture(params=["function", "mapping"])
def either_way(request, monkeypatch):
    """Spark before 4.1 has only the second."""
    if request.param == "mapping":
        monkeypatch.setattr(predict, "has_arrow_functions", lambda _frame: False)


def jobs(spark):
    return len(spark.sparkContext.statusTracker().getJobIdsForGroup())


@pytest.mark.usefixtures("either_way")
def test_predict_is_lazy_and_each_row_keeps_its_columns_and_gets_its_own_result(spark):
    vectors = [Vectors.dense(row) if n % 2 else Vectors.sparse(8, dict(enumerate(row))) for n, row in enumerate(X)]
    vectors[7] = None
    rows = [(2**60 + n, vector, datetime.date(2020, 1, 2), {"a": n}) for n, vector in enumerate(vectors)]
    frame = spark.createDataFrame(rows, ["id", "My.vector", "a day", "map"]).withMetadata("id", {"note": "kept"})
    model = network(3, None)
    expected, before = model(X).numpy(), jobs(spark)
    result = SparkModel(model, features_col="my.VECTOR", output_col="raw.out", handle_invalid="skip").predict(frame)
    model.set_weights([weight * 0 for weight in model.get_weights()])

    assert jobs(spark) == before
    assert result.schema.fields[:4] == frame.schema.fields
    assert result.dtypes[4] == ("raw.out", "array<float>")
    found = result.collect()
    assert [tuple(row[:4]) for row in found] == rows
    assert found.pop(7)[4] is None
    np.testing.assert_allclose([row[4] for row in found], np.delete(expected, 7, 0), atol=1e-5)


@pytest.mark.usefixtures("either_way")
def test_several_inputs_and_outputs_of_many_types(spark):
    ids, words = keras.Input((None,), dtype="int64", name="ids"), keras.Input((2,), dtype="string", name="words")
    numbers = keras.Input((3,), name="numbers")
    outputs = {
        "next": ids + 1,
        "known": layers.StringLookup(vocabulary=["é", "b"])(words),
        "grid": numbers[:, None] * 2,
    }
    model = keras.Model({"ids": ids, "words": words, "numbers": numbers}, outputs)
    rows = [
        ([2**62, 5], "é", "?", (True, Decimal("1.5")), 4),
        ([7], "b", "é", (False, Decimal(2)), 5),
        (None, "b", "b", None, 6),
    ]
    frame = spark.createDataFrame(
        rows, "ids array<long>, a string, b string, s struct<f: boolean, d: decimal(9, 2)>, n byte"
    )
    columns = {"ids": "ids", "words": ["a", "b"], "numbers": ["s.f", "s.d", "n"]}
    result = SparkModel(model, features_col=columns, handle_invalid="skip").predict(frame.coalesce(1))
    assert [
        tuple(row) for row in result.select("prediction_next", "prediction_known", "prediction_grid").collect()
    ] == [
        ([2**62 + 1, 6], [1, 0], [[2, 3, 8]]),
        ([8], [2, 1], [[0, 4, 10]]),
        (None, None, None),
    ]


def test_the_model_is_opened_once_per_python_worker(spark, tmp_path):
    class Noting(layers.Layer):
        @classmethod
        def from_config(cls, config):
            with open(tmp_path / "opened", "a") as file:
                file.write(f"{os.getpid()}\n")
            return cls(**config)

        def call(self, x):
            return x + 1

    model = keras.Sequential([keras.Input((1,)), Noting()])
    result = SparkModel(model, features_col="id").predict(spark.range(100_000, numPartitions=24))
    assert result.where(sql.col("prediction")[0] == sql.col("id") + 1).count() == 100_000
    opened = (tmp_path / "opened").read_text().split()
    assert 1 < len(opened) == len(set(opened)) < 24


def test_an_rdd_predicts_in_order_and_evaluates(spark):
    model = task.classifier()
    model.fit(X, Y, verbose=0)
    rdd = spark.sparkContext.parallelize(list(zip(X, Y, strict=True)), 2)
    np.testing.assert_allclose(SparkModel(model).predict(rdd.keys()).collect(), model(X), atol=1e-5)
    assert SparkModel(model).evaluate(rdd) == pytest.approx(model.evaluate(X, Y, verbose=0, return_dict=True), rel=1e-4)


def test_evaluate_agrees_with_keras_on_uneven_partitions_that_are_sorted_by_label(spark):
    y, weight = (Y > 1).astype(int), np.linspace(0.5, 2, len(Y), dtype="float32")
    model = network()
    metrics = [
        keras.metrics.AUC(name="auc"),
        keras.metrics.Precision(name="precision"),
        keras.metrics.RootMeanSquaredError(),
    ]
    model.compile("adam", "binary_crossentropy", metrics=metrics, weighted_metrics=["accuracy"])
    rows = list(zip(X.tolist(), y.tolist(), weight.tolist(), strict=True))
    frame = spark.createDataFrame(rows, "features array<float>, label int, w float").repartition(5, "label")
    found = SparkModel(model, sample_weight_col="w").evaluate(frame, batch_size=50)
    assert found == pytest.approx(model.evaluate(X, y, sample_weight=weight, verbose=0, return_dict=True), rel=1e-4)
    assert 0 < found["auc"] < 1


def test_a_metric_that_is_no_sum_is_refused_by_name(spark):
    class Largest(keras.Metric):
        def __init__(self, **options):
            super().__init__(**options)
            self.top = self.add_variable((), "zeros", name="top")

        def update_state(self, y, guess, sample_weight=None):
            self.top.assign(keras.ops.maximum(self.top, keras.ops.max(guess)))

        def result(self):
            return self.top

    model = network()
    model.compile("adam", "mse", metrics=[Largest(name="largest")])
    with pytest.raises(ModelError, match="'largest' cannot be added up over partitions"):
        SparkModel(model).evaluate(task.frame(spark))
    assert SparkModel(model).evaluate(X, Y)["largest"] == pytest.approx(np.max(model(X)))


def test_mistakes_are_named(spark):
    frame, spark_model = task.frame(spark), SparkModel(task.classifier())
    with pytest.raises(DataError, match="already has a column 'prediction'"):
        spark_model.predict(frame.withColumn("Prediction", sql.lit(0)))
    with pytest.raises(DataError, match="Column 'features' holds string, where the model needs numbers"):
        spark_model.predict(frame.select(sql.lit("a").alias("features")))
    with pytest.raises(DataError, match="The data has no rows"):
        spark_model.evaluate(frame.where("label < 0"))
    short = frame.withColumn("features", sql.slice("features", 1, 7)).coalesce(1)
    with pytest.raises(DataError, match=(words := r"Column 'features' has shape \(7,\), where the model takes \(8,\)")):
        spark_model.evaluate(short)
    with pytest.raises(Exception, match=words):
        spark_model.predict(short).collect()


def test_a_filter_on_the_prediction_does_not_bring_back_rows_that_a_join_dropped(spark):
    frame = (
        spark.range(5, numPartitions=1).withColumn("features", sql.expr("nullif(id, 0)")).join(spark.range(1, 5), "id")
    )
    result = SparkModel(keras.Sequential([keras.Input((1,)), layers.Identity()])).predict(frame)
    assert result.where(sql.col("prediction")[0] > 2).count() == 2


def test_one_hot_labels_that_lack_their_last_class_are_refused(spark):
    frame = task.frame(spark).select("features", (sql.col("label") % 2).alias("index"))
    model = network(2, "softmax")
    model.compile("sgd", "categorical_crossentropy")
    with pytest.raises(DataError, match="dropLast=False"):
        SparkModel(model).evaluate(OneHotEncoder(inputCol="index", outputCol="label").fit(frame).transform(frame))
