"""Arrow columns of numbers, strings, arrays, nested arrays and ML vectors, as the values of a field."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain.data.records import NULL, InvalidRows, Part, misfit, rows_with
from sparktrain.data.signature import SEPARATOR, TEXT, Field

DENSE = 1  # The `type` of a dense ML vector.


def to_part(array: pa.Array, column: str, field: Field) -> Part:
    """`column` is its name in messages. A column of single values may be one of several that make up the field."""
    if pa.types.is_struct(array.type):
        return _vectors(array, column, field)
    if not is_list(array.type):
        field = replace(field, shape=(), padded=False)
    count = len(array)
    bounds = np.arange(count + 1)  # Each row's span of the items at the current level of nesting.
    nulls, ragged, dims = np.zeros(count, bool), np.zeros(count, bool), []
    while True:
        array, bounds = array.slice(bounds[0], bounds[-1] - bounds[0]), bounds - bounds[0]
        if field.keeps_nan and array.null_count and not is_list(array.type):
            array = array.cast(pa.float64(), safe=False).fill_null(np.nan)
        if array.null_count:
            nulls |= rows_with(array.is_null().to_numpy(zero_copy_only=False), bounds)
        if not is_list(array.type):
            break
        offsets = array.offsets.to_numpy() if len(array) else np.zeros(1, int)
        lengths = np.diff(offsets)
        dims.append(np.where(np.diff(bounds) > 0, np.append(lengths, 0)[bounds[:-1]], 0))
        ragged |= rows_with(lengths != np.repeat(dims[-1], np.diff(bounds)), bounds)
        array, bounds = array.values, offsets[bounds]

    faults = [InvalidRows(nulls, column, NULL), InvalidRows(ragged & ~nulls, column, "holds arrays of unequal lengths")]
    shapes = np.stack(dims, axis=1) if dims else np.zeros((count, 0), int)
    good = _well_shaped(field, shapes, ~(nulls | ragged), column, faults)
    if field.dtype in TEXT:
        return Part(column, _texts(array, bounds), faults)
    if pa.types.is_decimal(array.type):
        numbers, beyond = _whole_decimals(array, as_floats="float" in field.dtype and not field.exact)
        faults.append(InvalidRows(rows_with(beyond, bounds), column, "holds a number that overflows 64 bits"))
    else:
        numbers = _numbers(array)
    if field.varies or field.padded:
        counts = np.diff(bounds)
        return Part(column, numbers[np.repeat(good, counts)], faults, counts * good)
    return Part(column, _rectangle(numbers, bounds[:-1], good, field.size), faults)


def _whole_decimals(array: pa.Array, *, as_floats: bool) -> tuple[np.ndarray, np.ndarray]:
    """Their values, and a flag for each that is lost."""
    if as_floats:
        return _numbers(array.cast(pa.float64())), np.zeros(len(array), bool)
    longs = array.cast(pa.int64(), safe=False)
    beyond = pc.not_equal(longs.cast(pa.decimal128(38)), array).fill_null(False).to_numpy(zero_copy_only=False)
    return np.where(beyond, 0, _numbers(longs)), beyond


def _well_shaped(
    field: Field, shapes: np.ndarray, good: np.ndarray, column: str, faults: list[InvalidRows]
) -> np.ndarray:
    """Which of the `good` rows have a shape that `field` takes. The others are added to `faults`."""
    usual = shapes[good][:1]
    for shape in usual if (shapes[good] == usual).all() else np.unique(shapes[good], axis=0):
        if not field.takes(tuple(shape)):
            faults.append(InvalidRows(good & (shapes == shape).all(axis=1), column, misfit(field, tuple(shape))))
            good = good & ~faults[-1].rows
    return good


def _vectors(array: pa.StructArray, column: str, field: Field) -> Part:
    """One batch can mix dense and sparse vectors. A dense one has neither size nor indices."""
    kind, size, indices, values = (array.field(name) for name in ("type", "size", "indices", "values"))
    nulls = array.is_null().to_numpy(zero_copy_only=False)
    dense = _numbers(kind) == DENSE
    offsets = values.offsets.to_numpy()
    sizes = np.where(dense, np.diff(offsets), _numbers(size))
    faults = [InvalidRows(nulls, column, NULL)]
    good = _well_shaped(field, sizes[:, None], ~nulls, column, faults)
    numbers, counts = _numbers(values.values), sizes * good
    starts = np.cumsum(counts) - counts

    if field.sparse:
        counts = np.diff(offsets) * good
        positions = _spans(np.zeros_like(counts), counts)  # Right for the dense ones.
        given = _spans(indices.offsets.to_numpy()[:-1], counts * ~dense)
        positions[np.repeat(~dense, counts)] = _numbers(indices.values)[given]
        return Part(column, numbers[_spans(offsets[:-1], counts)], faults, counts, positions)
    if field.varies or field.padded:
        flat = np.zeros(counts.sum(), numbers.dtype)
        flat[_spans(starts, counts * dense)] = numbers[_spans(offsets[:-1], counts * dense)]
        part = Part(column, flat, faults, counts)
    else:
        part = Part(column, _rectangle(numbers, offsets[:-1], good & dense, field.size), faults)
        flat, starts = part.values.reshape(-1), np.arange(len(array)) * field.size
    if (sparse := np.flatnonzero(good & ~dense)).size:
        lengths = np.diff(offsets)[sparse]
        positions = _numbers(indices.values)[_spans(indices.offsets.to_numpy()[sparse], lengths)]
        flat[np.repeat(starts[sparse], lengths) + positions] = numbers[_spans(offsets[sparse], lengths)]
    return part


def _spans(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Every position of every span, in order."""
    return np.arange(lengths.sum()) + np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)


def is_list(type_: pa.DataType) -> bool:
    return pa.types.is_list(type_) or pa.types.is_large_list(type_)


def _texts(items: pa.Array, bounds: np.ndarray) -> np.ndarray:
    rows = pa.LargeListArray.from_arrays(pa.array(bounds, pa.int64()), items.cast(pa.large_binary()).fill_null(b""))
    return pc.binary_join(rows, pa.scalar(SEPARATOR, pa.large_binary())).to_numpy(zero_copy_only=False)


def _numbers(array: pa.Array) -> np.ndarray:
    """Nulls become zero: as NaN, they would turn 64-bit integers into floats."""
    if array.null_count:
        array = array.fill_null(False if pa.types.is_boolean(array.type) else 0)
    return array.to_numpy(zero_copy_only=False)


def _rectangle(numbers: np.ndarray, starts: np.ndarray, good: np.ndarray, width: int) -> np.ndarray:
    if good.all() and len(starts):
        return numbers[starts[0] : starts[0] + len(starts) * width].reshape(-1, width)
    rectangle = np.zeros((len(starts), width), numbers.dtype)
    if good.any():
        rectangle[good] = np.lib.stride_tricks.sliding_window_view(numbers, width)[starts[good]]
    return rectangle
