"""keras-hub's tasks, whose `fit` preprocesses each batch. Here a `Feeder` does that, and the task only gets tensors."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from sparktrain.data.feeding import Feeder, Transform
from sparktrain.data.signature import Signature
from sparktrain.errors import DataError


def is_task(model: keras.Model) -> bool:
    return hasattr(model, "preprocess_samples")


def has_preprocessor(model: keras.Model) -> bool:
    return is_task(model) and getattr(model, "preprocessor", True) is not None


def without_preprocessing(model: keras.Model, method: str) -> Callable[..., Any]:
    """`fit`, `evaluate` or one of their kin, for batches that are fed."""
    return functools.partial(getattr(keras.Model, method), model) if is_task(model) else getattr(model, method)


def feeder_for(
    model: keras.Model, signature: Signature, transform: Transform | None = None, trains_sparse: Any = ()
) -> Feeder:
    return Feeder(signature, transform, trains_sparse, functools.partial(preprocess, model) if signature.raw else None)


def preprocess(model: keras.Model, x: Any, y: Any = None, sample_weight: Any = None) -> tuple[Any, Any, Any]:
    """Arrays in, and arrays out."""
    features = keras.tree.map_structure(_pictures_as_floats, x)
    try:
        result = model.preprocess_samples(*map(_as_keras_hub_takes, (features, y, sample_weight)))
    except ImportError:  # That is about the worker's Python, not about the data.
        raise
    except Exception as error:
        given = ", ".join(
            f"{'strings' if one.dtype == object else one.dtype} {one.shape}" for one in keras.tree.flatten(x)
        )
        cause = " ".join(re.sub(r"\x1b\[\d+m", "", str(error)).partition("Arguments received by")[0].split())
        raise DataError(
            f"The model's preprocessor failed on a batch of {given}, with {type(error).__name__}: {cause[:400]}\n"
            "Give it the raw text or pictures. For rows that are preprocessed already, set model.preprocessor = None."
        ) from error
    parts = keras.utils.unpack_x_y_sample_weight(result) if isinstance(result, tuple) else (result, None, None)
    x, y, sample_weight = (keras.tree.map_structure(_as_array, part) for part in parts)
    return x, y, sample_weight


def _pictures_as_floats(array: np.ndarray) -> np.ndarray:
    """As inside the `tf.data` of a task's own `fit`. Outside one, Keras rounds whole numbers again once resized."""
    return array.astype(keras.config.floatx()) if array.ndim >= 4 and array.dtype.kind in "iu" else array


def _as_keras_hub_takes(value: Any) -> Any:
    """To it a list is a batch of strings, and a tuple is several inputs, such as the two sentences of a pair."""
    if isinstance(value, dict):
        return {name: _as_keras_hub_takes(part) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return tuple(map(_as_keras_hub_takes, value))
    if value is None or value.dtype != object:
        return value
    segments = [
        [one.decode(errors="replace") if isinstance(one, bytes) else one for one in column]
        for column in value.reshape(len(value), -1).T
    ]
    return segments[0] if len(segments) == 1 else tuple(segments)


def _as_array(value: Any) -> np.ndarray | None:
    if value is None:
        return None
    return keras.ops.convert_to_numpy(value) if keras.ops.is_tensor(value) else np.asarray(value)
