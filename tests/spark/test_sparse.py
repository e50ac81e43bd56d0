"""Sparse vectors stay sparse until a batch is made, and train as their dense twins do."""

import keras
import numpy as np
import pytest
from pyspark.ml.linalg import Vectors

from sparktrain import SparkModel
from sparktrain.errors import DataError
from sparktrain.model.signature import inputs

pytestmark = pytest.mark.slow

SIZE, ROWS = 5000, 64


def rows():
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(ROWS, SIZE)) * (rng.random((ROWS, SIZE)) < 0.004)).astype("float32")
    x[3] = 0
    return x, rng.integers(2, size=ROWS)


def pairs(x, y):
    """One of the vectors is dense."""
    vectors = [Vectors.sparse(SIZE, np.flatnonzero(row), row[row != 0]) for row in x[:-1]] + [Vectors.dense(x[-1])]
    return list(zip(vectors, y.tolist(), strict=True))


def frame(spark, x, y):
    return spark.createDataFrame(pairs(x, y), ["features", "label"])


def linear(*, sparse=False):
    model = keras.Sequential([keras.Input((SIZE,), sparse=sparse), keras.layers.Dense(2, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(0.5), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


@pytest.mark.parametrize("sparse", [False, True], ids=["dense_input", "sparse_input"])
def test_the_weights_and_losses_are_those_of_keras_on_dense_rows(spark, sparse):
    (x, y), twin = rows(), linear()
    spark_model, data = SparkModel(linear(sparse=sparse), num_workers=1), frame(spark, *rows())
    with spark_model.prepare(data) as prepared:
        assert prepared._source.store.manifest.nbytes < x.nbytes / 50
        history = spark_model.fit(prepared, epochs=2, batch_size=ROWS, validation_data=data).history
    expected = twin.fit(x, y, epochs=2, batch_size=ROWS, validation_data=(x, y), verbose=0).history
    assert history == {name: pytest.approx(values, abs=1e-5) for name, values in expected.items()}
    np.testing.assert_allclose(spark_model.model.get_weights()[0], twin.get_weights()[0], atol=1e-6)
    assert spark_model.evaluate(data)["loss"] == pytest.approx(expected["val_loss"][-1], abs=1e-5)


def test_an_rdd_and_a_list_of_them_give_the_shards_that_a_column_does(spark):
    spark_model, valid = SparkModel(linear(), handle_invalid="skip"), pairs(*rows())
    found = [*valid, (None, 0), (Vectors.sparse(7, [1], [1.0]), 0), (Vectors.sparse(SIZE, [1], [np.nan]), 0)]
    manifests = []
    for data in (
        [frame(spark, *rows())],
        [spark.sparkContext.parallelize(found, 2)],
        map(list, zip(*found, strict=True)),
    ):
        with spark_model.prepare(*data) as prepared:
            manifests.append(prepared._source.store.manifest)
    assert len({str(one.fingerprint) for one in manifests}) == 1
    assert [(one.rows, one.skipped) for one in manifests] == [(ROWS, 0), (ROWS, 3), (ROWS, 3)]


def test_a_sparse_input_that_other_layers_read_is_fed_dense(spark):
    layers = [keras.Input((SIZE,), sparse=True), keras.layers.Dropout(0.1), keras.layers.Dense(1)]
    (model := keras.Sequential(layers)).compile(keras.optimizers.SGD(0.1), "mse")
    first, last = SparkModel(model, num_workers=1).fit(frame(spark, *rows()), epochs=2).history["loss"]
    assert last < first


def test_an_invalid_value_is_named(spark):
    x, y = rows()
    x[9, 17] = np.nan
    with pytest.raises(DataError, match="Column 'features' holds NaN, in 1 of"):
        SparkModel(linear(), num_workers=1).fit(frame(spark, x, y))


def test_a_checkpoint_of_a_run_that_held_them_dense_still_knows_its_rows(spark, tmp_path, monkeypatch):
    spark_model, data = SparkModel(linear(), num_workers=1), frame(spark, *rows())
    with monkeypatch.context() as patch:
        patch.setattr(inputs, "SPARSE_SIZE", SIZE + 1)
        spark_model.fit(data, checkpoint_dir=tmp_path)
    assert spark_model.fit(data, epochs=2, checkpoint_dir=tmp_path).epoch == [0, 1]
    assert spark_model.report.workers[0].rows_trained == ROWS
