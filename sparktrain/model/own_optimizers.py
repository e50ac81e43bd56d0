"""The optimizers that a model holds: `model.optimizer`, and any that an overridden `compile` has set, as a GAN's."""

import contextlib
import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from sparktrain.model import keras_private, weights
from sparktrain.model.keras_private import (
    assigned_attributes,
    attributes_of,
    ftrl_state,
    rate_of,
    step_counter,
    unwrapped,
    variables_trained_by,
)
from sparktrain.model.packing import users_code
from sparktrain.protocol.tensors import Tensors, prefixed, under

Place = tuple[str, int]  # An attribute of the model, and a position in its list or dict. A bare optimizer has 0.

STEP = "step"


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

    def install(self, model: keras.Model, custom_objects: Mapping[str, Any]) -> Any:
        """Give the model a new one, which is not built."""
        optimizer = self.new(custom_objects)
        if self.undecayed:
            unwrapped(optimizer).exclude_from_weight_decay([model.weights[at] for at in self.undecayed])
        put(model, self.places, optimizer)
        return optimizer

    def new(self, custom_objects: Mapping[str, Any], rate: float | None = None) -> Any:
        """`rate` takes the place of its own learning rate."""
        config = copy.deepcopy(self.config)
        if rate is not None or self.schedule:
            _options(config)["learning_rate"] = self.rate(custom_objects) if rate is None else rate
        return keras.saving.deserialize_keras_object(config, dict(custom_objects), safe_mode=False)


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
        if len(found) > 1 and (variables := variables_trained_by(optimizer)):
            built_on = tuple(positions[id(one)] for one in variables if id(one) in positions)
        exempt = (keras_private.is_exempt_from_decay(optimizer, one.name, one) for one in model.weights)
        undecayed = tuple(at for at, is_exempt in enumerate(exempt) if is_exempt)
        iterations = int(step_counter(optimizer).numpy())
        serialized.append(SerializedOptimizer(tuple(places), config, iterations, undecayed, built_on, key))
    return tuple(serialized), code


def with_places(model: keras.Model) -> list[tuple[Any, list[Place]]]:
    found: dict[int, tuple[Any, list[Place]]] = {}
    holders = {name: one for name, one in assigned_attributes(model).items() if users_code.holds_optimizer(one)}
    for name in sorted(holders, key=lambda name: name != "optimizer"):
        for position, one in enumerate(keras.tree.flatten(holders[name])):
            if isinstance(one, keras.Optimizer):
                found.setdefault(id(one), (one, []))[1].append((name, position))
    return list(found.values())


def _options(config: dict[str, Any]) -> dict[str, Any]:
    """Of a serialized optimizer, looking through the wrapper that scales the loss."""
    options = config["config"]
    return _options(options["inner_optimizer"]) if "inner_optimizer" in options else options


# The state of a model's own optimizers as named tensors, so that training goes on where it has left off.
#
# A name begins with the optimizer's number. Then comes `step` for its count of steps; or a weight's position and the
# number of the slot; or `other` and a number. So names agree between copies that are built on different weights.


def _state_variables(model: keras.Model, optimizer: Any) -> dict[str, keras.Variable]:
    """Without the rate, which is a setting; the moving averages, which are merged as weights; and the tables' state."""
    inner, positions = unwrapped(optimizer), {id(one): at for at, one in enumerate(weights.own_variables_of(model))}
    means = keras_private.moving_averages(inner) if inner.use_ema and inner.built else []
    apart = set(map(id, [step_counter(inner), rate_of(inner), *means]))
    found, left = {STEP: step_counter(inner)}, {id(one): one for one in optimizer.variables if id(one) not in apart}
    for weight in variables_trained_by(optimizer):
        slots = [left.pop(id(one)) for one in keras_private.listed_state(inner, weight) if id(one) in left]
        if id(weight) in positions:
            found |= {f"{positions[id(weight)]}/{number}": slot for number, slot in enumerate(slots)}
    return found | {f"other/{number}": one for number, one in enumerate(left.values())}


