"""What the data offers a model: its features and labels by key, with a few rows of each."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import ml_dtypes
import numpy as np

from sparktrain.data.signature import Key, Kind
from sparktrain.errors import DataError

SAMPLE_ROWS, SAMPLE_BYTES = 100, 8 << 20
SMALL_BYTES = SAMPLE_BYTES // SAMPLE_ROWS


@dataclass(frozen=True)
class Sample:
    kind: Kind
    key: Key
    name: str  # As a message names it, such as "Column 'price'".
    head: Callable[[], Sequence[Any]]  # The first values. It may start a Spark job, so it is called only if needed.
    scalar: bool = False  # It is known without a look that each row has one value.
    vector: bool = False  # An ML vector, which is never a class index, however short.
    typed: bool = False  # A schema gives its type, so `vector` is known without a look.

    def rows(self) -> list[np.ndarray]:
        """The valid ones among the first rows; at least one."""
        head = self.head()
        if not len(head):
            raise DataError("The data has no rows.")
        if rows := [row for row in map(as_array, head) if row is not None and row.size]:
            return rows
        raise DataError(
            f"{self.name} has no valid value in its first {len(head)} rows, and the model does not say what it takes."
        )

    def shape(self) -> tuple[int, ...]:
        return () if self.scalar else self.rows()[0].shape

    def varies(self) -> bool:
        """Whether rows differ in length, and in nothing else."""
        shapes = {row.shape for row in self.rows()}
        return len(shapes) > 1 and len({shape[1:] for shape in shapes}) == 1 and () not in shapes

    def is_sparse(self) -> bool:
        return (self.vector or not self.typed) and any(map(is_sparse_vector, self.head()))

    def text_type(self) -> str | None:
        row = self.rows()[0]
        if is_numeric(row):
            return None
        return "string" if isinstance(row.flat[0], str) else "bytes"


def within_budget(first: Sequence[tuple[int, Any]], take: Callable[[int, int, int], list[Any]]) -> list[Any]:
    """The first values, of about SAMPLE_BYTES in all. The smallest and largest are among them, to show if sizes vary.

    `first` has each row's size, and its value if that is small. `take(count, least, most)` gets values by their size.
    """
    values = [value for size, value in first if size <= SMALL_BYTES]
    if large := [size for size, _ in first if size > SMALL_BYTES]:
        fitting = large[: max(1, SAMPLE_BYTES // max(large))]
        values += take(len(fitting), min(large), max(large))
        for size in sorted({min(large), max(large)} - set(fitting)):
            values += take(1, size, size)
    return values


def by_key(value: Any, several: bool | None) -> dict[Key, Any]:
    """A dict or list of tensors, or a single one. `several` says how to take a list, if the model tells."""
    if isinstance(value, Mapping):
        return dict(value)
    if not (isinstance(value, list | tuple) and value):
        return {None: value}
    if several is None:  # As in Keras, a list of arrays is several tensors, and a list of anything else is one.
        several = all(isinstance(part, np.ndarray) and part.ndim for part in value)
    return dict(enumerate(value)) if several else {None: value}


def samples_of(kind: Kind, name: str, arrays: Mapping[Key, Any]) -> list[Sample]:
    return [
        Sample(kind, key, keyed(name, key), lambda array=array: array[:SAMPLE_ROWS])  # type: ignore[misc]
        for key, array in arrays.items()
    ]


def nest_of(samples: Sequence[Sample]) -> Any:
    """The data's own dict or list with each tensor's position in it, or 0 for a bare tensor."""
    keys = [sample.key for sample in samples]
    if keys == [None]:
        return 0
    return keys if isinstance(keys[0], int) else {key: n for n, key in enumerate(keys)}


def keyed(name: str, key: Key) -> str:
    return name if key is None else f"{name}[{key!r}]"


def as_array(value: Any) -> np.ndarray | None:
    """One row's numbers or strings, or None if it is null, ragged or something else."""
    if isinstance(value, bytes | bytearray):
        return np.array(bytes(value), object)  # NumPy's own type for bytes drops trailing zeros.
    try:
        array = np.asarray(value.toArray() if hasattr(value, "toArray") else value)
        if array.dtype == object and array.size and not isinstance(array.flat[0], str | bytes):
            array = np.array(array.tolist())
        if array.dtype == object and array.size and all(isinstance(item, Decimal | int) for item in array.flat):
            is_whole = all(item == int(item) and abs(item) < 2**63 for item in array.flat)
            array = array.astype(np.int64 if is_whole else np.float64)
    except (ValueError, OverflowError):
        return None
    if is_numeric(array):
        return array
    # From the value again, since NumPy turns the numbers in a list of strings into strings too.
    texts = np.asarray(value, object)
    return texts if all(isinstance(item, str | bytes) for item in texts.flat) else None


def is_sparse_vector(value: Any) -> bool:
    return hasattr(value, "toArray") and hasattr(value, "indices")


def is_numeric(array: np.ndarray) -> bool:
    return array.dtype.kind in "biuf" or array.dtype == ml_dtypes.bfloat16
