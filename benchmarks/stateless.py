"""A worker's trainer whose state is plain JAX arrays, so that many workers share one compiled loop at no cost.

The steps are the model's own `train_step`, and the learning rate is set by the product's trainer. Only a short last
batch differs: its rows are repeated to fill a whole one, which saves a compilation for each size.
"""

import functools

import jax
import numpy as np

from sparktrain.model.keras_private import rate_of
from sparktrain.model.training.trainer import KerasTrainer

CHUNK_STEPS = 8


class Compiled:
    """What all workers share."""

    def __init__(self, trainer: KerasTrainer, batch_size: int, workers: int) -> None:
        self.trainer, self.batch_size, model = trainer, batch_size, trainer.model
        model._compile_metrics = None  # They would make their variables within the first step, and nobody reads them.
        trainer.share_with(workers)
        trainer.start(0, 10**9, {}, steered=True)
        for optimizer in trainer._optimizers:  # All workers ask for the same steps of a schedule.
            if optimizer.has_schedule:
                optimizer._own_rate = functools.cache(optimizer._own_rate)
        self.kinds = model.trainable_variables, model.non_trainable_variables, model.optimizer.variables
        self.kinds += (model.metrics_variables,)
        self.blank = [[np.asarray(one.value) for one in kind] for kind in self.kinds]
        places = {id(one): (kind, at) for kind, some in enumerate(self.kinds) for at, one in enumerate(some)}
        self.places = {str(key): places[id(one)] for key, one in enumerate(model.weights)}
        rate_at = places[id(model.optimizer.learning_rate)][1]

        def train(state, rate, steps, x, y):
            def step(at, carried):
                logs, new = model.train_step(carried[0], (x[at], y[at]))
                return tuple(map(list, new)), logs["loss"]

            state[2][rate_at] = rate
            return jax.lax.fori_loop(0, steps, step, (state, 0.0))

        self.train = jax.jit(train)
        self.test = jax.jit(lambda state, x, y: model.test_step((*state[:2], self.blank[3]), (x, y))[0]["loss"])


class StatelessTrainer:
    """It also stands for its own `steps`."""

    update_since = KerasTrainer.update_since
    started = False

    def __init__(self, compiled: Compiled, seed: int) -> None:
        self._compiled, self.done = compiled, 0
        self.steps = self
        self._state = tuple(map(list, compiled.blank))
        for at, variable in enumerate(compiled.kinds[1]):
            if "seed_generator" in variable.path:
                self._state[1][at] = self._state[1][at] + np.uint32(seed)

    def __getattr__(self, name):
        return getattr(self._compiled.trainer, name)

    def read_metrics(self, logs):
        return {}

    def suspend(self):
        """No other worker touches its state."""

    def resume(self, values):
        pass

    def share_with(self, workers):
        """The compiled loop is for all of them."""

    def start(self, step, total_steps, state, *, steered=False):
        self._state[2][:], self.started = self._compiled.blank[2], True

    def read_state(self, *, final):
        """No fit follows."""

    def reset_metrics(self):
        self._state[3][:] = self._compiled.blank[3]

    def load(self, tensors):
        for key, tensor in tensors.items():
            kind, at = self._compiled.places[key]
            self._state[kind][at] = tensor

    def read(self):
        return {key: np.array(self._state[kind][at]) for key, (kind, at) in self._compiled.places.items()}

    def train(self, feed, rows):
        compiled, size = self._compiled, self._compiled.batch_size
        rate = np.float32(rate_of(compiled.trainer.model.optimizer))
        for start in range(0, rows, CHUNK_STEPS * size):
            count = min(CHUNK_STEPS * size, rows - start)
            steps, whole = -(-count // size), count - count % size
            filled = np.append(np.arange(whole), np.resize(np.arange(whole, count), CHUNK_STEPS * size - whole))
            arrays = (one[filled].reshape(-1, size, *one.shape[1:]) for one in self.feeder(feed(count), training=True))
            self._state, loss = compiled.train(self._state, rate, steps, *arrays)
            self.done += steps
        return {"loss": float(loss)}

    def loss(self, batch):
        return float(self._compiled.test(self._state, *batch))
