"""Try a model on made-up rows, and leave it as it was. That shows what training changes, and whether a copy is true."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from sparktrain.data.signature import Signature
from sparktrain.errors import ModelError
from sparktrain.model import keras_private
from sparktrain.model.feeding import batches, tasks
from sparktrain.model.keras_private import overridden, variables_trained_by
from sparktrain.model.optimizers import optimizer_state, own_optimizers
from sparktrain.model.packing import users_code
from sparktrain.model.signature import probing
from sparktrain.model.signature.probing import TOLERANCE, agree, sample
from sparktrain.model.variables import attributes, buffers, weights
from sparktrain.protocol.layout import Role
from sparktrain.protocol.tensors import Tensors

ROWS, STEPS = 3, 2  # A copy of the weights that is updated before they are first moves in the second step.
SHIFT = 1000


def has_own_code(model: keras.Model) -> bool:
    """Keras's and keras-hub's layers train just the weights that they say, and save all their options."""
    libraries = ("keras_hub.", "sparktrain.")
    return bool(buffers.of(model)) or any(
        not one.__module__.startswith(libraries) for one in users_code.in_model(model)
    )


def observed_roles(model: keras.Model, signature: Signature) -> dict[int, Role]:
    """For the weights that training changes with no optimizer, where their flags say otherwise.

    One whose change does not depend on its value is a counter, and the changes of all workers add up.
    """
    layout = weights.own_layout(model)
    watched = [one for one in layout.weights if one.role != "trainable"]
    if not (watched and has_own_code(model)):
        return {}
    moves = _moves(model, signature, lambda at, move: move if layout.weights[at].role != "trainable" else None)
    moved = {at: move for at, move in moves.items() if move is not None and move.any()}
    shifted = _moves(model, signature, lambda at, move: move if at in moved else None, moved) if moved else {}
    roles: dict[int, Role] = {}
    for at, move in moved.items():
        weight = layout.weights[at]
        if at in shifted and weight.dtype != "bool" and np.allclose(shifted[at], move, TOLERANCE, TOLERANCE):
            roles[at] = "counter"
        elif "float" not in weight.dtype:
            raise ModelError(
                f"Training changes the {weight.dtype} weight {weight.path}, and not by adding to it, so the workers' "
                "values cannot be merged.\nGive it a float type, or set it from a callback."
            )
        elif weight.role in ("fixed", "counter"):
            roles[at] = "statistic"
    return {at: role for at, role in roles.items() if role != layout.weights[at].role}


def difference(model: keras.Model, copy: keras.Model, signature: Signature, *, training: bool) -> str | None:
    """The first of their outputs, their loss and, with `training`, their updates in which the two differ."""
    optimizer_state.set_steps(copy, optimizer_state.steps_of(model))  # A loss may depend on it.
    batches.write_states(copy, batches.read_states(model))
    expected, found = (_behaviour(one, signature, training=training) for one in (model, copy))
    if not (differing := [name for name in expected if name in found and not agree(expected[name], found[name])]):
        return None
    again = _behaviour(model, signature, training=training)  # What it draws at random with no seed tells nothing.
    return next((name for name in differing if name in again and agree(expected[name], again[name])), None)


def _behaviour(model: keras.Model, signature: Signature, *, training: bool) -> Tensors:
    """Whatever can be had: a model with its own train_step need not be callable, nor take made-up rows."""
    found: Tensors = {}
    with _left_as_it_was(model), contextlib.suppress(Exception):
        x, y, weight = keras.utils.unpack_x_y_sample_weight(signature.batch(_made_up(signature)))
        outputs = model(x)
        found["its outputs"] = np.concatenate([sample(one) for one in keras.tree.flatten(outputs)])
        if model.compiled:
            found["its loss"] = sample(model.compute_loss(x, y, outputs, weight))
    if training and has_own_code(model):
        variables = weights.own_variables_of(model)
        moves = _moves(model, signature, lambda _, move: sample(move))
        found |= {
            f"a step's change to weight {at} ({variables[at].path.rpartition('/')[2]})": moves[at] for at in moves
        }
    return found


def _moves(
    model: keras.Model,
    signature: Signature,
    keep: Callable[[int, np.ndarray], Any],
    shift: Mapping[int, Any] | None = None,
) -> dict[int, Any]:
    """What `keep` makes of each weight's change in training. The weights in `shift` start from other values."""
    variables, trainable = weights.own_variables_of(model), set(map(id, model.trainable_weights))
    with _left_as_it_was(model) as saved, _with_plain_optimizers(model) as optimizers:
        before = [
            saved[at] + np.array(SHIFT).astype(saved[at].dtype) if at in (shift or ()) else saved[at]
            for at in range(len(variables))
        ]
        for at in shift or ():
            variables[at].assign(before[at])
        try:
            for _ in range(STEPS):
                _step(model, signature)
        except Exception:
            return {}
        for one in (one for optimizer in optimizers for one in variables_trained_by(optimizer)):
            if id(one) not in trainable and any(one is own for own in variables):
                raise ModelError(
                    f"{type(model).__name__}.train_step trains {one.path}, which is frozen now, so that would not be "
                    "merged.\nLeave it trainable, and give each optimizer only its own weights."
                )
        with np.errstate(all="ignore"):
            moves = (
                np.subtract(one.numpy(), old, dtype=np.float64) for one, old in zip(variables, before, strict=True)
            )
            return {at: keep(at, np.where(np.isnan(move), 0, move)) for at, move in enumerate(moves)}


def _step(model: keras.Model, signature: Signature) -> None:
    if keras.backend.backend() != "jax":
        model.train_step(signature.data(_made_up(signature)))
        return
    with overridden(model, "train_function", None):
        tasks.without_preprocessing(model, "train_on_batch")(*signature.batch(_made_up(signature)))


def _made_up(signature: Signature) -> list[Any]:
    return [keras.ops.convert_to_tensor(batches.to_tensor(one)) for one in probing.made_up_batch(signature, ROWS)]


@contextlib.contextmanager
def _left_as_it_was(model: keras.Model) -> Iterator[list[np.ndarray]]:
    """Gives the weights' values. Meanwhile random layers draw the same numbers in every copy."""
    seeds = keras_private.seed_states(model)
    variables = [*weights.own_variables_of(model), *seeds]
    with weights.restored(lambda: variables) as saved, batches.states_restored(model), attributes.restored(model):
        for number, seed in enumerate(seeds):
            seed.assign(np.array([number, 0], seed.dtype))
        try:
            yield saved
        finally:
            model.reset_metrics()


@contextlib.contextmanager
def _with_plain_optimizers(model: keras.Model) -> Iterator[list[Any]]:
    """The model's own would take twice its memory, and change. They are compared by their options instead."""
    with contextlib.ExitStack() as undo:
        stand_ins = []
        for optimizer, places in own_optimizers.with_places(model):
            stand_ins.append(plain := keras.optimizers.SGD(0.1, clipnorm=1.0))
            if optimizer.built and len(own_optimizers.of(model)) > 1:
                plain.build(variables_trained_by(optimizer))
            undo.callback(own_optimizers.put, model, places, optimizer)
            own_optimizers.put(model, places, plain)
        yield stand_ins
