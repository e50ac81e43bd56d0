"""What a model was compiled with, in a form that shows whether its copy has the same.

A `get_config` that leaves out an argument gives the copy its default, and nothing else would show it.
"""

from __future__ import annotations

import inspect
import numbers
import re
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from sparktrain.errors import ModelError
from sparktrain.model import keras_private, own_optimizers
from sparktrain.model.keras_private import attributes_of, gist
from sparktrain.model.packing.users_code import is_users, overrides

# By a path such as "loss.from_logits": the value there, in words.
Description = dict[str, str]

_DEPTH = 6  # Objects may refer to each other.
_PLAIN = (numbers.Number, str, np.bool_, type(None))


def describe(model: keras.Model) -> Description:
    """All but the optimizers, which travel apart from the model."""
    if not getattr(model, "compiled", False):
        return {}
    # The arguments of the last compile(). Keras keeps the metrics of an earlier one too, but does not save those.
    arguments = keras_private.compile_arguments(model)
    parts = {name: arguments.get(name) for name in ("loss", "loss_weights", "metrics", "weighted_metrics")}
    if type(model).compile is not keras.Model.compile:
        parts |= extras(model)
    return {path: words for name, value in parts.items() for path, words in _walk(name, value)}


def recipe(model: keras.Model) -> Description:
    """What decides how it trains: its losses and optimizers, with the constants of any that are functions."""
    arguments = keras_private.compile_arguments(model)
    parts = {name: arguments.get(name) for name in ("loss", "loss_weights")}
    parts |= {name: value for name, value in extras(model).items() if not isinstance(value, keras.Metric)}
    for number, optimizer in enumerate(map(keras_private.unwrapped, own_optimizers.of(model))):
        name, rate = f"optimizer{number or ''}", keras_private.rate_of(optimizer)
        parts |= {name: optimizer, f"{name}.learning_rate": rate if callable(rate) else float(rate.numpy())}
    for number, function in enumerate(filter(inspect.isfunction, keras.tree.flatten(parts["loss"]))):
        cells = inspect.getclosurevars(function).nonlocals.values()
        constants = (*function.__code__.co_consts, *(function.__defaults__ or ()), *cells)
        parts[f"loss.constants{number or ''}"] = str([one for one in constants if isinstance(one, float)])
    found = (pair for name, value in parts.items() for pair in _walk(name, value))
    return {path: words for path, words in found if "._learning_rate" not in path}


def extras(model: keras.Model) -> dict[str, Any]:
    """The losses, metrics and functions that the model keeps as attributes."""
    return {
        name: value
        for name, value in attributes_of(model).items()
        if not name.startswith("_") and name != "loss" and is_for_compile(value)
    }


def difference(original: Description, copy: keras.Model) -> str | None:
    return _difference(original, describe(copy)) if copy.compiled else "it is not compiled there"


def are_alike(first: Any, second: Any) -> bool:
    return dict(_walk("", first)) == dict(_walk("", second))


def require_same_optimizer(original: keras.Optimizer, copy: keras.Optimizer) -> None:
    if found := _difference(dict(_walk("optimizer", original)), dict(_walk("optimizer", copy))):
        raise ModelError(
            f"A worker's {type(original).__name__} would not be the model's: {found}.\n"
            "Give the optimizer, or its schedule, a get_config that holds every argument."
        )


def _difference(original: Description, copy: Description) -> str | None:
    for path, words in original.items():
        # An attribute that the copy lacks is one that is set on first use.
        if copy.get(path, words if "." in path else "missing") != words:
            return f"{path} is {words} here and {copy.get(path, 'missing')} there"
    return None


def is_for_compile(value: Any) -> bool:
    if inspect.isfunction(value):  # Keras's losses count, but not the wrappers and steps that it keeps on a model.
        return keras_private.is_stock_loss(value) or not value.__globals__.get("__name__", "").startswith("keras.")
    return isinstance(value, keras.Loss | keras.Metric)


def _walk(path: str, value: Any, depth: int = 0) -> Iterator[tuple[str, str]]:
    if depth > _DEPTH:
        return
    parts: dict[str, Any] = {}
    if isinstance(value, _PLAIN):
        # As float32, since a number comes back from JSON as a Python float, whatever it was.
        yield path, f"{np.float32(value):g}" if isinstance(value, numbers.Real) else str(value)
    elif inspect.isfunction(value):
        yield path, value.__code__.co_name
    elif isinstance(value, np.ndarray) or keras.ops.is_tensor(value) or _is_numbers(value):
        yield from _numbers(path, value)
    elif isinstance(value, Mapping):
        yield path, f"a dict of {', '.join(sorted(map(str, value)))}"
        parts = {f"{path}[{key!r}]": part for key, part in value.items()}
    elif isinstance(value, list | tuple):
        yield path, f"a list of {len(value)}"
        parts = {f"{path}[{number}]": part for number, part in enumerate(value)}
    elif not isinstance(value, keras.Variable):
        yield path, type(value).__name__
        parts = {f"{path}.{name}": part for name, part in _options(value).items()}
    for name, part in parts.items():
        yield from _walk(name, part, depth + 1)


