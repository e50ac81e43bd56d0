"""Models that workers would train otherwise than Keras does. Each is refused by name, before any job."""

from __future__ import annotations

import contextlib
import logging

import keras

from sparktrain.advice import marked
from sparktrain.data.feeding import Feeder
from sparktrain.data.signature import Signature
from sparktrain.errors import ModelError
from sparktrain.model.feeding import batches
from sparktrain.model.keras_private import attributes_of, step_counter, unwrapped
from sparktrain.model.metrics import additivity
from sparktrain.model.metrics.scoring import KerasScorer
from sparktrain.model.optimizers import own_optimizers
from sparktrain.model.packing import builders, compiling, users_code
from sparktrain.model.packing.users_code import overrides
from sparktrain.model.signature import probing
from sparktrain.model.trying import trial
from sparktrain.model.variables import averages
from sparktrain.model.vectors import tables
from sparktrain.protocol.layout import Role
from sparktrain.settings import Training

logger = logging.getLogger(__name__)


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
    feature = "several optimizers" if len(optimizers) > 1 else "use_ema=True" if averages.are_kept(model) else None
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
    return trial.observed_roles(model, signature)


def require_true_copy(model: keras.Model, copy: keras.Model, signature: Signature) -> None:
    if what := trial.difference(model, copy, signature, training=True):
        if builders.of(model):
            raise builders.another_model(f"on the same rows and weights, it differs in {what}")
        raise ModelError(
            f"The model's copy on a worker would not be the model: on the same rows, it differs in {what}.\n"
            f"Give each of your classes a get_config that holds all that it needs, or {builders.REMEDY}."
        )


def _require_additive_metrics(model: keras.Model, signature: Signature) -> None:
    """It warns of a metric about which made-up rows can tell nothing."""
    if not (unchecked := {metric.name for metric in additivity.own_metrics(model)}):
        return
    fault = None
    with contextlib.suppress(Exception), batches.states_restored(model):
        score = KerasScorer(model, Feeder(signature)).score
        fault, unchecked = additivity.check(model, score, probing.made_up_batch(signature), "workers")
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
