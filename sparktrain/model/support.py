"""Models that workers would train otherwise than Keras does. Each is refused by name, before any job."""

from __future__ import annotations

import contextlib
import logging

import keras
import numpy as np

from sparktrain.data.feeding import Feeder
from sparktrain.data.signature import TEXT, Field, Signature
from sparktrain.errors import ModelError
from sparktrain.model import additivity, batches, compiling, weights
from sparktrain.model.keras_private import all_layers, attributes_of, own_variables, unwrapped
from sparktrain.model.scoring import Scorer
from sparktrain.model.serialized import by_name, users_code_in

logger = logging.getLogger(__name__)

MADE_UP_ROWS = 16


def require_scorable(model: keras.Model) -> None:
    if not getattr(model, "compiled", False) or getattr(model, "optimizer", None) is None:
        _require_one_optimizer(model)
        raise ModelError("The model is not compiled. Call model.compile(optimizer=..., loss=...) first.")
    # A keras-hub task preprocesses in its own fit and evaluate, outside the steps that are run here.
    if _is_task(model) and getattr(model, "preprocessor", True) is not None:
        raise ModelError(
            f"{type(model).__name__} has a preprocessor, which sparktrain's training and evaluation would skip.\n"
            "Set model.preprocessor = None, and apply it to the data first or in a transform."
        )


def require_trainable(model: keras.Model) -> None:
    require_scorable(model)
    _require_one_optimizer(model)
    if overrides(model, "fit") and not _is_task(model):
        raise ModelError(
            f"{type(model).__name__} overrides fit(), which workers do not call.\n"
            "Move that work into train_step, a transform or a callback."
        )
    optimizer = unwrapped(model.optimizer)
    if isinstance(optimizer, getattr(keras.optimizers, "MultiOptimizer", ())):
        raise ModelError("A worker has one optimizer with one learning rate, so compile without MultiOptimizer.")
    if optimizer.use_ema:
        raise ModelError(
            "With use_ema=True, Keras ends on the optimizer's moving average of the weights, and the merged weights "
            "have none.\nCompile the model without use_ema."
        )
    _require_rebuildable(model)


def require_mergeable(model: keras.Model, signature: Signature) -> None:
    """What training changes must add up over workers. It is tried on made-up rows, if there is any doubt."""
    _require_additive_metrics(model, signature)
    counters = [
        one
        for layer in all_layers(model)
        if not type(layer).__module__.startswith(("keras.", "sparktrain."))
        for one in own_variables(layer, trainable=False)
        if "float" not in one.dtype
    ]
    if not counters:
        return
    before = [np.array(one.numpy()) for one in counters]
    with weights.restored(lambda: model.non_trainable_variables):
        with contextlib.suppress(Exception), batches.states_restored(model):
            model(signature.batch(list(map(batches.to_tensor, _made_up_batch(signature))))[0], training=True)
        changed = [one for one, value in zip(counters, before, strict=True) if not np.array_equal(one.numpy(), value)]
    if changed:
        raise ModelError(
            f"Training changes the {changed[0].dtype} weight {changed[0].path}, and only floats are merged.\n"
            "Give it a float type, or set it from a callback."
        )


def overrides(model: keras.Model, method: str) -> bool:
    return not getattr(type(model), method).__module__.startswith("keras.")


def _require_additive_metrics(model: keras.Model, signature: Signature) -> None:
    """It warns of a metric about which made-up rows can tell nothing."""
    if not (unchecked := {metric.name for metric in additivity.own_metrics(model)}):
        return
    fault = None
    with contextlib.suppress(Exception), batches.states_restored(model):
        score = Scorer(model, Feeder(signature)).score
        fault, unchecked = additivity.check(model, score, _made_up_batch(signature), "workers")
    if fault:
        raise ModelError(
            f"{fault}\nLet it keep only sums, and do the rest in result(); or compile the model without it."
        )
    for name in sorted(unchecked):
        logger.warning(
            "The metric %r could not be tried. Its training values are right only if its variables are sums over rows.",
            name,
        )


def _made_up_batch(signature: Signature) -> list[np.ndarray]:
    rng = np.random.default_rng(0)

    def rows(field: Field, shape: tuple[int, ...]) -> np.ndarray:
        if field.dtype in TEXT:
            return np.full(shape, b"a", object)
        if field.classes or field.exact or "float" not in field.dtype:
            return rng.integers(0, field.classes or 2, shape).astype(field.dtype)
        values = rng.random(shape)
        if field.kind == "label" and not (field.unit or field.one_hot):  # A metric may count only large ones.
            values[1::2] *= 1000
        return values.astype(field.dtype)

    return list(map(rows, signature.fed, signature.batch_shapes(MADE_UP_ROWS)))


def _require_rebuildable(model: keras.Model) -> None:
    """A worker makes its optimizer from the config of the model's."""
    owned = by_name(users_code_in(model))
    try:
        copy = keras.saving.deserialize_keras_object(keras.optimizers.serialize(model.optimizer), owned, False)
    except Exception:  # It may need the user's custom_objects. If not, packing the model fails too, and says why.
        return
    compiling.require_same_optimizer(model.optimizer, copy)


def _is_task(model: keras.Model) -> bool:
    return hasattr(model, "preprocess_samples")


def _require_one_optimizer(model: keras.Model) -> None:
    """What else an overridden compile() sets is checked on the model's copy."""
    if not overrides(model, "compile") or overrides(model, "compile_from_config"):
        return
    others = [
        name
        for name, value in attributes_of(model).items()
        if isinstance(value, keras.Optimizer) and value is not getattr(model, "optimizer", None)
    ]
    if others:
        raise ModelError(
            f"{type(model).__name__} overrides compile(), and has optimizers of its own ({', '.join(others)}).\n"
            "A worker has only model.optimizer, so a model such as a GAN must be trained with Keras's own fit."
        )
