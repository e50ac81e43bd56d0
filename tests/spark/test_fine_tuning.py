"""Functions, frozen weights, moving averages and each form of sample weights, through real Spark."""

import os

import keras
import numpy as np
import pytest
from keras import layers

from sparktrain import SparkModel
from sparktrain.errors import DataError, ModelError
from sparktrain.ml import KerasEstimator
from sparktrain.protocol.client import Client
from tests.support import task
from tests.support.adversaries import SavableGan, gan
from tests.support.twins import BATCH, EPOCHS, ROWS, Case, compiled, normal

pytestmark = pytest.mark.slow

X, Y = normal(4), normal(1)
IN_ORDER = {"epochs": EPOCHS, "batch_size": BATCH, "shuffle": False, "verbose": 0}


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


def test_a_gan_from_a_function_trains_on_a_frame_and_says_first_that_its_file_will_not_open(spark, tmp_path, caplog):
    frame = spark.createDataFrame([(row.tolist(),) for row in 2 + normal(4, rows=640) / 4], "features array<float>")
    spark_model = SparkModel(gan, num_workers=2, label_col=None, seed=0)
    said = keras.callbacks.LambdaCallback(on_train_begin=lambda _: warned.append("will not open" in caplog.text))
    warned, before = [], spark_model.model.get_weights()
    with pytest.raises(ModelError, match="holds the weights, but load_model will not open it"):
        spark_model.fit(frame, epochs=3, batch_size=16, output=tmp_path / "gan.keras", callbacks=[said])
    assert (warned, list(spark_model.model.history.history)) == ([True], ["d_loss", "g_loss"])
    (loaded := gan()).load_weights(tmp_path / "gan.keras")
    np.testing.assert_equal(loaded.get_weights(), spark_model.model.get_weights())
    assert all(
        np.abs(one - start).max() > 0.01 for one, start in zip(loaded.get_weights()[::2], before[::2], strict=True)
    )


def test_a_function_that_builds_another_model_only_on_a_worker_ends_the_fit(spark):
    driver = os.getpid()

    def build():
        return compiled(keras.Sequential([keras.Input((4,)), layers.Dense(1, use_bias=os.getpid() == driver)]))

    with pytest.raises(ModelError, match=r"another model on a worker.*it has 1 weights, and this model has 2"):
        SparkModel(build, num_workers=2).fit(X, Y)


def test_an_estimator_takes_a_function_and_refuses_a_save_that_would_not_load(spark, tmp_path):
    class Wrapper(layers.Layer):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def call(self, x):
            return self.inner(x)

    estimator = KerasEstimator(model=lambda: task.classifier(Wrapper(layers.Dense(8))), epochs=4, numWorkers=2, seed=0)
    fitted = estimator.fit(task.frame(spark))
    assert fitted.transform(task.frame(spark)).selectExpr("avg(int(prediction = label))").first()[0] > 0.9
    for stage in (fitted, KerasEstimator(model=gan(SavableGan))):
        with pytest.raises(ModelError, match="would not load as it is"):
            stage.save(str(tmp_path / "stage"))
    assert not (tmp_path / "stage").exists()


def test_frozen_weights_are_not_fetched_or_written_again_and_a_second_stage_trains_them(spark, tmp_path, monkeypatch):
    def build():
        model = task.classifier(layers.Dense(600), layers.Dense(600, "tanh"))
        model.layers[0].trainable = model.layers[1].trainable = False
        return model

    fetched, snapshot = [], Client.snapshot
    monkeypatch.setattr(Client, "snapshot", lambda *a, **k: fetched.append(snapshot(*a, **k)) or fetched[-1])
    first = SparkModel(build(), num_workers=2, seed=0)
    base = first.model.layers[1].get_weights()
    first.fit(task.frame(spark), epochs=2, checkpoint_dir=tmp_path)
    assert {len(one.weights) for one in fetched} == {len(first.model.trainable_weights)}
    (frozen,) = tmp_path.glob("frozen-*")
    assert all(path.stat().st_size < frozen.stat().st_size / 4 for path in tmp_path.glob("checkpoint-*"))

    second = SparkModel(build(), num_workers=2, seed=0)  # Its frozen weights are others, until it resumes.
    second.fit(task.frame(spark), epochs=3, checkpoint_dir=tmp_path)
    np.testing.assert_equal(second.model.layers[1].get_weights(), base)
    assert list(tmp_path.glob("frozen-*")) == [frozen]

    second.model.layers[1].trainable = True
    second.model.compile(keras.optimizers.Adam(1e-4), second.model.loss)
    x, y = task.data()
    second.fit(x, np.where(np.arange(len(y)) % 8, y, 0))  # The true labels leave nothing to learn.
    assert 0 < np.abs(second.model.layers[1].get_weights()[0] - base[0]).max() < 0.02
    assert task.keeps_up_with_keras(second.model)


