"""What every process knows of an embedding table: its description, its vectors, and their initial values."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from sparktrain.protocol.tensors import Tensors, prefixed, under

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_PIECE = 1 << 15  # Values that are drawn at a time. They stay in the CPU's cache.


@dataclass(frozen=True)
class Distribution:
    """The distribution of a new vector's values. For `uniform`, `scale` is half the range."""

    kind: Literal["constant", "uniform", "normal", "truncated_normal"]
    centre: float = 0.0
    scale: float = 0.0


@dataclass(frozen=True)
class Table:
    key: str  # Its position among the model's tables.
    name: str
    input_dim: int | None
    output_dim: int
    start: Distribution
    trainable: bool = True

    def __str__(self) -> str:
        return f"table {self.key} ({self.name})"

    def out_of_range(self, ids: np.ndarray) -> str | None:
        """A sentence that names an id which this table cannot have, if there is one."""
        if self.input_dim is None or not (outside := ids[(ids < 0) | (ids >= self.input_dim)]).size:
            return None
        return f"The table {self.name!r} was given the id {outside.flat[0]}, but its ids are 0 to {self.input_dim - 1}"

    def initial_vectors(self, seed: int, ids: np.ndarray) -> np.ndarray:
        """A function of the seed and the id alone. Saved models rely on it for ids never seen, so it cannot change."""
        vectors = np.full((len(ids), self.output_dim), self.start.centre, np.float32)
        if self.start.kind != "constant":
            keys = scramble(ids.astype(np.int64).view(np.uint64) ^ scramble(np.array([seed], np.uint64)))
            columns = np.arange(1, self.output_dim + 1, dtype=np.uint64) * _GOLDEN
            count = max(1, _PIECE // self.output_dim)
            for first in range(0, len(ids), count):
                bits = scramble(keys[first : first + count, None] + columns)
                vectors[first : first + count] += np.float32(self.start.scale) * _draw(self.start.kind, bits)
        return vectors

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Table:
        return replace(cls(**fields), start=Distribution(**fields["start"]))


@dataclass(frozen=True, eq=False)
class Contents:
    """The vectors of a table that have been trained or set, in any order. They are never written to."""

    seed: int
    ids: np.ndarray
    vectors: np.ndarray
    slots: Tensors = field(default_factory=dict)  # The optimizer's state, each shaped like `vectors`.

    @classmethod
    def empty(cls, seed: int, width: int) -> Contents:
        return cls(seed, np.zeros(0, np.int64), np.zeros((0, width), np.float32))

    @classmethod
    def of(cls, seed: int, tensors: Tensors) -> Contents:
        return cls(seed, tensors["ids"], tensors["vectors"], under("slots", tensors))

    @property
    def tensors(self) -> Tensors:
        return {"ids": self.ids, "vectors": self.vectors, **prefixed("slots", self.slots)}

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def pieces(self, most_bytes: int) -> Iterator[Tensors]:
        count = max(1, most_bytes * len(self.ids) // max(1, self.nbytes))
        for first in range(0, len(self.ids), count):
            yield {name: tensor[first : first + count] for name, tensor in self.tensors.items()}

    def without_slots(self) -> Contents:
        return replace(self, slots={}) if self.slots else self

    def with_slots_of(self, other: Contents) -> Contents:
        """It gets none unless `other` has state for every id."""
        if other.ids is self.ids:
            return replace(self, slots=other.slots)
        if not (other.slots and len(other.ids)):
            return self.without_slots()
        positions = other._nearest(self.ids)
        covers = np.array_equal(other.ids[positions], self.ids)
        return replace(self, slots={name: values[positions] for name, values in other.slots.items() if covers})

    @cached_property
    def order(self) -> np.ndarray | None:
        """The positions by rising id, or None if they are so already."""
        return None if (self.ids[1:] > self.ids[:-1]).all() else np.argsort(self.ids)

    def look_up(self, table: Table, ids: np.ndarray) -> np.ndarray:
        """A vector for each of the flat `ids`. An id that is not held gets its initial vector."""
        if not len(self.ids):
            return table.initial_vectors(self.seed, ids)
        positions = self._nearest(ids)
        vectors, unseen = np.asarray(self.vectors.take(positions, axis=0)), self.ids[positions] != ids
        if unseen.any():
            vectors[unseen] = table.initial_vectors(self.seed, ids[unseen])
        return vectors

    def _nearest(self, ids: np.ndarray) -> np.ndarray:
        """Each id's position, or that of another if it is not held."""
        positions = np.minimum(np.searchsorted(self.ids, ids, sorter=self.order), len(self.ids) - 1)
        return positions if self.order is None else self.order[positions]


def scramble(values: np.ndarray) -> np.ndarray:
    """The output function of SplitMix64, on a new array. Each bit of a value affects every bit of its result."""
    values = values ^ (values >> np.uint64(30))
    values *= np.uint64(0xBF58476D1CE4E5B9)
    values ^= values >> np.uint64(27)
    values *= np.uint64(0x94D049BB133111EB)
    values ^= values >> np.uint64(31)
    return values


def _draw(kind: str, bits: np.ndarray) -> np.ndarray:
    """Uniform within 1, or standard normal by Box and Muller's method. A truncated one is redrawn until within 2."""
    first = _fraction(bits >> np.uint64(41))
    if kind == "uniform":
        return 2 * first - 1
    values = np.sqrt(-2 * np.log(first)) * np.cos(np.float32(2 * np.pi) * _fraction(bits & np.uint64(2**23 - 1)))
    if kind == "truncated_normal" and (far := np.abs(values) > 2).any():
        values[far] = _draw(kind, scramble(bits[far] + _GOLDEN))
    return values


def _fraction(bits: np.ndarray) -> np.ndarray:
    """From 23 bits to a number strictly between 0 and 1, with no rounding."""
    return (bits.astype(np.int32).astype(np.float32) + np.float32(0.5)) * np.float32(2**-23)
