"""The classes and functions of a model that are not Keras's own, and the objects that they hold."""

from __future__ import annotations

import contextlib
import dataclasses
import dis
import functools
import inspect
import threading
from collections.abc import Iterable, Iterator
from types import CodeType, MethodType, SimpleNamespace
from typing import Any

import keras

from sparktrain.model import keras_private
from sparktrain.model.optimizers import own_optimizers

_LIBRARIES = ("builtins", "jax", "keras", "keras_hub", "numpy", "sparktrain", "tensorflow", "torch")
_LONGEST_SEARCHED = 1000  # A longer list is data, such as a vocabulary.

_renaming = threading.RLock()


def is_users(module: str | None) -> bool:
    return (module or "").partition(".")[0] not in _LIBRARIES


def overrides(model: keras.Model, method: str) -> bool:
    return not getattr(type(model), method).__module__.startswith("keras.")


def globals_of(function: Any) -> dict[str, Any]:
    """The globals that a function takes along when it is pickled, with those of its inner functions."""

    def names(code: CodeType) -> Iterator[str]:
        yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
        yield from (name for inner in code.co_consts if isinstance(inner, CodeType) for name in names(inner))

    return {name: function.__globals__[name] for name in names(function.__code__) if name in function.__globals__}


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
    return among(
        [*keras_private.all_layers(model), getattr(model, "loss", None), keras_private.compiled_metrics(model)]
    )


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
        yield from keras_private.attributes_of(item).values()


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
        places = own_optimizers.with_places(item) if isinstance(item, keras.Model) else ()
        own = {name for _, some in places for name, _ in some}
        yield from (part for name, part in keras_private.assigned_attributes(item).items() if name not in own)
        for kind in type(item).__mro__:
            if is_users(kind.__module__):
                yield from keras_private.attributes_of(kind).values()


def _is_users_object(item: Any) -> bool:
    """Whether it is called, or holds settings. The search stays out of others, such as a logger or a Spark session."""
    home = type(item).__module__
    holds_settings = home == "__main__" or isinstance(item, SimpleNamespace) or dataclasses.is_dataclass(item)
    return is_users(home) and (callable(item) or holds_settings)
