"""The main job on real Spark: each kind of data, and the file that results."""

import re
import subprocess
import sys
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as sql

import sparktrain
from examples import fashion_mnist
from sparktrain import SparkModel
from sparktrain.data import records
from sparktrain.errors import DataError, ModelError, SettingError, StorageError
from sparktrain.spark.sources import frames, pairs
from sparktrain.state.scheduling import rounds
from tests.support import task

pytestmark = pytest.mark.slow

PLAIN_KERAS = """
import sys
sys.modules["sparktrain"] = None
import keras, numpy as np
np.save(sys.argv[2], keras.saving.load_model(sys.argv[1])(np.load(sys.argv[2])))
"""


def test_a_dataframe_trains_the_model_and_leaves_a_plain_keras_file(spark, tmp_path, capsys):
    keras.utils.set_random_seed(0)  # Before the hidden layer draws its own.
    model, output = task.classifier(keras.layers.Dense(8, "relu")), tmp_path / "models" / "model.keras"
    assert not task.keeps_up_with_keras(model)
    spark_model = SparkModel(model, num_workers=2, frequency="epoch")
    history = spark_model.fit(task.frame(spark), epochs=4, batch_size=16, output=output)

    assert task.keeps_up_with_keras(model)
    assert isinstance(history, keras.callbacks.History)
    assert (history.model, history.epoch) == (model, [0, 1, 2, 3])
    assert history.history["loss"][-1] < history.history["loss"][0] / 2
    assert history.history["sparse_categorical_accuracy"][-1] > 0.85
    assert re.findall(r"Epoch (\d)/4 .* loss: ", capsys.readouterr().out) == list("1234")
    report = spark_model.report
    assert (report.pushes_applied, report.pushes_duplicate, report.pushes_rejected) == (8, 0, 0)
    assert [(one.worker, one.rows, one.epochs, one.device) for one in report.workers] == [
        (0, 240, 4, "cpu"),
        (1, 240, 4, "cpu"),
    ]
    assert all(one.train_seconds > 0 for one in report.workers)
    assert (spark_model.url, spark_model.token) == (None, None)

    assert [path.name for path in output.parent.iterdir()] == ["model.keras"]
    x, rows = task.data()[0], tmp_path / "rows.npy"
    np.save(rows, x)
    subprocess.run([sys.executable, "-c", PLAIN_KERAS, output, rows], check=True, timeout=120)
    np.testing.assert_allclose(np.load(rows), model(x), atol=1e-6)


def test_an_rdd_of_pairs_builds_and_trains_a_model_that_has_no_input_shape(spark, capsys):
    model = keras.Sequential([keras.layers.Dense(task.CLASSES, "softmax", kernel_initializer="zeros")])
    model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy")
    rows = [*zip(*task.data(), strict=True), (None, 0), (np.zeros(3), 0)]
    spark_model = SparkModel(model, num_workers=2, frequency="epoch", handle_invalid="skip")
    spark_model.fit(spark.sparkContext.parallelize(rows, 2), epochs=2, batch_size=16, verbose=0)

    assert task.keeps_up_with_keras(model)
    assert (spark_model.report.pushes_applied, spark_model.report.rows_skipped) == (4, 2)
    assert sum(one.rows for one in spark_model.report.workers) == task.ROWS
    assert capsys.readouterr().out == ""


def test_arrays_give_the_same_weights_for_a_seed_whether_or_not_they_fit_inside_a_task(spark, monkeypatch):
    def fit():
        model = task.classifier(keras.layers.Dropout(0.1))
        spark_model = SparkModel(model, num_workers=1, seed=5)
        spark_model.fit(*task.data(), epochs=2, batch_size=16)
        assert task.keeps_up_with_keras(model)
        assert (spark_model.report.pushes_applied, spark_model.report.workers[0].rows) == (2, task.ROWS)
        return model.get_weights()

    inside = fit()
    monkeypatch.setattr(pairs, "SLICE_BYTES", 8000)
    monkeypatch.setattr(records, "PIECE_BYTES", 2000)
    assert task.same_weights(inside, fit())


def test_vectors_sample_weights_and_awkward_column_names_reach_the_model(spark):
    x, y = task.data()
    vectors = [Vectors.dense(row) if n % 2 else Vectors.sparse(8, dict(enumerate(row))) for n, row in enumerate(x)]
    # Each row comes twice more with a wrong label, which would win if its weight were ignored.
    rows = [
        (vector, float((label + wrong) % task.CLASSES), float(1 - wrong))
        for vector, label in zip(vectors, y, strict=True)
        for wrong in (0, 1, 1)
    ]
    frame = spark.createDataFrame(spark.sparkContext.parallelize(rows, 2), ["a.b", "The `Class`", "w"])
    model = task.classifier()
    options = {"features_col": "a.b", "label_col": "the `class`", "sample_weight_col": "w"}
    SparkModel(model, num_workers=2, **options).fit(frame, epochs=2)
    assert task.keeps_up_with_keras(model)


def test_the_users_partitions_are_kept_and_empty_or_tiny_ones_just_work(spark):
    x, y = task.data()
    sizes = [0, 3, 0, task.ROWS - 3]
    edges = np.cumsum([0, *sizes])
    parts = [[(*x[n].tolist(), int(y[n])) for n in range(edges[p], edges[p + 1])] for p in range(4)]
    names = [f"x{n}" for n in range(task.FEATURES)]
    frame = spark.sparkContext.parallelize(parts, 4).flatMap(iter).toDF([*names, "label"])
    frame = frame.withColumn("x0", sql.col("x0").cast("decimal(10,4)"))
    model = task.classifier()
    spark_model = SparkModel(model, features_col=names, repartition=False, frequency="epoch")
    spark_model.fit(frame, epochs=3, batch_size=16)

    assert task.keeps_up_with_keras(model)
    assert [one.rows for one in spark_model.report.workers] == sizes
    assert spark_model.report.pushes_applied == 2 * 3
    with pytest.raises(SettingError, match=r"4 partitions .* num_workers is 2"):
        SparkModel(model, features_col=names, repartition=False, num_workers=2).fit(frame)


