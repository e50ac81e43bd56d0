"""Calls Keras's callbacks on the driver, one by one, and keeps what they would forget in a resume."""

from __future__ import annotations

import contextlib
import math
import numbers
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from sparktrain.errors import SettingError
from sparktrain.framework.callbacks import Best, CallbackRunner, CallbackState, Validate
from sparktrain.model.callbacks.needs import KerasCallbacks
from sparktrain.model.callbacks.watch import ModelWatch
from sparktrain.model.keras_private import attributes_of, monitor_op_of
from sparktrain.model.optimizers import own_optimizers
from sparktrain.model.optimizers.schedules import base_rate, has_schedule
from sparktrain.model.saving import files
from sparktrain.model.vectors import tables
from sparktrain.settings import Schedule
from sparktrain.state.history import Logs, scalars
from sparktrain.state.snapshot import Snapshot

# These fail on a metric with several values, so they get its mean.
_NEED_NUMBERS = (
    keras.callbacks.EarlyStopping,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.ReduceLROnPlateau,
    keras.callbacks.RemoteMonitor,
    keras.callbacks.TensorBoard,
)
# The attributes in which Keras's callbacks count their patience. Their `on_train_begin` resets them.
_COUNTERS = {
    keras.callbacks.EarlyStopping: ("best", "wait", "best_epoch"),
    keras.callbacks.ReduceLROnPlateau: ("best", "wait", "cooldown_counter"),
}


class KerasCallbackRunner(CallbackRunner):
    def __init__(self, model: keras.Model, callbacks: KerasCallbacks, schedule: Schedule) -> None:
        self._model, self._callbacks, self._schedule = model, callbacks, schedule
        self._initial = schedule.initial_epoch  # Callbacks count from there.
        for item in callbacks.items:
            item.set_params(schedule.keras_params)
            item.set_model(model)
        self._own_rate = self.rate()
        self._logs: dict[str, Any] = {}
        self._stateful = _stateful(callbacks.items)
        self._best: dict[str, Best] = {}  # By the keys of `_stateful`.
        self._watch = ModelWatch(model) if callbacks.own else None
        self.stopped_by: str | None = None

    @property
    def stopped(self) -> bool:
        return bool(self._model.stop_training)

    def rate(self) -> float:
        return base_rate(own_optimizers.of(self._model)[0])

    def begin(self, done: int) -> None:
        self._model.stop_training = False
        for item in self._callbacks.items:
            with self._watching(item, done):
                item.on_train_begin({})

    def recall(self, state: CallbackState) -> None:
        self._logs = dict(state.history.get(state.epoch, {}))
        self._history = give_history(self._model, self._schedule, state.history)
        if state.learning_rate is not None and self._callbacks.may_steer and not has_schedule(self._model):
            own_optimizers.of(self._model)[0].learning_rate = state.learning_rate
        for key, item in self._stateful.items():
            if getattr(item, "restore_best_weights", False):
                if key not in state.best:  # A best value without its weights would pass other weights off as the best.
                    continue
                self._best[key], item.best_weights = state.best[key], state.best[key].weights
            attributes_of(item).update(state.counters.get(key, {}))
        for item in self._callbacks.items:
            if isinstance(item, keras.callbacks.ModelCheckpoint) and item.save_best_only:
                earlier = [scalars(logs)[item.monitor] for logs in state.history.values() if item.monitor in logs]
                _recall_best(item, earlier)

    def begin_epoch(self, done: int) -> None:
        for item in self._callbacks.items:
            with self._watching(item, done):
                item.on_epoch_begin(self._initial + done, {})

    def validate(self, epoch: int, validate: Validate) -> Logs:
        for item in self._callbacks.items:
            with self._watching(item, epoch):
                item.on_test_begin({})
        found = validate()
        for item in self._callbacks.items:
            with self._watching(item, epoch):
                item.on_test_end(scalars(found) if type(item) in _NEED_NUMBERS else dict(found))
        return found

    def end_epoch(self, epoch: int, logs: Logs) -> None:
        """A CallbackList would hand the callbacks a copy of `logs`, and what they add would be lost."""
        self._logs = logs
        for item in self._callbacks.items:
            with self._watching(item, epoch), files.saving_notes(self._model):
                _end_epoch(item, self._initial + epoch, logs)
                self.stopped_by = (self.stopped_by or type(item).__name__) if self.stopped else None
        self._history.on_epoch_end(self._initial + epoch - 1, _numbers(logs))

    def state_after(self, epoch: int, earlier: CallbackState, merged: Snapshot) -> CallbackState:
        for key, item in self._stateful.items():
            best = getattr(item, "best_weights", None)
            if best is not None and (key not in self._best or best is not self._best[key].weights):
                self._best[key] = Best(best, merged.tables)
        history = {**earlier.history, epoch: _numbers(self._logs)}
        counters = {key: _counters_of(item) for key, item in self._stateful.items()}
        return CallbackState(epoch, history, counters=counters, best=dict(self._best))

    def end(self) -> None:
        """EarlyStopping itself restores only the weights. A later callback must find the tables of the same epoch."""
        bests = {self._stateful[key]: best for key, best in self._best.items()}
        for item in self._callbacks.items:
            if item in bests:
                tables.write(self._model, bests[item].tables)
            item.on_train_end(dict(self._logs))

    def restore_best(self) -> None:
        for best in self._best.values():
            self._model.set_weights(best.weights)
            tables.write(self._model, best.tables)

    @contextlib.contextmanager
    def _watching(self, item: keras.callbacks.Callback, done: int) -> Iterator[None]:
        """Raises if the callback makes a change that cannot reach the workers, and they have an epoch left."""
        if not (self._watch and item in self._callbacks.own and done < self._schedule.epochs):
            yield
            return
        name = type(item).__name__
        with self._watch.during(name, traced=done > 0):
            yield
        if (rule := self._callbacks.rate_unused_under) and self.rate() != self._own_rate and not self.stopped:
            raise SettingError(f"{name} set the rate of the model's optimizer, which is not used under {rule}.")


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


