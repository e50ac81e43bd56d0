"""Run training steps through Keras's own fit, which works on every back end."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import keras
import numpy as np

from sparktrain.data.feeding import Feeder
from sparktrain.framework.training import Feed, Steps
from sparktrain.model import keras_private
from sparktrain.model.feeding import tasks
from sparktrain.model.metrics.metric_state import scalars

CHUNK_STEPS = 32
CHUNK_BYTES = 16 << 20


class KerasSteps(Steps):
    def __init__(
        self, model: keras.Model, feeder: Feeder, batch_size: int, jit: bool | None, round_steps: int | None
    ) -> None:
        """`jit` of None leaves the use of XLA to this class."""
        self._model, self._feeder, self._signature, self._batch_size = model, feeder, feeder.signature, batch_size
        # A transform is promised one batch at a time, and sequences are padded to the longest of their own batch.
        one_by_one = feeder.transform or feeder.preprocess or self._signature.ragged
        most = 1 if one_by_one else min(CHUNK_STEPS, round_steps or CHUNK_STEPS)
        row_bytes = sum(
            field.size * np.dtype(field.dtype).itemsize for field in self._signature.fed if not field.ragged
        )
        self._chunk_steps = max(1, min(most, CHUNK_BYTES // (batch_size * max(row_bytes, 1))))
        self._sparse = [at for at in range(len(self._signature.fed)) if at in feeder.trains_sparse]
        self._shapes_vary = bool(self._sparse) or any(field.ragged for field in self._signature.fed)
        self.done = 0
        self.latest_loss: float | None = None
        self.total_steps = 0  # What `done` will be at the end.
        self.xla = False
        self._gathers_ahead = True
        self._prepare(jit)

    def train(self, feed: Feed, rows: int) -> dict[str, float]:
        return self.train_on(self.chunks(feed, rows, ahead=self._gathers_ahead), rows)

    def train_on(self, chunks: Iterable[list[np.ndarray]], rows: int) -> dict[str, float]:
        sizes = [len(chunk[0]) for chunk in chunks] if isinstance(chunks, list) else [rows]  # Each may end short.
        steps = sum(-(-size // self._batch_size) for size in sizes)
        with contextlib.ExitStack() as undo:
            # Keras's fit would reset the metrics, which must count the whole round, and end on the moving averages.
            undo.enter_context(keras_private.overridden(self._model, "reset_metrics", lambda: None))
            if optimizer := self._model.optimizer:
                undo.enter_context(keras_private.overridden(optimizer, "finalize_variable_values", lambda _: None))
            fit = tasks.without_preprocessing(self._model, "fit")
            history = fit(self._batches(chunks), steps_per_epoch=steps, shuffle=False, verbose=0)
        metrics = scalars({name: values[0] for name, values in history.history.items()})
        self.latest_loss = metrics.get("loss")
        return metrics

    def loss(self, arrays: list[np.ndarray]) -> float:
        """The loss of one fed batch, in inference mode."""
        self._model.reset_metrics()
        test = tasks.without_preprocessing(self._model, "test_on_batch")
        return float(test(*self._signature.batch(arrays), return_dict=True)["loss"])

    def optimizer_changed(self) -> None:
        self._model.make_train_function(force=True)
        self._model.test_function = None

    def _prepare(self, jit: bool | None) -> None:
        if jit is None:  # JAX compiles by default on any device, so there a False is the user's.
            jit = keras_private.auto_jit_compile(self._model) and self._model.jit_compile
        self._model.jit_compile = jit
        self.xla = bool(self._model.jit_compile)

    def _batches(self, chunks: Iterable[list[np.ndarray]]) -> Iterator[tuple[Any, ...]]:
        for arrays in chunks:
            for start in range(0, len(arrays[0]), self._batch_size):
                self.done += 1
                yield self._signature.batch([array[start : start + self._batch_size] for array in arrays])

    def chunks(self, feed: Feed, rows: int, *, ahead: bool = False) -> Iterator[list[np.ndarray]]:
        """With `ahead`, a thread gathers the next chunk while the device works on this one."""
        size = self._chunk_steps * self._batch_size
        sizes = [min(size, rows - start) for start in range(0, rows, size)]

        def take(count: int) -> list[np.ndarray]:
            return self._feeder(feed(count), training=True)

        if not ahead or len(sizes) == 1:
            yield from map(take, sizes)
            return
        with ThreadPoolExecutor(1) as pool:
            coming = pool.submit(take, sizes[0])
            for count in sizes[1:]:
                ready, coming = coming, pool.submit(take, count)
                yield ready.result()
            yield coming.result()
