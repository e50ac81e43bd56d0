"""Notices a callback's changes to the model that cannot reach the workers, who train copies of it."""

from __future__ import annotations

import dis
import functools
import inspect
import logging
import numbers
from collections.abc import Iterator
from types import CodeType
from typing import Any

import keras
import numpy as np

from sparktrain.embeddings import model as tables
from sparktrain.errors import SettingError
from sparktrain.model import own_optimizers
from sparktrain.model.keras_private import all_layers, attributes_of, unwrapped
from sparktrain.model.schedules import base_rate

logger = logging.getLogger(__name__)

_LIBRARIES = ("builtins", "jax", "keras", "keras_hub", "numpy", "sparktrain", "tensorflow", "torch")
_BOOKKEEPING = ("_", "built", "compiled", "stop_")  # How the names of Keras's own flags begin.
_LONGEST_SEARCHED = 1000  # A longer list is data, such as a vocabulary.
_USE_A_WEIGHT = "Keep the value in a weight of a layer, from add_weight(trainable=False), and assign to that."


class ModelWatch:
    def __init__(self, model: keras.Model) -> None:
        self._model, self._optimizers, self._tables = model, own_optimizers.of(model), tables.read(model)
        self._other_rates = self._rates_of_other_optimizers()
        self._trainable = self._trainable_flags()
        parts, own = _parts_of(model), set(map(id, model.variables))
        variables = [one for one in parts if _is_variable(one) and "seed_generator" not in one.name]
        self._loose = [(one, np.array(one.numpy())) for one in variables if id(one) not in own]
        holders = [one for one in parts if hasattr(type(one), "get_config")] + list(map(unwrapped, self._optimizers))
        self._holders = [(one, _plain_attributes(one)) for one in holders]

    def note_merged(self) -> None:
        self._tables = tables.read(self._model)

    def check(self, callback: str, *, traced: bool) -> None:
        """`traced` is whether Keras would have compiled its training step by now, with the attributes in it."""
        if list(map(id, own_optimizers.of(self._model))) != list(map(id, self._optimizers)):
            raise _refusal(callback, "compiled the model again", "Call fit once for each optimizer.")
        if self._rates_of_other_optimizers() != self._other_rates:
            raise _refusal(callback, "set the rate of another optimizer than model.optimizer", "Give it a schedule.")
        if self._trainable_flags() != self._trainable:
            raise _refusal(callback, "changed which weights are trainable", "Call fit once for each stage.")
        if any(now is not self._tables[key] for key, now in tables.read(self._model).items()):
            raise _refusal(callback, "set the vectors of a ServerEmbedding", "Set them before a fit, or between two.")
        for variable, value in self._loose:
            if variable.numpy().tobytes() != value.tobytes():
                what = f"assigned the variable {variable.name!r}, which is not among the model's weights"
                raise _refusal(callback, what, _USE_A_WEIGHT)
        for holder, attributes in self._holders:
            now = _plain_attributes(holder)
            for name in [name for name, value in attributes.items() if now.get(name, value) != value]:
                del attributes[name]  # Once is enough to say.
                if name not in _names_used_by(type(holder)):
                    continue
                what = f"changed {type(holder).__name__}.{name}"
                if self._model.run_eagerly or not traced:
                    raise _refusal(callback, what, f"Set it before the fit. {_USE_A_WEIGHT}")
                logger.warning(
                    "%s %s. As in Keras, a training step that is compiled keeps the old value.", callback, what
                )

    def _rates_of_other_optimizers(self) -> list[float]:
        others = [one for one in self._optimizers if one is not self._model.optimizer]
        return list(map(base_rate, others))

    def _trainable_flags(self) -> list[bool]:
        return [one.trainable for one in (*all_layers(self._model), *self._model.weights)]


def names_in(code: CodeType) -> set[str]:
    """The globals and attributes that it mentions, also in its inner functions."""
    return set(code.co_names).union(*(names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _refusal(callback: str, what: str, remedy: str) -> SettingError:
    return SettingError(f"{callback} {what}, and that cannot reach the workers.\n{remedy}")


def _parts_of(model: keras.Model) -> list[Any]:
    """All that a training step can reach: through attributes, and the closures and globals of the user's code."""
    found: dict[int, Any] = {}
    pending = [model]
    while pending:
        item = pending.pop()
        if id(item) not in found and not isinstance(item, keras.Metric | keras.Optimizer | keras.callbacks.Callback):
            found[id(item)] = item
            pending.extend(_held_by(item))
    return list(found.values())


def _held_by(item: Any) -> Iterator[Any]:
    if isinstance(item, dict | list | tuple):
        if len(item) <= _LONGEST_SEARCHED:
            yield from item.values() if isinstance(item, dict) else item
    elif isinstance(item, functools.partial):
        yield from (item.func, item.args, item.keywords)
    elif inspect.isfunction(item):
        if is_users(item.__globals__.get("__name__")):
            yield from (item.__globals__.get(name) for name in names_in(item.__code__))
            yield from (item.__defaults__, *map(_contents, item.__closure__ or ()))
    elif hasattr(type(item), "get_config") or (callable(item) and is_users(type(item).__module__)):
        yield from attributes_of(item).values()
        for kind in type(item).__mro__:
            if is_users(kind.__module__):
                yield from attributes_of(kind).values()


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The name has no value yet.
        return None


def is_users(module: str | None) -> bool:
    return (module or "").partition(".")[0] not in _LIBRARIES


def _is_variable(item: Any) -> bool:
    """Keras's or TensorFlow's."""
    return hasattr(type(item), "assign_add") and hasattr(type(item), "numpy")


def _plain_attributes(item: Any) -> dict[str, str]:
    """As text, in which NaN equals NaN."""
    return {
        name: repr(float(value) if isinstance(value, numbers.Real) else value)
        for name, value in attributes_of(item).items()
        if not name.startswith(_BOOKKEEPING) and (value is None or isinstance(value, numbers.Real | str))
    }


def _names_used_by(kind: type) -> set[str]:
    """Of the attributes that training may depend on.

    One that no method mentions is only a note that a callback keeps on the model. One that `call` sets has
    changed because the callback ran the model, and will on the workers too.
    """
    codes = [
        (name, method.__code__)
        for base in kind.__mro__
        for name, one in attributes_of(base).items()
        if name != "__init__" and inspect.isfunction(one) and inspect.isfunction(method := inspect.unwrap(one))
    ]
    running = (one for name, code in codes if name == "call" for one in dis.get_instructions(code))
    stored = {one.argval for one in running if one.opname == "STORE_ATTR"}
    return set().union(*(names_in(code) for _, code in codes)) - stored
