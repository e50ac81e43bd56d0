"""Keras's callbacks, on the driver: what each needs from a run, which cannot work in one, and how they are called."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import itertools
import logging
import math
import numbers
import sys
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import keras
import numpy as np
from keras import callbacks as stock

from sparktrain import checks, settings
from sparktrain.advice import marked
from sparktrain.errors import SettingError
from sparktrain.framework.callbacks import Best, CallbackRunner, Callbacks, CallbackState
from sparktrain.model import batches, files, own_optimizers, tables, weights
from sparktrain.model.keras_private import all_layers, attributes_of, monitor_op_of, overridden, rate_of, unwrapped
from sparktrain.model.packing import users_code
from sparktrain.model.packing.users_code import is_users
from sparktrain.model.schedules import base_rate, has_schedule
from sparktrain.settings import Schedule, Training
from sparktrain.state.history import Logs, scalars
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

# These fail on a metric with several values, so they get its mean.
_NEED_NUMBERS = (
    stock.EarlyStopping,
    stock.ModelCheckpoint,
    stock.ReduceLROnPlateau,
    stock.RemoteMonitor,
    stock.TensorBoard,
)


_BOOKKEEPING = ("_", "built", "compiled", "stop_")  # How the names of Keras's own flags begin.
_USE_A_WEIGHT = "Keep the value in a weight of a layer, from add_weight(trainable=False), and assign to that."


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
    names = {name for code in users_code.nested_code(hook.__code__) for name in code.co_names} - seen
    steers = any(
        one.opname == "STORE_ATTR" and one.argval in ("learning_rate", "stop_training") and owner.argval != "self"
        for owner, one in itertools.pairwise(dis.get_instructions(hook.__code__))
    )
    seen |= names
    called = (inspect.getattr_static(callback, name, hook.__globals__.get(name)) for name in names)
    return steers or bool(names & _WRITES) or any(_changes_training(callback, one, seen) for one in called)


class KerasCallbackRunner(CallbackRunner):
    """Adds what is Keras's: the learning rate, `model.history`, tables and saved files."""

    counters: ClassVar = {
        stock.EarlyStopping: ("best", "wait", "best_epoch"),
        stock.ReduceLROnPlateau: ("best", "wait", "cooldown_counter"),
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
            if isinstance(item, stock.ModelCheckpoint) and item.save_best_only:
                earlier = [scalars(logs)[item.monitor] for logs in state.history.values() if item.monitor in logs]
                _recall_best(item, earlier)

    def end_epoch(self, epoch: int, logs: Logs) -> None:
        super().end_epoch(epoch, logs)
        self._history.on_epoch_end(self._schedule.initial_epoch + epoch - 1, self._numbers(logs))

    def _call_one(self, item: stock.Callback, hook: str, logs: Logs, *epoch: int) -> None:
        """A CallbackList would hand the callback a copy of `logs`, and what it adds would be lost."""
        save = functools.partial(files.save_with_notes, self._model)
        with overridden(self._model, "save", save) if hook == "on_epoch_end" else contextlib.nullcontext():
            if type(item) not in _NEED_NUMBERS:
                getattr(item, hook)(*epoch, logs)
                return
            means = scalars({name: value for name, value in self._numbers(logs).items() if np.ndim(value)})
            getattr(item, hook)(*epoch, seen := logs | means)
            logs.update({name: value for name, value in seen.items() if name not in means})

    @contextlib.contextmanager
    def _watching(self, item: stock.Callback, done: int) -> Iterator[None]:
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


def give_history(model: keras.Model, schedule: Schedule, epochs: Mapping[int, Mapping[str, Any]]) -> stock.History:
    """Set `model.history`, where callbacks and users read it."""
    history = stock.History()
    history.set_model(model)
    history.set_params(schedule.keras_params)
    history.on_train_begin()
    for epoch, logs in sorted(epochs.items()):
        history.on_epoch_end(schedule.initial_epoch + epoch - 1, dict(logs))
    model.history = history
    return history


def _recall_best(item: stock.ModelCheckpoint, earlier: list[float]) -> None:
    """Or the first epoch after a resume would count as the best, and overwrite the file of one that was."""
    if not earlier:
        return
    is_better = monitor_op_of(item)
    for value in earlier:
        if item.best is None or math.isnan(item.best) or is_better(value, item.best):
            item.best = value


class ModelWatch:
    """Notices a callback's changes to the model that cannot reach the workers, who train copies of it."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        parts, own = users_code.reachable(model, skipping=keras.Metric | keras.Optimizer), set(map(id, model.variables))
        self._loose = [one for one in parts if _is_variable(one) and id(one) not in own]
        self._holders = [one for one in parts if hasattr(type(one), "get_config")]
        self._warned: set[str] = set()

    @contextlib.contextmanager
    def during(self, callback: str, *, traced: bool) -> Iterator[None]:
        """Raises if the model changes meanwhile. `traced` is whether Keras would have compiled its step by now."""
        holders = [*self._holders, *map(unwrapped, own_optimizers.of(self._model))]
        fixed, attributes = list(self._fixed()), list(map(_plain_attributes, holders))
        with contextlib.ExitStack() as undo:
            for holder, before in zip(holders, attributes, strict=True):
                if isinstance(holder, keras.Layer) and is_users(type(holder).call.__module__):
                    undo.enter_context(overridden(holder, "call", _excusing(holder, before)))
            yield
        if self._model.stop_training:  # The change then does no harm.
            return
        for (old, what, remedy), (new, _, _) in zip(fixed, self._fixed(), strict=True):
            if new != old:
                raise _refusal(callback, what, remedy)
        for holder, before in zip(holders, attributes, strict=True):
            for name in _changed(holder, before):
                self._report(callback, f"changed {type(holder).__name__}.{name}", traced=traced)

    def _fixed(self) -> Iterator[tuple[Any, str, str]]:
        """Each value that no callback may change, with the words for such a change, and the remedy."""
        model, optimizers = self._model, own_optimizers.of(self._model)
        yield optimizers, "compiled the model again", "Call fit once for each optimizer."
        rates = [base_rate(one) for one in optimizers if one is not model.optimizer]
        yield rates, "set the rate of another optimizer than model.optimizer", "Give it a schedule."
        flags = [one.trainable for one in (*all_layers(model), *model.weights)]
        yield flags, "changed which weights are trainable", "Call fit once for each stage."
        yield tables.read(model), "set the vectors of a ServerEmbedding", "Set them before a fit, or between two."
        for variable in self._loose:
            what = f"assigned the variable {variable.name!r}, which is not among the model's weights"
            yield variable.numpy().tobytes(), what, _USE_A_WEIGHT

    def _report(self, callback: str, what: str, *, traced: bool) -> None:
        if self._model.run_eagerly or not traced:
            raise _refusal(callback, what, f"Set it before the fit. {_USE_A_WEIGHT}")
        if what not in self._warned:
            self._warned.add(what)
            logger.warning("%s %s. As in Keras, a training step that is compiled keeps the old value.", callback, what)


def _refusal(callback: str, what: str, remedy: str) -> SettingError:
    return SettingError(f"{callback} {what}, and that cannot reach the workers.\n{remedy}")


def _excusing(layer: keras.Layer, watched: dict[str, str]) -> Callable[..., Any]:
    """The layer's `call`, which drops from `watched` the attributes that it sets. It sets those on the workers too."""

    @functools.wraps(call := layer.call)
    def excusing(*args: Any, **kwargs: Any) -> Any:
        before, outputs = _plain_attributes(layer), call(*args, **kwargs)
        for name in _changed(layer, before):
            watched.pop(name, None)
        return outputs

    return excusing


def _is_variable(item: Any) -> bool:
    """Keras's or TensorFlow's. A seed generator's changes whenever the model runs."""
    return hasattr(type(item), "assign_add") and hasattr(type(item), "numpy") and "seed_generator" not in item.name


def _changed(item: Any, before: dict[str, str]) -> list[str]:
    now = _plain_attributes(item)
    return [name for name, value in before.items() if now.get(name, value) != value]


def _plain_attributes(item: Any) -> dict[str, str]:
    """The attributes that training may depend on, as text, in which NaN equals NaN."""
    return {
        name: repr(float(value) if isinstance(value, numbers.Real) else value)
        for name, value in attributes_of(item).items()
        if not name.startswith(_BOOKKEEPING) and isinstance(value, numbers.Real | str | None)
        if is_users(type(item).__module__) or name in _arguments_of(item.__class__)
    }


@functools.cache
def _arguments_of(kind: Any) -> set[str]:
    """A library's class knows nothing of other attributes, which are only notes that a callback keeps on it."""
    return {name for base in kind.__mro__ for name in inspect.signature(base.__init__).parameters}
