"""Run training steps through Keras's own fit, which works on every back end."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np

from sparktrain.data.feeding import Feeder
from sparktrain.framework.chunks import CHUNK_STEPS, chunks_of, steps_in_chunk
from sparktrain.framework.training import Feed, Steps
from sparktrain.model import batches, keras_private
from sparktrain.model.metrics import scalars


class KerasSteps(Steps):
    def __init__(
        self, model: keras.Model, feeder: Feeder, batch_size: int, jit: bool | None, round_steps: int | None
    ) -> None:
        """`jit` of None leaves the use of XLA to this class."""
        self._model, self._feeder, self._signature, self._batch_size = model, feeder, feeder.signature, batch_size
        self._chunk_steps = min(steps_in_chunk(feeder, batch_size), round_steps or CHUNK_STEPS)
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
            fit = batches.without_preprocessing(self._model, "fit")
            history = fit(self._batches(chunks), steps_per_epoch=steps, shuffle=False, verbose=0)
        metrics = scalars({name: values[0] for name, values in history.history.items()})
        self.latest_loss = metrics.get("loss")
        return metrics

    def loss(self, arrays: list[np.ndarray]) -> float:
        """The loss of one fed batch, in inference mode."""
        self._model.reset_metrics()
        test = batches.without_preprocessing(self._model, "test_on_batch")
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
        return chunks_of(self._feeder, feed, rows, self._chunk_steps * self._batch_size, ahead=ahead)
