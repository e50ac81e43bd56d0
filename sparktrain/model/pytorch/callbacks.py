"""Callbacks of a `TorchModel`: any object with hooks of Keras's names, and an `EarlyStopping` that needs no Keras."""

import contextlib
import math
import warnings
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from sparktrain import checks
from sparktrain.advice import marked
from sparktrain.errors import SettingError
from sparktrain.framework.callbacks import CallbackRunner, Callbacks
from sparktrain.model.pytorch.model import TorchModel
from sparktrain.state.history import Logs, scalars

_OF_KERAS = {"Callback", "CSVLogger", "LambdaCallback", "TerminateOnNaN"}  # The others need a Keras model.
_HOOKS = ("on_train_begin", "on_epoch_begin", "on_epoch_end", "on_train_end")
_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")


class EarlyStopping:
    """Stops the fit of a `TorchModel` once `monitor` has not improved by `min_delta` for `patience` epochs.

    Args:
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
        if self.monitor not in logs:  # As Keras's does. A later epoch may have it, from validation or a callback.
            warnings.warn(f"EarlyStopping monitors {self.monitor}, and the logs have {', '.join(logs)}.", stacklevel=1)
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
        own = [one for one in items if type(one) is not EarlyStopping]
        for item in items:
            _check(item)
            if not own and item.monitor not in known:
                raise checks.refuse("monitor", item.monitor, f"one of {', '.join(sorted(known))}")
        self.items, self.validated, self.may_steer = items, validated, bool(items)
        self.own_names = " or ".join(dict.fromkeys(type(one).__name__ for one in own))
        self.keeps_best = any(isinstance(one, EarlyStopping) and one.restore_best_weights for one in items)

    def paths(self) -> list[tuple[str, str]]:
        return [("CSVLogger", str(one.filename)) for one in self.items if "CSVLogger" in _keras_classes(one)]


def _check(item: Any) -> None:
    name = type(item).__name__
    if isinstance(item, type) or not any(hasattr(item, hook) for hook in _HOOKS):
        raise checks.refuse("Each of callbacks", item, "an object with a hook such as on_epoch_end(epoch, logs)")
    if _keras_classes(item) - _OF_KERAS:
        raise SettingError(
            f"Keras's {name} needs a Keras model. ",
            *marked("For a TorchModel, use sparktrain.EarlyStopping, its own scheduler, or `checkpoint_dir`."),
        )
    for hook in _BATCH_HOOKS:
        if hasattr(item, hook) and not (getattr(item, hook).__module__ or "").startswith("keras."):
            raise SettingError(f"{name}.{hook} would never be called: callbacks run on the driver, once per epoch.")


def _keras_classes(item: Any) -> set[str]:
    return {kind.__name__ for kind in type(item).__mro__ if kind.__module__.startswith("keras.")}


class TorchCallbackRunner(CallbackRunner):
    counters: ClassVar = {EarlyStopping: ("best", "wait", "best_epoch")}

    @contextlib.contextmanager
    def _watching(self, item: Any, done: int) -> Iterator[None]:
        before = [one.requires_grad for one in self._model.module.parameters()]
        yield
        if before != [one.requires_grad for one in self._model.module.parameters()] and not self.stopped:
            raise SettingError(
                f"{type(item).__name__} changed requires_grad, and that cannot reach the workers.\n"
                "Call fit once for each stage."
            )
