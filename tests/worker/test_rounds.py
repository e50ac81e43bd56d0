"""The default frequency, with the real loop and server state."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from benchmarks import tasks
from benchmarks.simulation import Simulation
from sparktrain import settings
from sparktrain.model.metrics import Results
from sparktrain.model.training import trainer
from sparktrain.model.training.steps import KerasSteps
from sparktrain.model.training.steps_tensorflow import TensorFlowSteps
from tests.support.worker import Bench, blobs, take_turns

pytestmark = pytest.mark.slow


def test_one_long_epoch_ends_near_one_process_where_a_single_push_is_behind():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(134_000, 12)).astype("float32")
    y = (np.sin(x @ rng.normal(0, 0.45, (12, 24))) @ rng.normal(size=(24, 8))).argmax(1)

    def build():
        dense = keras.layers.Dense
        model = keras.Sequential([keras.Input((12,)), dense(64, "relu"), dense(64, "relu"), dense(8, "softmax")])
        model.compile(keras.optimizers.Adam(0.002), "sparse_categorical_crossentropy", steps_per_execution=32)
        return model

    task = tasks.Task(build, (x[4000:], y[4000:]), (x[:4000], y[:4000]), batch_size=16)
    keras.utils.set_random_seed(0)
    reference = build()
    reference.fit(*task.train, batch_size=16, verbose=0)
    simulation, throughputs = Simulation(build, *task.train, 16), np.linspace(0.85, 1.15, 8)

    model, state = simulation.run(settings.training(), throughputs, epochs=1, seed=0)
    assert (automatic := task.score(model)) > task.score(
        reference
    ) - 4  # One process varies by that much from seed to seed.
    assert not state.events
    assert sum(rows for _, rows in state.history.means[1].values()) == 130_000

    model, state = simulation.run(settings.training(frequency="epoch"), throughputs, epochs=1, seed=0)
    assert task.score(model) < automatic - 4
    assert state.counters["applied"] == 8
    assert [event["kind"] for event in state.events] == ["long_rounds"]


def test_an_lstm_on_labels_that_are_not_scaled_does_not_collapse_to_a_constant():
    task = tasks.TASKS["lstm"]()
    simulation = Simulation(task.build, *task.train, task.batch_size)
    for seed in range(2):
        model, _ = simulation.run(settings.training(), [0.9, 1.1], task.epochs, seed)
        assert task.score(model) ** 0.5 < task.test[1].std() / 2


@keras.saving.register_keras_serializable("tests")
class OwnTracker(keras.Model):
    """As Keras's example of a variational autoencoder logs its loss."""

    def __init__(self, **options):
        super().__init__(**options)
        self.dense, self.total = keras.layers.Dense(4), keras.metrics.Mean(name="total_loss")

    def call(self, x):
        return self.dense(x)

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self(data[0]) - data[1]) ** 2)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        self.total.update_state(loss)
        return {"loss": self.total.result(), "again": self.total.result()}


def test_a_loss_from_a_tracker_of_another_name_has_keras_history():
    def build():
        keras.utils.set_random_seed(0)
        model = OwnTracker()
        model(x[:1])
        model.compile(keras.optimizers.Adam(0.02), "mse")
        return model

    x = blobs(3072)[0]
    take_turns((bench := Bench(build(), x, x, shuffle=False)).loop())
    (loss,) = build().fit(x, x, batch_size=16, shuffle=False, verbose=0).history["loss"]
    assert bench.state.counters["applied"] == 3
    assert bench.state.history.between(0, 1)[0]["metrics"] == pytest.approx({"loss": loss, "again": loss}, rel=1e-4)


@pytest.mark.parametrize("steps", [TensorFlowSteps, KerasSteps])
def test_cutting_a_lone_workers_epoch_into_rounds_changes_neither_weights_nor_metrics(steps, monkeypatch):
    monkeypatch.setattr(trainer, "_steps_class", lambda: steps)
    x, y = blobs(2400)

    def build():
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(1, "sigmoid")])
        model.compile("adam", "binary_crossentropy", metrics=[keras.metrics.AUC(name="auc")])
        return model

    bench, reference = Bench(build(), x, y == 1, epochs=2, shuffle=False), build()
    take_turns(bench.loop())
    history = reference.fit(x, y == 1, epochs=2, batch_size=16, shuffle=False, verbose=0).history
    assert bench.state.counters["applied"] == 6
    results = [Results(bench.model)(state.tensors) for state in bench.state.history.states.values()]
    for name, values in history.items():
        assert [float(one[name]) for one in results] == pytest.approx(values, rel=1e-4)
    for ours, theirs in zip(bench.merged().get_weights(), reference.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)
