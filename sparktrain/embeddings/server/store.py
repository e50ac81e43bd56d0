"""One table's rows in the server's memory. They change in place, so whatever leaves is a copy or a `Cut`."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from sparktrain.embeddings.contents import Contents, Table, prefixed
from sparktrain.embeddings.server.columns import INDEX_BYTES, Column, Index
from sparktrain.protocol.tensors import Streamed, Tensors

# What a cut may keep of rows that have changed since: this share of the table, or else this much.
CUT_SHARE, CUT_BYTES = 0.25, 64 << 20


def row_bytes(table: Table, slots: Mapping[str, float]) -> int:
    """With its id, and its place in the index."""
    return 4 * table.output_dim * (1 + len(slots) * table.trainable) + INDEX_BYTES


@dataclass(frozen=True)
class Change:
    """New values for some rows, by column. A position of -1 is a row that is not stored yet."""

    ids: np.ndarray
    positions: np.ndarray
    values: Tensors

    @property
    def added(self) -> int:
        return int(np.count_nonzero(self.positions < 0))


class Store:
    """Holds the rows that have been pushed or loaded. Any other row is worked out when it is asked for."""

    def __init__(self, table: Table, seed: int, slots: Mapping[str, float]) -> None:
        """`slots` names the optimizer's state, with the value that it starts at."""
        self.table, self.seed, self.row_bytes = table, seed, row_bytes(table, slots)
        self._blank: dict[str, float] = {f"slots/{name}": value for name, value in slots.items() if table.trainable}
        self._index = Index(table.input_dim)
        self._columns = {name: Column(np.float32, (table.output_dim,)) for name in ("vectors", *self._blank)}
        self._cuts: set[Cut] = set()

    @property
    def count(self) -> int:
        return self._index.count

    @property
    def nbytes(self) -> int:
        return self.count * self.row_bytes

    @property
    def slots(self) -> list[str]:
        """As the names of columns."""
        return list(self._blank)

    @property
    def held_up(self) -> bool:
        """Whether changes must wait until a cut has been read."""
        return any(cut.rows * self.row_bytes > max(CUT_BYTES, CUT_SHARE * self.nbytes) for cut in self._cuts)

    def find(self, ids: np.ndarray) -> np.ndarray:
        return self._index.find(ids)

    def gather(self, ids: np.ndarray, positions: np.ndarray, names: Iterable[str]) -> Tensors:
        """New arrays."""
        unseen = np.flatnonzero(positions < 0)
        found = {name: self._columns[name].array.take(positions, axis=0, mode="clip") for name in names}
        for name, rows in found.items() if unseen.size else ():
            starts = name == "vectors"
            rows[unseen] = self.table.starting_rows(self.seed, ids[unseen]) if starts else self._blank[name]
        return found

    def reserve(self, change: Change) -> None:
        """Raises OSError if the memory cannot be had. Otherwise `write` will not fail."""
        self._index.reserve(count := self.count + change.added)
        for column in self._columns.values():
            column.reserve(count)
        for cut in self._cuts:
            cut.keep(change.positions)

    def write(self, change: Change) -> None:
        positions, new = change.positions.copy(), np.flatnonzero(change.positions < 0)
        positions[new] = np.arange(self.count, self.count + len(new))
        self._index.add(change.ids[new])
        for name, column in self._columns.items():
            if name in change.values:
                column.array[positions] = change.values[name]
            elif self._blank.get(name):
                column.array[positions[new]] = self._blank[name]

    def load(self, contents: Contents) -> None:
        """Add rows whose ids are distinct and new. The state of another kind of optimizer is left out."""
        slots = prefixed("slots", contents.slots)
        values = {"vectors": contents.vectors, **(slots if slots.keys() == self._blank.keys() else {})}
        change = Change(contents.ids, np.full(len(contents.ids), -1), values)
        self.reserve(change)
        self.write(change)

    def cut(self, *, slots: bool) -> Cut:
        columns = {name: self._columns[name] for name in ("vectors", *(self._blank if slots else ()))}
        return Cut(self.seed, self.count, self._index.ids, columns, self._cuts)


class Cut:
    """The table as it was at one moment, to be read at leisure. A row is copied only if it changes meanwhile."""

    def __init__(self, seed: int, count: int, ids: Column, columns: dict[str, Column], open_cuts: set[Cut]) -> None:
        self._seed, self._count, self._ids, self._columns, self._open_cuts = seed, count, ids, columns, open_cuts
        self._kept = {name: Column(np.float32, column.array.shape[1:]) for name, column in columns.items()}
        self._where = Column(np.uint32, rows=count)  # A row's place in `_kept` plus one, or zero.
        self.rows = 0
        open_cuts.add(self)

    def contents(self) -> Contents:
        """Its arrays can only be encoded, or converted with np.asarray, and only until `close`."""
        tensors = {"ids": Streamed(np.dtype(np.int64), (self._count,), lambda rows: self._ids.array[rows].copy())}
        for name, column in self._columns.items():
            shape = (self._count, *column.array.shape[1:])
            tensors[name] = Streamed(np.dtype(np.float32), shape, functools.partial(self._read, name))
        return Contents.of(self._seed, tensors)  # type: ignore[arg-type]

    def keep(self, positions: np.ndarray) -> None:
        """These rows are about to change."""
        positions = positions[(positions >= 0) & (positions < self._count)]
        positions = positions[self._where.array[positions] == 0]
        end = self.rows + len(positions)
        for name, kept in self._kept.items():
            kept.reserve(end)
            kept.array[self.rows : end] = self._columns[name].array[positions]
        self._where.array[positions] = np.arange(self.rows + 1, end + 1)
        self.rows = end

    def close(self) -> None:
        self._open_cuts.discard(self)
        self._kept = {}

    def _read(self, name: str, rows: slice) -> np.ndarray:
        values, where = self._columns[name].array[rows].copy(), self._where.array[rows]
        changed = np.flatnonzero(where)
        values[changed] = self._kept[name].array[where[changed] - 1]
        return values
