"""Validation and callbacks: on the driver, once per epoch of the whole run, against the merged model."""

from __future__ import annotations

import contextlib
import functools
import math
import numbers
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from sparktrain.data.feeding import Feeder
from sparktrain.driver import snapshots
from sparktrain.driver.callback_state import Best, CallbackState, counters_of, stateful
from sparktrain.driver.callbacks import NEED_NUMBERS, Callbacks
from sparktrain.driver.model_watch import ModelWatch
from sparktrain.errors import SettingError
from sparktrain.model import batches, files, own_optimizers, weights
from sparktrain.model.keras_private import attributes_of, monitor_op_of
from sparktrain.model.schedules import base_rate, has_schedule
from sparktrain.model.scoring import Scorer
from sparktrain.protocol.tensors import Tensors
from sparktrain.settings import Schedule
from sparktrain.state.history import Logs, scalars
from sparktrain.state.snapshot import Snapshot

Validate = Callable[[], Logs]  # The model's metrics on the validation rows.


def validator(
    model: keras.Model, feeder: Feeder, batch_size: int, pieces: Callable[[], Iterable[np.ndarray]]
) -> Validate:
    scorer = Scorer(model, feeder, batch_size)
    # If this fails, it should not wait for the end of the first epoch.
    with batches.states_restored(model):
        wanted, first = feeder.signature.batch_size or 2, []
        for piece in pieces():
            first.append(piece[:wanted])
            if sum(map(len, first)) >= wanted:
                break
        scorer.whole_result(lambda: [np.concatenate(first, dtype=first[0].dtype)[:wanted]])
    return functools.partial(scorer.whole_result, pieces)


_calling = threading.local()


def is_in_callback() -> bool:
    """Whether this thread is running a callback while the workers of its fit hold their task slots."""
    return getattr(_calling, "now", False)


