"""The moving averages of the weights that `use_ema=True` keeps, and that a fit ends on.

During a fit they follow the model's weights in its layout, as moving statistics. So they are pushed, blended, rolled
back and checkpointed as those of batch normalization are.
"""

from __future__ import annotations

from dataclasses import dataclass

import keras

from sparktrain.model import keras_private
from sparktrain.model.keras_private import attributes_of, unwrapped
from sparktrain.model.variables import buffers
from sparktrain.protocol.tensors import Tensors

_ATTRIBUTE = "_sparktrain_averages"


@dataclass(frozen=True)
class _Attached:
    """Keras would save a bare list among the model's attributes."""

    pairs: list[tuple[keras.Variable, keras.Variable]]


def are_kept(model: keras.Model) -> bool:
    """As in Keras, only those of `model.optimizer` count."""
    return getattr(unwrapped(getattr(model, "optimizer", None)), "use_ema", False)


def pairs_of(model: keras.Model) -> list[tuple[keras.Variable, keras.Variable]]:
    """Each weight with its average. Empty unless they are attached."""
    attached = attributes_of(model).get(_ATTRIBUTE)
    return attached.pairs if attached else []


def attach(model: keras.Model) -> None:
    """Those of the optimizer, which must be built."""
    averages = keras_private.moving_averages(model.optimizer)
    by_weight = {id(weight): average for weight, average in zip(model.trainable_weights, averages, strict=True)}
    pairs = [(weight, by_weight.get(id(weight))) for weight in model.weights]
    attributes_of(model)[_ATTRIBUTE] = _Attached([pair for pair in pairs if pair[1] is not None])


def detach(model: keras.Model) -> None:
    attributes_of(model).pop(_ATTRIBUTE, None)


def overwrite_weights(model: keras.Model) -> None:
    """What Keras does at the end of a fit."""
    for weight, average in pairs_of(model):
        weight.assign(average.numpy())


def restart(model: keras.Model) -> None:
    for weight, average in pairs_of(model):
        average.assign(weight.numpy())


def in_place_of_weights(model: keras.Model, tensors: Tensors) -> Tensors:
    """A server's tensors as a model that has no averages attached would end on them."""
    count = len(model.weights) + len(buffers.of(model))
    trained = {id(one) for one in model.trainable_weights if not one.overwrite_with_gradient}
    averaged = [at for at, one in enumerate(model.weights) if id(one) in trained] if len(tensors) > count else []
    sources = {at: at for at in range(count)} | {at: count + number for number, at in enumerate(averaged)}
    return {str(at): tensors[str(source)] for at, source in sources.items()}
