"""Callbacks of a `TorchModel`: any object with hooks of Keras's names, and an `EarlyStopping` that needs no Keras."""

from __future__ import annotations

import math
import numbers
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sparktrain import checks
from sparktrain.advice import marked
from sparktrain.errors import SettingError
from sparktrain.framework.callbacks import Best, CallbackRunner, Callbacks, CallbackState, Validate
from sparktrain.model.pytorch.model import TorchModel
from sparktrain.settings import Schedule
from sparktrain.state.history import Logs, scalars
from sparktrain.state.snapshot import Snapshot

_OF_KERAS = ("EarlyStopping", "CSVLogger", "LambdaCallback", "TerminateOnNaN")  # The others need a Keras model.
_HOOKS = ("on_train_begin", "on_epoch_begin", "on_epoch_end", "on_train_end")
_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
_COUNTERS = ("best", "wait", "best_epoch")


class EarlyStopping:
    """Stops the fit of a `TorchModel` once `monitor` has not improved by `min_delta` for `patience` epochs.

    mode: "min" or "max", whichever is better.
    restore_best_weights: end with the weights of the best epoch.
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        *,
        patience: int = 0,
        min_delta: float = 0.0,
        mode: str | None = None,
        restore_best_weights: bool = False,
    ) -> None:
        mode = checks.one_of("mode", mode or ("min" if monitor.endswith("loss") else None), ["min", "max"])
        self.monitor, self.patience, self.min_delta = monitor, checks.whole("patience", patience, 0), abs(min_delta)
        self._sign, self.restore_best_weights = 1 if mode == "min" else -1, restore_best_weights

    def set_model(self, model: TorchModel) -> None:
        self.model = model

    def on_train_begin(self, logs: Logs) -> None:
        self.best, self.wait, self.best_epoch = self._sign * math.inf, 0, 0
        self.best_weights: list[np.ndarray] | None = None

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if self.monitor not in logs:  # As in an epoch with no validation.
            return
        self.wait += 1
        if self._sign * (self.best - (value := scalars(logs)[self.monitor])) > self.min_delta:
            self.best, self.wait, self.best_epoch = value, 0, epoch
            self.best_weights = self.model.get_weights() if self.restore_best_weights else None
        self.model.stop_training |= self.wait >= max(self.patience, 1)

    def on_train_end(self, logs: Logs) -> None:
        if self.best_weights is not None:
            self.model.set_weights(self.best_weights)


@dataclass
class History:
    """What a fit returns: each metric's value in each of the epochs, which count from 0."""

    params: dict[str, Any]
    epoch: list[int]
    history: dict[str, list[Any]] = field(default_factory=dict)


class TorchCallbacks(Callbacks):
    sets_rate = saves_model = False

    def __init__(self, model: TorchModel, items: Sequence[Any], validated: Container[int]) -> None:
        known = {prefix + name for prefix in ("", "val_") for name in ("loss", *model.metrics)}
        own = [one for one in items if type(one).__name__ != "EarlyStopping"]
        for item in items:
            _check(item)
            if not own and item.monitor not in known:
                raise checks.refuse("monitor", item.monitor, f"one of {', '.join(sorted(known))}")
        self.items, self.validated, self.may_steer = items, validated, bool(items)
        self.own_names = " or ".join(dict.fromkeys(type(one).__name__ for one in own))
        self.keeps_best = any(getattr(one, "restore_best_weights", False) for one in items)

    def paths(self) -> list[tuple[str, str]]:
        return [("CSVLogger", str(one.filename)) for one in self.items if type(one).__name__ == "CSVLogger"]


def _check(item: Any) -> None:
    name = type(item).__name__
    if isinstance(item, type) or not any(hasattr(item, hook) for hook in _HOOKS):
        raise checks.refuse("Each of callbacks", item, "an object with a hook such as on_epoch_end(epoch, logs)")
    if type(item).__module__.startswith("keras.") and name not in _OF_KERAS:
        raise SettingError(
            f"{name} needs a Keras model. ", *marked("A TorchModel has its scheduler, and `checkpoint_dir`.")
        )
    for hook in _BATCH_HOOKS:
        if hasattr(item, hook) and not (getattr(item, hook).__module__ or "").startswith("keras."):
            raise SettingError(f"{name}.{hook} would never be called: callbacks run on the driver, once per epoch.")


class TorchCallbackRunner(CallbackRunner):
    def __init__(self, model: TorchModel, callbacks: Callbacks, schedule: Schedule) -> None:
        self._model, self._items, self._initial = model, callbacks.items, schedule.initial_epoch
        stopping = [one for one in self._items if hasattr(one, "restore_best_weights")]
        self._stopping = {f"EarlyStopping {one.monitor} {number}": one for number, one in enumerate(stopping)}
        self._logs: Logs = {}
        self.stopped_by: str | None = None
        self._call("set_params", schedule.keras_params)
        self._call("set_model", model)

    @property
    def stopped(self) -> bool:
        return self._model.stop_training

    def rate(self) -> float:
        return 0.0  # No callback can change it.

    def begin(self, done: int) -> None:
        self._model.stop_training, self.stopped_by = False, None
        self._call("on_train_begin", {})

    def recall(self, state: CallbackState) -> None:
        self._logs = dict(state.history.get(state.epoch, {}))
        for key, item in self._stopping.items():
            if key in state.best or not item.restore_best_weights:  # A best value is of no use without its weights.
                vars(item).update(state.counters.get(key, {}))
                item.best_weights = state.best[key].weights if key in state.best else None

    def begin_epoch(self, done: int) -> None:
        self._call("on_epoch_begin", self._initial + done, {})

    def validate(self, epoch: int, validate: Validate) -> Logs:
        return validate()

    def end_epoch(self, epoch: int, logs: Logs) -> None:
        self._logs = logs
        self._call("on_epoch_end", self._initial + epoch - 1, logs)

    def state_after(self, epoch: int, earlier: CallbackState, merged: Snapshot) -> CallbackState:
        logs = {name: one for name, one in self._logs.items() if isinstance(one, numbers.Real | np.ndarray)}
        counters = {key: {name: getattr(one, name) for name in _COUNTERS} for key, one in self._stopping.items()}
        return CallbackState(epoch, {**earlier.history, epoch: logs}, counters=counters, best=self._best())

    def end(self) -> None:
        self._call("on_train_end", dict(self._logs))

    def restore_best(self) -> None:
        for best in self._best().values():
            self._model.set_weights(best.weights)

    def _best(self) -> Mapping[str, Best]:
        return {key: Best(one.best_weights, {}) for key, one in self._stopping.items() if one.best_weights is not None}

    def _call(self, hook: str, *arguments: Any) -> None:
        for item in self._items:
            if hasattr(item, hook):
                getattr(item, hook)(*arguments)
            self.stopped_by = (self.stopped_by or type(item).__name__) if self.stopped else None
