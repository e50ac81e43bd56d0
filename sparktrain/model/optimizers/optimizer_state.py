"""The state of a model's own optimizers as named tensors, so that training goes on where it has left off.

A name begins with the optimizer's number. Then comes `step` for its count of steps; or a weight's position and the
number of the slot; or `other` and a number. So names agree between copies that are built on different weights.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from sparktrain.model import keras_private
from sparktrain.model.keras_private import step_counter, unwrapped, variables_trained_by
from sparktrain.model.optimizers import own_optimizers
from sparktrain.model.packing import users_code
from sparktrain.model.variables import averages, weights
from sparktrain.protocol.tensors import Tensors, prefixed, under

STEP = "step"


def variables_of(model: keras.Model, optimizer: Any) -> dict[str, keras.Variable]:
    """Without the rate, which is a setting; the moving averages, which are merged as weights; and the tables' state."""
    inner, positions = unwrapped(optimizer), {id(one): at for at, one in enumerate(weights.own_variables_of(model))}
    means = keras_private.moving_averages(inner) if inner.use_ema and inner.built else []
    apart = set(map(id, [step_counter(inner), keras_private.rate_of(inner), *means]))
    found, left = {STEP: step_counter(inner)}, {id(one): one for one in optimizer.variables if id(one) not in apart}
    for weight in variables_trained_by(optimizer):
        slots = [left.pop(id(one)) for one in keras_private.listed_state(inner, weight) if id(one) in left]
        if id(weight) in positions:
            found |= {f"{positions[id(weight)]}/{number}": slot for number, slot in enumerate(slots)}
    return found | {f"other/{number}": one for number, one in enumerate(left.values())}


def read(model: keras.Model) -> Tensors:
    """Nothing for an optimizer that has taken no step."""
    state: Tensors = {}
    for number, optimizer in enumerate(own_optimizers.of(model)):
        if optimizer.built and int(step_counter(optimizer).numpy()):
            state |= prefixed(str(number), read_one(model, optimizer))
    return state


def read_one(model: keras.Model, optimizer: Any) -> Tensors:
    return {name: as_float(one) for name, one in variables_of(model, optimizer).items()}


def write(model: keras.Model, state: Tensors) -> None:
    for number in range(len(own_optimizers.of(model))):
        if own := under(str(number), state):
            write_one(model, built(model, number), own)


def write_one(model: keras.Model, optimizer: Any, state: Tensors) -> None:
    for name, variable in variables_of(model, optimizer).items():
        if name in state and state[name].shape == tuple(variable.shape):
            assign(variable, state[name])


def as_float(variable: keras.Variable) -> np.ndarray:
    """So that the server can take the mean of several."""
    return np.array(variable.numpy(), None if "float" in variable.dtype else np.float64, order="C")


def assign(variable: keras.Variable, value: np.ndarray) -> None:
    variable.assign(np.asarray(value if "float" in variable.dtype else np.rint(value), variable.dtype))


def built(model: keras.Model, number: int = 0) -> Any:
    """A lone optimizer that was built before layers were frozen or unfrozen gives way to a new one."""
    optimizers, trainable = own_optimizers.of(model), model.trainable_weights
    optimizer = optimizers[number]
    if (
        len(optimizers) == 1
        and optimizer.built
        and list(map(id, variables_trained_by(optimizer))) != list(map(id, trainable))
    ):
        (serialized,), code = own_optimizers.serialize(model, schedules_as_code=True)
        state = read_one(model, optimizer)
        optimizer = serialized.install(model, users_code.by_name(users_code.among(optimizers)) | code)
        optimizer.build(trainable)
        write_one(model, optimizer, state)
    if not optimizer.built:
        optimizer.build(trainable)
    return optimizer


@contextlib.contextmanager
def with_averages(model: keras.Model) -> Iterator[None]:
    """On the driver: attach any that the optimizer keeps. They start at the weights, where a fit leaves them."""
    if averages.are_kept(model):
        built(model)
        averages.attach(model)
        averages.restart(model)
    try:
        yield
    finally:
        averages.detach(model)


def steps_of(model: keras.Model) -> list[int]:
    return [int(step_counter(one).numpy()) for one in own_optimizers.of(model)]


def set_steps(model: keras.Model, steps: Sequence[float]) -> None:
    for optimizer, step in zip(own_optimizers.of(model), steps, strict=False):
        step_counter(optimizer).assign(max(0, round(step)))


def left_out_of_files(model: keras.Model) -> contextlib.ExitStack:
    """For a copy that predicts, or that gets its state from the server."""
    with contextlib.ExitStack() as undo:
        for outer in own_optimizers.of(model):
            for optimizer in {outer, unwrapped(outer)}:
                undo.enter_context(keras_private.overridden(optimizer, "save_own_variables", lambda _store: None))
        return undo.pop_all()