def _is_numbers(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(one, numbers.Real) for one in value)


def _numbers(path: str, value: Any) -> Iterator[tuple[str, str]]:
    try:
        array = np.asarray(keras.ops.convert_to_numpy(value), np.float32)
    except (TypeError, ValueError, NotImplementedError):  # Not numbers, or a tensor that a trace left behind.
        return
    if array.size <= 8:
        yield path, ", ".join(f"{one:g}" for one in array.flat)
    else:
        yield path, f"{array.size} numbers with checksum {zlib.crc32(array.tobytes()):08x}"


def _options(value: Any) -> dict[str, Any]:
    """The attributes of a loss, metric, optimizer or schedule that say what it computes."""
    kinds = (keras.Loss, keras.Metric, keras.Optimizer, keras.optimizers.schedules.LearningRateSchedule)
    if not isinstance(value, kinds):
        return {}
    found = {
        name: part
        for name, part in attributes_of(value).items()
        if name in keras_private.OPTION_ATTRIBUTES or not (name.startswith("_") or name == "built")
    }
    if not isinstance(value, keras.Metric):
        found.pop("name", None)  # Only a metric's name shows in the history.
    elif type(value).__module__.startswith("keras."):
        # Some work out more attributes from their first batch.
        kept = ("name", *keras_private.OPTION_ATTRIBUTES, *inspect.signature(type(value).__init__).parameters)
        found = {name: part for name, part in found.items() if name in kept}
    if "name" in found:  # Keras numbers an unnamed one anew in each copy.
        found["name"] = re.sub(r"_\d+$", "", str(found["name"]))
    # What holds variables is state, and may not have been made yet.
    return {
        name: part
        for name, part in found.items()
        if not any(isinstance(one, keras.Variable) for one in keras.tree.flatten(part))
    }


# Compiles a model's copy as the model is, where Keras would not: when its class overrides `compile`.
#
# The arguments of that call are gone by the time that we see the model. So this repeats what the call did: it passed
# some on to Keras's own `compile`, and set attributes.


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
            raise ModelError(f"Keras cannot save what the model is compiled with: {gist(error)}") from error

    def repeat_on(self, copy: keras.Model, custom_objects: Mapping[str, Any]) -> None:
        def rebuilt(config: Any) -> Any:
            try:
                return keras.saving.deserialize_keras_object(config, dict(custom_objects), safe_mode=False)
            except Exception as error:
                raise ModelError(f"Keras cannot load what the model is compiled with: {gist(error)}") from error

        keras.Model.compile(copy, **rebuilt(self.arguments))
        for name, config in self.attributes.items():
            value = custom_objects[_key(name)] if config is None else rebuilt(config)
            # A metric that the constructor made may have a second name, and has its place in `model.metrics`.
            if config is None or not are_alike(value, attributes_of(copy).get(name)):
                keras_private.set_on_built(copy, name, value)


def needs_repeating(model: keras.Model) -> bool:
    compiled = getattr(model, "compiled", False)
    return compiled and overrides(model, "compile") and not overrides(model, "compile_from_config")


def set_by_compile(model: keras.Model) -> dict[str, Any]:
    """The attributes that the class's own `compile` may have set: all but Keras's, and what the archive brings."""
    if not overrides(model, "compile"):
        return {}
    if not is_users(type(model).compile.__module__):  # keras-hub's sets none that train.
        return extras(model)
    blank = keras.Model(start := keras.Input((), name="blank"), start, name="blank")
    blank.compile(optimizer=None)
    return extras(model) | {
        name: value
        for name, value in keras_private.assigned_attributes(model).items()
        if not hasattr(blank, name) and all(map(_may_be_an_argument, keras.tree.flatten(value)))
        if keras.tree.flatten(value)
    }


def _may_be_an_argument(value: Any) -> bool:
    if inspect.isfunction(value) or isinstance(value, keras.Loss | keras.Metric):
        return is_for_compile(value)
    plain = isinstance(value, keras.Optimizer | numbers.Number | str | np.ndarray | None) or keras.ops.is_tensor(value)
    return not isinstance(value, keras.Layer | keras.Variable) and (plain or is_users(type(value).__module__))


def _key(name: str) -> str:
    return f"the attribute {name}"
