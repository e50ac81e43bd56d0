"""Validation and callbacks: on the driver, once per epoch of the whole run, against the merged model."""

import functools
import math
import threading
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from sparktrain.driver.checkpointing import snapshots
from sparktrain.errors import SettingError
from sparktrain.framework.callbacks import Callbacks, CallbackState, Validate
from sparktrain.framework.handle import ModelHandle
from sparktrain.protocol.tensors import Tensors
from sparktrain.settings import Schedule
from sparktrain.state.history import Logs
from sparktrain.state.snapshot import Snapshot

_calling = threading.local()


def is_in_callback() -> bool:
    """Whether this thread is running a callback while the workers of its fit hold their task slots."""
    return getattr(_calling, "now", False)


class EpochHooks:
    def __init__(
        self,
        model: ModelHandle,
        callbacks: Callbacks,
        validate: Validate | None,
        schedule: Schedule,
        *,
        lockstep: bool,
        needs_slots: bool = False,
    ) -> None:
        self._model, self.callbacks, self._validate, self._epochs = model, callbacks, validate, schedule.epochs
        self._initial = schedule.initial_epoch  # Callbacks count from there.
        self.runner = model.callback_runner(callbacks, schedule)
        self._own_rate, self._layout, self._state = self.runner.rate(), model.layout(), CallbackState(0)
        # Only the user's own callbacks set weights before the end, so only they need a copy of those to compare with.
        self._watched = self._layout.weights if callbacks.own_names else ()
        self.lockstep, self.needs_slots = lockstep or needs_slots, needs_slots
        self.validated = -math.inf  # When validation last ended. Infinity while it runs.
        self.learning_rate: float | None = None  # For the workers, once a callback has a say in it.
        self.just_assigned: Tensors = {}  # The weights that callbacks set in `begin`, or in the latest `epoch`.
        self.ever_assigned: Tensors = {}  # All that they have set and that are not trainable, with the latest values.

    @property
    def stopped(self) -> bool:
        return self.runner.stopped

    @property
    def done(self) -> int:
        """The last epoch that the hooks have seen. A checkpoint may hold a later one, for which they are still due."""
        return self._state.epoch

    @property
    def history(self) -> Mapping[int, Mapping[str, Any]]:
        return self._state.history

    def skips_validation(self, number: int) -> bool:
        """In the epoch that callbacks know by this number, counting from 1."""
        return bool(self._validate) and number not in self.callbacks.validated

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
            rate = history.get(done, {}).get("learning_rate") if self.callbacks.sets_rate else None
            state = CallbackState(done, dict(history), rate)
        before = self._model.read(self._watched)
        self.runner.begin(state.epoch)
        if before and (saved or done):  # The run began earlier, so what it has trained since must stand.
            self._model.write({one.key: before[one.key] for one in self._layout.merged} | state.assigned)
            self.ever_assigned = dict(state.assigned)
        self.runner.recall(state)
        self._begin_epoch(state, before)

    def epoch(self, epoch: int, metrics: Mapping[str, Any], merged: Snapshot) -> Logs:
        """Returns the epoch's metrics, with those of validation and any that callbacks add."""
        snapshots.write(self._model, merged)
        before, logs = self._model.read(self._watched), dict(metrics)
        if self._validate and not self.skips_validation(self._initial + epoch):
            found = self.runner.validate(epoch, functools.partial(self._timed, self._validate))
            logs |= {f"val_{name}": value for name, value in found.items()}
        _calling.now = True
        try:
            self.runner.end_epoch(epoch, logs)
            self._begin_epoch(self._state_after(epoch, merged), before)
        except BaseException:
            # What earlier callbacks made of this epoch stands: its weights may be the best, and it may be the last.
            state = self._state_after(epoch, merged)
            if self.stopped:
                self._state = replace(state, assigned=self._state.assigned)
            raise
        finally:
            _calling.now = False
        return dict(self.history[epoch])

    def _timed(self, validate: Validate) -> Logs:
        self.validated = math.inf
        try:
            return validate()
        finally:
            self.validated = time.monotonic()

    def _state_after(self, epoch: int, merged: Snapshot) -> CallbackState:
        state = self.runner.state_after(epoch, self._state, merged)
        return replace(state, learning_rate=self.runner.rate() if self._rate_is_set() else None)

    def _begin_epoch(self, state: CallbackState, before: Tensors) -> None:
        """Begin the epoch after `state`'s. `before` has the weights as they were before the callbacks got at them."""
        untrained = [one for one in self._watched if one.role != "trainable"]
        at_end = self._model.read(untrained)  # A resumed fit begins this epoch again, from these.
        if self._goes_on(state.epoch):
            self.runner.begin_epoch(state.epoch)
            if self._rate_is_set():
                rate = self.runner.rate()
                if not 0 <= rate < 1e15:
                    number = self._initial + state.epoch + 1
                    raise SettingError(f"A callback set the learning rate of epoch {number} to {rate}.")
                self.learning_rate = rate
        now = self._model.read(self._watched)
        self.just_assigned = {key: value for key, value in now.items() if value.tobytes() != before[key].tobytes()}
        if self.just_assigned and (bad := self._layout.first_non_finite(now)):
            raise SettingError(f"{self.callbacks.own_names} set {bad.path} to NaN or infinity.")
        keys = (self.ever_assigned.keys() | self.just_assigned.keys()) & at_end.keys()
        self.ever_assigned = {key: now[key] for key in keys}
        self._state = replace(state, assigned={key: at_end[key] for key in keys})

    def _goes_on(self, done: int) -> bool:
        return done < self._epochs and not self.stopped

    def _rate_is_set(self) -> bool:
        return self.callbacks.sets_rate or self.learning_rate is not None or self.runner.rate() != self._own_rate
