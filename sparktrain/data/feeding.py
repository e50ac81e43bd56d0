"""From stored fields to the tensors that a model is fed: a transform, label encodings and a preprocessor."""

import inspect
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sparktrain.data import ragged
from sparktrain.data.samples import by_key, is_numeric, keyed
from sparktrain.data.signature import TEXT, Field, Signature, leaves
from sparktrain.errors import DataError

Transform = Callable[..., Any]


@dataclass(frozen=True)
class Feeder:
    signature: Signature
    transform: Transform | None = None
    trains_sparse: Container[int] = ()  # The positions of sparse fields that a training step takes as they are stored.
    preprocess: Callable[..., Sequence[Any]] | None = None  # The model's, from and to (x, y, sample_weight).

    def from_records(self, records: np.ndarray) -> list[np.ndarray]:
        """For a batch that is not trained on."""
        if self.signature.ragged:
            return self(ragged.split(self.signature, records.tolist()), training=False)
        return self([np.ascontiguousarray(records[name]) for name in records.dtype.names or ()], training=False)

    def __call__(self, arrays: Sequence[np.ndarray], *, training: bool) -> list[np.ndarray]:
        """One array per stored field in, one per fed field out."""
        signature = self.signature
        if signature.raw:
            return _by_length(signature.fields, signature.fed, arrays, lambda some: self._preprocessed(some, training))
        arrays = [
            ragged.dense(field, array) if field.sparse and not (training and at in self.trains_sparse) else array
            for at, (field, array) in enumerate(zip(signature.fields, arrays, strict=True))
        ]

        def of(kind: str) -> tuple[list[Field], list[Field], list[np.ndarray]]:
            stored, fed = ([one for one in some if one.kind == kind] for some in (signature.fields, signature.fed))
            return stored, fed, [array for one, array in zip(signature.fields, arrays, strict=True) if one.kind == kind]

        stored, fed, features = of("features")
        if self.transform:
            features = _through(self.transform, stored, fed, features, training=training)
        labels = list(map(_encoded, *of("label")))
        _, weight, weights = of("weight")
        if signature.class_weight:
            by_class = _class_weights(signature, labels[0]).astype(weight[0].dtype)
            weights = [(by_class.T * weights[0].T).T if weights else by_class]
        return [*features, *labels, *weights]

    def _preprocessed(self, arrays: Sequence[np.ndarray], training: bool) -> list[np.ndarray]:
        """Of rows that have one length."""
        assert self.preprocess
        fields = tuple(replace(one, unpadded=False) for one in self.signature.fields)
        before = replace(self.signature.unprocessed, fields=fields)
        result = self.preprocess(*before.batch(Feeder(before, self.transform)(arrays, training=training)))
        fed: list[np.ndarray] = []
        for kind, part in zip(("features", "label", "weight"), result, strict=True):
            some = [one for one in self.signature.fed if one.kind == kind]
            positions = leaves(self.signature.nests.get(kind, 0), part) if some else {}
            fed += [_conformed(one, positions[at], len(arrays[0]), "preprocessor") for at, one in enumerate(some)]
        return fed


def _through(
    transform: Transform, stored: Sequence[Field], fed: Sequence[Field], arrays: Sequence[np.ndarray], *, training: bool
) -> list[np.ndarray]:
    def call(some: Sequence[np.ndarray]) -> list[np.ndarray]:
        result = by_key(transformed(transform, stored, some, training=training), fed[0].key is not None)
        return [_conformed(field, result.get(field.key), len(some[0]), "transform") for field in fed]

    return _by_length(stored, fed, arrays, call)


def _by_length(
    stored: Sequence[Field],
    fed: Sequence[Field],
    arrays: Sequence[np.ndarray],
    call: Callable[[Sequence[np.ndarray]], list[np.ndarray]],
) -> list[np.ndarray]:
    """Rows that differ in length take one call for each length, so that it sees no padding."""
    columns = list(zip(stored, arrays, strict=True))
    lengths = [list(map(len, array)) for field, array in columns if field.unpadded]
    if not lengths:
        return call(arrays)
    groups = ragged.of_one_length(lengths)
    results = [
        call([np.stack(array[rows]) if field.unpadded else array[rows] for field, array in columns]) for rows in groups
    ]
    return [_joined(field, groups, parts) for field, parts in zip(fed, zip(*results, strict=True), strict=True)]


