import math

import keras
import numpy as np
import pytest
import tensorflow as tf

from sparktrain import optimizers
from sparktrain.model.training import steps_tensorflow
from sparktrain.model.training import trainer as trainer_module
from sparktrain.model.training.steps import KerasSteps
from tests.support.worker import Bench, accuracy, blobs, take_turns

pytestmark = pytest.mark.slow
X, Y = blobs(330)  # Twenty batches of 16, and a short one.


def classifier(optimizer="adam", *middle, **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [keras.Input((4,)), keras.layers.Dense(8, "tanh"), *middle, keras.layers.Dense(3, "softmax")]
    )
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"], **options)
    return model


def assert_same_weights(ours, theirs):
    for mine, expected in zip(ours.get_weights(), theirs.get_weights(), strict=True):
        np.testing.assert_allclose(mine, expected, atol=2e-5)


def decay():
    return keras.optimizers.SGD(keras.optimizers.schedules.ExponentialDecay(0.2, 5, 0.7))


@pytest.mark.parametrize("way", ["graph", "xla", "eager", "keras fit"])
def test_a_lone_worker_does_exactly_what_keras_does(way, monkeypatch):
    if way == "keras fit":
        monkeypatch.setattr(trainer_module, "_steps_class", lambda: KerasSteps)
    model = classifier("adam", keras.layers.BatchNormalization(), run_eagerly=way == "eager")
    bench = Bench(model, X, Y, epochs=2, shuffle=False, optimizer="average", jit_compile=way == "xla")
    take_turns(bench.loop())

    reference = classifier("adam", keras.layers.BatchNormalization())
    history = reference.fit(X, Y, epochs=2, batch_size=16, shuffle=False, verbose=0).history
    ours = [entry["metrics"] for entry in bench.state.history.between(0, 2)]
    assert [epoch["loss"] for epoch in ours] == pytest.approx(history["loss"], rel=1e-4)
    assert [epoch["accuracy"] for epoch in ours] == pytest.approx(history["accuracy"])
    assert_same_weights(bench.merged(), reference)


@pytest.mark.parametrize(
    ("server", "own"),
    [
        (optimizers.GradientAdam(learning_rate=0.01), lambda: keras.optimizers.Adam(0.01)),
        (optimizers.GradientAdagrad(learning_rate=0.1), lambda: keras.optimizers.Adagrad(0.1)),
    ],
)
def test_gradient_pushes_train_as_the_keras_optimizer_of_that_name(server, own):
    bench = Bench(classifier("sgd"), X, Y, shuffle=False, optimizer=server, frequency="batch")
    take_turns(bench.loop())
    reference = classifier(own())
    reference.fit(X, Y, batch_size=16, shuffle=False, verbose=0)
    assert bench.state.counters["applied"] == 21
    assert_same_weights(bench.merged(), reference)


def test_a_schedule_goes_on_unchanged_through_a_retry():
    bench = Bench(classifier(decay()), X, Y, epochs=2, shuffle=False, optimizer="average")
    first = bench.loop()
    while not bench.state.counters["applied"]:
        next(first)
    take_turns(bench.loop())
    reference = classifier(decay())
    reference.fit(X, Y, epochs=2, batch_size=16, shuffle=False, verbose=0)
    assert_same_weights(bench.merged(), reference)


def test_a_schedule_is_scaled_unless_that_is_turned_off_and_is_lowered_after_a_failure():
    assert not Bench(classifier(decay()), X, Y, scale_learning_rate=False).trainer().scales_rate(set_by_callback=False)
    trainer = Bench(classifier(decay()), X, Y).trainer()
    assert trainer.scales_rate(set_by_callback=False)
    trainer.start(5, 100, {}, steered=True)
    trainer.set_rate(10, 0.5, 90)
    assert float(trainer.model.optimizer.learning_rate) == pytest.approx(0.5 * 0.2 * 0.7**2)


def test_a_rate_set_after_compile_reaches_the_worker():
    model = classifier()
    model.optimizer.learning_rate = 0.25
    trainer = Bench(model, X, Y).trainer()
    trainer.start(0, 10, {})
    assert float(trainer.model.optimizer.learning_rate) == 0.25


def test_mixed_precision_keeps_its_loss_scaling():
    keras.config.set_dtype_policy("mixed_float16")
    try:
        model = classifier(keras.optimizers.Adam(0.03))
    finally:
        keras.config.set_dtype_policy("float32")  # As on an executor.
    bench = Bench(model, X, Y, epochs=3)
    take_turns(bench.loop(trainer=(trainer := bench.trainer())))
    assert isinstance(trainer.model.optimizer, keras.optimizers.LossScaleOptimizer)
    assert trainer.model.layers[0].compute_dtype == "float16"
    assert accuracy(bench.merged(), X, Y) > 0.95


@keras.saving.register_keras_serializable("tests")
class BeyondXla(keras.layers.Layer):
    def call(self, x):
        return x + 0 * tf.strings.to_number(tf.strings.as_string(tf.stop_gradient(x)))


def test_a_model_that_xla_cannot_compile_trains_without_and_loses_no_step(monkeypatch):
    monkeypatch.setattr(steps_tensorflow, "WORTH_COMPILING_SECONDS", 0)
    monkeypatch.setattr(steps_tensorflow, "WORTH_COMPILING_STEPS", 0)
    x, y = blobs(1600)
    bench = Bench(classifier("adam", BeyondXla()), x, y, epochs=2)
    take_turns(bench.loop(trainer=(trainer := bench.trainer())))
    assert not trainer.steps.xla
    assert True in trainer.steps._loops
    assert int(trainer.model.optimizer.iterations) == 200


@pytest.mark.parametrize(("xla_wins", "epochs", "kept"), [(True, 2, True), (False, 2, False), (True, 1, False)])
def test_the_faster_way_is_kept_if_enough_steps_are_left_to_pay_for_compiling(monkeypatch, xla_wins, epochs, kept):
    x, y = blobs(3200)
    bench = Bench(classifier(), x, y, epochs=epochs)
    trainer, now = bench.trainer(), [0.0]

    def clock():
        now[0] += 0.05 if trainer.steps.xla == xla_wins else 0.2
        return now[0]

    monkeypatch.setattr(steps_tensorflow, "perf_counter", clock)
    take_turns(bench.loop(trainer=trainer))
    assert (trainer.steps.xla, True in trainer.steps._loops) == (kept, epochs == 2)
    assert int(trainer.model.optimizer.iterations) == 200 * epochs


def test_workers_draw_different_dropout_masks_and_the_same_ones_again():
    bench = Bench(classifier("adam", keras.layers.Dropout(0.5)), X, Y)
    first, again, other = (np.asarray(bench.trainer(seed).model(X, training=True)) for seed in (1, 1, 2))
    assert (first == again).all()
    assert (first != other).any()


def test_a_metric_with_several_values_is_reported_as_their_mean():
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, "softmax")])
    model.compile("adam", "categorical_crossentropy", metrics=[keras.metrics.F1Score()])
    bench = Bench(model, X, np.eye(3)[Y])
    take_turns(bench.loop())
    assert math.isfinite(bench.state.history.between(0, 1)[0]["metrics"]["f1_score"])
