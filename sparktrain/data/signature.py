"""The tensors that make up one row."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import ml_dtypes  # noqa: F401  Teaches NumPy the name "bfloat16".
import numpy as np

from sparktrain.errors import DataError

Kind = Literal["features", "label", "weight"]
Key = str | int | None  # Which of several features or labels, as the data names them. None is the only one.
# What the zeros that fill up a batch's shorter rows do to a model's output.
Padding = Literal["masked", "adds steps", "changes steps", "changes rows"]
Piece = tuple[np.ndarray, int]  # Packed rows, and the count of invalid rows that were left out of them.
TEXT = ("string", "bytes")
INFERENCE_ROWS, INFERENCE_BYTES = 512, 2 << 20  # The most in a batch whose size is not set.
SEPARATOR = b"\xff"  # Between the strings of one row. UTF-8 never holds this byte.


@dataclass(frozen=True)
class Field:
    kind: Kind
    shape: tuple[Any, ...]  # Of one row. None first is a length that varies from row to row.
    dtype: str
    classes: int | None = None  # For class indexes and ids: they run from 0 to one less than this.
    ignored_class: int | None = None
    key: Key = None
    padded: bool = False  # Shorter rows are filled up with zeros, which the model masks.
    exact: bool = False  # The values are ids, which must not be rounded.
    one_hot: bool = False
    unit: bool = False  # Values lie from 0 to 1.
    shortest: int = 1  # Where the length varies: rows are filled up to at least this.
    unpadded: bool = False  # Where the length varies: a transform is to get each row at its own length.
    sparse: bool = False  # It is stored as the int32 positions of the values that are not zero, and then those.
    keeps_nan: bool = False  # NaN reaches the model, and a null in place of a number becomes one.

    @property
    def size(self) -> int:
        """Of a row, or of one step where the length varies."""
        return math.prod(length for length in self.shape if length is not None)

    @property
    def varies(self) -> bool:
        return self.shape[:1] == (None,)

    @property
    def ragged(self) -> bool:
        """Rows differ in their number of bytes."""
        return self.varies or self.sparse or self.dtype in TEXT

    def takes(self, shape: Sequence[int]) -> bool:
        """Values are reshaped from or to a flat array, and dimensions of 1 come and go. Axes are never mixed."""
        if self.varies or self.padded:
            step, count = math.prod(self.shape[1:]), math.prod(shape)
            whole = count % step == 0 and (self.varies or count <= self.size)
            return whole and (len(shape) == 1 or not count or (bool(shape) and _alike(shape[1:], self.shape[1:])))
        return _alike(shape, self.shape)


@dataclass(frozen=True)
class Signature:
    """`fields` are read from the data and stored. `fed` are what the model gets, from a `Feeder`."""

    fields: tuple[Field, ...]
    fed: tuple[Field, ...] = ()
    # Where a model takes several tensors of a kind: its dict or list, holding their positions among those.
    nests: Mapping[str, Any] = field(default_factory=dict)
    class_weight: Mapping[int, float] | None = None
    batch_size: int | None = None  # The only one that the model takes, if it takes no other.
    stateful: str | None = None  # The name of a layer that carries state from one batch to the next.
    # For a model with a preprocessor: what that gets, and its nests. `fed` is then what it gives.
    raw: tuple[Field, ...] = ()
    raw_nests: Mapping[str, Any] = field(default_factory=dict)
    padding: Padding = "masked"

    def __post_init__(self) -> None:
        object.__setattr__(self, "fed", self.fed or self.fields)

    @property
    def ragged(self) -> bool:
        return any(item.ragged for item in self.fields)

    @property
    def unprocessed(self) -> Signature:
        """With the preprocessor in the place of the model."""
        return replace(self, fed=self.raw, nests=self.raw_nests, raw=(), raw_nests={})

    @property
    def record(self) -> np.dtype:
        """One row as a packed record, which is how rows are shuffled, held and spilled.

        Of a ragged field it holds only the number of bytes. Those follow the record, in the order of the fields.
        """
        types = [("int64", ()) if item.ragged else (item.dtype, item.shape) for item in self.fields]
        return np.dtype([(str(index), *type_) for index, type_ in enumerate(types)], align=True)

    @property
    def inference_rows(self) -> int:
        """A batch size for prediction. Activations grow with the input, so a large input gets a small batch."""
        if self.raw:  # Pretrained models are large inside. This is Keras's own default.
            return 32
        fed = [one for one in self.fed if one.kind == "features"]
        if any(one.ragged or (one.exact and one.size > 16) for one in fed):  # Small as input, but not inside.
            return 64
        return max(8, min(INFERENCE_ROWS, INFERENCE_BYTES // (4 * max(1, sum(one.size for one in fed)))))

    def keeping_nan(self) -> Signature:
        """Ids, classes and weights must be numbers all the same."""

        def keeping(fields: Sequence[Field]) -> tuple[Field, ...]:
            takes = [
                "float" in one.dtype and one.kind != "weight" and not (one.exact or one.classes or one.one_hot)
                for one in fields
            ]
            return tuple(replace(one, keeps_nan=keeps) for one, keeps in zip(fields, takes, strict=True))

        return replace(self, fields=keeping(self.fields), fed=keeping(self.fed), raw=keeping(self.raw))

    def batch_shapes(self, rows: int = 2) -> list[tuple[int, ...]]:
        """For made-up rows of each fed field, with a batch size and an open length that the model takes."""
        steps = max(16, *(one.shortest for one in self.fed))
        return [(self.batch_size or rows, *(length or steps for length in one.shape)) for one in self.fed]

    def require_whole_batches(self, rows: int, whose: str) -> None:
        if self.batch_size and rows % self.batch_size:
            raise DataError(
                f"The model takes only batches of {self.batch_size} rows, and {whose} has {rows} rows.\n"
                f"Leave out the last {rows % self.batch_size}."
            )

    def batch(self, tensors: Sequence[Any]) -> tuple[Any, ...]:
        """One tensor per fed field, as the (x, y, sample_weight) that Keras takes, less trailing Nones."""
        parts = []
        for kind in ("features", "label", "weight"):
            some = [tensor for item, tensor in zip(self.fed, tensors, strict=True) if item.kind == kind]
            parts.append(fill(self.nests.get(kind, 0), some) if some else None)
        while parts[-1] is None:
            parts.pop()
        return tuple(parts)

    def data(self, tensors: Sequence[Any]) -> Any:
        """What Keras hands to a train_step: with no labels, that is x itself."""
        batch = self.batch(tensors)
        return batch[0] if len(batch) == 1 and not isinstance(batch[0], list | tuple) else batch


def blank(shape: Sequence[int], dtype: str) -> np.ndarray:
    return np.full(shape, b"", object) if dtype in TEXT else np.zeros(shape, dtype)


def _alike(first: Sequence[int], second: Sequence[int]) -> bool:
    theirs, mine = ([length for length in dims if length != 1] for dims in (first, second))
    return math.prod(first) == math.prod(second) and (theirs == mine or min(len(theirs), len(mine)) <= 1)


def fill(nest: Any, leaves: Sequence[Any]) -> Any:
    if isinstance(nest, dict):
        return {name: fill(part, leaves) for name, part in nest.items()}
    if isinstance(nest, list | tuple):
        return type(nest)(fill(part, leaves) for part in nest)
    return None if nest is None else leaves[nest]


def leaves(nest: Any, filled: Any) -> dict[int, Any]:
    """The reverse of `fill`."""
    if not isinstance(nest, dict | list | tuple):
        return {} if nest is None else {nest: filled}
    parts = nest.items() if isinstance(nest, dict) else enumerate(nest)
    return {at: leaf for key, part in parts for at, leaf in leaves(part, filled[key]).items()}
