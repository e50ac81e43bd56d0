"""Python objects and NumPy arrays, as the values of a field."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sparktrain.data import ragged
from sparktrain.data.records import NULL, InvalidRows, Part, misfit
from sparktrain.data.samples import as_array, is_numeric, is_sparse_vector
from sparktrain.data.signature import SEPARATOR, TEXT, Field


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
