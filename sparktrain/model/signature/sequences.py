"""Rows that differ in length are filled up with zeros to make a batch. A model that does not mask those sees them.

Its result for a row would then depend on the rest of the batch. So it gets all rows filled up to one length, that of
its longest training row, as it would from Keras's `pad_sequences`.
"""

import bisect
import contextlib
import functools
import math
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from sparktrain.data.feeding import Feeder, Transform
from sparktrain.data.samples import Sample
from sparktrain.data.signature import Padding, Signature, blank
from sparktrain.errors import ModelError
from sparktrain.model import batches, notes, weights
from sparktrain.model.keras_private import all_layers, overridden
from sparktrain.model.signature import probing, specs

FILLER_STEPS = 16

LONGEST_BLIND_TRY = 512  # Where the model fails for a reason that no shape shows, more steps are unlikely to help.
LONGEST_TRY = 1 << 16

_CHECKING = threading.RLock()  # Two threads must not wrap and unwrap the calls of one layer in turns.


def observed(model: keras.Model, features: Signature, sources: Sequence[Sample]) -> Signature:
    """With the shortest length that the model takes or that earlier fits have settled, and what the filler does."""
    if not any(field.varies for field in features.fed):
        return features
    shortest, own = _shortest(model, features, sources), notes.of(model)
    features = replace(features, fed=tuple(replace(field, shortest=shortest) for field in features.fed))
    if features.stateful:
        return features
    if own.padding is None:
        own.padding = _effect(model, features, sources)
    lengths = zip(features.fed, own.lengths or [1] * len(features.fed), strict=True)
    fed = tuple(replace(field, shortest=max(shortest, length)) for field, length in lengths)
    return replace(features, fed=fed, padding=own.padding)


def lengths_needed(signature: Signature, transform: Transform | None, rows: np.ndarray) -> list[int]:
    """What each input must be filled up to, given the extremes of the training rows. Empty if those are alike."""
    feeder, count = Feeder(signature, transform), sum(one.kind == "features" for one in signature.fed)
    fed = [feeder.from_records(rows[at : at + 1])[:count] for at in range(len(rows))]
    lengths = np.array(
        [[one.shape[1] if field.varies else 1 for field, one in zip(signature.fed, row, strict=False)] for row in fed]
    )
    if not len(rows) or (lengths == lengths[0]).all():
        return []
    if signature.padding == "changes steps":
        raise ModelError(
            "The rows vary in length, and the model's output for a step changes with the zeros that fill up a batch's "
            "shorter rows.\nUse mask_zero=True or a Masking layer, with layers that honour it; or pad all rows to one "
            "length."
        )
    return lengths.max(axis=0).tolist()


def _effect(model: keras.Model, features: Signature, sources: Sequence[Sample]) -> Padding:
    rows = probing.ones(features, sources, features.batch_size or 2)
    filled = [
        np.concatenate([one, blank((len(one), FILLER_STEPS, *one.shape[2:]), field.dtype)], axis=1)
        if field.varies
        else one
        for field, one in zip(features.fed, rows, strict=True)
    ]
    masks = any(map(specs.masks_zeros, all_layers(model)))
    try:
        model(batches.as_input(features, rows))  # It may not be built yet.
        with _stirred(model):
            plain, again, longer = (
                list(map(keras.ops.convert_to_numpy, keras.tree.flatten(model(batches.as_input(features, batch)))))
                for batch in (rows, rows, filled)
            )
    except Exception:  # It is tried for its outputs next, which says more.
        return "masked"
    stepwise = any(one.shape != other.shape for one, other in zip(plain, longer, strict=True))
    cut = [other[tuple(map(slice, one.shape))] for one, other in zip(plain, longer, strict=True)]
    tolerance = 2e-2 if any(one.itemsize == 2 for one in plain) else 1e-3  # Half precision rounds by the length.
    alike = functools.partial(probing.agree, tolerance=tolerance)
    changes = all(map(alike, plain, again)) and not all(map(alike, plain, cut))
    if stepwise and changes:
        return "changes steps"
    if masks and not changes:
        return "masked"
    return "adds steps" if stepwise else "changes rows"


@contextlib.contextmanager
def _stirred(model: keras.Model) -> Iterator[None]:
    """A new model's weights are so small, or zero, that the filler's effect would not show until it is trained."""
    rng = np.random.default_rng(0)
    with weights.restored(lambda: model.trainable_weights) as saved:
        for variable, value in zip(model.trainable_weights, saved, strict=True):
            inputs = min(max(math.prod(value.shape[:-1]), 4), 256)
            noise = rng.standard_normal(value.shape, np.float32) / math.sqrt(inputs)
            variable.assign((value + noise).astype(value.dtype))
        yield


# The shortest sequence that a model's convolutions, pooling and cropping leave anything of.
#
# Only shapes decide. Given too few steps, a kernel may raise, or give NaN, or with oneDNN give finite garbage.


def _shortest(model: keras.Model, features: Signature, sources: Sequence[Sample]) -> int:
    """The result is 1 if the model takes no length at all."""
    if not any(map(_has_kernel, all_layers(model))):
        return 1
    rows = features.batch_size or 2
    examples = list(zip(features.fed, probing.ones(features, sources, rows), strict=True))
    with _checking_shapes(model) as too_short:

        def fits(length: int) -> bool:
            too_short.clear()
            try:
                batch = [np.resize(x, (rows, length, *field.shape[1:])) if field.varies else x for field, x in examples]
                model(batches.as_input(features, batch))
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
