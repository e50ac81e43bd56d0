"""The fast path on TensorFlow: many steps per call, straight from arrays, and XLA where it wins."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Any

import numpy as np
import tensorflow as tf

from sparktrain.data.signature import TEXT, Field, Signature
from sparktrain.model.keras_private import all_layers
from sparktrain.model.metrics import scalars
from sparktrain.model.training.steps import KerasSteps

logger = logging.getLogger(__name__)

# Less work than either is over before XLA has paid for its compilation. What that takes, and what it saves in a step,
# both grow with the number of operations, so a large model too needs some hundreds of steps.
WORTH_COMPILING_SECONDS, WORTH_COMPILING_STEPS = 1.5, 300
TRIAL_SECONDS = 0.05
TRIAL_CALLS = 6


class TensorFlowSteps(KerasSteps):
    """Calls the model's own `train_step`, so metrics, loss scaling and overrides all behave as in fit."""

    def train_on(self, chunks: Iterable[list[np.ndarray]], rows: int) -> dict[str, float]:
        logs: dict[str, Any] = {}
        for arrays in chunks:
            steps, rest = divmod(len(arrays[0]), self._batch_size)
            if steps:
                logs = self._whole_batches([self._stacked(array, steps) for array in arrays], steps)
            if rest:
                # Its shape is not worth a compilation, unless the user insists on XLA.
                logs = self._run(self._forced, [tf.constant(array[None, -rest:]) for array in arrays], 0, 1)
            if not math.isfinite(logs.get("loss", 0.0)):
                break
            self.latest_loss = float(logs["loss"]) if "loss" in logs else None
        return scalars(logs)

    def loss(self, arrays: list[np.ndarray]) -> float:
        self._model.reset_metrics()
        tensors = [tf.constant(array) for array in arrays]
        return float(self._model.test_step(self._signature.data(tensors))["loss"])

    def optimizer_changed(self) -> None:
        self._loops: dict[bool, Callable[..., Any]] = {}

    def _prepare(self, jit: bool | None) -> None:
        self._gathers_ahead = bool(tf.config.get_visible_devices("GPU"))
        # Keras marks layers that XLA would break or slow down, such as those that use cuDNN.
        able = not self._model.run_eagerly and all(layer.supports_jit for layer in all_layers(self._model))
        able &= not self._sparse
        if jit and not able:
            logger.warning("The model does not support XLA, so it trains without, as it would in Keras.")
        self.xla = self._forced = jit is True and able
        self._may_force = jit is None and able
        self._trial = _XlaTrial() if jit is None and able and not self._shapes_vary else None
        self.optimizer_changed()

    def _stacked(self, array: np.ndarray, steps: int) -> Any:
        """As (chunk steps, batch, ...). XLA compiles once per shape, so a short chunk is padded."""
        shape = (self._chunk_steps, self._batch_size, *array.shape[1:])
        if steps < self._chunk_steps:
            padded = np.zeros((shape[0] * shape[1], *shape[2:]), array.dtype)
            padded[: len(array)] = array
            array = padded
        return tf.constant(array.reshape(shape))

    def _whole_batches(self, stacked: list[Any], steps: int) -> dict[str, Any]:
        start, logs = 0, {}
        while start < steps:
            # While XLA is on trial, steps go a few at a time: it can be 100 times slower on a CPU.
            trial, started = self._trial, perf_counter()
            end = min(steps, start + trial.steps) if trial else steps
            try:
                logs = self._run(self.xla, stacked, start, end)
            except tf.errors.OpError as error:
                if not (self.xla and self._trial):
                    raise
                logger.info("XLA cannot compile this model, so it trains without: %s", error.message[:300])
                self.xla, self._trial, self._may_force = False, None, False
                continue
            if self._trial:
                self._judge(self._trial, end - start, perf_counter() - started)
            start = end
        return logs

    def _run(self, xla: bool, stacked: list[Any], start: int, end: int) -> dict[str, Any]:
        if self._model.run_eagerly:
            logs = [self._step(*(array[index] for array in stacked)) for index in range(start, end)][-1]
        else:
            try:
                logs = self._loop(xla)(tf.constant(start), tf.constant(end), *stacked)
            except tf.errors.ResourceExhaustedError:
                if xla or not self._may_force:
                    raise
                logger.info("A batch does not fit in memory without XLA, so it trains with XLA, as in Keras on a GPU.")
                self.xla, self._forced, self._trial = True, True, None
                return self._run(True, stacked, start, end)
        self.done += end - start
        return tf.nest.map_structure(np.asarray, logs)

    def _judge(self, trial: _XlaTrial, steps: int, seconds: float) -> None:
        if not trial.record(self.xla, steps, seconds):
            return
        left = self.total_steps - self.done
        if self.xla:
            self.xla, self._trial = trial.best[True] < trial.best[False], None
        elif left > WORTH_COMPILING_STEPS and left * trial.best[False] > WORTH_COMPILING_SECONDS:
            self.xla = True
        else:
            self._trial = None

    def _loop(self, xla: bool) -> Callable[..., Any]:
        if not self._loops:
            # The batch size is left open, so that one trace serves whole and short batches, with and without XLA.
            specs = specs_of(self._signature)
            for at in self._sparse:
                specs[at] = tf.TensorSpec((None, None, 2), tf.float64)
            self._traced = tf.function(self._step, input_signature=specs).get_concrete_function()
            self._stacked_specs = [tf.TensorSpec((None, *spec.shape), spec.dtype) for spec in specs]
        if xla not in self._loops:
            self._loops[xla] = self._make_loop(xla)
        return self._loops[xla]

    def _make_loop(self, xla: bool) -> Callable[..., Any]:
        """XLA gets the whole loop: on a CPU that is a third faster than step by step, as Keras's fit has it."""
        step, bound = self._traced, tf.TensorSpec((), tf.int32)

        @tf.function(input_signature=[bound, bound, *self._stacked_specs], jit_compile=xla, autograph=False)
        def loop(start: Any, end: Any, *stacked: Any) -> Any:
            blank = tf.nest.map_structure(lambda value: tf.zeros((), value.dtype), step.structured_outputs)
            return tf.while_loop(
                lambda index, _: index < end,
                lambda index, _: (index + 1, step(*(tf.gather(array, index) for array in stacked))),
                (start, blank),
                parallel_iterations=1,
            )[1]

        return loop

    @tf.autograph.experimental.do_not_convert
    def _step(self, *tensors: Any) -> Any:
        fed = list(tensors)
        for at in self._sparse:
            fed[at] = _sparse_tensor(self._signature.fed[at], fed[at])
        logs = self._model.train_step(self._signature.data(fed))
        return tf.nest.map_structure(lambda value: tf.reduce_mean(tf.cast(value, tf.float32)), logs)


