"""A Keras model's weights as the layout and tensors that the server works with."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from sparktrain.errors import ModelError
from sparktrain.model import notes, tables
from sparktrain.model.keras_private import all_layers, moving_averages, own_variables, unwrapped
from sparktrain.protocol.layout import BUFFER_SUFFIX, Layout, Role, Weight
from sparktrain.protocol.tensors import DTYPE_NAMES, Tensors

_set_apart: weakref.WeakValueDictionary[int, keras.Variable] = weakref.WeakValueDictionary()  # By id().
_OWNED: Any = ("ENSUREARRAY", "C_CONTIGUOUS", "OWNDATA", "WRITEABLE")

Adapters = Mapping[int, dict[str, Any]]  # The arguments of `enable_lora`, by the layer's position.


def set_apart(variables: Iterable[keras.Variable]) -> None:
    """A worker has added these to its copy of the model. They take no position among the weights."""
    _set_apart.update({id(variable): variable for variable in variables})


def own_variables_of(model: keras.Model) -> list[keras.Variable]:
    """Its weights, and then the buffers of any torch modules in it."""
    return [*(variable for variable in model.weights if id(variable) not in _set_apart), *buffers_of(model)]


def variables_of(model: keras.Model) -> list[keras.Variable]:
    """By their keys: the model's weights, and then any averages that are attached."""
    return [*own_variables_of(model), *(average for _, average in notes.of(model).averages)]


def layout_of(model: keras.Model, own: Layout | None = None) -> Layout:
    """With any averages that are attached."""
    layout, pairs = own or own_layout(model), notes.of(model).averages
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
        elif "float" not in variable.dtype or id(variable) in fixed or isinstance(variable, Buffer):
            role = "fixed"
        else:
            role = "variance" if id(variable) in variances else "statistic"
        weights.append(Weight(str(position), variable.path, tuple(map(int, variable.shape)), variable.dtype, role))
    return Layout(model.name, tuple(_kind(layer) for layer in layers[1:]), tuple(weights), tables.describe(model))


def read(model: keras.Model, weights: Iterable[Weight]) -> Tensors:
    """Copies, which the caller may overwrite."""
    variables = variables_of(model)
    return {weight.key: np.require(variables[int(weight.key)].numpy(), weight.dtype, _OWNED) for weight in weights}


def write(model: keras.Model, tensors: Tensors) -> None:
    variables = variables_of(model)
    for key, tensor in tensors.items():
        variables[int(key)].assign(np.asarray(tensor))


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


def _kind(layer: keras.Layer) -> str:
    activation = getattr(getattr(layer, "activation", None), "__name__", None)
    return f"{type(layer).__name__}({activation})" if activation else type(layer).__name__


# The moving averages of the weights that `use_ema=True` keeps, and that a fit ends on.
#
# During a fit they follow the model's weights in its layout, as moving statistics. So they are pushed, blended, rolled
# back and checkpointed as those of batch normalization are.


def keeps_averages(model: keras.Model) -> bool:
    """As in Keras, only those of `model.optimizer` count."""
    return getattr(unwrapped(getattr(model, "optimizer", None)), "use_ema", False)


def attach_averages(model: keras.Model) -> None:
    """Those of the optimizer, which must be built."""
    averages = moving_averages(model.optimizer)
    by_weight = {id(weight): average for weight, average in zip(model.trainable_weights, averages, strict=True)}
    pairs = [(weight, by_weight.get(id(weight))) for weight in model.weights]
    notes.of(model).averages = [pair for pair in pairs if pair[1] is not None]


def averages_in_place(model: keras.Model, tensors: Tensors) -> Tensors:
    """A server's tensors as a model that has no averages attached would end on them."""
    count = len(model.weights) + len(buffers_of(model))
    trained = {id(one) for one in model.trainable_weights if not one.overwrite_with_gradient}
    averaged = [at for at, one in enumerate(model.weights) if id(one) in trained] if len(tensors) > count else []
    sources = {at: at for at in range(count)} | {at: count + number for number, at in enumerate(averaged)}
    return {str(at): tensors[str(source)] for at, source in sources.items()}


# The buffers of wrapped torch modules, such as a batch norm's statistics. Keras tracks only their parameters.


class Buffer:
    """It does what this package needs of a `keras.Variable`. Its tensor is found by name, since it may be replaced."""

    trainable = False

    def __init__(self, layer: keras.Layer, name: str) -> None:
        self._module, self._name, self.path = layer.module, name, f"{layer.name}/{name}{BUFFER_SUFFIX}"
        self.shape, self.dtype = tuple(self.value.shape), str(self.value.dtype).removeprefix("torch.")

    def numpy(self) -> np.ndarray:
        return np.array(keras.ops.convert_to_numpy(self.value))

    def assign(self, value: Any) -> None:
        self.value.data.copy_(keras.ops.convert_to_tensor(value, self.dtype))

    @property
    def value(self) -> Any:
        return self._module.get_buffer(self._name)


def buffers_of(model: keras.Model) -> list[Buffer]:
    if keras.backend.backend() != "torch":
        return []
    wrappers = [layer for layer in all_layers(model) if isinstance(layer, keras.layers.TorchModuleWrapper)]
    found = [Buffer(layer, name) for layer in wrappers for name, _ in layer.module.named_buffers()]
    return [one for one in found if one.dtype in DTYPE_NAMES]


# LoRA, which does not survive a `.keras` file: Keras folds its matrices into the kernel, and keras-hub forgets it.


def lora_adapters(model: keras.Model) -> Adapters:
    return {
        at: {"rank": layer.lora_rank} | ({"lora_alpha": layer.lora_alpha} if hasattr(layer, "lora_alpha") else {})
        for at, layer in enumerate(all_layers(model))
        if getattr(layer, "lora_enabled", False)
    }


def enable_lora(model: keras.Model, adapters: Adapters) -> None:
    """If the model is another one, its layout will show that."""
    for at, layer in enumerate(all_layers(model)):
        if at in adapters and not getattr(layer, "lora_enabled", True):
            layer.enable_lora(**adapters[at])


def folded_weights(model: keras.Model) -> list[int]:
    """The positions of the weights that a file does not hold as they are."""
    layers = all_layers(model)
    folded = {id(variable) for at in lora_adapters(model) for variable in layers[at].weights}
    return [at for at, variable in enumerate(model.weights) if id(variable) in folded]
