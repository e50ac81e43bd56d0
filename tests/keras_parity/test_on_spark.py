"""The comparison with Keras through real Spark, for each kind of data."""

import keras
import numpy as np
import pytest
from keras import layers

from sparktrain import SparkModel
from sparktrain.errors import ModelError, SettingError
from tests.support.twins import BATCH, EPOCHS, ROWS, Case, compiled, integers, normal

pytestmark = pytest.mark.slow

IN_ORDER = {"epochs": EPOCHS, "batch_size": BATCH, "shuffle": False, "verbose": 0}


def frame_of(spark, rows, schema):
    return spark.createDataFrame(spark.sparkContext.parallelize(rows, 2), schema)


def test_a_transform_gets_the_ragged_rows_of_a_frame_at_their_true_length(spark):
    def in_front(batch):
        return keras.utils.pad_sequences(batch, 5, padding="pre")

    def build():
        body = [layers.Embedding(6, 2), layers.Flatten(), layers.Dense(1)]
        return compiled(keras.Sequential([keras.Input((5,), dtype="int32"), *body]), weighted_metrics=["mae"])

    ids, y = [(row[: number % 6] + 1).tolist() for number, row in enumerate(integers(5, 5))], normal()
    weights = np.linspace(0.5, 2, ROWS, dtype="float32")
    rows = list(zip(ids, y.tolist(), weights.tolist(), strict=True))
    frame = frame_of(spark, rows, "features array<int>, label float, weight float")
    case = Case(build, in_front(ids), y, {"sample_weight": weights})
    ours = SparkModel(case.model(), num_workers=1, transform=in_front, sample_weight_col="weight")
    history = ours.fit(frame, validation_data=frame, **IN_ORDER).history

    case.weights["validation_data"] = (case.x, y, weights)
    theirs, expected = case.by_keras()
    case.same_training(ours.model, history, theirs, expected)
    assert ours.evaluate(frame)["loss"] == pytest.approx(expected["val_loss"][-1], rel=1e-4)
    found = np.array([row.prediction for row in ours.predict(frame).collect()])
    case.same(found, theirs(case.x).numpy(), "predictions")


def test_an_rdd_of_dicts_with_raw_incomes_and_class_weights_trains_with_no_refusal(spark):
    def build():
        income, other = keras.Input((1,), name="income"), keras.Input((3,), name="other")
        both = layers.Concatenate()([layers.BatchNormalization()(income), other])
        return compiled(keras.Model({"income": income, "other": other}, layers.Dense(1, "sigmoid")(both)), loss="bce")

    x, y = {"income": 80_000 + 400_000 * normal(1), "other": normal(3)}, integers(2)
    case = Case(build, x, y, {"class_weight": {0: 0.5, 1: 2.0}}, tolerance=1e-3)
    pairs = [({name: column[n].tolist() for name, column in x.items()}, int(y[n])) for n in range(ROWS)]
    ours = SparkModel(case.model(), num_workers=1)
    history = ours.fit(spark.sparkContext.parallelize(pairs, 2), **case.weights, **IN_ORDER).history
    case.same_training(ours.model, history, *case.by_keras())
    assert ours.report.pushes_rejected == 0


def test_a_stateful_layer_learns_what_only_its_state_can_know(spark):
    # Each row's label is the row one batch before it.
    series = normal(1, 1, rows=101 * BATCH)
    x, y = series[BATCH:], series[:-BATCH, 0]
    keras.utils.set_random_seed(0)
    body = [layers.SimpleRNN(8, stateful=True, name="memory"), layers.Dense(1)]
    optimizer = keras.optimizers.Adam(0.005)  # At 0.02 this task diverges in time, also in one Keras process.
    model = compiled(keras.Sequential([keras.Input(batch_shape=(BATCH, 1, 1)), *body]), optimizer)
    with pytest.raises(SettingError, match=r"(?s)stateful layer 'memory'.*repartition=False"):
        SparkModel(model, num_workers=2).fit(x, y, **IN_ORDER)

    ours = SparkModel(model, num_workers=2, repartition=False, seed=0)
    history = ours.fit(x, y, validation_data=(x, y), **IN_ORDER | {"epochs": 6}).history
    assert history["val_loss"][-1] < 0.3  # Without the state it cannot be below the variance, 1.

    model.layers[0].reset_state()
    # Two partitions, neither of which ends with a whole batch.
    frame = frame_of(spark, [(row.tolist(), 0.0) for row in x[:21, 0]], "features array<float>, label float")
    found = [ours.predict(frame).collect() for _ in range(2)]
    expected = model.predict(x[:24], batch_size=BATCH, verbose=0)[:21]
    for rows in found:
        np.testing.assert_allclose([row.prediction for row in rows], expected, atol=1e-5)
    with pytest.raises(ModelError, match=r"(?s)stateful layer 'memory'.*Evaluate on arrays"):
        ours.evaluate(frame)