def _joined(field: Field, groups: Sequence[np.ndarray], parts: Sequence[np.ndarray]) -> np.ndarray:
    """Each group's results, back at the positions of its rows. Where their length still varies, they are padded."""
    shape = field.shape
    if field.varies:
        shape = (max(field.shortest, *(part.shape[1] for part in parts)), *shape[1:])
    joined = np.full((sum(map(len, groups)), *shape), "" if field.dtype in TEXT else 0, parts[0].dtype)
    for rows, part in zip(groups, parts, strict=True):
        if field.varies:
            joined[rows, : part.shape[1]] = part
        else:
            joined[rows] = part
    return joined


def transformed(transform: Transform, fields: Sequence[Field], arrays: Sequence[np.ndarray], *, training: bool) -> Any:
    columns = {
        field.key: _decoded(array) if field.dtype == "string" else array
        for field, array in zip(fields, arrays, strict=True)
    }
    x: Any = columns
    if not isinstance(key := fields[0].key, str):
        x = columns[None] if key is None else list(columns.values())
    try:
        return transform(x, training=training) if _takes_training(transform) else transform(x)
    except ImportError:  # That is about the worker's Python, not about the data.
        raise
    except Exception as error:
        raise DataError(f"The transform failed on a batch, with {type(error).__name__}: {str(error)[:500]}") from error


def _takes_training(transform: Transform) -> bool:
    try:
        return "training" in inspect.signature(getattr(transform, "call", transform)).parameters
    except (TypeError, ValueError):
        return False


def _decoded(array: np.ndarray) -> np.ndarray:
    items = [item if isinstance(item, str) else item.decode() for item in array.flat]
    return ragged.objects(items).reshape(array.shape)


def _conformed(field: Field, value: Any, count: int, maker: str) -> np.ndarray:
    name = keyed(f"The {maker}'s result", field.key)
    try:
        array = np.asarray(value, object if field.dtype in TEXT else None)
    except ValueError:
        raise DataError(f"{name} has rows of different shapes. Resize or pad them to one.") from None
    if array.shape[:1] != (count,) or not field.takes(array.shape[1:]):
        raise DataError(
            f"{name} has shape {array.shape} for {count} rows, where the model takes {(count, *field.shape)}."
        )
    if field.padded:
        array = ragged.padded(array.reshape(-1), np.full(count, array[0].size), field.size)
    array = array.reshape(count, *(-1 if length is None else length for length in field.shape))
    if field.dtype in TEXT:
        return array
    if not is_numeric(array):
        raise DataError(f"{name} holds {array.dtype}, where the model takes {field.dtype}.")
    with np.errstate(all="ignore"):
        result = array.astype(field.dtype, copy=False)
        if not ((np.isfinite(array) & np.isfinite(result)) | (field.keeps_nan and np.isnan(array))).all():
            raise DataError(f"{name} holds NaN or infinity, or a value that overflows {field.dtype}.")
    return result


def _encoded(stored: Field, fed: Field, array: np.ndarray) -> np.ndarray:
    if stored.one_hot:
        return array.argmax(-1).astype(fed.dtype)
    if stored.classes and not fed.classes:
        return (array[..., None] == np.arange(stored.classes)).astype(fed.dtype)
    return array


def _class_weights(signature: Signature, labels: np.ndarray) -> np.ndarray:
    """As in Keras, a class that is not named has weight 1."""
    field = next(one for one in signature.fed if one.kind == "label")
    if field.shape and not field.classes:
        labels = labels[..., 0] if labels.shape[-1] == 1 else labels.argmax(-1)
    known, factors = map(np.array, zip(*sorted((signature.class_weight or {}).items()), strict=True))
    classes = np.rint(labels)
    positions = np.minimum(np.searchsorted(known, classes), len(known) - 1)
    return np.where(known[positions] == classes, factors[positions], 1.0)
