"""Notices a callback's changes to the model that cannot reach the workers, who train copies of it."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from sparktrain.errors import SettingError
from sparktrain.model.keras_private import all_layers, attributes_of, overridden, unwrapped
from sparktrain.model.optimizers import own_optimizers
from sparktrain.model.optimizers.schedules import base_rate
from sparktrain.model.packing import users_code
from sparktrain.model.vectors import tables

logger = logging.getLogger(__name__)

_BOOKKEEPING = ("_", "built", "compiled", "stop_")  # How the names of Keras's own flags begin.
_USE_A_WEIGHT = "Keep the value in a weight of a layer, from add_weight(trainable=False), and assign to that."


class ModelWatch:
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
