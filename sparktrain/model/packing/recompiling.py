"""Compiles a model's copy as the model is, where Keras would not: when its class overrides `compile`.

The arguments of that call are gone by the time that we see the model. So this repeats what the call did: it passed
some on to Keras's own `compile`, and set attributes.
"""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from sparktrain.errors import ModelError
from sparktrain.model import keras_private
from sparktrain.model.keras_private import attributes_of
from sparktrain.model.packing import compiling
from sparktrain.model.packing.users_code import is_users, overrides
from sparktrain.model.saving import files


@dataclass(frozen=True)
class Compilation:
    """It leaves the optimizers to `own_optimizers`."""

    arguments: dict[str, Any]  # Serialized.
    attributes: dict[str, Any]  # Serialized, or else None: the value is then among the custom objects.

    @classmethod
    def of(cls, model: keras.Model) -> tuple[Compilation, dict[str, Any]]:
        """Also gives the custom objects that it needs, beside the user's classes and functions."""
        arguments, attributes, code = keras_private.compile_arguments(model) | {"optimizer": None}, {}, {}
        try:
            for name, value in set_by_compile(model).items():
                plain = keras.tree.map_structure(lambda one: None if isinstance(one, keras.Optimizer) else one, value)
                if any(isinstance(one, keras.Loss | keras.Metric) for one in keras.tree.flatten(plain)):
                    attributes[name] = keras.saving.serialize_keras_object(plain)
                else:
                    attributes[name], code[_key(name)] = None, keras_private.untracked(plain)
            return cls(keras.saving.serialize_keras_object(arguments), attributes), code
        except Exception as error:
            raise ModelError(f"Keras cannot save what the model is compiled with: {files.gist(error)}") from error

    def repeat_on(self, copy: keras.Model, custom_objects: Mapping[str, Any]) -> None:
        def rebuilt(config: Any) -> Any:
            try:
                return keras.saving.deserialize_keras_object(config, dict(custom_objects), safe_mode=False)
            except Exception as error:
                raise ModelError(f"Keras cannot load what the model is compiled with: {files.gist(error)}") from error

        keras.Model.compile(copy, **rebuilt(self.arguments))
        for name, config in self.attributes.items():
            value = custom_objects[_key(name)] if config is None else rebuilt(config)
            # A metric that the constructor made may have a second name, and has its place in `model.metrics`.
            if config is None or not compiling.are_alike(value, attributes_of(copy).get(name)):
                keras_private.set_on_built(copy, name, value)


def is_needed(model: keras.Model) -> bool:
    compiled = getattr(model, "compiled", False)
    return compiled and overrides(model, "compile") and not overrides(model, "compile_from_config")


def set_by_compile(model: keras.Model) -> dict[str, Any]:
    """The attributes that the class's own `compile` may have set: all but Keras's, and what the archive brings."""
    if not overrides(model, "compile"):
        return {}
    if not is_users(type(model).compile.__module__):  # keras-hub's sets none that train.
        return compiling.extras(model)
    blank = keras.Model(start := keras.Input((), name="blank"), start, name="blank")
    blank.compile(optimizer=None)
    return compiling.extras(model) | {
        name: value
        for name, value in keras_private.assigned_attributes(model).items()
        if not hasattr(blank, name) and all(map(_may_be_an_argument, keras.tree.flatten(value)))
        if keras.tree.flatten(value)
    }


def _may_be_an_argument(value: Any) -> bool:
    if inspect.isfunction(value) or isinstance(value, keras.Loss | keras.Metric):
        return compiling.is_for_compile(value)
    plain = isinstance(value, keras.Optimizer | numbers.Number | str | np.ndarray | None) or keras.ops.is_tensor(value)
    return not isinstance(value, keras.Layer | keras.Variable) and (plain or is_users(type(value).__module__))


def _key(name: str) -> str:
    return f"the attribute {name}"
