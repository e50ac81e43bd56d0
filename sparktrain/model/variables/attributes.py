"""Plain attributes of the user's own objects, which a `.keras` file forgets unless `get_config` names them.

A loss built as Pinball(0.9) would otherwise train as Pinball() does, and nothing would show it.
"""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from sparktrain.model.keras_private import all_layers, attributes_of, compiled_metrics, preprocessor_layers, untracked

Attributes = dict[str, dict[str, Any]]  # By the object's path in the model.

_LIBRARIES = ("keras.", "keras_hub.")
_KERAS_OWN = {"built", "compiled", "loss", "name", "run_eagerly", "steps_per_execution"}


def read(model: keras.Model) -> Attributes:
    return {
        path: {name: untracked(value) for name, value in attributes_of(item).items() if _is_users(name, value)}
        for path, item in _own_objects(model)
    }


def write(model: keras.Model, attributes: Attributes) -> None:
    for path, item in _own_objects(model):
        for name, value in attributes.get(path, {}).items():
            if _is_plain(attributes_of(item).get(name)):
                setattr(item, name, value)


@contextlib.contextmanager
def restored(model: keras.Model) -> Iterator[None]:
    """Also private flags and counts, such as one that marks a layer's first call."""
    kerass = {*_KERAS_OWN, *attributes_of(keras.Layer(name="blank"))}
    with contextlib.ExitStack() as undo:
        for own in (attributes_of(item) for _, item in _own_objects(model)):
            counts = {name: one for name, one in own.items() if name not in kerass and isinstance(one, numbers.Number)}
            undo.callback(own.update, counts)
        undo.callback(write, model, read(model))
        yield


def _own_objects(model: keras.Model) -> Iterator[tuple[str, Any]]:
    groups = {
        "layer": all_layers(model),
        "preprocessor": [one for one in preprocessor_layers(model) if not type(one).__module__.startswith(_LIBRARIES)],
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


def _is_users(name: str, value: Any) -> bool:
    return name not in _KERAS_OWN and not name.startswith(("_", "stop_")) and _is_plain(value)


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_plain, value))
    if isinstance(value, dict):
        return bool(value) and all(map(_is_plain, [*value, *value.values()]))
    return value is None or isinstance(value, numbers.Number | str | np.ndarray | np.bool_)
