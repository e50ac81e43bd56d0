"""A worker's rows where their sizes vary: one heap of bytes, in memory or on local disk, and where each row ends."""

from __future__ import annotations

import array
import itertools
import os
import zlib
from collections.abc import Iterable

import numpy as np

from sparktrain.data import ragged
from sparktrain.data.signature import Signature
from sparktrain.worker.rows import INDEX_BYTES, Feed, Rows


def rows_for(signature: Signature, budget: int, folder: str | None = None) -> Rows:
    rows = RaggedRows(signature, budget, folder) if signature.ragged else Rows(signature.record, budget, folder)
    rows.signature = signature
    return rows


class RaggedRows(Rows):
    def __init__(self, signature: Signature, budget: int, folder: str | None = None) -> None:
        super().__init__(signature.record, budget, folder)
        self._signature = signature
        self._bounds = array.array("q", [0])

    def add(self, source: int, packed: bytes | memoryview, sizes: np.ndarray | None = None) -> None:
        assert sizes is not None
        sizes = sizes[sizes > 0]  # An empty cell only carries a count of skipped rows.
        self._bounds.frombytes((self._bounds[-1] + np.cumsum(sizes, dtype=np.int64)).tobytes())
        self._count(source, len(sizes), packed)
        self._store(packed, fits=self._bounds[-1] + self.count * INDEX_BYTES <= self._room)

    def _feed(self, rng: np.random.Generator | None, skip: int) -> Feed:
        """A whole shuffle also on disk, where each row is read by itself."""
        order = iter(self._order(rng)[skip:])
        return lambda count: self._read(itertools.islice(order, count))

    def _blocking(self) -> None:
        """The shuffle is the same in memory and on disk."""

    def _checksum(self, packed: bytes | memoryview, before: int) -> int:
        return zlib.crc32(packed, before)

    def _read(self, numbers: Iterable[int]) -> list[np.ndarray]:
        spans = [(self._bounds[number], self._bounds[number + 1]) for number in numbers]
        if self._file:
            rows = [os.pread(self._file.fileno(), end - start, start) for start, end in spans]
        else:
            with memoryview(self._memory) as memory:
                rows = [bytes(memory[start:end]) for start, end in spans]
        return ragged.split(self._signature, rows)