def read_state(model: keras.Model) -> Tensors:
    """Nothing for an optimizer that has taken no step."""
    state: Tensors = {}
    for number, optimizer in enumerate(of(model)):
        if optimizer.built and int(step_counter(optimizer).numpy()):
            state |= prefixed(str(number), read_one(model, optimizer))
    return state


def read_one(model: keras.Model, optimizer: Any) -> Tensors:
    return {name: as_float(one) for name, one in _state_variables(model, optimizer).items()}


def write_state(model: keras.Model, state: Tensors) -> None:
    for number in range(len(of(model))):
        if own := under(str(number), state):
            write_one(model, built(model, number), own)


def write_one(model: keras.Model, optimizer: Any, state: Tensors) -> None:
    for name, variable in _state_variables(model, optimizer).items():
        if name in state and state[name].shape == tuple(variable.shape):
            value = state[name] if "float" in variable.dtype else np.rint(state[name])
            variable.assign(np.asarray(value, variable.dtype))


def as_float(variable: keras.Variable) -> np.ndarray:
    """So that the server can take the mean of several."""
    return np.array(variable.numpy(), None if "float" in variable.dtype else np.float64, order="C")


def built(model: keras.Model, number: int = 0) -> Any:
    """A lone optimizer that was built before layers were frozen or unfrozen gives way to a new one."""
    optimizers, trainable = of(model), model.trainable_weights
    optimizer = optimizers[number]
    if not optimizer.built:
        optimizer.build(trainable)
    elif len(optimizers) == 1 and list(map(id, variables_trained_by(optimizer))) != list(map(id, trainable)):
        (serialized,), code = serialize(model, schedules_as_code=True)
        state = read_one(model, optimizer)
        optimizer = serialized.install(model, users_code.by_name(users_code.among(optimizers)) | code)
        optimizer.build(trainable)
        write_one(model, optimizer, state)
    return optimizer


def steps_of(model: keras.Model) -> list[int]:
    return [int(step_counter(one).numpy()) for one in of(model)]


def set_steps(model: keras.Model, steps: Sequence[float]) -> None:
    for optimizer, step in zip(of(model), steps, strict=False):
        step_counter(optimizer).assign(max(0, round(step)))


# Ftrl does not move a weight: each step computes it anew from the optimizer's state, as (clip(z, l1) - z) / q.
#
# So a weight that a merge has changed would be back at the worker's own value after one step, unless z follows it.


def shift_ftrl(optimizer: Any) -> None:
    """Shift z by what the weights have moved. One that the L1 penalty holds at zero then stays there."""
    for weight, linear, z, q, l1 in _ftrl_terms(optimizer):
        linear.assign(z - q * weight.numpy() + (np.clip(z, -l1, l1) - z))


def settle_ftrl(optimizer: Any) -> None:
    """After a merge of both: make the weights zero where the state has them so, and z exact elsewhere."""
    for weight, linear, z, q, l1 in _ftrl_terms(optimizer):
        values = np.array(weight.numpy())
        values[(np.abs(z) <= l1) & (np.abs(q * values) <= l1)] = 0
        weight.assign(values)
        linear.assign(np.where(values == 0, np.clip(z, -l1, l1), -q * values - np.sign(values) * l1))


def _ftrl_terms(optimizer: Any) -> Iterator[tuple[keras.Variable, keras.Variable, np.ndarray, np.ndarray, float]]:
    ftrl = unwrapped(optimizer)
    if isinstance(ftrl, keras.optimizers.Ftrl) and (rate := float(keras.ops.convert_to_numpy(ftrl.learning_rate))):
        l1, l2 = ftrl.l1_regularization_strength, ftrl.l2_regularization_strength
        for weight in variables_trained_by(ftrl):
            accumulator, linear = ftrl_state(ftrl, weight)
            q = (accumulator.numpy() ** -ftrl.learning_rate_power + ftrl.beta) / rate + 2 * l2
            yield weight, linear, linear.numpy(), q, l1
