"""A Keras model's weights as the layout and tensors that the server works with."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from sparktrain.errors import ModelError
from sparktrain.framework.training import blended
from sparktrain.model import notes
from sparktrain.model.keras_private import all_layers, own_variables
from sparktrain.model.variables import averages, buffers
from sparktrain.model.vectors import tables
from sparktrain.protocol.layout import Layout, Role, Weight
from sparktrain.protocol.tensors import DTYPE_NAMES, Tensors

_set_apart: weakref.WeakValueDictionary[int, keras.Variable] = weakref.WeakValueDictionary()  # By id().


def set_apart(variables: Iterable[keras.Variable]) -> None:
    """A worker has added these to its copy of the model. They take no position among the weights."""
    _set_apart.update({id(variable): variable for variable in variables})


def own_variables_of(model: keras.Model) -> list[keras.Variable]:
    """Its weights, and then the buffers of any torch modules in it."""
    return [*(variable for variable in model.weights if id(variable) not in _set_apart), *buffers.of(model)]


def variables_of(model: keras.Model) -> list[keras.Variable]:
    """By their keys: the model's weights, and then any averages that are attached."""
    return [*own_variables_of(model), *(average for _, average in averages.pairs_of(model))]


def layout_of(model: keras.Model, own: Layout | None = None) -> Layout:
    """With any averages that are attached."""
    layout, pairs = own or own_layout(model), averages.pairs_of(model)
    added = [
        Weight(str(key), f"{one.path}/average", tuple(map(int, one.shape)), one.dtype, "statistic")
        for key, (one, _) in enumerate(pairs, len(layout.weights))
    ]
    return replace(layout, weights=(*layout.weights, *added))


def own_layout(model: keras.Model) -> Layout:
    """Roles go by the weights' flags, except where a fit has seen that training treats one otherwise."""
    layers, observed = all_layers(model), notes.of(model).roles
    trainable = {id(variable) for variable in model.trainable_weights}
    # Normalization's mean and variance are set by adapt(), not by training.
    fixed = {
        id(variable)
        for layer in layers
        if not layer.trainable or isinstance(layer, keras.layers.Normalization)
        for variable in layer.non_trainable_weights
    }
    # BatchNormalization goes by its own flag, also within a frozen model.
    normalizing = [one for one in layers if isinstance(one, keras.layers.BatchNormalization) and one.trainable]
    fixed -= {id(variable) for layer in normalizing for variable in layer.non_trainable_weights}
    # Made trainable, and perhaps frozen singly since: never a statistic.
    fixed |= {id(variable) for layer in layers for variable in own_variables(layer, trainable=True)}
    variances = {id(getattr(layer, "moving_variance", None)) for layer in normalizing}
    weights = []
    for position, variable in enumerate(own_variables_of(model)):
        if variable.dtype not in DTYPE_NAMES:
            raise ModelError(f"The weight {variable.path} has type {variable.dtype}, which cannot be exchanged.")
        role: Role
        if id(variable) in trainable and "float" in variable.dtype:
            role = "trainable"
        elif position in observed:
            role = observed[position]
        elif "float" not in variable.dtype or id(variable) in fixed or isinstance(variable, buffers.Buffer):
            role = "fixed"
        else:
            role = "variance" if id(variable) in variances else "statistic"
        weights.append(Weight(str(position), variable.path, tuple(map(int, variable.shape)), variable.dtype, role))
    return Layout(model.name, tuple(_kind(layer) for layer in layers[1:]), tuple(weights), tables.describe(model))


def read(model: keras.Model, weights: Iterable[Weight]) -> Tensors:
    """Copies, which the caller may overwrite."""
    variables = variables_of(model)
    return {weight.key: _owned(variables[int(weight.key)].numpy(), weight.dtype) for weight in weights}


def write(model: keras.Model, tensors: Tensors) -> None:
    variables = variables_of(model)
    for key, tensor in tensors.items():
        variables[int(key)].assign(np.asarray(tensor))


def copies(model: keras.Model, weights: Iterable[Weight]) -> dict[Weight, Any]:
    """On the device."""
    variables = variables_of(model)
    return {one: keras.ops.copy(keras.ops.stop_gradient(variables[int(one.key)].value)) for one in weights}


def blend(model: keras.Model, tensors: Tensors, marked: dict[Weight, Any]) -> None:
    """It empties `marked` as it goes."""
    variables = variables_of(model)
    while marked:
        weight, before = marked.popitem()
        variable = variables[int(weight.key)]
        merged = keras.ops.convert_to_tensor(np.asarray(tensors[weight.key]), weight.dtype)
        variable.assign(blended(weight, merged, before, keras.ops.stop_gradient(variable.value), keras.ops))


@contextlib.contextmanager
def restored(variables: Callable[[], Sequence[keras.Variable]]) -> Iterator[list[np.ndarray]]:
    """Put the variables' values back afterwards. They may be replaced meanwhile; one with a new shape is left."""
    saved = [np.array(variable.numpy()) for variable in variables()]
    try:
        yield saved
    finally:
        for variable, value in zip(variables(), saved, strict=False):
            if tuple(variable.shape) == value.shape:
                variable.assign(value)


def restore(model: keras.Model, tensors: Tensors) -> None:
    """Write all weights, fixed ones too. Normalization works from constants, which traced functions hold on to."""
    write(model, tensors)
    if adapted := [layer for layer in all_layers(model) if isinstance(layer, keras.layers.Normalization)]:
        for layer in adapted:
            layer.finalize_state()
        model.train_function = model.test_function = model.predict_function = None


def constrain(model: keras.Model) -> None:
    for variable in constrained(model):
        variable.assign(variable.constraint(variable))


def constrained(model: keras.Model) -> list[keras.Variable]:
    return [variable for variable in model.trainable_weights if variable.constraint is not None]


def starting_point(model: keras.Model) -> tuple[Layout, Tensors]:
    """The layout and weights of a model, or ModelError if it cannot be trained."""
    layout = layout_of(model)
    if not (layout.trainable or layout.trains_tables):
        raise ModelError(
            f"The model {model.name!r} has no trainable weights. Unfreeze some, or build it with keras.Input."
        )
    tensors = read(model, layout.weights)
    require_finite(layout, tensors)
    return layout, tensors


def require_finite(layout: Layout, tensors: Tensors) -> None:
    if weight := layout.first_non_finite(tensors):
        raise ModelError(f"The model's {weight} holds NaN or infinity. Build the model again, or load a sound one.")


def _owned(value: np.ndarray, dtype: str) -> np.ndarray:
    array = np.asarray(value, dtype=dtype, order="C")
    return array if array.flags.owndata and array.flags.writeable else array.copy()


def _kind(layer: keras.Layer) -> str:
    activation = getattr(getattr(layer, "activation", None), "__name__", None)
    return f"{type(layer).__name__}({activation})" if activation else type(layer).__name__