class EpochHooks:
    def __init__(
        self,
        model: keras.Model,
        callbacks: Callbacks,
        validate: Validate | None,
        schedule: Schedule,
        *,
        lockstep: bool,
        needs_slots: bool = False,
    ) -> None:
        self._model, self._callbacks, self._validate, self._epochs = model, callbacks, validate, schedule.epochs
        self._initial = schedule.initial_epoch  # Callbacks count from there.
        self._list = keras.callbacks.CallbackList(list(callbacks.items), model=model, **schedule.keras_params)
        self._own_rate = self._rate()
        self._logs: dict[str, Any] = {}
        self._stateful = stateful(callbacks.items)
        self._best: dict[str, Best] = {}  # By the keys of `_stateful`.
        self._state = CallbackState(0)
        self._history = keras.callbacks.History()  # Callbacks read it as `model.history`.
        self._layout = weights.layout_of(model)
        self._watch = ModelWatch(model) if callbacks.own else None
        self.lockstep, self.needs_slots = lockstep or needs_slots, needs_slots
        self.validated = -math.inf  # When validation last ended. Infinity while it runs.
        self.stopped_by: str | None = None
        self.learning_rate: float | None = None  # For the workers, once a callback has a say in it.
        self.just_assigned: Tensors = {}  # The weights that callbacks set in `begin`, or in the latest `epoch`.
        self.ever_assigned: Tensors = {}  # All that they have set and that are not trainable, with the latest values.

    @property
    def stopped(self) -> bool:
        return bool(self._model.stop_training)

    @property
    def done(self) -> int:
        """The last epoch that the hooks have seen. A checkpoint may hold a later one, for which they are still due."""
        return self._state.epoch

    @property
    def history(self) -> Mapping[int, Mapping[str, Any]]:
        return self._state.history

    def skips_validation(self, number: int) -> bool:
        """In the epoch that callbacks know by this number, counting from 1."""
        return bool(self._validate) and number not in self._callbacks.validated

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
        self._model.stop_training = False
        self._logs = dict(state.history.get(state.epoch, {}))
        before = self._read_weights()
        for item in self._callbacks.items:
            with self._watching(item, state.epoch):
                item.on_train_begin({})
        if saved or done:  # The run began earlier, so what it has trained since must stand.
            weights.write(self._model, {one.key: before[one.key] for one in self._layout.merged if before})
        self._recall(state)
        self._begin_epoch(state, before)

    def epoch(self, epoch: int, metrics: Mapping[str, Any], merged: Snapshot, *, waited_for: bool = True) -> Logs:
        """Returns the epoch's metrics, with those of validation and any that callbacks add.

        Unless all workers have `waited_for` these hooks, it is too late for a callback to change the next epoch.
        """
        snapshots.write(self._model, merged)
        before, rate = self._read_weights(), self._rate()
        self._logs = logs = dict(metrics)
        if self._validate and not self.skips_validation(self._initial + epoch):
            for item in self._callbacks.items:
                with self._watching(item, epoch):
                    item.on_test_begin({})
            self.validated = math.inf
            try:
                found = self._validate()
            finally:
                self.validated = time.monotonic()
            for item in self._callbacks.items:
                with self._watching(item, epoch):
                    item.on_test_end(scalars(found) if type(item) in NEED_NUMBERS else dict(found))
            logs.update({f"val_{name}": value for name, value in found.items()})
        # One by one, because the list would hand them a copy, and what they add would be lost.
        _calling.now = True
        try:
            for item in self._callbacks.items:
                with self._watching(item, epoch), files.saving_notes(self._model):
                    _end_epoch(item, self._initial + epoch, logs)
                self.stopped_by = (self.stopped_by or type(item).__name__) if self.stopped else None
            reported = _numbers(logs)
            self._history.on_epoch_end(self._initial + epoch - 1, reported)
            self._begin_epoch(self._state_after(epoch, reported, merged), before)
        except BaseException:
            # What earlier callbacks made of this epoch stands: its weights may be the best, and it may be the last.
            state = self._state_after(epoch, _numbers(logs), merged)
            if self.stopped:
                self._state = replace(state, assigned=self._state.assigned)
            raise
        finally:
            _calling.now = False
        if not waited_for and self._goes_on(epoch) and (self.just_assigned or self._rate() != rate):
            what = self._layout.by_key[min(self.just_assigned)].path if self.just_assigned else "the learning rate"
            raise SettingError(
                f"{self._suspects()} set {what}, which needs all workers to run at once, and the cluster has too few "
                "task slots.\nLower num_workers, or add executors."
            )
        return reported

    def end(self) -> None:
        """This is when EarlyStopping puts the best weights back."""
        bests = {self._stateful[key]: best for key, best in self._best.items()}
        for item in self._callbacks.items:  # One by one, so that a later callback finds the model as of one epoch.
            if item in bests:
                bests[item].restore(self._model, weights=False)
            item.on_train_end(dict(self._logs))

    @property
    def keeps_best(self) -> bool:
        return any(getattr(item, "restore_best_weights", False) for item in self._stateful.values())

    def restore_best(self) -> None:
        """What `end` does to the weights, for a fit that an error keeps from getting there."""
        for best in self._best.values():
            best.restore(self._model)

    def _state_after(self, epoch: int, logs: Logs, merged: Snapshot) -> CallbackState:
        for key, item in self._stateful.items():
            best = getattr(item, "best_weights", None)
            if best is not None and (key not in self._best or best is not self._best[key].weights):
                self._best[key] = Best.of(best, merged)
        return CallbackState(
            epoch,
            {**self._state.history, epoch: logs},
            self._rate() if self._rate_is_set() else None,
            {key: counters_of(item) for key, item in self._stateful.items()},
            dict(self._best),
        )

    def _recall(self, state: CallbackState) -> None:
        self._history.set_model(self._model)
        self._history.on_train_begin()
        self._model.history = self._history
        for epoch, logs in sorted(state.history.items()):
            self._history.on_epoch_end(self._initial + epoch - 1, dict(logs))
        if self._watch:
            weights.write(self._model, state.assigned)
            self.ever_assigned = dict(state.assigned)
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
                _recall_best(
                    item, [scalars(logs)[item.monitor] for logs in state.history.values() if item.monitor in logs]
                )

    def _begin_epoch(self, state: CallbackState, before: Tensors) -> None:
        """The one after `state`'s. `before` has the weights as they were before the callbacks got at them."""
        untrained = [one for one in self._layout.weights if one.role != "trainable" and self._watch]
        at_end = weights.read(self._model, untrained)  # A resumed fit begins this epoch again, from these.
        if self._goes_on(state.epoch):
            for item in self._callbacks.items:
                with self._watching(item, state.epoch):
                    item.on_epoch_begin(self._initial + state.epoch, {})
            if self._rate_is_set():
                rate = self._rate()
                if not 0 <= rate < 1e15:
                    number = self._initial + state.epoch + 1
                    raise SettingError(f"A callback set the learning rate of epoch {number} to {rate}.")
                self.learning_rate = rate
        now = self._read_weights()
        self.just_assigned = {key: value for key, value in now.items() if value.tobytes() != before[key].tobytes()}
        if self.just_assigned and (bad := self._layout.first_non_finite(now)):
            raise SettingError(f"{self._suspects()} set {bad.path} to NaN or infinity.")
        keys = (self.ever_assigned.keys() | self.just_assigned.keys()) & at_end.keys()
        self.ever_assigned = {key: now[key] for key in keys}
        self._state = replace(state, assigned={key: at_end[key] for key in keys})

    def _goes_on(self, done: int) -> bool:
        return done < self._epochs and not self.stopped

    def _read_weights(self) -> Tensors:
        """Keras's own callbacks leave them alone until the end, and so need no copy."""
        return weights.read(self._model, self._layout.weights) if self._watch else {}

    @contextlib.contextmanager
    def _watching(self, item: keras.callbacks.Callback, done: int) -> Iterator[None]:
        """A change does no harm once the run is over, as when the callback itself has stopped it."""
        name, is_over = type(item).__name__, lambda: not self._goes_on(done)
        if not (self._watch and item in self._callbacks.own):
            yield
            return
        with self._watch.during(name, traced=done > 0, unless=is_over):
            yield
        if (rule := self._callbacks.rate_unused_under) and self._rate() != self._own_rate and not is_over():
            raise SettingError(f"{name} set the rate of the model's optimizer, which is not used under {rule}.")

    def _suspects(self) -> str:
        return " or ".join(dict.fromkeys(type(item).__name__ for item in self._callbacks.own))

    def _rate_is_set(self) -> bool:
        return self._callbacks.sets_rate or self.learning_rate is not None or self._rate() != self._own_rate

    def _rate(self) -> float:
        return base_rate(own_optimizers.of(self._model)[0])


def _recall_best(item: keras.callbacks.ModelCheckpoint, earlier: list[float]) -> None:
    """Or the first epoch after a resume would count as the best, and overwrite the file of one that was."""
    if not earlier:
        return
    is_better = monitor_op_of(item)
    for value in earlier:
        if item.best is None or math.isnan(item.best) or is_better(value, item.best):
            item.best = value


def _end_epoch(item: keras.callbacks.Callback, epoch: int, logs: Logs) -> None:
    if type(item) not in NEED_NUMBERS:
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