def averaged():
    optimizer = keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.9)
    return compiled(keras.Sequential([keras.Input((4,)), layers.Dense(1)]), optimizer)


@pytest.mark.parametrize("swap", [None, False, True])
def test_a_fit_ends_on_the_moving_average_and_can_validate_on_it(spark, swap):
    def options():
        swapping = [] if swap is None else [keras.callbacks.SwapEMAWeights(swap_on_epoch=swap)]
        return IN_ORDER | {"validation_data": (X, Y), "callbacks": swapping}

    case = Case(averaged, X, Y)
    ours, theirs = SparkModel(case.model(), num_workers=1), case.model()
    case.same_training(ours.model, ours.fit(X, Y, **options()).history, theirs, theirs.fit(X, Y, **options()).history)


def test_the_moving_average_outlasts_a_resume_and_the_same_call_again(spark, tmp_path):
    case = Case(averaged, X, Y)
    expected = case.by_keras()[0].get_weights()
    for epochs in (1, EPOCHS, EPOCHS):
        ours = SparkModel(case.model(), num_workers=1)
        ours.fit(X, Y, **IN_ORDER | {"epochs": epochs}, checkpoint_dir=tmp_path)
        if epochs == EPOCHS:
            case.same(ours.model.get_weights(), expected, "weights")


def test_with_two_workers_the_average_takes_the_noise_out(spark):
    x = normal(20, rows=4000)
    y, errors = x.sum(axis=1, keepdims=True) + normal(1, rows=4000), {}
    for use_ema in (False, True):
        model = keras.Sequential([keras.Input((20,)), layers.Dense(1)])
        SparkModel(compiled(model, keras.optimizers.SGD(0.08, use_ema=use_ema)), num_workers=2, seed=0).fit(
            x, y, epochs=6, batch_size=8
        )
        errors[use_ema] = np.square(model.get_weights()[0] - 1).sum()
    assert errors[True] < errors[False] / 2


def two_headed():
    start = keras.Input((4,))
    outputs = {name: layers.Dense(1, name=name)(start) for name in ("price", "size")}
    return compiled(keras.Model(start, outputs), loss={"price": "mse", "size": "mae"})


def test_each_output_has_its_own_weights_in_a_frame_an_rdd_and_arrays(spark):
    y, up = {"price": Y, "size": 2 * Y}, np.linspace(0, 2, ROWS, dtype="float32")
    weights, options = {"price": up, "size": up[::-1]}, IN_ORDER | {"batch_size": 6}
    case = Case(two_headed, X, y, {"sample_weight": weights}, batch_size=6)
    theirs, expected = case.by_keras()
    table = np.column_stack([Y, 2 * Y, up, up[::-1]]).tolist()
    rows = [(x, *rest) for x, rest in zip(X.tolist(), table, strict=True)]
    frame = spark.createDataFrame(spark.sparkContext.parallelize(rows, 1), ["features", "price", "size", "a", "b"])
    triples = frame.rdd.map(lambda row: (row[0], {"price": row[1], "size": row[2]}, {"price": row[3], "size": row[4]}))
    for columns, data in [
        ({"size": "b", "price": "a"}, {"data": frame}),
        (["a", "b"], {"data": frame}),
        (None, {"data": triples}),
        (None, {"data": X, "y": y, "sample_weight": weights}),
    ]:
        ours = SparkModel(case.model(), num_workers=1, sample_weight_col=columns)
        case.same_training(ours.model, ours.fit(**data, **options).history, theirs, expected)
        loss = theirs.evaluate(X, y, sample_weight=weights, verbose=0)[0]
        assert ours.evaluate(**data)["loss"] == pytest.approx(loss, rel=1e-4)

    partly = theirs.evaluate(X, y, sample_weight={"price": np.ones(ROWS), "size": up}, verbose=0)[0]
    assert SparkModel(theirs, sample_weight_col={"size": "a"}).evaluate(frame)["loss"] == pytest.approx(
        partly, rel=1e-4
    )
    with pytest.raises(DataError, match="entry for 'cost', and the model's outputs are price, size"):
        SparkModel(theirs, sample_weight_col={"cost": "a"}).fit(frame)
    with pytest.raises(DataError, match="sample_weight is for arrays"):
        SparkModel(theirs).fit(frame, sample_weight=up)
