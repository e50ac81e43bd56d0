"""One table's vectors in the server's memory. They change in place, so whatever leaves is a copy or a `CopyOnWrite`."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from sparktrain.embeddings.contents import Contents, Table
from sparktrain.embeddings.server.columns import INDEX_BYTES, GrowingArray, Index
from sparktrain.protocol.tensors import Streamed, Tensors, prefixed

# What a view may keep of vectors that have changed since: this share of the table, or else this much.
KEPT_SHARE, KEPT_BYTES = 0.25, 64 << 20


def vector_bytes(table: Table, slots: Mapping[str, float]) -> int:
    """What a vector takes with its optimizer state, its id and its part of the index."""
    return 4 * table.output_dim * (1 + len(slots) * table.trainable) + INDEX_BYTES


@dataclass(frozen=True)
class Change:
    """New values for some vectors, by column. A position of -1 is a vector that is not stored yet."""

    ids: np.ndarray
    positions: np.ndarray
    values: Tensors

    @property
    def added(self) -> int:
        return int(np.count_nonzero(self.positions < 0))


class VectorStore:
    """Holds the vectors that have been pushed or loaded. Any other vector is worked out when it is asked for."""

    def __init__(self, table: Table, seed: int, slots: Mapping[str, float]) -> None:
        """`slots` names the optimizer's state, with its initial values."""
        self.table, self.seed, self.vector_bytes = table, seed, vector_bytes(table, slots)
        self._initial: dict[str, float] = {f"slots/{name}": value for name, value in slots.items() if table.trainable}
        self._index = Index(table.input_dim)
        self._columns = {name: GrowingArray(np.float32, (table.output_dim,)) for name in ("vectors", *self._initial)}
        self._views: set[CopyOnWrite] = set()

    @property
    def count(self) -> int:
        return self._index.count

    @property
    def nbytes(self) -> int:
        return self.count * self.vector_bytes

    @property
    def slots(self) -> list[str]:
        """The columns that hold the optimizer's state."""
        return list(self._initial)

    @property
    def held_up(self) -> bool:
        """Whether changes must wait until a view has been read."""
        return any(view.kept * self.vector_bytes > max(KEPT_BYTES, KEPT_SHARE * self.nbytes) for view in self._views)

    def find(self, ids: np.ndarray) -> np.ndarray:
        return self._index.find(ids)

    def gather(self, ids: np.ndarray, positions: np.ndarray, names: Iterable[str]) -> Tensors:
        """Copies of the columns `names`, for these ids. Where the position is -1, the values are the initial ones."""
        unseen = np.flatnonzero(positions < 0)
        found = {name: self._columns[name].array.take(positions, axis=0, mode="clip") for name in names}
        for name, values in found.items() if unseen.size else ():
            is_slot = name in self._initial
            values[unseen] = self._initial[name] if is_slot else self.table.initial_vectors(self.seed, ids[unseen])
        return found

    def reserve(self, change: Change) -> None:
        """Raises OSError if the memory cannot be had. Otherwise `write` will not fail."""
        self._index.reserve(count := self.count + change.added)
        for column in self._columns.values():
            column.reserve(count)
        for view in self._views:
            view.keep(change.positions)

    def write(self, change: Change) -> None:
        positions, new = change.positions.copy(), np.flatnonzero(change.positions < 0)
        positions[new] = np.arange(self.count, self.count + len(new))
        self._index.add(change.ids[new])
        for name, column in self._columns.items():
            if name in change.values:
                column.array[positions] = change.values[name]
            elif self._initial.get(name):
                column.array[positions[new]] = self._initial[name]

    def load(self, contents: Contents) -> None:
        """Add vectors whose ids are distinct and new. The state of another kind of optimizer is left out."""
        slots = prefixed("slots", contents.slots)
        values = {"vectors": contents.vectors, **(slots if slots.keys() == self._initial.keys() else {})}
        change = Change(contents.ids, np.full(len(contents.ids), -1), values)
        self.reserve(change)
        self.write(change)

    def view(self, *, slots: bool) -> CopyOnWrite:
        columns = {name: self._columns[name] for name in ("vectors", *(self._initial if slots else ()))}
        return CopyOnWrite(self.seed, self.count, self._index.ids, columns, self._views)


class CopyOnWrite:
    """The table as it was at one moment, to be read at leisure. A vector is copied only if it changes meanwhile."""

    def __init__(
        self, seed: int, count: int, ids: GrowingArray, columns: dict[str, GrowingArray], open_views: set[CopyOnWrite]
    ) -> None:
        self._seed, self._count, self._ids, self._columns, self._open_views = seed, count, ids, columns, open_views
        self._old = {name: GrowingArray(np.float32, column.array.shape[1:]) for name, column in columns.items()}
        self._where = GrowingArray(np.uint32, length=count)  # A vector's position in `_old` plus one, or zero.
        self.kept = 0  # How many vectors have been copied.
        open_views.add(self)

    def contents(self) -> Contents:
        """Its arrays can only be encoded, or converted with np.asarray, and only until `close`."""
        tensors = {"ids": Streamed(np.dtype(np.int64), (self._count,), lambda part: self._ids.array[part].copy())}
        for name, column in self._columns.items():
            shape = (self._count, *column.array.shape[1:])
            tensors[name] = Streamed(np.dtype(np.float32), shape, functools.partial(self._read, name))
        return Contents.of(self._seed, tensors)  # type: ignore[arg-type]

    def keep(self, positions: np.ndarray) -> None:
        """These vectors are about to change."""
        positions = positions[(positions >= 0) & (positions < self._count)]
        positions = positions[self._where.array[positions] == 0]
        end = self.kept + len(positions)
        for name, old in self._old.items():
            old.reserve(end)
            old.array[self.kept : end] = self._columns[name].array[positions]
        self._where.array[positions] = np.arange(self.kept + 1, end + 1)
        self.kept = end

    def close(self) -> None:
        self._open_views.discard(self)
        self._old = {}

    def _read(self, name: str, part: slice) -> np.ndarray:
        values, where = self._columns[name].array[part].copy(), self._where.array[part]
        changed = np.flatnonzero(where)
        values[changed] = self._old[name].array[where[changed] - 1]
        return values