@pytest.mark.parametrize("workers", [2, 7, 200])
def test_each_partition_key_reaches_its_partition(spark, workers):
    keys = sql.explode(sql.array(*map(sql.lit, frames._keys(workers)))).alias("key")
    placed = spark.range(1).select(keys).repartition(workers, "key").select("key", sql.spark_partition_id())
    assert dict(placed.collect()) == {key: index for index, key in enumerate(frames._keys(workers))}
    assert len(frames._keys(workers)) == workers


def test_batch_normalization_of_tiny_variances_stays_sound(spark):
    x, y = task.data()
    normalization = keras.layers.BatchNormalization(momentum=0.5, epsilon=1e-12)
    model = task.classifier(normalization)
    SparkModel(model, num_workers=4).fit(task.frame(spark, x * 1e-4, y), epochs=12, batch_size=16)

    assert task.keeps_up_with_keras(model, lambda x: x * 1e-4)
    # It started ten million times too large, and is an estimate from a few small batches.
    ratios = normalization.moving_variance.numpy() / np.var(x * 1e-4, axis=0)
    assert ((ratios > 0.1) & (ratios < 10)).all(), ratios


@pytest.mark.parametrize(("keep", "cause"), [("false", "the data has no rows"), ("true", "all 5 rows were invalid")])
def test_a_fit_that_trains_nothing_raises_and_saves_nothing(spark, tmp_path, private_tmp, keep, cause):
    frame = task.frame(spark, [None] * 5, [0] * 5).where(keep)
    with pytest.raises(DataError, match=f"Nothing was trained: {cause}"):
        SparkModel(task.classifier(), num_workers=2, handle_invalid="skip").fit(frame, output=tmp_path / "m.keras")
    assert list(tmp_path.rglob("*.keras")) == []


def test_mistakes_are_named_before_any_spark_job(spark, tmp_path):
    class Unconfigured(keras.layers.Dense):
        def __init__(self, width):
            super().__init__(width)

    frame, (x, y), fit = task.frame(spark), task.data(), SparkModel(task.classifier()).fit
    (tmp_path / "file").touch()
    spark.sparkContext.setLocalProperty("spark.jobGroup.id", "mistakes")
    for error, message, call in [
        (StorageError, "Cannot write .*file/m.keras", lambda: fit(frame, output=tmp_path / "file" / "m.keras")),
        (SettingError, "must end in .keras", lambda: fit(frame, output=tmp_path / "m.h5")),
        (DataError, "(?s)no column 'label'.*mean 'labels'", lambda: fit(frame.toDF("features", "labels"))),
        (DataError, r"'features' has a single value.*\(8,\)", lambda: fit(frame.withColumn("features", sql.lit(1)))),
        (DataError, "y is for arrays", lambda: fit(frame, y)),
        (DataError, "x has 480 rows, and y has 3", lambda: fit(x, y[:3])),
        (DataError, "needs labels", lambda: fit(x)),
        (DataError, "x is a str", lambda: fit("data.parquet")),
        (DataError, "y holds class 4", lambda: fit(x, y + 1)),
        (ModelError, "not compiled", lambda: SparkModel(keras.Sequential()).fit(frame)),
        (ModelError, "Unconfigured", lambda: SparkModel(task.classifier(Unconfigured(3))).fit(frame)),
    ]:
        with pytest.raises(error, match=message) as caught:
            call()
        assert len(str(caught.value)) < 700
    assert spark.sparkContext.statusTracker().getJobIdsForGroup("mistakes") == []
    spark.sparkContext.setLocalProperty("spark.jobGroup.id", None)


def test_a_late_write_failure_keeps_a_local_copy_and_says_where(spark, relay, tmp_path):
    folder = tmp_path / "models"

    def spoil_the_target(request):
        folder.rmdir()
        folder.touch()
        return request.forward()

    relay.at_push(0, 1, spoil_the_target)
    with pytest.raises(StorageError, match="Training did finish") as caught:
        SparkModel(task.classifier(), num_workers=1, **relay.options).fit(*task.data(), output=folder / "m.keras")
    kept = Path(str(caught.value).rpartition(" at ")[2])
    assert zipfile.is_zipfile(kept)
    assert task.keeps_up_with_keras(sparktrain.load(kept).model)


@pytest.mark.skipif(not fashion_mnist.DEBIAN_FOLDER.is_dir(), reason="needs the Debian package dataset-fashion-mnist")
def test_four_workers_at_once_reach_85_percent_on_fashion_mnist_with_the_defaults(spark, relay):
    relay.line_up(4)
    train, (x, y) = fashion_mnist.load_data()
    keras.utils.set_random_seed(0)
    spark_model = SparkModel(fashion_mnist.build_model(), num_workers=4, **relay.options)
    spark_model.fit(*train, epochs=5, batch_size=64)

    accuracy = np.mean(np.argmax(spark_model.model(x), axis=1) == y)
    print(f"Test accuracy: {accuracy:.2%}")
    assert accuracy >= 0.85
    report = spark_model.report
    assert report.shortest_round <= rounds.FEWEST_STEPS < report.longest_round < 235 / 2
    assert [one.epochs for one in report.workers] == [5] * 4
    assert (sum(one.rows for one in report.workers), sum(one.rows_trained for one in report.workers)) == (
        60_000,
        300_000,
    )
