"""Rows that this process holds as arrays."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from sparktrain.data import objects, ragged, records
from sparktrain.data.samples import SAMPLE_ROWS, as_array, by_key, is_numeric, is_sparse_vector, keyed, samples_of
from sparktrain.data.signature import TEXT, Key, Kind, Signature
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

    def packed(
        self, signature: Signature, start: int = 0, end: int | None = None, *, skip: bool
    ) -> Iterator[tuple[np.ndarray, int]]:
        """Pieces of (records, rows skipped). Invalid rows raise DataError, unless `skip`."""
        return (records.pack(signature, parts, skip=skip) for parts in self.parts(signature, start, end))

    def parts(self, signature: Signature, start: int = 0, end: int | None = None) -> Iterator[list[list[records.Part]]]:
        columns = [
            (field, keyed(NAMES[field.kind], field.key), self._arrays[field.kind, field.key])
            for field in signature.fields
        ]
        for field, name, array in columns:
            if is_numeric(array) and field.dtype in TEXT:
                raise DataError(f"{name} {records.wrong_type(field, array.dtype.name)}.")
            if is_numeric(array) and not field.takes(array.shape[1:]):
                raise DataError(f"Each row of {name} {records.misfit(field, array.shape[1:])}.")
        size = RAGGED_BATCH_ROWS if signature.ragged else records.piece_rows(signature)
        end = self.count if end is None else end
        for first in range(start, end, size):
            yield [
                [objects.to_part(array[first : min(first + size, end)], name, field)] for field, name, array in columns
            ]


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
