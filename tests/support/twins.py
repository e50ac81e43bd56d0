"""One model built twice from one seed: Keras trains the first, and one of our workers the second."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from sparktrain import SparkModel
from sparktrain.data import batching
from sparktrain.model import batches, trial
from sparktrain.model.frameworks import handle_of
from sparktrain.model.packing import builders
from tests.support.worker import Bench, take_turns

# A whole batch and a short one, in each of two epochs.
ROWS, BATCH, EPOCHS = 12, 8, 2


def normal(*shape, rows=ROWS, seed=0):
    return np.random.default_rng((seed, *shape)).normal(size=(rows, *shape)).astype("float32")


def integers(below, *shape, rows=ROWS):
    return np.random.default_rng((below, *shape)).integers(below, size=(rows, *shape))


def compiled(model, optimizer=None, loss="mse", **options):
    model.compile(optimizer or keras.optimizers.SGD(0.05), loss, **options)
    return model


@dataclass
class Case:
    build: Callable[[], keras.Model]
    x: Any
    y: Any = None
    weights: dict[str, Any] = field(default_factory=dict)  # sample_weight or class_weight.
    transform: Callable[..., Any] | None = None
    keras_x: Any = None  # Where Keras needs the features in another form, such as padded.
    keras_y: Any = None
    tolerance: float = 1e-4
    batch_size: int = BATCH
    as_function: bool = False  # Workers call `build`.
    predicts: bool = True
    we_trace: bool = True  # As in a real fit. Keras's side always runs eagerly, which costs far less.

    def model(self):
        keras.utils.set_random_seed(0)
        return builders.model_from(self.build, "Case") if self.as_function else self.build()

    def by_keras(self):
        """Returns the model and its history."""
        model, seen = self.model(), []
        model.jit_compile, model.run_eagerly = False, True
        watch = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(model.get_weights()))
        y = self.y if self.keras_y is None else self.keras_y
        options = {"epochs": EPOCHS, "batch_size": self.batch_size, "shuffle": False, "verbose": 0}
        history = model.fit(self.fed, y, callbacks=[watch], **options, **self.weights).history
        # Or the comparison would also hold for a fit that left out an epoch.
        assert any(not np.allclose(a, b, 2 * self.tolerance, 2 * self.tolerance) for a, b in zip(*seen, strict=True))
        return model, history

    def by_us(self):
        """The checks of a fit, then the worker's loop against the server's state."""
        model = self.model()
        if not self.we_trace:
            model.compile(**model._compile_config.config | {"run_eagerly": True, "jit_compile": False})
        trial.require_trainable(model)
        options = {"epochs": EPOCHS, "batch_size": self.batch_size, "shuffle": False, "transform": self.transform}
        with handle_of(model).with_averages():
            bench = Bench(model, self.x, self.y, **options, **self.weights)
            batching.check_schedule(bench.signature, bench.config.schedule)
            trial.require_true_copy(model, bench.serialized.unpack(), bench.signature)
            take_turns(bench.loop())
            handle_of(bench.merged()).end_on_averages()
        assert list(bench.state.events) == []
        epochs = [epoch["metrics"] for epoch in bench.state.history.between(0, EPOCHS)]
        return model, {name: [epoch[name] for epoch in epochs] for name in epochs[0]}

    @property
    def fed(self):
        return self.x if self.keras_x is None else self.keras_x

    def check(self):
        ours, history = self.by_us()
        theirs, expected = self.by_keras()
        self.same_training(ours, history, theirs, expected)
        if not self.predicts:
            return
        for model in (ours, theirs):
            model.jit_compile, model.run_eagerly = False, True
            batches.write_states(model, map(np.zeros_like, batches.read_states(model)))
        found = SparkModel(ours, transform=self.transform).predict(self.x)
        in_batches = batches.declared_size(theirs)
        x = keras.tree.map_structure(tf.constant, self.fed)
        expected = theirs.predict(x, BATCH, verbose=0) if in_batches else theirs.predict_on_batch(x)
        self.same(found, expected, "predictions")

    def same_training(self, ours, history, theirs, expected):
        assert history.keys() == expected.keys()
        for name, values in expected.items():
            self.same(np.array(history[name]), np.array(values), f"the history of {name}")
        for mine, other in zip(ours.weights, theirs.weights, strict=True):
            self.same(mine.numpy(), other.numpy(), other.path)

    def same(self, found, expected, what):
        keras.tree.assert_same_structure(found, expected)
        for mine, other in zip(keras.tree.flatten(found), keras.tree.flatten(expected), strict=True):
            mine, other = np.asarray(mine, "float64"), np.asarray(other, "float64")
            assert mine.shape == other.shape, what
            np.testing.assert_allclose(mine, other, self.tolerance, self.tolerance, err_msg=what)
