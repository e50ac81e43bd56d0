"""Validation and callbacks: on the driver, once per epoch of the whole run, against the merged model."""

from __future__ import annotations

import functools
import math
import numbers
import threading
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from sparktrain.errors import SettingError
from sparktrain.model import tables, weights
from sparktrain.model.feeding import Feeder
from sparktrain.model.scoring import Scorer
from sparktrain.run.callbacks import Callbacks
from sparktrain.wire.tables import Contents
from sparktrain.wire.tensors import Tensors

Validate = Callable[[], dict[str, float]]  # The model's metrics on the validation rows.


def validator(model: keras.Model, feeder: Feeder, batch_size: int, rows: np.ndarray) -> Validate:
    scorer = Scorer(model, feeder, batch_size)
    scorer.score(rows[:2])  # If this fails, it should not wait for the end of the first epoch.
    return functools.partial(scorer.score, rows)


_calling = threading.local()


def is_in_callback() -> bool:
    """Whether this thread is running a callback while the workers of its fit hold their task slots."""
    return getattr(_calling, "now", False)


class Review:
    def __init__(
        self, model: keras.Model, callbacks: Callbacks, validate: Validate | None, epochs: int, *, lockstep: bool
    ) -> None:
        self._model, self._callbacks, self._validate, self._epochs = model, callbacks, validate, epochs
        self._list = keras.callbacks.CallbackList(
            list(callbacks.items), model=model, epochs=epochs, verbose=0, steps=None
        )
        self._own_rate = self._rate()
        self._logs: dict[str, Any] = {}
        # EarlyStopping keeps the best weights, and rows are none. For each one: its weights, and the rows of then.
        self._best: dict[keras.callbacks.Callback, tuple[Any, Mapping[str, Contents]]] = {}
        self.lockstep = lockstep
        self.learning_rate: float | None = None  # For the workers, once a callback has a say in it.

    @property
    def stopped(self) -> bool:
        return bool(self._model.stop_training)

    def begin(self, history: Mapping[int, Mapping[str, float]], done: int) -> None:
        """`history` holds the `done` epochs of the checkpoint that this fit resumes from."""
        self._model.stop_training = False
        if self._callbacks.sets_rate and "learning_rate" in history.get(done, {}):
            self._model.optimizer.learning_rate = history[done]["learning_rate"]
        self._list.on_train_begin()
        for item in self._callbacks.items:
            if isinstance(item, keras.callbacks.ModelCheckpoint) and item.save_best_only:
                _recall_best(item, [logs[item.monitor] for logs in history.values() if item.monitor in logs])
        self._begin_epoch(done + 1)

    def epoch(
        self, epoch: int, metrics: Mapping[str, float], merged: Tensors, rows: Mapping[str, Contents]
    ) -> dict[str, float]:
        """Returns the epoch's metrics, with those of validation and any that callbacks add."""
        weights.write_merged(self._model, merged)
        tables.write(self._model, rows)
        self._logs = logs = dict(metrics)
        if self._validate:
            self._list.on_test_begin()
            found = self._validate()
            self._list.on_test_end(dict(found))
            logs.update({f"val_{name}": value for name, value in found.items()})
        # One by one, because the list would hand them a copy, and what they add would be lost.
        _calling.now = True
        try:
            for item in self._callbacks.items:
                item.on_epoch_end(epoch - 1, logs)
                self._keep_best_rows(item, rows)
            self._begin_epoch(epoch + 1)
        finally:
            _calling.now = False
        return {name: float(value) for name, value in logs.items() if _is_number(value)}

    def end(self) -> None:
        """This is when EarlyStopping puts the best weights back."""
        for item in self._callbacks.items:  # One by one, so that a later callback finds rows and weights agreeing.
            if item in self._best:
                tables.write(self._model, self._best[item][1])
            item.on_train_end(dict(self._logs))

    def _keep_best_rows(self, item: keras.callbacks.Callback, rows: Mapping[str, Contents]) -> None:
        best = item.best_weights if rows and isinstance(item, keras.callbacks.EarlyStopping) else None
        if best is not None and best is not self._best.get(item, [None])[0]:
            self._best[item] = best, rows

    def _begin_epoch(self, epoch: int) -> None:
        if epoch > self._epochs or self.stopped:
            return
        self._list.on_epoch_begin(epoch - 1)
        rate = self._rate()
        if self._callbacks.sets_rate or self.learning_rate is not None or rate != self._own_rate:
            if not 0 <= rate < 1e15:
                raise SettingError(f"A callback set the learning rate of epoch {epoch} to {rate}.")
            self.learning_rate = rate

    def _rate(self) -> float:
        return float(keras.ops.convert_to_numpy(self._model.optimizer.learning_rate))


def _recall_best(item: keras.callbacks.ModelCheckpoint, earlier: list[float]) -> None:
    """Or the first epoch after a resume would count as the best, and overwrite the file of one that was."""
    if not earlier:
        return
    if item.monitor_op is None:  # Newer versions of Keras decide between min and max at first use.
        item._set_monitor_op()
    for value in earlier:
        if item.best is None or math.isnan(item.best) or item.monitor_op(value, item.best):
            item.best = value


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) or (getattr(value, "shape", None) == () and hasattr(value, "__float__"))
