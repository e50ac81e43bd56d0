"""How a model takes a batch: as tensors, perhaps of one size only, and perhaps with state from the batch before."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from sparktrain.data.signature import Signature
from sparktrain.errors import ModelError
from sparktrain.model import weights
from sparktrain.model.keras_private import all_layers, graph_of, is_task


def to_tensor(array: np.ndarray) -> Any:
    """Keras takes arrays of numbers as they are, and strings only as TensorFlow's tensors."""
    if array.dtype != object:
        return array
    import tensorflow as tf

    return tf.constant(array, tf.string)


def as_input(signature: Signature, arrays: Sequence[np.ndarray]) -> Any:
    """The model's x. Keras takes no mix of tensors and arrays."""
    tensors = list(map(to_tensor, arrays))
    if any(array.dtype == object for array in arrays):
        tensors = list(map(keras.ops.convert_to_tensor, tensors))
    return signature.batch(tensors)[0]


def without_preprocessing(model: keras.Model, method: str) -> Callable[..., Any]:
    """`fit`, `evaluate` or one of their kin, for batches that are fed."""
    return functools.partial(getattr(keras.Model, method), model) if is_task(model) else getattr(model, method)


def stateful_layer(model: keras.Model) -> str | None:
    """The name of the model's first stateful layer."""
    return next((layer.name for layer in all_layers(model) if getattr(layer, "stateful", False)), None)


def declared_size(model: keras.Model) -> int | None:
    """The batch size that the model was built for. One with no stateful layer may take others all the same."""
    graph = graph_of(model)
    if sizes := [tensor.shape[0] for tensor in (graph.inputs if graph else ()) if tensor.shape[0]]:
        return sizes[0]
    if states := state_variables(model):
        return int(states[0].shape[0])
    if any(isinstance(layer, keras.layers.RNN) and layer.stateful for layer in all_layers(model)):
        raise ModelError(
            f"The stateful layer {stateful_layer(model)!r} does not know its batch size yet.\n"
            "Start the model with keras.Input(batch_shape=...), or call it on one batch first."
        )
    return None


def read_states(model: keras.Model) -> list[np.ndarray]:
    """Recurrent states are not among the model's weights, and a `.keras` file does not keep them."""
    return [np.array(variable.numpy()) for variable in state_variables(model)]


def write_states(model: keras.Model, states: Sequence[np.ndarray]) -> None:
    for variable, state in zip(state_variables(model), states, strict=False):
        variable.assign(state)


def states_restored(model: keras.Model) -> contextlib.AbstractContextManager[Any]:
    """For calls that only examine the model. A torch module updates its buffers unless it is told not to train."""
    return weights.restored(lambda: [*state_variables(model), *weights.buffers_of(model)])


@contextlib.contextmanager
def short_batch(model: keras.Model, rows: int) -> Iterator[None]:
    """For a batch of which only the first `rows` are real, and the rest is filler.

    Row n of the data continues row n - batch_size. So the states that the filler would have spoiled are kept, and
    move to the front: the rows that come next are the ones that continue them.
    """
    before = read_states(model)
    yield
    pairs = zip(before, read_states(model), strict=True)
    write_states(model, [np.concatenate([old[rows:], new[:rows]]) for old, new in pairs])


def state_variables(model: keras.Model) -> list[keras.Variable]:
    stateful = [layer for layer in all_layers(model) if getattr(layer, "stateful", False)]
    found = keras.tree.flatten([getattr(layer, "states", None) for layer in stateful])
    # Bidirectional gives the states of its two layers as its own.
    return list({id(one): one for one in found if isinstance(one, keras.Variable)}.values())
