"""What a `CallbackRunner` does for Keras's callbacks: the learning rate, `model.history`, tables and saved files."""

import contextlib
import functools
import inspect
import logging
import math
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import keras
import numpy as np

from sparktrain.errors import SettingError
from sparktrain.framework.callbacks import Best, CallbackRunner, CallbackState
from sparktrain.model import files, own_optimizers, tables
from sparktrain.model.callbacks import KerasCallbacks
from sparktrain.model.keras_private import all_layers, attributes_of, monitor_op_of, overridden, unwrapped
from sparktrain.model.packing import users_code
from sparktrain.model.schedules import base_rate, has_schedule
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

logger = logging.getLogger(__name__)

_BOOKKEEPING = ("_", "built", "compiled", "stop_")  # How the names of Keras's own flags begin.
_USE_A_WEIGHT = "Keep the value in a weight of a layer, from add_weight(trainable=False), and assign to that."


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
        optimizers = own_optimizers.of(self._model)
        holders = [*self._holders, *map(unwrapped, optimizers)]
        rates, flags, vectors = self._rates_of_other_optimizers(), self._trainable_flags(), tables.read(self._model)
        values = [np.array(variable.numpy()) for variable in self._loose]
        attributes = list(map(_plain_attributes, holders))
        with contextlib.ExitStack() as undo:
            for holder, before in zip(holders, attributes, strict=True):
                if isinstance(holder, keras.Layer) and users_code.is_users(type(holder).call.__module__):
                    undo.enter_context(overridden(holder, "call", _excusing(holder, before)))
            yield
        if self._model.stop_training:  # The change then does no harm.
            return
        if list(map(id, own_optimizers.of(self._model))) != list(map(id, optimizers)):
            raise _refusal(callback, "compiled the model again", "Call fit once for each optimizer.")
        if self._rates_of_other_optimizers() != rates:
            raise _refusal(callback, "set the rate of another optimizer than model.optimizer", "Give it a schedule.")
        if self._trainable_flags() != flags:
            raise _refusal(callback, "changed which weights are trainable", "Call fit once for each stage.")
        if any(now is not vectors[key] for key, now in tables.read(self._model).items()):
            raise _refusal(callback, "set the vectors of a ServerEmbedding", "Set them before a fit, or between two.")
        for variable, value in zip(self._loose, values, strict=True):
            if variable.numpy().tobytes() != value.tobytes():
                what = f"assigned the variable {variable.name!r}, which is not among the model's weights"
                raise _refusal(callback, what, _USE_A_WEIGHT)
        for holder, before in zip(holders, attributes, strict=True):
            for name in _changed(holder, before):
                self._report(callback, f"changed {type(holder).__name__}.{name}", traced=traced)

    def _report(self, callback: str, what: str, *, traced: bool) -> None:
        if self._model.run_eagerly or not traced:
            raise _refusal(callback, what, f"Set it before the fit. {_USE_A_WEIGHT}")
        if what not in self._warned:
            self._warned.add(what)
            logger.warning("%s %s. As in Keras, a training step that is compiled keeps the old value.", callback, what)

    def _rates_of_other_optimizers(self) -> list[float]:
        return [base_rate(one) for one in own_optimizers.of(self._model) if one is not self._model.optimizer]

    def _trainable_flags(self) -> list[bool]:
        return [one.trainable for one in (*all_layers(self._model), *self._model.weights)]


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
        if users_code.is_users(type(item).__module__) or name in _arguments_of(item.__class__)
    }


@functools.cache
def _arguments_of(kind: Any) -> set[str]:
    """A library's class knows nothing of other attributes, which are only notes that a callback keeps on it."""
    return {name for base in kind.__mro__ for name in inspect.signature(base.__init__).parameters}