def _stateful(callbacks: Iterable[keras.callbacks.Callback]) -> dict[str, keras.callbacks.Callback]:
    """The callbacks that count patience, by a key that holds in a later call with other callbacks around them."""
    found, seen = {}, Counter[str]()
    for item in callbacks:
        for kind in _COUNTERS:
            if isinstance(item, kind):
                name = f"{kind.__name__} {item.monitor}"
                found[f"{name} {seen[name]}"] = item
                seen[name] += 1
    return found


def _counters_of(item: keras.callbacks.Callback) -> dict[str, Any]:
    names = next(names for kind, names in _COUNTERS.items() if isinstance(item, kind))
    return {name: getattr(item, name) for name in names if hasattr(item, name)}


def _recall_best(item: keras.callbacks.ModelCheckpoint, earlier: list[float]) -> None:
    """Or the first epoch after a resume would count as the best, and overwrite the file of one that was."""
    if not earlier:
        return
    is_better = monitor_op_of(item)
    for value in earlier:
        if item.best is None or math.isnan(item.best) or is_better(value, item.best):
            item.best = value


def _end_epoch(item: keras.callbacks.Callback, epoch: int, logs: Logs) -> None:
    if type(item) not in _NEED_NUMBERS:
        item.on_epoch_end(epoch - 1, logs)
        return
    means = scalars({name: value for name, value in _numbers(logs).items() if np.ndim(value)})
    seen = logs | means
    item.on_epoch_end(epoch - 1, seen)
    logs.update({name: value for name, value in seen.items() if name not in means})


def _numbers(logs: Mapping[str, Any]) -> Logs:
    """A callback may log anything, and a checkpoint keeps numbers and arrays of them."""
    found: Logs = {}
    for name, value in logs.items():
        array = keras.ops.convert_to_numpy(value) if keras.ops.is_tensor(value) else value
        if isinstance(array, numbers.Real) or (getattr(array, "shape", None) == () and hasattr(array, "__float__")):
            found[name] = float(array)
        elif isinstance(array, np.ndarray) and array.size and array.dtype.kind in "iuf":
            found[name] = array.copy()
    return found
