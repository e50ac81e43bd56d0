"""Check a batch of values against what the model takes, and pack it into records.

For fields of a fixed size, no Python runs per row.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

from sparktrain.advice import Argument, marked
from sparktrain.data import ragged
from sparktrain.data.signature import SEPARATOR, TEXT, Field, Piece, Signature
from sparktrain.errors import DataError

PIECE_BYTES = 8 << 20
# The kinds of an error's `fault` for which a line of Spark can be given as the fix.
NULL, NAN, NO_TENSOR, TEXT_LABEL = "holds a null", "holds NaN", "makes no tensor", "holds strings as labels"
SKIP = Argument('handle_invalid="skip"')
KEEP = marked(' If the model or its loss masks NaN, pass `handle_invalid="keep"`.')


@dataclass(frozen=True)
class InvalidRows:
    rows: Any  # An array with a flag per row of the batch.
    column: str  # As a message names it, such as "Column 'price'".
    cause: str


@dataclass(frozen=True)
class Part:
    """One column's values, as (rows, width), or for text as one bytes object per row. Faulty rows hold anything.

    For a sequence, `values` are the items of all rows in one flat array, and `counts` says how many each has.
    Likewise for a sparse field, whose items also have their `indices`.
    """

    column: str
    values: np.ndarray
    faults: Sequence[InvalidRows] = ()
    counts: np.ndarray | None = None
    indices: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.values if self.counts is None else self.counts)


def piece_rows(signature: Signature) -> int:
    return max(1, PIECE_BYTES // signature.record.itemsize)


def in_pieces(batches: Iterable[Any], signature: Signature) -> Iterator[Any]:
    """Slices small enough to pack. A batch of sparse vectors can be vastly larger once it is dense."""
    for batch in batches:
        size = piece_rows(signature)
        if signature.ragged:
            size = max(1, min(size, PIECE_BYTES * len(batch) // max(1, getattr(batch, "nbytes", 0))))
        for start in range(0, len(batch), size):
            yield batch[start : start + size]


def misfit(field: Field, shape: Sequence[int]) -> str:
    found = "a single value" if not shape else f"shape {tuple(map(int, shape))}"
    shorter = len(shape) == 1 and shape[0] < field.size
    if field.kind == "features":
        wanted = f"at most {field.shape}" if field.padded else f"{field.shape}"
        hint = " (shorter rows are padded if the Embedding has mask_zero=True)" if shorter and field.classes else ""
        return f"has {found}, where the model takes {wanted}{hint}"
    if field.classes:
        wanted = f"class indexes of shape {field.shape}" if field.shape else "one class index"
    else:
        wanted = "one number" if field.shape in ((), (1,)) else f"shape {field.shape}"
    hint = " (OneHotEncoder needs dropLast=False)" if tuple(shape) == (field.size - 1,) and not field.classes else ""
    return f"has {found}, where the loss takes {wanted}{hint}"


def wrong_type(field: Field, found: str) -> str:
    taker = "model" if field.kind == "features" else "loss"
    if field.dtype in TEXT:
        return f"holds {found}, where the {taker} takes strings.\nCast it to string"
    if "binary" in found or "bytes" in found:
        remedy = "Decode it in a transform"
    elif field.kind == "label":
        remedy = "Cast it, or replace each class's name by a number, counting from 0, as StringIndexer does"
    else:
        remedy = "Cast it, or encode it, as with StringIndexer"
    return f"holds {found}, where the {taker} needs numbers.\n{remedy}"


def pack(signature: Signature, fields: Sequence[Sequence[Part]], *, skip: bool) -> Piece:
    """The valid rows as records, and how many were not. Unless `skip`, an invalid row raises DataError."""
    records, bad = pack_and_flag(signature, fields, skip=skip)
    return records, int(bad.sum())


def pack_and_flag(
    signature: Signature, fields: Sequence[Sequence[Part]], *, skip: bool, may_share: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """With `may_share`, the records may be a view of the values, and must not be written to."""
    count = len(fields[0][0])
    if may_share and (view := _as_records(signature, fields)) is not None:
        return view, np.zeros(count, bool)
    records, tails = np.zeros(count, signature.record), {}
    bad = np.zeros(count, bool)
    for index, (field, parts) in enumerate(zip(signature.fields, fields, strict=True)):
        faults = [fault for part in parts for fault in part.faults]
        if field.dtype in TEXT:
            tails[index] = list(map(SEPARATOR.join, zip(*(part.values for part in parts), strict=True)))
        elif field.varies or field.sparse:
            tails[index] = _tails(field, parts[0], faults)
        else:
            _store(field, parts, records[str(index)].reshape(count, field.size), faults)
        for fault in faults:
            if fault.rows.any() and not skip:
                may_keep = fault.cause == NAN and "float" in field.dtype and field.kind != "weight"
                what = f"{fault.column} {fault.cause}, in {fault.rows.sum()} of the {count} rows of a batch.\n"
                remedy = ("Fix those rows, or pass ", SKIP, " to leave them out.", *KEEP * may_keep)
                raise DataError(what, *remedy, column=fault.column, fault=fault.cause)
            bad |= fault.rows
    rows = ragged.join(records, tails) if tails else records
    return (rows[~bad] if bad.any() else rows), bad


def _as_records(signature: Signature, fields: Sequence[Sequence[Part]]) -> np.ndarray | None:
    """A view, if the rows are one valid tensor of the right type."""
    if len(fields) > 1 or len(fields[0]) > 1 or signature.ragged:
        return None
    field, part = signature.fields[0], fields[0][0]
    values, alike = part.values, part.counts is None and part.values.dtype == field.dtype and not field.one_hot
    if not (alike and values.flags.c_contiguous) or any(fault.rows.any() for fault in part.faults):
        return None
    return None if _flaws(field, values, values) else values.reshape(-1).view(signature.record)


def _store(field: Field, parts: Sequence[Part], target: np.ndarray, faults: list[InvalidRows]) -> None:
    start, filled = 0, None
    for part in parts:
        if (filled := part.counts) is not None:
            part = replace(part, values=ragged.padded(part.values, filled, field.size), counts=None)
        stored = target[:, start : start + part.values.shape[1]]
        start += part.values.shape[1]
        with np.errstate(all="ignore"):
            stored[...] = part.values
        faults += [
            InvalidRows(flags.any(axis=1), part.column, cause) for flags, cause in _flaws(field, part.values, stored)
        ]
    if field.one_hot:
        wrong = _not_one_hot(field, target)
        if filled is not None:
            wrong &= np.arange(wrong.shape[1]) * field.shape[-1] < filled[:, None]
        faults.append(InvalidRows(wrong.any(axis=1), parts[0].column, _NOT_ONE_HOT))


def _tails(field: Field, part: Part, faults: list[InvalidRows]) -> list[bytes]:
    if part.counts is None:
        part = Part(part.column, part.values.reshape(-1), counts=np.full(len(part), part.values.shape[1]))
    assert part.counts is not None
    with np.errstate(all="ignore"):
        stored = part.values.astype(field.dtype)
    bounds = np.append(0, np.cumsum(part.counts))
    flaws = list(_flaws(field, part.values, stored))
    if field.one_hot:
        flaws.append((_not_one_hot(field, stored[None])[0].repeat(field.shape[-1]), _NOT_ONE_HOT))
    faults += [InvalidRows(rows_with(flags, bounds), part.column, cause) for flags, cause in flaws]
    if part.indices is None:
        return _cut(stored, bounds)
    kept = np.flatnonzero(stored)  # So that a row is the same whether it came as a sparse or a dense vector.
    bounds = np.searchsorted(kept, bounds)
    return list(map(bytes.__add__, _cut(part.indices[kept].astype("<i4"), bounds), _cut(stored[kept], bounds)))


def _cut(items: np.ndarray, bounds: np.ndarray) -> list[bytes]:
    raw = items.tobytes()
    return [raw[start:end] for start, end in itertools.pairwise((bounds * items.itemsize).tolist())]


def rows_with(flags: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """`flags` are per item, and row n has the items from bounds[n] up to bounds[n + 1]."""
    rows = np.zeros(len(bounds) - 1, bool)
    rows[np.searchsorted(bounds, np.flatnonzero(flags), side="right") - 1] = True
    return rows


_NOT_ONE_HOT = "is not one-hot, so it gives no class index (soft labels need categorical_crossentropy)"


def _not_one_hot(field: Field, values: np.ndarray) -> np.ndarray:
    steps = values.reshape(len(values), values.shape[1] // field.shape[-1], field.shape[-1])
    return ((steps == 1).sum(axis=2) != 1) | ((steps != 0).sum(axis=2) != 1)


def _flaws(field: Field, source: np.ndarray, stored: np.ndarray) -> list[tuple[np.ndarray, str]]:
    """A flag per value, and the cause, for each kind of flaw that there is."""
    found = []

    def check(flags: np.ndarray, cause: str) -> None:
        if flags.any():
            found.append((flags, cause.format(source[flags][0])))

    floating = stored.dtype.kind == "f" or stored.dtype == ml_dtypes.bfloat16
    with np.errstate(all="ignore"):
        faithful = np.isfinite(stored) if floating else stored == source
        if field.keeps_nan:
            faithful |= np.isnan(source)
        if not faithful.all():
            check(np.isnan(source) & ~faithful, NAN)
            check(np.isinf(source), "holds infinity")
            if not floating:
                check(~faithful & (source % 1 != 0), "holds {}, where a whole number is needed")
            check(~faithful, f"holds {{}}, which overflows {field.dtype}")
        if field.classes:
            outside = ((stored < 0) | (stored >= field.classes)) & (stored != field.ignored_class)
            what = "id {}, but the Embedding's ids" if field.kind == "features" else "class {}, but the model's classes"
            check(outside, f"holds {what} are 0 to {field.classes - 1}")
        if field.unit:
            check((stored < 0) | (stored > 1), "holds {}, where a binary loss takes 0 to 1")
        if field.exact and floating:
            rounded = (stored.astype(source.dtype) != source) & (source % 1 == 0)
            check(rounded, f'holds the id {{}}, which {field.dtype} would round; give its Input dtype="int64"')
    return found
