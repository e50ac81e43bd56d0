"""The classes and functions of a model that are not Keras's own, and what their code shows."""

from __future__ import annotations

import contextlib
import dis
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import keras

from sparktrain.model import keras_private


def overrides(model: keras.Model, method: str) -> bool:
    return not getattr(type(model), method).__module__.startswith("keras.")


def attributes_set_by(kind: type, method: str) -> set[str]:
    """On any object, by each of the user's classes that define the method. keras-hub's set none that train."""
    own = [base for base in kind.__mro__ if not base.__module__.startswith(("keras.", "keras_hub."))]
    found = (keras_private.attributes_of(base).get(method) for base in own)
    functions = [inspect.unwrap(one) for one in found if inspect.isfunction(one)]
    return {step.argval for one in functions for step in dis.get_instructions(one) if step.opname == "STORE_ATTR"}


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
            if not (home or "").startswith("keras.") and owner.__name__ != "<lambda>":
                found[id(owner)] = owner
    return list(found.values())


def by_name(code: list[Any]) -> dict[str, Any]:
    """Classes and functions as the `custom_objects` that Keras needs to load them."""
    return {name: one for one in code for name in (keras.saving.get_registered_name(one), one.__name__)}


@contextlib.contextmanager
def told_apart(code: list[Any]) -> Iterator[None]:
    """Keras saves a function by its name, and those that one factory has made all have the same."""
    names = [one.__name__ for one in code]
    with contextlib.ExitStack() as undo:
        for number, (one, name) in enumerate(zip(code, names, strict=True)):
            if inspect.isfunction(one) and names.count(name) > 1:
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
