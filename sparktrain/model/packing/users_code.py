"""The classes and functions of a model that are not Keras's own, and the objects that they hold."""

import contextlib
import dataclasses
import dis
import functools
import inspect
import numbers
import threading
from collections.abc import Iterable, Iterator
from types import CodeType, MethodType, SimpleNamespace
from typing import Any

import keras
import numpy as np

from sparktrain.model import keras_private
from sparktrain.model.keras_private import all_layers, attributes_of, compiled_metrics, preprocessor_layers, untracked

_LIBRARIES = ("builtins", "jax", "keras", "keras_hub", "numpy", "sparktrain", "tensorflow", "torch")
_LONGEST_SEARCHED = 1000  # A longer list is data, such as a vocabulary.

_renaming = threading.RLock()

Attributes = dict[str, dict[str, Any]]  # By the object's path in the model.

_KERAS_MODULES = ("keras.", "keras_hub.")
_KERAS_OWN = {"built", "compiled", "loss", "name", "run_eagerly", "steps_per_execution"}


def is_users(module: str | None) -> bool:
    return (module or "").partition(".")[0] not in _LIBRARIES


def overrides(model: keras.Model, method: str) -> bool:
    return not getattr(type(model), method).__module__.startswith("keras.")


def holds_optimizer(attribute: Any) -> bool:
    """Whether the attribute is an optimizer, or a list or dict with one."""
    parts = _parts(attribute) if isinstance(attribute, dict | list | tuple) else [attribute]
    return any(isinstance(one, keras.Optimizer) for one in parts)


def nested_code(code: CodeType) -> list[CodeType]:
    """A function's code, and that of its inner functions."""
    return [code, *(one for inner in code.co_consts if isinstance(inner, CodeType) for one in nested_code(inner))]


def globals_of(function: Any) -> dict[str, Any]:
    """The globals that a function takes along when it is pickled."""
    steps = (step for code in nested_code(function.__code__) for step in dis.get_instructions(code))
    names = (step.argval for step in steps if step.opname == "LOAD_GLOBAL")
    return {name: function.__globals__[name] for name in names if name in function.__globals__}


def reachable(model: keras.Model, *, skipping: Any = ()) -> list[Any]:
    """All that a training step can reach: through attributes, and the closures and globals of the user's code.

    An optimizer is among them only if something else than a model holds it. Instances of `skipping` are left out.
    """
    found: dict[int, Any] = {}
    pending = [model]
    while pending:
        item = pending.pop()
        if id(item) not in found and not isinstance(item, (keras.callbacks.Callback, skipping)):
            found[id(item)] = item
            pending.extend(_held_by(item))
    return list(found.values())


def in_model(model: keras.Model) -> list[Any]:
    return among([*all_layers(model), getattr(model, "loss", None), compiled_metrics(model)])


def among(items: Iterable[Any]) -> list[Any]:
    """Those that the items are made of, or refer to."""
    found, seen, pending = {}, set(), list(items)
    while pending:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        pending.extend(_parts(item))
        if inspect.isfunction(item) or hasattr(type(item), "get_config"):
            owner = item if inspect.isfunction(item) else type(item)
            # Keras wraps a layer's build() in a closure that bears the user's module's name, and holds the layer.
            home = item.__globals__.get("__name__") if inspect.isfunction(item) else owner.__module__
            if not (home or "").startswith("keras."):
                found[id(owner)] = owner
    return list(found.values())


def by_name(code: list[Any]) -> dict[str, Any]:
    """Classes and functions as the `custom_objects` that Keras needs to load them."""
    return {name: one for one in code for name in (keras.saving.get_registered_name(one), one.__name__)}


@contextlib.contextmanager
def told_apart(code: list[Any]) -> Iterator[None]:
    """Meanwhile each function has a name of its own, by which Keras saves it.

    Those that one factory has made all have the same, and of a lambda Keras would save the code without its globals.
    """
    with _renaming, contextlib.ExitStack() as undo:
        names = [one.__name__ for one in code]
        for number, (one, name) in enumerate(zip(code, names, strict=True)):
            if inspect.isfunction(one) and (name == "<lambda>" or names.count(name) > 1):
                one.__name__ = f"{name}_{number}"
                undo.callback(setattr, one, "__name__", name)
        yield


