"""What each Keras callback needs from a run, and which ones cannot work in it."""

from __future__ import annotations

import sys
from collections.abc import Container, Sequence
from typing import Any

import keras
from keras import callbacks as stock

from sparktrain import checks, settings
from sparktrain.advice import marked
from sparktrain.errors import SettingError
from sparktrain.framework.callbacks import Callbacks
from sparktrain.model.callbacks import batch_hooks
from sparktrain.model.feeding import batches
from sparktrain.model.keras_private import rate_of
from sparktrain.model.variables import averages
from sparktrain.settings import Training
from sparktrain.storage import locate

_RATES = (stock.LearningRateScheduler, stock.ReduceLROnPlateau)
_STEERING = (stock.EarlyStopping, *_RATES)
_WATCHING = (
    stock.CSVLogger,
    stock.History,
    stock.ModelCheckpoint,
    stock.RemoteMonitor,
    stock.TensorBoard,
    stock.TerminateOnNaN,
)
_SAVING = (stock.ModelCheckpoint, getattr(stock, "OrbaxCheckpoint", stock.ModelCheckpoint))  # Not in older Keras.
_WRITING = (*_SAVING, stock.CSVLogger, stock.TensorBoard)
_PATHS = ("filepath", "filename", "log_dir", "directory")  # The attributes in which those keep their paths.


class _SharedPath(str):
    """A path that was given as a file: URI, which Keras cannot write to. It is taken for a shared mount."""


class KerasCallbacks(Callbacks):
    def __init__(
        self,
        items: Sequence[stock.Callback] = (),
        rate_unused_under: str | None = None,
        validated: Container[int] = range(sys.maxsize),
    ) -> None:
        """`rate_unused_under` names the server's optimizer, if that takes the place of the model's."""
        self.items, self.rate_unused_under, self.validated = items, rate_unused_under, validated
        self.own = [item for item in items if type(item) not in (*_STEERING, *_WATCHING)]  # Subclasses too.
        self.own_names = " or ".join(dict.fromkeys(type(item).__name__ for item in self.own))
        self.may_steer = any(type(item) not in _WATCHING for item in items)
        self.sets_rate = any(isinstance(item, _RATES) for item in items)
        self.saves_model = any(isinstance(item, _SAVING) for item in items)
        self.keeps_best = any(isinstance(item, stock.EarlyStopping) and item.restore_best_weights for item in items)

    @classmethod
    def checked(cls, given: Any, model: keras.Model, training: Training, validation_freq: Any = 1) -> KerasCallbacks:
        items = keras.tree.flatten(given.callbacks if isinstance(given, stock.CallbackList) else given or [])
        for item in items:
            _check(item, model, training)
            for key, path in _paths_of(item).items():
                if path.lower().startswith("file:"):
                    setattr(item, key, _SharedPath(locate(path)))
        rule = type(training.optimizer).__name__ if training.gradients else None
        kept = [item for item in items if type(item) is not stock.ProgbarLogger]
        return cls(kept, rule, settings.validation_freq(validation_freq))

    def paths(self) -> list[tuple[str, str]]:
        return [(type(item).__name__, path) for item in self.items for path in _paths_of(item).values()]


def _paths_of(item: stock.Callback) -> dict[str, str]:
    paths = {key: getattr(item, key, None) for key in _PATHS} if isinstance(item, _WRITING) else {}
    return {key: str(path) for key, path in paths.items() if path and not isinstance(path, _SharedPath)}


def stopping_early(patience: int) -> stock.Callback:
    return stock.EarlyStopping("val_loss", patience=patience, restore_best_weights=True)


def _check(item: Any, model: keras.Model, training: Training) -> None:
    if not isinstance(item, stock.Callback):
        raise checks.refuse("Each of callbacks", item, "an instance of keras.callbacks.Callback")
    name = type(item).__name__
    if isinstance(item, stock.BackupAndRestore):
        raise SettingError(
            f"{name} cannot work here. ",
            *marked("Checkpoints keep the whole run's state: pass `checkpoint_dir`, or for a Node its save_dir."),
        )
    if isinstance(item, stock.SwapEMAWeights) and not averages.are_kept(model):
        raise SettingError(f"{name} needs an optimizer with use_ema=True.")
    if isinstance(item, _SAVING) and item.save_freq != "epoch":
        raise SettingError(f'Callbacks run once per epoch, so {name} needs save_freq="epoch".')
    if isinstance(item, _RATES) and training.gradients:
        optimizer = type(training.optimizer).__name__
        raise SettingError(f"{name} sets the rate of the model's optimizer, which is not used under {optimizer}.")
    if isinstance(item, _RATES) and model.optimizer and callable(rate_of(model.optimizer)):
        raise SettingError(f"{name} cannot set the rate of an optimizer that has a schedule. Use one or the other.")
    is_own = isinstance(item, stock.LambdaCallback) or not type(item).__module__.startswith("keras.")
    if is_own and (layer := batches.stateful_layer(model)):  # The usual callback of such a model resets its state.
        raise SettingError(
            f"{name} runs on the driver, so it cannot read or reset the workers' state of the stateful layer "
            f"{layer!r}.\nLeave it out, or call fit once for each epoch, after reset_state()."
        )
    batch_hooks.check(item)