def _sparse_tensor(field: Field, pairs: Any) -> Any:
    """Of what `ragged.split` gives for a sparse field."""
    places = tf.where(tf.not_equal(pairs[..., 1], 0))
    positions, values = tf.unstack(tf.gather_nd(pairs, places), 2, axis=1)
    indices = tf.stack([places[:, 0], tf.cast(positions, tf.int64)], axis=1)
    tensor = tf.SparseTensor(indices, tf.cast(values, field.dtype), [tf.shape(pairs, tf.int64)[0], field.size])
    tensor.set_shape((None, field.size))
    return tensor


def specs_of(signature: Signature) -> list[Any]:
    return [tf.TensorSpec((None, *one.shape), "string" if one.dtype in TEXT else one.dtype) for one in signature.fed]


class _XlaTrial:
    """Times real training steps one way and then the other. The best call counts, since noise only adds."""

    def __init__(self) -> None:
        self.steps = 1
        self.best = {False: math.inf, True: math.inf}
        self._calls = 0

    def record(self, xla: bool, steps: int, seconds: float) -> bool:
        """Returns whether this way has been timed enough."""
        self._calls += 1
        if self._calls == 1:  # It traced or compiled.
            return False
        self.best[xla] = min(self.best[xla], seconds / steps)
        self.steps = max(1, int(TRIAL_SECONDS / self.best[xla]))
        hopeless = xla and self.best[True] > 5 * self.best[False] and self._calls > 2
        if self._calls < TRIAL_CALLS and not hopeless:
            return False
        self._calls, self.steps = 0, 1
        return True
