"""Validation, evaluation and prediction give the numbers that Keras would, and a file knows how to be fed."""

from decimal import Decimal

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers, ops
from pyspark.ml.evaluation import RegressionEvaluator

import sparktrain
from sparktrain import SparkModel
from sparktrain.data import shards
from sparktrain.errors import DataError, ModelError, SettingError
from sparktrain.model.signature import inputs
from sparktrain.spark.fitting import validation

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("spark")]


def compiled(*parts, loss="mse", optimizer="sgd", **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential(list(parts))
    model.compile(optimizer, loss, **options)
    return model


def memorizer(rows):
    """Each id has a weight of its own, which is zero until that row is trained."""
    return compiled(keras.Input((1,), dtype="int32"), layers.Embedding(rows, 1, "zeros"), layers.Flatten())


def ids(spark, rows, partitions=3):
    return spark.range(0, rows, 1, partitions).selectExpr("int(id) as features", "1.0F as label")


def test_every_fit_holds_out_the_same_rows_whatever_their_order_and_partitions(spark):
    spark_model, frame = SparkModel(memorizer(400)), ids(spark, 400)
    with spark_model.prepare(frame) as prepared:
        for data in (frame, frame.repartition(5).orderBy("features", ascending=False), frame.rdd.map(tuple), prepared):
            assert spark_model.fit(data, validation_split=0.2).history["val_loss"] == [1.0]
    assert np.count_nonzero(spark_model.model.get_weights()[0] == 0) == pytest.approx(80, abs=25)


@pytest.mark.parametrize("options", [{}, {"mode": "synchronous"}], ids=["asynchronous", "synchronous"])
def test_all_of_many_validation_rows_are_scored(spark, monkeypatch, caplog, options):
    monkeypatch.setattr(validation, "DRIVER_BYTES", 1000)
    scored_on_spark, on_executors = [], validation.inference.on_executors
    monkeypatch.setattr(
        validation.inference, "on_executors", lambda *some: scored_on_spark.append(1) or on_executors(*some)
    )
    model, held = memorizer(1000), ids(spark, 1000).selectExpr("features", "float(features = 999) * 1000 as label")
    model.compile(keras.optimizers.Adam(0.01), "mse")
    spark_model = SparkModel(model, num_workers=4, **options)  # They take every task slot.
    history = spark_model.fit(ids(spark, 600), epochs=3, validation_data=held).history
    assert history["val_loss"] == pytest.approx([1000] * 3, abs=0.1)
    assert history["val_loss"][-1] == pytest.approx(spark_model.evaluate(held)["loss"], rel=1e-6)
    assert sum(one.rows_trained for one in spark_model.report.workers) == 1800
    assert len(scored_on_spark) == 4
    arrays = tuple(np.array(column) for column in zip(*held.collect(), strict=True))  # These stay on the driver.
    assert spark_model.fit(ids(spark, 600), validation_data=arrays).history["val_loss"] == pytest.approx(
        [1000], abs=0.1
    )
    assert len(scored_on_spark) == 4


def test_a_model_with_no_mask_sees_a_row_alike_in_fit_evaluate_and_predict(spark, tmp_path):
    rng = np.random.default_rng(0)
    rows = [rng.integers(1, 9, 60 if at % 20 == 19 else rng.integers(3, 10)).tolist() for at in range(400)]
    frame = spark.createDataFrame([(row, float(len(row) < 6)) for row in rows], "features array<int>, label float")
    parts = (
        keras.Input((None,), dtype="int32"),
        layers.Embedding(9, 4),
        layers.GlobalAveragePooling1D(),
        layers.Dense(1),
    )
    spark_model = SparkModel(compiled(*parts, optimizer=keras.optimizers.Adam(0.1)))

    def both_errors(one):
        scored = one.predict(frame, scalar=True)
        return one.evaluate(frame)["loss"], RegressionEvaluator(metricName="mse").evaluate(scored)

    assert len({round(error, 5) for error in both_errors(spark_model)}) == 1
    spark_model.fit(frame, epochs=5, callbacks=[keras.callbacks.ModelCheckpoint(tmp_path / "model.keras")])
    padded = keras.utils.pad_sequences(rows, padding="post")
    expected = spark_model.model.evaluate(padded, np.array([len(row) < 6 for row in rows], "float32"), verbose=0)
    assert both_errors(sparktrain.load(tmp_path / "model.keras")) == pytest.approx((expected, expected), rel=1e-3)


@pytest.mark.parametrize("seed", range(4))
def test_a_mask_that_a_convolution_drops_is_noticed_in_a_new_model(seed):
    keras.utils.set_random_seed(seed)
    for middle, padding in [(layers.Conv1D(8, 3, padding="same"), "changes rows"), (layers.Dense(8), "masked")]:
        parts = layers.Embedding(9, 8, mask_zero=True), middle, layers.GlobalAveragePooling1D()
        model = keras.Sequential(
            [keras.Input((None,), dtype="int32"), *parts, layers.Dense(1, "sigmoid", kernel_initializer="zeros")]
        )
        source = SparkModel(model)._bundle().source([[1, 2], [3]])
        assert inputs.for_prediction(model, source.samples, None)[0].padding == padding
        assert not model.get_weights()[-2].any()


def test_a_model_whose_steps_change_with_the_filler_is_refused():
    model = compiled(
        keras.Input((None, 1)),
        layers.Bidirectional(layers.SimpleRNN(2, return_sequences=True, bias_initializer="ones")),
        layers.Dense(1),
    )
    rows = [np.ones((length, 1)) for length in (2, 5, 3)]
    with pytest.raises(ModelError, match=r"output for a step changes with the zeros.*\n.*mask_zero"):
        SparkModel(model).fit(rows, rows)


def test_a_saved_model_knows_its_columns_and_that_it_had_a_transform(spark, tmp_path):
    def scale(batch):
        return batch / 127.5 - 1

    frame = spark.range(50).selectExpr("float(id) as b", "float(id * id % 255) as a", "float(id) as y")
    original = SparkModel(
        compiled(keras.Input((2,)), layers.Dense(1)), features_col=["a", "b"], label_col="y", transform=scale
    )
    original.save(file := tmp_path / "model.keras")
    sparktrain.load(file).save(file)
    with pytest.raises(SettingError, match=r"saved with a transform.*\n.*transform=None"):
        sparktrain.load(file).evaluate(frame)
    assert sparktrain.load(file, transform=scale).evaluate(frame) == pytest.approx(original.evaluate(frame))
    assert sparktrain.load(file, transform=None).predict(frame).count() == 50
    np.testing.assert_array_equal(keras.models.load_model(file).get_weights()[0], original.model.get_weights()[0])


def test_the_label_of_a_pandas_frame_is_no_feature():
    frame, model = pd.DataFrame(np.eye(4), columns=["a", "b", "label", "c"]), compiled(layers.Dense(1))
    SparkModel(model).evaluate(frame)
    assert model.input_shape == (None, 3)
    np.testing.assert_allclose(SparkModel(model).predict(frame), model(np.eye(4)[:, [0, 1, 3]]))


class Dot(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.users, self.items = layers.Embedding(5, 4), layers.Embedding(5, 4)

    def call(self, x):
        return ops.sum(self.users(x["user"]) * self.items(x["item"]), axis=1)


def test_a_subclassed_model_gets_single_values_in_the_shape_that_it_was_built_on(spark):
    model, x = Dot(), {"user": np.arange(5), "item": np.arange(5)}
    expected = model(x)
    frame = spark.range(5).selectExpr("id as user", "id as item")
    scored = SparkModel(model, features_col={"user": "user", "item": "item"}).predict(frame, scalar=True)
    assert [row.prediction for row in scored.collect()] == pytest.approx(expected.numpy(), rel=1e-5)


def test_copies_from_a_union_are_spread_over_the_shards(spark, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 1024)
    one, spark_model = ids(spark, 300, 1), SparkModel(memorizer(300))
    with spark_model.prepare(spark.sparkContext.union([one.rdd.map(tuple)] * 20)) as prepared:
        store = prepared._open().store
        keyed = shards.Keyed.sorted([shards.Keyed.decode(cell, store.signature) for _, cell in store.cells.collect()])
        sizes = store.manifest.sizes
    first, rng = keyed.records(store.signature)["0"][: sizes[0]].ravel(), np.random.default_rng(0)
    assert (len(sizes), sum(sizes)) == (16, 6000)
    assert np.mean([len(set(rng.choice(first, 32, replace=False))) for _ in range(100)]) > 29


def test_evaluate_has_kerass_batches():
    def in_batch(_, outputs):
        return ops.logsumexp(ops.matmul(outputs, ops.transpose(outputs)), axis=1)

    model, x = (
        compiled(keras.Input((2,)), layers.Dense(2), loss=in_batch),
        np.random.default_rng(0).normal(size=(600, 2)),
    )
    assert SparkModel(model).evaluate(x, x)["loss"] == pytest.approx(model.evaluate(x, x, verbose=0), rel=1e-4)


def test_dropout_in_prediction_draws_anew_for_each_partition_and_call(spark):
    given = keras.Input((64,))
    model = SparkModel(keras.Model(given, layers.Dropout(0.5, seed=7)(given, training=True)))
    frame = spark.range(0, 200, 1, 2).selectExpr("array_repeat(1.0F, 64) as features")
    assert len({tuple(row.prediction) for _ in range(2) for row in model.predict(frame).collect()}) == 400


def test_a_wide_decimal_is_a_float_or_an_exact_id(spark):
    def seen(dtype, values, **options):
        given = keras.Input((1,), dtype=dtype)
        frame = spark.createDataFrame([(Decimal(one),) for one in values], "features decimal(38,0)").coalesce(1)
        scored = SparkModel(keras.Model(given, ops.copy(given)), **options).predict(frame)
        return [row.prediction and row.prediction[0] for row in scored.collect()]

    values = [95 * 10**17, 2**60 + 1]
    assert seen("float32", values) == pytest.approx(values)
    assert seen("int64", values, handle_invalid="skip") == [None, 2**60 + 1]


def test_nan_and_nulls_can_reach_a_loss_that_masks_them(spark):
    def masked(y, guess):
        known = ~ops.isnan(y)
        return ops.sum(ops.where(known, ops.nan_to_num(y) - guess, 0.0) ** 2, axis=-1)

    rows = [(1.0, [1.2, float("nan"), None]), (1.0, [None, -3.0, 2.0])] * 100
    frame, model = (
        spark.createDataFrame(rows, "features float, label array<float>"),
        compiled(keras.Input((1,)), layers.Dense(3), loss=masked),
    )
    with pytest.raises(DataError, match='handle_invalid="keep"'):
        SparkModel(model).fit(frame)
    SparkModel(model, handle_invalid="keep").fit(frame, epochs=5, batch_size=4)
    assert np.ravel(model(np.ones((1, 1)))) == pytest.approx([1.2, -3, 2], abs=0.05)
