"""keras-hub's tasks, whose `fit` preprocesses each batch. Here a `Feeder` does that, and the task only gets tensors."""

import functools
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from sparktrain.data.feeding import Feeder, Transform
from sparktrain.data.samples import Sample, by_key, nest_of, samples_of
from sparktrain.data.signature import TEXT, Field, Kind, Signature, fill
from sparktrain.errors import DataError
from sparktrain.model.dtypes import held_as
from sparktrain.model.keras_private import is_task
from sparktrain.model.signature import labels, probing

_RESULT = "The preprocessor's result"


def has_preprocessor(model: keras.Model) -> bool:
    return is_task(model) and getattr(model, "preprocessor", True) is not None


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


class Preprocessing:
    """Works out what a task's preprocessor takes and gives, by trying it on a few rows."""

    def __init__(self, model: keras.Model, samples: Sequence[Sample], transform: Transform | None) -> None:
        self._model, sources = model, [one for one in samples if one.kind == "features"]
        stored = raw = list(map(probing.unconverted, sources))
        if transform:
            sources = probing.transformed(transform, stored, sources, None)
            raw = list(map(probing.unconverted, sources))
        else:
            stored = raw = [replace(one, dtype=keras.config.floatx()) if one.dtype == "float64" else one for one in raw]
        pairs, raw_nests = list(zip(raw, sources, strict=True)), {"features": nest_of(sources)}
        self._long = fill(raw_nests["features"], [probing.example(field, one) for field, one in pairs])
        self._short = fill(raw_nests["features"], [_shortest(field, one) for field, one in pairs])
        self._results = [preprocess(model, x) for x in (self._long, self._short)]
        fed, self.sources = _described("features", [x for x, _, _ in self._results])
        nests = {"features": nest_of(self.sources)}
        self.features = Signature(tuple(stored), tuple(fed), nests, raw=tuple(raw), raw_nests=raw_nests)

    @property
    def makes_labels(self) -> bool:
        """As that of a language model does. Keras then ignores any that are given."""
        return self._results[0][1] is not None

    def keeps(self, samples: Sequence[Sample]) -> bool:
        """Whether the labels come out as they went in, so that the loss says what they must be."""
        if self.makes_labels:
            return False
        if not samples or any(one.text_type() for one in samples):
            return True
        y = self._examples(list(map(labels.as_found, samples)), samples)
        given, found = (keras.tree.flatten(some) for some in (y, preprocess(self._model, self._long, y)[1]))
        return len(given) == len(found) and all(map(np.array_equal, given, found))

    def around(self, plain: Signature) -> Signature:
        """`plain` has these features, and labels and weights that the preprocessor keeps."""
        rest = tuple(one for one in plain.fed if one.kind != "features")
        return replace(plain, raw=(*self.features.raw, *rest), raw_nests={**plain.nests, **self.features.raw_nests})

    def with_its_labels(self, samples: Sequence[Sample]) -> Signature:
        """For a preprocessor that makes the labels, or changes them, as it may resize a segmenter's masks."""
        features, results = self.features, self._results
        stored: list[Field] = []
        nests, raw_nests, fed = dict(features.nests), dict(features.raw_nests), list(features.fed)
        if not self.makes_labels:
            given = []
            for kind in ("label", "weight"):
                some = [one for one in samples if one.kind == kind]
                stored += (fields := list(map(labels.as_found, some)))
                raw_nests[kind] = nest_of(some) if some else 0
                given.append(self._examples(fields, some) if some else None)
            results = [preprocess(self._model, self._long, *given)]
        for at, made in enumerate(("label", "weight"), 1):
            if results[0][at] is not None:
                fields, sources = _described(made, [result[at] for result in results])  # type: ignore[arg-type]
                fed, nests[made] = fed + fields, nest_of(sources)
        return Signature(
            (*features.fields, *stored), tuple(fed), nests, raw=(*features.raw, *stored), raw_nests=raw_nests
        )

    @staticmethod
    def _examples(fields: Sequence[Field], samples: Sequence[Sample]) -> Any:
        return fill(nest_of(samples), list(map(probing.example, fields, samples)))


def _shortest(field: Field, sample: Sample) -> np.ndarray:
    example = probing.example(field, sample, pick=min)
    return np.full_like(example, "a") if field.dtype in TEXT else example


def _described(kind: Kind, results: Sequence[Any]) -> tuple[list[Field], list[Sample]]:
    """Of the batches that long and short rows have given."""
    first, last = (by_key(result, None) for result in (results[0], results[-1]))
    fields = []
    for key, array in first.items():
        if not isinstance(array, np.ndarray) or array.dtype.kind in "OSU" or len(array) != 2:
            raise DataError(f"{_RESULT} does not make one tensor of numbers. Give it a sequence_length or image_size.")
        shape = array.shape[1:] if array.shape == last[key].shape else (None, *array.shape[2:])
        fields.append(Field(kind, shape, held_as(array.dtype.name), key=key))
    return fields, samples_of(kind, _RESULT, first)
