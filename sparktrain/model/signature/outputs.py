"""What a Keras model puts out: its shape, and whether it stands for classes."""

from typing import Any

import keras

from sparktrain.errors import ModelError
from sparktrain.model import keras_private


def require_plain(model: Any) -> None:
    if not isinstance(model, keras.Model):
        kind = f"{type(model).__module__}.{type(model).__name__}"
        raise ModelError(f"model must be a Keras 3 model, not a {kind}. For a file, use sparktrain.load(uri).model.")
    _require_one(_declared(model))


def meaning_of(model: keras.Model) -> str:
    """Either "probabilities" or "logits" of one class for each row, or else "values"."""
    activation, loss = _last_activation(model), _loss_of(model)
    axes = [length for length in shape_of(model) if length != 1]
    if len(axes) > 1 or None in axes:
        return "values"  # Something for each pixel or time step.
    if activation == "softmax":
        return "probabilities"
    if activation == "log_softmax":
        return "logits"
    if (name := _stock_name(loss)) is None:
        return "probabilities" if activation == "sigmoid" and not axes else "values"
    if not any(word in name for word in ("crossentropy", "hinge", "kldivergence")):
        return "values"
    if axes and "categorical" not in name and name != "kldivergence":
        return "values"  # Units that each answer a question of their own: several labels, not one of several classes.
    options = loss.get_config() if isinstance(loss, keras.losses.Loss) else {}
    is_unbounded = options.get("from_logits") or "hinge" in name
    return "logits" if is_unbounded and activation != "sigmoid" else "probabilities"


def shape_of(model: keras.Model) -> tuple[int | None, ...]:
    """Of one row's output."""
    found = _declared(model) or _traced(model)
    _require_one(found)
    return tuple(found[0].shape[1:])


def _require_one(found: list[Any]) -> None:
    if len(found) > 1:
        raise ModelError(f"The model has {len(found)} outputs, and a Spark ML stage has one. Use SparkModel.")


def _declared(model: keras.Model) -> list[Any]:
    try:
        return list(model.outputs)
    except (AttributeError, ValueError, TypeError):  # Subclassed, or a Sequential that is not built.
        return []


def _traced(model: keras.Model) -> list[Any]:
    """A subclassed model remembers the shape that it was first called with, but not the type."""
    shape = (model.get_build_config() or {}).get("input_shape") or ()
    failure = None
    for dtype in (keras.config.floatx(), "int64", "string") if shape else ():
        try:
            return keras.tree.flatten(model.compute_output_spec(keras.KerasTensor((None, *shape[1:]), dtype)))
        except Exception as error:
            failure = failure or error
    raise ModelError(
        f"The shape of what the model {model.name!r} puts out is not known. "
        "Call it once on a batch, or start it with keras.Input."
    ) from failure


def _last_activation(layer: Any) -> str | None:
    """None if it cannot be told: a subclassed model may call its layers in any order."""
    if isinstance(layer, keras.Sequential) and layer.layers:
        return _last_activation(layer.layers[-1])
    if isinstance(layer, keras.Model):
        found = _declared(layer)
        return _last_activation(keras_private.producer_of(found[0])) if found else None
    # A Softmax layer and the operation keras.ops.softmax have no `activation`, but their classes have that name.
    name = getattr(getattr(layer, "activation", None), "__name__", type(layer).__name__.lower())
    return "log_softmax" if name == "logsoftmax" else name


def _loss_of(model: keras.Model) -> Any:
    loss = next(iter(keras.tree.flatten(getattr(model, "loss", None))), None)
    try:
        return keras.losses.get(loss) if isinstance(loss, str) else loss
    except ValueError:  # One of the user's, by name.
        return None


def _stock_name(loss: Any) -> str | None:
    """In lower case and without underscores. A subclass of a stock loss goes by that one's name."""
    for owner in type(loss).__mro__ if isinstance(loss, keras.losses.Loss) else [loss]:
        name = getattr(owner, "__name__", "")
        if getattr(owner, "__module__", "").startswith("keras.") and name not in ("Loss", "LossFunctionWrapper"):
            return name.lower().replace("_", "")
    return None
