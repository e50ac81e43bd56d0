"""The shortest sequence that a model's convolutions, pooling and cropping leave anything of.

Only shapes decide. Given too few steps, a kernel may raise, or give NaN, or with oneDNN give finite garbage.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras

from sparktrain.model.keras_private import all_layers, overridden

LONGEST_BLIND_TRY = 512  # Where the model fails for a reason that no shape shows, more steps are unlikely to help.
LONGEST_TRY = 1 << 16

_CHECKING = threading.RLock()  # Two threads must not wrap and unwrap the calls of one layer in turns.


def can_shorten(model: keras.Model) -> bool:
    return any(map(_has_kernel, all_layers(model)))


def shortest(model: keras.Model, batch_of: Callable[[int], Any]) -> int:
    """`batch_of` makes the model's input for a length. The result is 1 if the model takes no length at all."""
    with _checking_shapes(model) as too_short:

        def fits(length: int) -> bool:
            too_short.clear()
            try:
                model(batch_of(length))
            except Exception:
                return False
            return True

        enough = 1
        while not fits(enough):
            if enough >= (LONGEST_TRY if too_short else LONGEST_BLIND_TRY):
                return 1
            enough *= 2
        return bisect.bisect_left(range(enough), True, lo=enough // 2 + 1, key=fits)


def _has_kernel(layer: keras.Layer) -> bool:
    return any(hasattr(layer, name) for name in ("kernel_size", "pool_size", "cropping"))


@contextlib.contextmanager
def _checking_shapes(model: keras.Model) -> Iterator[list[keras.Layer]]:
    """Meanwhile a layer whose output has no steps raises, and is added to the list.

    The model's own output shape would not do: a global pooling hides that its input was empty. And a subclassed
    model has no graph to read the shapes from.
    """
    too_short: list[keras.Layer] = []

    def checked(layer: keras.Layer, call: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(call)
        def checked_call(*args: Any, **kwargs: Any) -> Any:
            if not (_has_kernel(layer) and _overhangs(layer, call, args, kwargs)):
                outputs = call(*args, **kwargs)
                if not any(0 in tuple(getattr(one, "shape", ())) for one in keras.tree.flatten(outputs)):
                    return outputs
            too_short.append(layer)
            raise ValueError(f"The sequence is too short for the layer {layer.name!r}.")

        return checked_call

    with _CHECKING, contextlib.ExitStack() as undo:
        for layer in all_layers(model):
            undo.enter_context(overridden(layer, "call", checked(layer, layer.call)))
        yield too_short


def _overhangs(layer: keras.Layer, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the kernel is longer than its input. This is asked first: oneDNN's output then has a wrong shape too."""
    if type(layer).call.__module__.partition(".")[0] != "keras":
        # The user's own call may pad first, which an inherited compute_output_shape does not know.
        # Layers within it are checked by themselves, and other back ends give an empty output.
        needs_trace = keras.backend.backend() == "tensorflow" and len(all_layers(layer)) == 1
        return needs_trace and _overhangs_in_graph(lambda: call(*args, **kwargs))
    try:
        shape = layer.compute_output_shape(tuple(keras.tree.flatten([args, kwargs.get("inputs")])[0].shape))
    except ValueError:  # Keras refuses a negative size, and some versions a size of 0.
        return True
    return any(isinstance(size, int) and size < 1 for size in shape)


def _overhangs_in_graph(call: Callable[[], Any]) -> bool:
    import tensorflow as tf

    try:
        graph = tf.function(call, autograph=False).get_concrete_function().graph
    except Exception as error:  # Any other error only means that the layer runs eagerly.
        return "Negative dimension" in str(error)
    kernels = [operation for operation in graph.get_operations() if re.search("Conv|Pool", operation.type)]
    return any(output.shape.num_elements() == 0 for operation in kernels for output in operation.outputs)