def _parts(item: Any) -> Iterator[Any]:
    if isinstance(item, dict):
        yield from item.values()
    elif isinstance(item, list | tuple):
        yield from item
    elif hasattr(type(item), "get_config"):
        yield from attributes_of(item).values()


def _held_by(item: Any) -> Iterator[Any]:
    if isinstance(item, dict | list | tuple):
        yield from _parts(item) if len(item) <= _LONGEST_SEARCHED else ()
    elif isinstance(item, functools.partial):
        yield from (item.func, item.args, item.keywords)
    elif inspect.isfunction(item):
        if is_users(item.__globals__.get("__name__")):
            yield from (globals_of(item), item.__defaults__)
            for cell in item.__closure__ or ():
                with contextlib.suppress(ValueError):  # The name has no value yet.
                    yield cell.cell_contents
    elif isinstance(item, staticmethod | classmethod | property | MethodType) or hasattr(type(item), "python_function"):
        yield from (getattr(item, name, None) for name in ("__func__", "__self__", "fget", "python_function"))
    elif hasattr(type(item), "get_config") or _is_users_object(item):
        parts = keras_private.assigned_attributes(item).values()
        yield from (part for part in parts if not (isinstance(item, keras.Model) and holds_optimizer(part)))
        for kind in type(item).__mro__:
            if is_users(kind.__module__):
                yield from attributes_of(kind).values()


def _is_users_object(item: Any) -> bool:
    """Whether it is called, or holds settings. The search stays out of others, such as a logger or a Spark session."""
    home = type(item).__module__
    holds_settings = home == "__main__" or isinstance(item, SimpleNamespace) or dataclasses.is_dataclass(item)
    return is_users(home) and (callable(item) or holds_settings)


# Plain attributes of the user's own objects, which a `.keras` file forgets unless `get_config` names them.
#
# A loss built as Pinball(0.9) would otherwise train as Pinball() does, and nothing would show it.


def read_attributes(model: keras.Model) -> Attributes:
    return {
        path: {
            name: untracked(value) for name, value in attributes_of(item).items() if _is_users_attribute(name, value)
        }
        for path, item in _own_objects(model)
    }


def write_attributes(model: keras.Model, attributes: Attributes) -> None:
    for path, item in _own_objects(model):
        for name, value in attributes.get(path, {}).items():
            if _is_plain(attributes_of(item).get(name)):
                setattr(item, name, value)


@contextlib.contextmanager
def attributes_restored(model: keras.Model) -> Iterator[None]:
    """Also private flags and counts, such as one that marks a layer's first call."""
    kerass = {*_KERAS_OWN, *attributes_of(keras.Layer(name="blank"))}
    with contextlib.ExitStack() as undo:
        for own in (attributes_of(item) for _, item in _own_objects(model)):
            counts = {name: one for name, one in own.items() if name not in kerass and isinstance(one, numbers.Number)}
            undo.callback(own.update, counts)
        undo.callback(write_attributes, model, read_attributes(model))
        yield


def _own_objects(model: keras.Model) -> Iterator[tuple[str, Any]]:
    groups = {
        "layer": all_layers(model),
        "preprocessor": [
            one for one in preprocessor_layers(model) if not type(one).__module__.startswith(_KERAS_MODULES)
        ],
        "loss": keras.tree.flatten(getattr(model, "loss", None)),
        "metric": keras.tree.flatten(compiled_metrics(model)),
    }
    for group, items in groups.items():
        for number, item in enumerate(items):
            # With what it holds, such as a regularizer. Layers and metrics have paths of their own.
            parts = attributes_of(item).items() if hasattr(item, "get_config") else ()
            held = [(name, part) for name, part in parts if not isinstance(part, keras.Layer)]
            for name, one in [("", item), *held]:
                if hasattr(type(one), "get_config") and not type(one).__module__.startswith("keras."):
                    yield f"{group} {number} {name} {type(one).__name__}", one


def _is_users_attribute(name: str, value: Any) -> bool:
    return name not in _KERAS_OWN and not name.startswith(("_", "stop_")) and _is_plain(value)


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_plain, value))
    if isinstance(value, dict):
        return bool(value) and all(map(_is_plain, [*value, *value.values()]))
    return value is None or isinstance(value, numbers.Number | str | np.ndarray | np.bool_)
