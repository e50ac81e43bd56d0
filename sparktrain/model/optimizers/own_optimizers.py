"""The optimizers that a model holds: `model.optimizer`, and any that an overridden `compile` has set, as a GAN's."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import keras

from sparktrain.model import keras_private
from sparktrain.model.keras_private import attributes_of, rate_of, unwrapped

Place = tuple[str, int]  # An attribute of the model, and a position in its list or dict. A bare optimizer has 0.


@dataclass(frozen=True)
class SerializedOptimizer:
    """It travels apart from the archive, which forgets a rate set after compile(), and loss scaling."""

    places: tuple[Place, ...]
    config: dict[str, Any]
    iterations: int  # With those that only accumulate gradients, as a schedule counts.
    undecayed: tuple[int, ...]  # Positions of the weights that are exempt from weight decay.
    built_on: tuple[int, ...] | None  # Those of its variables, if it is one of several and has been built.
    schedule: str | None  # Its key among the custom objects, if it travels as code and not in `config`.

    @property
    def is_main(self) -> bool:
        return ("optimizer", 0) in self.places

    def rate(self, custom_objects: Mapping[str, Any]) -> Any:
        """A number, a schedule or a function."""
        rate = custom_objects[self.schedule] if self.schedule else _options(self.config)["learning_rate"]
        if not isinstance(rate, dict):
            return rate
        return keras.saving.deserialize_keras_object(rate, dict(custom_objects), safe_mode=False)

    def install(self, model: keras.Model, custom_objects: Mapping[str, Any], rate: float | None = None) -> Any:
        """Give the model a new one, which is not built. `rate` takes the place of its own."""
        optimizer = self.new(custom_objects, rate)
        if self.undecayed:
            unwrapped(optimizer).exclude_from_weight_decay([model.weights[at] for at in self.undecayed])
        self.put(model, optimizer)
        return optimizer

    def new(self, custom_objects: Mapping[str, Any], rate: float | None = None) -> Any:
        config = copy.deepcopy(self.config)
        if rate is not None or self.schedule:
            _options(config)["learning_rate"] = self.rate(custom_objects) if rate is None else rate
        return keras.saving.deserialize_keras_object(config, dict(custom_objects), safe_mode=False)

    def put(self, model: keras.Model, optimizer: Any) -> None:
        put(model, self.places, optimizer)


def put(model: keras.Model, places: Iterable[Place], optimizer: Any) -> None:
    for name, position in places:
        holder = attributes_of(model).get(name)
        if isinstance(holder, list | tuple | dict):
            items = keras.tree.flatten(holder)
            items[position] = optimizer
            attributes_of(model)[name] = keras.tree.pack_sequence_as(holder, items)
        else:
            attributes_of(model)[name] = optimizer


def of(model: keras.Model) -> list[Any]:
    """`model.optimizer` comes first, if there is one."""
    return [optimizer for optimizer, _ in with_places(model)]


def scheduled(model: keras.Model) -> list[Any]:
    return [one for one in of(model) if callable(rate_of(one))]


def serialize(
    model: keras.Model, *, schedules_as_code: bool = False
) -> tuple[tuple[SerializedOptimizer, ...], dict[str, Any]]:
    """Also gives the custom objects that they need for `schedules_as_code`, under which none needs a get_config."""
    found, serialized, code = with_places(model), [], {}
    positions = {id(variable): at for at, variable in enumerate(model.weights)}
    for number, (optimizer, places) in enumerate(found):
        key, built_on = None, None
        with contextlib.ExitStack() as undo:
            if schedules_as_code and callable(rate_of(optimizer)):
                code[key := f"schedule of optimizer {number}"] = rate_of(optimizer)
                undo.enter_context(keras_private.rate_replaced(optimizer, keras.Variable(0.0)))
            config = keras.optimizers.serialize(optimizer)
        if len(found) > 1 and (variables := keras_private.variables_trained_by(optimizer)):
            built_on = tuple(positions[id(one)] for one in variables if id(one) in positions)
        exempt = (keras_private.is_exempt_from_decay(optimizer, one.name, one) for one in model.weights)
        undecayed = tuple(at for at, is_exempt in enumerate(exempt) if is_exempt)
        iterations = int(keras_private.step_counter(optimizer).numpy())
        serialized.append(SerializedOptimizer(tuple(places), config, iterations, undecayed, built_on, key))
    return tuple(serialized), code


def with_places(model: keras.Model) -> list[tuple[Any, list[Place]]]:
    found: dict[int, tuple[Any, list[Place]]] = {}
    for name, value in sorted(
        keras_private.assigned_attributes(model).items(), key=lambda item: item[0] != "optimizer"
    ):
        parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
        if any(isinstance(one, keras.Optimizer) for one in parts):
            for position, one in enumerate(keras.tree.flatten(value)):
                if isinstance(one, keras.Optimizer):
                    found.setdefault(id(one), (one, []))[1].append((name, position))
    return list(found.values())


def _options(config: dict[str, Any]) -> dict[str, Any]:
    """Of a serialized optimizer, looking through the wrapper that scales the loss."""
    options = config["config"]
    return _options(options["inner_optimizer"]) if "inner_optimizer" in options else options
