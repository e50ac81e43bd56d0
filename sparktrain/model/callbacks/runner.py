"""What a `CallbackRunner` does for Keras's callbacks: the learning rate, `model.history`, tables and saved files."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import keras
import numpy as np

from sparktrain.errors import SettingError
from sparktrain.framework.callbacks import Best, CallbackRunner, CallbackState
from sparktrain.model.callbacks.needs import KerasCallbacks
from sparktrain.model.callbacks.watch import ModelWatch
from sparktrain.model.keras_private import monitor_op_of
from sparktrain.model.optimizers import own_optimizers
from sparktrain.model.optimizers.schedules import base_rate, has_schedule
from sparktrain.model.saving import files
from sparktrain.model.vectors import tables
from sparktrain.settings import Schedule
from sparktrain.state.history import Logs, scalars

# These fail on a metric with several values, so they get its mean.
_NEED_NUMBERS = (
    keras.callbacks.EarlyStopping,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.ReduceLROnPlateau,
    keras.callbacks.RemoteMonitor,
    keras.callbacks.TensorBoard,
)


class KerasCallbackRunner(CallbackRunner):
    counters: ClassVar = {
        keras.callbacks.EarlyStopping: ("best", "wait", "best_epoch"),
        keras.callbacks.ReduceLROnPlateau: ("best", "wait", "cooldown_counter"),
    }

    def __init__(self, model: keras.Model, callbacks: KerasCallbacks, schedule: Schedule) -> None:
        super().__init__(model, callbacks, schedule)
        self._callbacks, self._own_rate = callbacks, self.rate()
        self._watch = ModelWatch(model) if callbacks.own else None

    def rate(self) -> float:
        return base_rate(own_optimizers.of(self._model)[0])

    def recall(self, state: CallbackState) -> None:
        super().recall(state)
        self._history = give_history(self._model, self._schedule, state.history)
        if state.learning_rate is not None and self._callbacks.may_steer and not has_schedule(self._model):
            own_optimizers.of(self._model)[0].learning_rate = state.learning_rate
        for item in self._items:
            if isinstance(item, keras.callbacks.ModelCheckpoint) and item.save_best_only:
                earlier = [scalars(logs)[item.monitor] for logs in state.history.values() if item.monitor in logs]
                _recall_best(item, earlier)

    def end_epoch(self, epoch: int, logs: Logs) -> None:
        super().end_epoch(epoch, logs)
        self._history.on_epoch_end(self._schedule.initial_epoch + epoch - 1, self._numbers(logs))

    def _call_one(self, item: keras.callbacks.Callback, hook: str, logs: Logs, *epoch: int) -> None:
        """A CallbackList would hand the callback a copy of `logs`, and what it adds would be lost."""
        with files.saving_notes(self._model) if hook == "on_epoch_end" else contextlib.nullcontext():
            if type(item) not in _NEED_NUMBERS:
                getattr(item, hook)(*epoch, logs)
                return
            means = scalars({name: value for name, value in self._numbers(logs).items() if np.ndim(value)})
            getattr(item, hook)(*epoch, seen := logs | means)
            logs.update({name: value for name, value in seen.items() if name not in means})

    @contextlib.contextmanager
    def _watching(self, item: keras.callbacks.Callback, done: int) -> Iterator[None]:
        if not (self._watch and item in self._callbacks.own):
            yield
            return
        name = type(item).__name__
        with self._watch.during(name, traced=done > 0):
            yield
        if (rule := self._callbacks.rate_unused_under) and self.rate() != self._own_rate and not self.stopped:
            raise SettingError(f"{name} set the rate of the model's optimizer, which is not used under {rule}.")

    def _restore_tables(self, best: Best) -> None:
        tables.write(self._model, best.tables)

    def _numbers(self, logs: Mapping[str, Any]) -> Logs:
        tensors = {name: keras.ops.convert_to_numpy(one) for name, one in logs.items() if keras.ops.is_tensor(one)}
        return super()._numbers({**logs, **tensors})


def give_history(
    model: keras.Model, schedule: Schedule, epochs: Mapping[int, Mapping[str, Any]]
) -> keras.callbacks.History:
    """Set `model.history`, where callbacks and users read it."""
    history = keras.callbacks.History()
    history.set_model(model)
    history.set_params(schedule.keras_params)
    history.on_train_begin()
    for epoch, logs in sorted(epochs.items()):
        history.on_epoch_end(schedule.initial_epoch + epoch - 1, dict(logs))
    model.history = history
    return history


def _recall_best(item: keras.callbacks.ModelCheckpoint, earlier: list[float]) -> None:
    """Or the first epoch after a resume would count as the best, and overwrite the file of one that was."""
    if not earlier:
        return
    is_better = monitor_op_of(item)
    for value in earlier:
        if item.best is None or math.isnan(item.best) or is_better(value, item.best):
            item.best = value
