"""Rows that this process holds as NumPy arrays or Python objects, and their values as the parts of records."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sparktrain.data import ragged, records
from sparktrain.data.records import NULL, InvalidRows, Part, misfit
from sparktrain.data.samples import SAMPLE_ROWS, as_array, by_key, is_numeric, is_sparse_vector, keyed, samples_of
from sparktrain.data.signature import SEPARATOR, TEXT, Field, Key, Kind, Piece, Signature
from sparktrain.errors import DataError

RAGGED_BATCH_ROWS = 256  # Each may be an image.
NAMES: dict[Kind, str] = {"features": "x", "label": "y", "weight": "sample_weight"}

# For features and labels, whether a list is several tensors. None where the model does not tell.
Several = Mapping[str, bool | None]


class Arrays:
    accepted = "arrays"  # What the caller takes as data, for the message about anything else.

    def __init__(self, tensors: Sequence[Any], several: Several) -> None:
        """`tensors` are x, and perhaps y and sample_weight."""
        self._arrays: dict[tuple[Kind, Key], Any] = {}
        self.samples = []
        for (kind, name), value in zip(NAMES.items(), tensors, strict=False):
            if value is not None or kind == "features":
                told = several.get("label" if kind == "weight" else kind, False)
                arrays = by_key(value, _is_several(value, told, kind))
                arrays = {
                    key: _checked(keyed(name, key), array, self.accepted)
                    for key, array in arrays.items()
                    if array is not None or kind != "weight"  # An output need not be weighted.
                }
                self._arrays |= {(kind, key): array for key, array in arrays.items()}
                self.samples += samples_of(kind, name, arrays)
        self.count, first = len(next(iter(self._arrays.values()))), self.samples[0]
        for sample, array in zip(self.samples, self._arrays.values(), strict=True):
            if len(array) != self.count:
                raise DataError(f"{first.name} has {self.count} rows, and {sample.name} has {len(array)}.")
        if not self.count:
            raise DataError("The data has no rows.")

    def packed(self, signature: Signature, start: int = 0, end: int | None = None, *, skip: bool) -> Iterator[Piece]:
        """Invalid rows raise DataError, unless `skip`."""
        return (records.pack(signature, parts, skip=skip) for parts in self.parts(signature, start, end))

    def parts(self, signature: Signature, start: int = 0, end: int | None = None) -> Iterator[list[list[Part]]]:
        columns = [
            (field, keyed(NAMES[field.kind], field.key), self._arrays[field.kind, field.key])
            for field in signature.fields
        ]
        for field, name, array in columns:
            if is_numeric(array) and field.dtype in TEXT:
                raise DataError(f"{name} {records.wrong_type(field, array.dtype.name)}.")
            if is_numeric(array) and not field.takes(array.shape[1:]):
                raise DataError(f"Each row of {name} {misfit(field, array.shape[1:])}.")
        size = RAGGED_BATCH_ROWS if signature.ragged else records.piece_rows(signature)
        end = self.count if end is None else end
        for first in range(start, end, size):
            yield [[to_part(array[first : min(first + size, end)], name, field)] for field, name, array in columns]


def _is_several(value: Any, told: bool | None, kind: Kind) -> bool | None:
    """Whether a list is several tensors, and not the rows of one. None leaves it to the types in the list."""
    if kind == "weight" and told is not False:
        arrays = isinstance(value, list | tuple) and all(part is None or getattr(part, "ndim", 0) for part in value)
        if told or (arrays and any(part is None for part in value)):  # One list of numbers may serve all outputs.
            return arrays
    if told is None and isinstance(value, list | tuple):
        lengths = {part.shape[:1] for part in value if isinstance(part, np.ndarray)}
        if len(lengths) > 1:  # Tensors would agree in their number of rows.
            return False
    return told


def _checked(name: str, value: Any, accepted: str) -> np.ndarray:
    """An array of numbers, or of one object per row."""
    if hasattr(value, "to_numpy"):  # From pandas.
        value = value.to_numpy()
    has_rows = isinstance(value, list | tuple) or (
        isinstance(value, np.ndarray) and value.dtype == object and value.ndim
    )
    array = None if has_rows and any(map(is_sparse_vector, value[:SAMPLE_ROWS])) else as_array(value)
    if array is not None and array.ndim:
        return array
    if has_rows:
        return ragged.objects(value)
    raise DataError(f"The data must be {accepted}; {name} is a {type(value).__name__} that does not make one array.")


def to_part(column: Sequence[Any] | np.ndarray, name: str, field: Field) -> Part:
    """`name` is the column's name in messages."""
    if field.sparse:
        return _sparse_part(column, name, field)
    text = field.dtype in TEXT
    whole = None if text or hasattr(column[0], "toArray") else as_array(column)
    if whole is not None and is_numeric(whole) and field.takes(whole.shape[1:]):
        if field.varies or field.padded:
            return Part(name, whole.reshape(-1), counts=np.full(len(whole), whole[0].size))
        return Part(name, whole.reshape(len(column), field.size))

    rows, causes, wanted = [], [], "strings" if text else "an array of numbers"
    # Of type bool, which gives way to any other when rows are joined, so that ids stay exact.
    blank = np.zeros(0 if text or field.varies or field.padded else field.size, bool)
    for value in column:
        row = as_array(value)
        if row is None or (row.size and is_numeric(row) == text):
            causes.append(NULL if value is None else f"holds something other than {wanted}")
        else:
            causes.append("" if field.takes(row.shape) else misfit(field, row.shape))
        rows.append(blank if row is None or causes[-1] or not row.size else row.reshape(-1))
    faults = _faults(causes, name)
    if text:
        return Part(name, ragged.objects([SEPARATOR.join(map(_encoded, row)) for row in rows]), faults)
    if field.varies or field.padded:
        return Part(name, np.concatenate(rows), faults, np.array([row.size for row in rows]))
    return Part(name, np.stack(rows), faults)


def _sparse_part(column: Sequence[Any] | np.ndarray, name: str, field: Field) -> Part:
    """Only the rows that are not sparse vectors of the right size are ever dense, one at a time."""
    indices, values, causes = [], [], []
    for value in column:
        if is_sparse_vector(value) and value.size == field.size:
            at, found, cause = value.indices, value.values, ""
        else:
            part = to_part([value], name, replace(field, sparse=False))
            at = np.flatnonzero(part.values)
            found, cause = part.values[0, at], part.faults[0].cause if part.faults else ""
        indices.append(at)
        values.append(found)
        causes.append(cause)
    counts = np.array(list(map(len, indices)))
    return Part(name, np.concatenate(values), _faults(causes, name), counts, np.concatenate(indices))


def _faults(causes: Sequence[str], name: str) -> list[InvalidRows]:
    return [InvalidRows(np.array(causes) == cause, name, cause) for cause in dict.fromkeys(causes) if cause]


def _encoded(item: str | bytes) -> bytes:
    return item.encode(errors="replace") if isinstance(item, str) else bytes(item)
