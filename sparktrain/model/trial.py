"""Tries a model before a fit, and refuses one that workers would train otherwise than Keras does.

A trial runs on made-up rows and leaves the model as it was. It shows what training changes, and whether a copy is true.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from sparktrain.advice import marked
from sparktrain.data.feeding import Feeder
from sparktrain.data.signature import Signature
from sparktrain.errors import ModelError
from sparktrain.model import batches, keras_private, metrics, own_optimizers, tables, weights
from sparktrain.model.keras_private import attributes_of, overridden, step_counter, unwrapped, variables_trained_by
from sparktrain.model.packing import builders, compiling, users_code
from sparktrain.model.packing.users_code import overrides
from sparktrain.model.signature import probing
from sparktrain.model.signature.probing import TOLERANCE, agree, sample
from sparktrain.protocol.layout import Role
from sparktrain.protocol.tensors import Tensors
from sparktrain.settings import Training

logger = logging.getLogger(__name__)

ROWS, STEPS = 3, 2  # A copy of the weights that is updated before they are first moves in the second step.
SHIFT = 1000


def require_scorable(model: keras.Model) -> None:
    if not (getattr(model, "compiled", False) and own_optimizers.of(model)):
        how = "Call model.compile(optimizer=..., loss=...) first."
        if own_optimizers.of(model) and overrides(model, "compile"):
            how = f"{type(model).__name__}.compile must call super().compile()."
        raise ModelError(f"The model is not compiled. {how}")


def require_trainable(model: keras.Model, training: Training | None = None) -> None:
    require_scorable(model)
    name, optimizers = type(model).__name__, own_optimizers.of(model)
    # A task's own fit only preprocesses.
    fitter = next(kind for kind in type(model).__mro__ if "fit" in attributes_of(kind))
    if overrides(model, "fit") and "preprocess_samples" not in attributes_of(fitter):
        raise ModelError(
            f"{name} overrides fit(), which workers do not call.\n"
            "Move that work into train_step, a transform or a callback."
        )
    if any(isinstance(unwrapped(one), getattr(keras.optimizers, "MultiOptimizer", ())) for one in optimizers):
        raise ModelError("A worker steers one learning rate for each optimizer, so compile without MultiOptimizer.")
    if any(unwrapped(one).use_ema for one in optimizers if one is not getattr(model, "optimizer", None)):
        raise ModelError("Only the moving averages of model.optimizer are merged, so no other may have use_ema=True.")
    feature = "several optimizers" if len(optimizers) > 1 else "use_ema=True" if weights.keeps_averages(model) else None
    if feature and tables.layers_of(model):
        raise ModelError(f"A model with a ServerEmbedding cannot have {feature}.")
    if feature and training and training.gradients:
        rule = type(training.optimizer).__name__
        raise ModelError(
            f"Under {rule} the server takes every step, so the model cannot have {feature}.",
            *marked('\nPass `optimizer="adam"`.'),
        )
    held = set(map(id, users_code.reachable(model)))
    if any(id(part) in held for one in optimizers for part in (one, unwrapped(one), step_counter(one))):
        raise ModelError(
            "The model's code holds its optimizer in a closure or a global, and a worker has another one.\n"
            "Use self.optimizer, in the model's compute_loss or train_step."
        )
    _require_rebuildable(model)


def observe(model: keras.Model, signature: Signature) -> dict[int, Role]:
    """Try the model before a fit. Returns the roles of the weights that training treats otherwise than it seemed."""
    _require_additive_metrics(model, signature)
    return observed_roles(model, signature)


def require_true_copy(model: keras.Model, copy: keras.Model, signature: Signature) -> None:
    if what := difference(model, copy, signature, training=True):
        if builders.of(model):
            raise builders.another_model(f"on the same rows and weights, it differs in {what}")
        raise ModelError(
            f"The model's copy on a worker would not be the model: on the same rows, it differs in {what}.\n"
            f"Give each of your classes a get_config that holds all that it needs, or {builders.REMEDY}."
        )


def _require_additive_metrics(model: keras.Model, signature: Signature) -> None:
    """It warns of a metric about which made-up rows can tell nothing."""
    if not (unchecked := {metric.name for metric in metrics.own_metrics(model)}):
        return
    fault = None
    with contextlib.suppress(Exception), batches.states_restored(model):
        scorer = metrics.KerasScorer(model, Feeder(signature))
        fault, unchecked = scorer.check_additive(probing.made_up_batch(signature), "workers")
    if fault:
        raise ModelError(
            f"{fault}\nLet it keep only sums, and do the rest in result(); or compile the model without it."
        )
    for name in sorted(unchecked):
        logger.warning(
            "The metric %r could not be tried. Its training values are right only if its variables are sums over rows.",
            name,
        )


def _require_rebuildable(model: keras.Model) -> None:
    """A worker makes its optimizers from the configs of the model's."""
    originals = own_optimizers.of(model)
    try:
        serialized, code = own_optimizers.serialize(model, schedules_as_code=bool(builders.of(model)))
        copies = [one.new(users_code.by_name(users_code.among(originals)) | code) for one in serialized]
    except Exception:  # It may need the user's custom_objects. If not, packing the model fails too, and says why.
        return
    for original, copy in zip(originals, copies, strict=True):
        compiling.require_same_optimizer(original, copy)


def has_own_code(model: keras.Model) -> bool:
    """Keras's and keras-hub's layers train just the weights that they say, and save all their options."""
    libraries = ("keras_hub.", "sparktrain.")
    return bool(weights.buffers_of(model)) or any(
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
    own_optimizers.set_steps(copy, own_optimizers.steps_of(model))  # A loss may depend on it.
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
        batches.without_preprocessing(model, "train_on_batch")(*signature.batch(_made_up(signature)))


def _made_up(signature: Signature) -> list[Any]:
    return [keras.ops.convert_to_tensor(batches.to_tensor(one)) for one in probing.made_up_batch(signature, ROWS)]


@contextlib.contextmanager
def _left_as_it_was(model: keras.Model) -> Iterator[list[np.ndarray]]:
    """Gives the weights' values. Meanwhile random layers draw the same numbers in every copy."""
    seeds = keras_private.seed_states(model)
    variables = [*weights.own_variables_of(model), *seeds]
    with (
        weights.restored(lambda: variables) as saved,
        batches.states_restored(model),
        users_code.attributes_restored(model),
    ):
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
