"""Rows whose size varies. Each is one bytes object: its record, and then the bytes of each ragged field."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from sparktrain.data.signature import SEPARATOR, TEXT, Field, Piece, Signature


def join(records: np.ndarray, tails: Mapping[int, Sequence[bytes]]) -> np.ndarray:
    """`tails` holds, for each ragged field by its position, every row's bytes."""
    for position, tail in tails.items():
        records[str(position)] = list(map(len, tail))
    heads = records.view(np.dtype((np.void, records.itemsize))).tolist()
    return objects(list(map(b"".join, zip(heads, *tails.values(), strict=True))))


def split(signature: Signature, rows: Sequence[bytes]) -> list[np.ndarray]:
    """One array per field. Sequences are filled up to the longest, at their end, with zeros or empty strings.

    An `unpadded` field gives an array of objects instead, each of which is one row. A `sparse` field gives
    (rows, most values, 2): each value's position and then the value, filled up with zeros.
    """
    arrays = []
    for field, column, starts in _columns(signature, rows):
        if not field.ragged:
            arrays.append(np.array(column))
            continue
        spans = zip(rows, starts.tolist(), (starts + column).tolist(), strict=True)
        tails = [row[start:end] for row, start, end in spans]
        if field.sparse:
            arrays.append(_pairs(field, tails, column))
        else:
            arrays.append(_texts(field, tails) if field.dtype in TEXT else _numbers(field, tails, column))
    return arrays


def _columns(signature: Signature, rows: Sequence[bytes]) -> Iterator[tuple[Field, np.ndarray, np.ndarray]]:
    """Each field with its column of the records. For a ragged field those are sizes, from the starts that follow."""
    record = signature.record
    records = np.frombuffer(b"".join([row[: record.itemsize] for row in rows]), record)
    starts = np.full(len(rows), record.itemsize)
    for position, field in enumerate(signature.fields):
        yield field, records[str(position)], starts
        if field.ragged:
            starts = starts + records[str(position)]


def padded(values: np.ndarray, lengths: np.ndarray, length: int, filler: object = 0) -> np.ndarray:
    """`values` are the rows' items, one row after the other."""
    result = np.full((len(lengths), length), filler, values.dtype)
    result[np.arange(length) < lengths[:, None]] = values
    return result


def by_length(signature: Signature, records: np.ndarray) -> list[np.ndarray]:
    """The numbers of the rows, in groups that need no more filler together than each does alone."""
    lengths = _lengths(signature, records) if len(records) and not signature.stateful else []
    return of_one_length(lengths) if lengths else [np.arange(len(records))]


def extremes(signature: Signature, _partition: int, pieces: Iterable[Piece]) -> np.ndarray:
    """For `Source.scan`: the shortest and the longest row, by each feature."""
    kept = objects([])
    for piece, _ in pieces:
        if len(rows := np.concatenate([kept, piece])):
            kept = rows[[pick(one) for one in _lengths(signature, rows) for pick in (np.argmin, np.argmax)]]
    return kept


def _lengths(signature: Signature, records: np.ndarray) -> list[np.ndarray]:
    """For each feature whose length varies, each row's once it is filled up."""
    if not any(field.varies for field in signature.fields):
        return []
    rows, lengths = records.tolist(), []
    for field, sizes, starts in _columns(signature, rows):
        if field.varies and field.kind == "features":
            if field.dtype in TEXT:
                spans = zip(rows, starts.tolist(), (starts + sizes).tolist(), strict=True)
                items = np.array([row.count(SEPARATOR, start, end) + 1 for row, start, end in spans])
            else:
                items = sizes // np.dtype(field.dtype).itemsize
            lengths.append(np.maximum(items // field.size, field.shortest))
    return lengths


def of_one_length(lengths: Sequence[Sequence[int] | np.ndarray]) -> list[np.ndarray]:
    """The numbers of the rows, in groups that agree in all lengths. `lengths` has each row's for each field."""
    groups = np.unique(np.stack(lengths, axis=1), axis=0, return_inverse=True)[1].reshape(-1)
    order = np.argsort(groups, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)


def objects(items: Sequence[object]) -> np.ndarray:
    return np.fromiter(items, object, len(items))


def _numbers(field: Field, tails: list[bytes], sizes: np.ndarray) -> np.ndarray:
    values = np.frombuffer(b"".join(tails), field.dtype)
    return _to_longest(field, values, sizes // values.itemsize, 0)


def _pairs(field: Field, tails: list[bytes], sizes: np.ndarray) -> np.ndarray:
    counts = sizes // (4 + np.dtype(field.dtype).itemsize)
    pairs = np.zeros((len(tails), counts.max(initial=0), 2))
    for row, tail, count in zip(pairs, tails, counts.tolist(), strict=True):
        row[:count, 0] = np.frombuffer(tail, "<i4", count)
        row[:count, 1] = np.frombuffer(tail, field.dtype, count, 4 * count)
    return pairs


def dense(field: Field, pairs: np.ndarray) -> np.ndarray:
    """Of what `split` gives for a sparse field."""
    result, (rows, places) = np.zeros((len(pairs), field.size), field.dtype), np.nonzero(pairs[..., 1])
    result[rows, pairs[rows, places, 0].astype(np.intp)] = pairs[rows, places, 1]
    return result.reshape(-1, *field.shape)


def _texts(field: Field, tails: list[bytes]) -> np.ndarray:
    if not field.varies and field.size == 1:  # It may be binary, and hold the separator.
        return objects(tails).reshape(-1, *field.shape)
    rows = [tail.split(SEPARATOR) for tail in tails]
    values = objects(list(itertools.chain.from_iterable(rows)))
    if field.varies:
        return _to_longest(field, values, np.array(list(map(len, rows))), b"")
    return values.reshape(-1, *field.shape)


def _to_longest(field: Field, values: np.ndarray, counts: np.ndarray, filler: object) -> np.ndarray:
    if field.unpadded:
        return objects([row.reshape(-1, *field.shape[1:]) for row in np.split(values, np.cumsum(counts)[:-1])])
    longest = max(int(counts.max()), field.shortest * field.size)
    return padded(values, counts, longest, filler).reshape(len(counts), -1, *field.shape[1:])
