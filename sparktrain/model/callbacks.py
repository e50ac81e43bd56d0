"""What each Keras callback needs from a run, and which ones cannot work in it."""

from __future__ import annotations

import dis
import inspect
import itertools
import logging
import sys
from collections.abc import Container, Sequence
from types import CodeType
from typing import Any

import keras
from keras import callbacks as stock

from sparktrain import checks, settings
from sparktrain.advice import marked
from sparktrain.errors import SettingError
from sparktrain.framework.callbacks import Callbacks
from sparktrain.model import batches, weights
from sparktrain.model.keras_private import rate_of
from sparktrain.model.packing.users_code import is_users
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

logger = logging.getLogger(__name__)

_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
_TEST_HOOKS = ("on_test_batch_begin", "on_test_batch_end")
_WRITES = {"assign", "assign_add", "assign_sub", "set_value", "set_weights", "load_weights"}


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
    if isinstance(item, stock.SwapEMAWeights) and not weights.keeps_averages(model):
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
    _check_batch_hooks(item)


# Hooks for batches are never called, since callbacks run on the driver. One that would steer training is refused.
#
# Here alone a callback's code is read: a trial call would have its side effects, and would miss what is under an `if`.


def _check_batch_hooks(callback: Any) -> None:
    for name in (*_HOOKS, *_TEST_HOOKS):
        hook, title = getattr(callback, name), f"{type(callback).__name__}.{name}"
        if name in _HOOKS and _changes_training(callback, hook, set()):
            raise SettingError(
                f"{title} stops training, or sets a weight or the learning rate, and callbacks run once per epoch.\n"
                "Do it in an epoch hook, or give the optimizer a LearningRateSchedule and the weight a constraint."
            )
        if not (getattr(hook, "__module__", None) or "").startswith("keras."):
            logger.warning("%s will not be called: callbacks run beside the server, once per epoch.", title)


def _changes_training(callback: Any, hook: Any, seen: set[str]) -> bool:
    """By the hook's code, and that of the methods and functions that it calls."""
    if not inspect.isfunction(getattr(hook, "__func__", hook)) or not is_users(hook.__module__):
        return False
    names = _names_in(hook.__code__) - seen
    steers = any(
        one.opname == "STORE_ATTR" and one.argval in ("learning_rate", "stop_training") and owner.argval != "self"
        for owner, one in itertools.pairwise(dis.get_instructions(hook.__code__))
    )
    seen |= names
    called = (inspect.getattr_static(callback, name, hook.__globals__.get(name)) for name in names)
    return steers or bool(names & _WRITES) or any(_changes_training(callback, one, seen) for one in called)


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
