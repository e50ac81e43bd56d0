"""Arrays that grow without being copied, and an index from 64-bit ids to their positions. No Python runs per id."""

from __future__ import annotations

import contextlib
import math
import mmap

import numpy as np

from sparktrain.embeddings.contents import scramble

GROWTH = 1.25
INDEX_BYTES = 8 + 16  # For each vector: its id, and at most four cells.
_PIECE = 1 << 18


class GrowingArray:
    """Zeros in pages of their own. The kernel grows them by moving pages, and gets them back when they are dropped.

    A page takes memory only once it is written to. Do not keep `array` across a call of `reserve`.
    """

    def __init__(self, dtype: type, shape: tuple[int, ...] = (), length: int = 1) -> None:
        self._dtype, self._shape = np.dtype(dtype), shape
        self._item_bytes = self._dtype.itemsize * math.prod(shape)
        self._pages = self._map(max(length, 1))
        self.array = self._view()

    def reserve(self, length: int) -> None:
        """Raises OSError if the memory cannot be had."""
        if length <= len(self.array):
            return
        length = max(length, int(GROWTH * len(self.array)))
        del self.array
        try:
            self._pages.resize(length * self._item_bytes)
        except (BufferError, SystemError):  # A view of it is still about, or the system cannot move pages.
            old, self._pages = self._pages, self._map(length)
            self._pages.write(old)
        finally:
            self.array = self._view()

    def _map(self, length: int) -> mmap.mmap:
        pages = mmap.mmap(-1, length * self._item_bytes, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):  # Vectors are read at random, which small pages make slow.
            pages.madvise(mmap.MADV_HUGEPAGE)
        return pages

    def _view(self) -> np.ndarray:
        return np.frombuffer(self._pages, self._dtype).reshape(-1, *self._shape)


class Index:
    """Numbers ids from 0 as they are added. It is a hash table with open addressing, at most half full."""

    def __init__(self, bound: int | None = None) -> None:
        """All ids are from 0 to below `bound`, if there is one."""
        self.count, self._bound = 0, bound
        self.ids = GrowingArray(np.int64)
        self._cells = GrowingArray(np.uint32, length=2)  # An id's number plus one, or zero.

    def find(self, ids: np.ndarray) -> np.ndarray:
        """Each id's number, or -1."""
        cells, known, at = self._cells.array, self.ids.array, self._home(ids)
        found = cells.take(at).astype(np.int64) - 1
        if self._direct:
            return found
        left, stride = np.flatnonzero((found >= 0) & (known.take(found) != ids)), 0
        at = at[left]
        while left.size:
            stride += 1
            at = (at + stride) & (len(cells) - 1)
            found[left] = met = cells.take(at).astype(np.int64) - 1
            wrong = (met >= 0) & (known.take(met) != ids[left])
            left, at = left[wrong], at[wrong]
        return found

    def reserve(self, count: int) -> None:
        """After this, growing to `count` ids cannot fail."""
        self.ids.reserve(count)
        if 2 * count > len(self._cells.array):
            self._cells = GrowingArray(np.uint32, length=1 << (2 * count - 1).bit_length())
            for first in range(0, self.count, _PIECE):
                self._enter(first, min(first + _PIECE, self.count))

    def add(self, ids: np.ndarray) -> None:
        """They must be distinct, and new."""
        self.reserve(self.count + len(ids))
        first, self.count = self.count, self.count + len(ids)
        self.ids.array[first : self.count] = ids
        self._enter(first, self.count)

    def _enter(self, first: int, end: int) -> None:
        cells, at = self._cells.array, self._home(self.ids.array[first:end])
        marks, stride = np.arange(first + 1, end + 1, dtype=np.uint32), 0
        while marks.size:
            free = cells.take(at) == 0
            cells[at[free]] = marks[free]  # Of several that want one cell, one wins.
            lost, stride = cells.take(at) != marks, stride + 1
            marks, at = marks[lost], (at[lost] + stride) & (len(cells) - 1)

    @property
    def _direct(self) -> bool:
        """Once there is a cell for every possible id, none need be hashed, and none can collide."""
        return self._bound is not None and self._bound <= len(self._cells.array)

    def _home(self, ids: np.ndarray) -> np.ndarray:
        return ids if self._direct else scramble(ids.view(np.uint64)).view(np.int64) & (len(self._cells.array) - 1)
