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
from sparktrain.run.callback_state import Best, CallbackState, counters_of, stateful
from sparktrain.run.callbacks import Callbacks, has_schedule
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
        self._stateful = stateful(callbacks.items)
        self._best: dict[str, Best] = {}  # By the keys of `_stateful`.
        self._state = CallbackState(0)
        self.lockstep = lockstep
        self.stopped_by: str | None = None
        self.learning_rate: float | None = None  # For the workers, once a callback has a say in it.

    @property
    def stopped(self) -> bool:
        return bool(self._model.stop_training)

    @property
    def done(self) -> int:
        """The last epoch that was reviewed. A checkpoint may hold a later one, whose review is then still due."""
        return self._state.epoch

    @property
    def history(self) -> Mapping[int, Mapping[str, Any]]:
        return self._state.history

    def saved_state(self) -> Tensors:
        """For a checkpoint, and from there for `begin`. Any thread may call this at any time."""
        return self._state.to_tensors()

    def begin(
        self, history: Mapping[int, Mapping[str, Any]], done: int, saved: Mapping[str, np.ndarray] | None = None
    ) -> None:
        """`history` holds the `done` epochs of the checkpoint that this fit resumes from, and `saved` its state."""
        if saved:
            state = CallbackState.from_tensors(saved)
        else:
            rate = history.get(done, {}).get("learning_rate") if self._callbacks.sets_rate else None
            state = CallbackState(done, dict(history), rate)
        self._state, self._model.stop_training = state, False
        self._logs = dict(state.history.get(state.epoch, {}))
        self._list.on_train_begin()
        self._recall(state)
        self._begin_epoch(state.epoch + 1)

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
                self.stopped_by = (self.stopped_by or type(item).__name__) if self.stopped else None
            reported = {name: float(value) for name, value in logs.items() if _is_number(value)}
            self._remember(epoch, reported, rows)
            self._begin_epoch(epoch + 1)
        finally:
            _calling.now = False
        return reported

    def end(self) -> None:
        """This is when EarlyStopping puts the best weights back."""
        rows = {self._stateful[key]: best.rows for key, best in self._best.items()}
        for item in self._callbacks.items:  # One by one, so that a later callback finds rows and weights agreeing.
            tables.write(self._model, rows.get(item, {}))
            item.on_train_end(dict(self._logs))

    def restore_best(self) -> None:
        """What `end` does to the weights, for a fit that an error keeps from getting there."""
        for best in self._best.values():
            self._model.set_weights(best.weights)
            tables.write(self._model, best.rows)

    def _remember(self, epoch: int, logs: Mapping[str, Any], rows: Mapping[str, Contents]) -> None:
        """Before the next epoch begins, since a resumed fit begins that one again."""
        for key, item in self._stateful.items():
            best = getattr(item, "best_weights", None)
            if best is not None and (key not in self._best or best is not self._best[key].weights):
                self._best[key] = Best(best, rows)
        self._state = CallbackState(
            epoch,
            {**self._state.history, epoch: logs},
            self._rate() if self._rate_is_set() else None,
            {key: counters_of(item) for key, item in self._stateful.items()},
            dict(self._best),
        )

    def _recall(self, state: CallbackState) -> None:
        if state.learning_rate is not None and self._callbacks.may_steer and not has_schedule(self._model):
            self._model.optimizer.learning_rate = state.learning_rate
        for key, item in self._stateful.items():
            if getattr(item, "restore_best_weights", False):
                if key not in state.best:  # A best value without its weights would pass other weights off as the best.
                    continue
                self._best[key], item.best_weights = state.best[key], state.best[key].weights
            vars(item).update(state.counters.get(key, {}))
        for item in self._callbacks.items:
            if isinstance(item, keras.callbacks.ModelCheckpoint) and item.save_best_only:
                _recall_best(item, [logs[item.monitor] for logs in state.history.values() if item.monitor in logs])

    def _begin_epoch(self, epoch: int) -> None:
        if epoch > self._epochs or self.stopped:
            return
        self._list.on_epoch_begin(epoch - 1)
        if self._rate_is_set():
            rate = self._rate()
            if not 0 <= rate < 1e15:
                raise SettingError(f"A callback set the learning rate of epoch {epoch} to {rate}.")
            self.learning_rate = rate

    def _rate_is_set(self) -> bool:
        return self._callbacks.sets_rate or self.learning_rate is not None or self._rate() != self._own_rate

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
