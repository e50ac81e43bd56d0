"""A worker's rows: in memory while they fit its budget, streamed from local disk when they do not."""

from __future__ import annotations

import hashlib
import tempfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Protocol

import numpy as np

from sparktrain.data import ragged
from sparktrain.data.signature import Signature
from sparktrain.errors import StorageError
from sparktrain.framework.training import Feed

INDEX_BYTES = 16  # Per row, for the order of an epoch.
TRANSIT_BYTES = 128 << 20
BLOCKS_PER_BUFFER = 64
CHECKSUM_BYTES = 64 << 10  # Masked at a time.

Buffer = tuple[np.ndarray, np.ndarray]  # Records in memory, and the order to take them in.


class HeldRows(Protocol):
    """What checks of the loss need."""

    count: int

    def epoch(self, rng: np.random.Generator | None) -> Feed: ...


def room_in(budget: int) -> int:
    """For rows. The rest is for the chunks on their way in from Spark or out to the model, whose size is fixed."""
    return budget - max(budget // 4, min(budget // 2, TRANSIT_BYTES))


def spill_error(folder: str | None, error: OSError) -> StorageError:
    setting = "spark.local.dir" if folder else "TMPDIR"  # Only Spark's tasks name a folder.
    return StorageError(
        f"A worker cannot spill its rows to {folder or tempfile.gettempdir()}: {error.strerror}.\n"
        f"Give {setting} more room, raise memory_budget, or use more workers."
    )


class Rows:
    """Packed records. Their order depends on the sources' numbers, not on which source arrived first."""

    signature: Signature | None = None  # Says whether the model needs whole batches, or its rows in order.

    def __init__(self, record: np.dtype, budget: int, folder: str | None = None) -> None:
        self.record, self.count = record, 0
        self._room = room_in(budget)
        self._capacity = max(1, self._room // (record.itemsize + INDEX_BYTES))
        self._folder = folder
        self._memory = bytearray()  # Grows in place, where concatenating arrays would need twice the room.
        self._file: IO[bytes] | None = None
        self._runs: list[tuple[int, int, int]] = []  # Source, first row, end row.
        self._checksums: dict[int, int] = {}  # By source, of its bytes so far.
        self._mask = np.zeros(record.itemsize, np.uint8)  # 255 where a field is, and 0 for padding.
        for type_, start, *_ in (record.fields or {}).values():
            self._mask[start : start + type_.itemsize] = 255

    @property
    def spilled(self) -> bool:
        return self._file is not None

    def add(self, source: int, packed: bytes | memoryview, sizes: np.ndarray | None = None) -> None:
        """`sizes` matter only where rows differ in size."""
        self._count(source, len(packed) // self.record.itemsize, packed)
        self._store(packed, fits=self.count <= self._capacity)

    def digests(self, seed: int | None) -> tuple[str, str]:
        """A digest of the rows, and one of all else that decides their order. `seed` is None without shuffling."""
        # The sample changes if a release of NumPy shuffles in another way.
        sample = None if seed is None else np.random.default_rng(seed).permutation(32).tolist()
        order = (sample, self._blocking()) if sample else None
        return _digest((self.count, sorted(self._checksums.items()))), _digest(order)

    def _blocking(self) -> object:
        """The sizes that decide the blocks of a shuffle on disk."""
        return (self._capacity, [end - first for _, first, end in sorted(self._runs)]) if self._file else None

    def _checksum(self, packed: bytes | memoryview, before: int) -> int:
        """The padding between a record's fields counts as zeros: NumPy leaves stray bytes in it when it copies."""
        if self._mask.all():
            return zlib.crc32(packed, before)
        records = np.frombuffer(packed, np.uint8).reshape(-1, len(self._mask))
        step = max(1, CHECKSUM_BYTES // len(self._mask))
        for start in range(0, len(records), step):
            before = zlib.crc32((records[start : start + step] & self._mask).data, before)
        return before

    def _count(self, source: int, count: int, packed: bytes | memoryview) -> None:
        if count:
            self._checksums[source] = self._checksum(packed, self._checksums.get(source, 0))
        first, self.count = self.count, self.count + count
        if self._runs and self._runs[-1][0] == source:
            first = self._runs.pop()[1]
        self._runs.append((source, first, self.count))

    def _store(self, packed: bytes | memoryview, *, fits: bool) -> None:
        if fits:
            self._memory += packed
            return
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
                self._file.write(self._memory)
                self._memory = bytearray()
            self._file.write(packed)
            self._file.flush()
        except OSError as error:
            raise spill_error(self._folder, error) from None

    def epoch(self, rng: np.random.Generator | None, skip: int = 0) -> Feed:
        """Every row once, shuffled by `rng`, less the first `skip`. One feed is good at a time."""
        if self.signature:
            self.signature.require_whole_batches(self.count, "a worker's share of the data")
            if self.signature.stateful:  # Checks of the loss would otherwise draw at random.
                rng = None
        return self._feed(rng, skip)

    def _feed(self, rng: np.random.Generator | None, skip: int) -> Feed:
        return _BufferFeed(self._from_disk(rng) if self._file else self._from_memory(rng), skip)

    def close(self) -> None:
        self._memory = bytearray()
        if self._file:
            self._file.close()

    def _order(self, rng: np.random.Generator | None) -> np.ndarray:
        order = np.concatenate([np.arange(first, end) for _, first, end in sorted(self._runs)])
        if rng:
            rng.shuffle(order)
        return order

    def _from_memory(self, rng: np.random.Generator | None) -> Iterator[Buffer]:
        yield np.frombuffer(self._memory, self.record), self._order(rng)

    def _from_disk(self, rng: np.random.Generator | None) -> Iterator[Buffer]:
        """Blocks are drawn at random from the whole file, and their rows are shuffled together."""
        assert self._file
        size, itemsize = max(1, self._capacity // BLOCKS_PER_BUFFER), self.record.itemsize
        blocks = [(at, min(size, end - at)) for _, first, end in sorted(self._runs) for at in range(first, end, size)]
        if rng:
            rng.shuffle(blocks)
        self._memory = self._memory or bytearray(self._capacity * itemsize)
        buffer, filled = np.frombuffer(self._memory, self.record), 0
        for number, (first, count) in enumerate(blocks, 1):
            self._file.seek(first * itemsize)
            self._file.readinto(memoryview(self._memory)[filled * itemsize : (filled + count) * itemsize])  # type: ignore[attr-defined]
            filled += count
            if number == len(blocks) or filled + size > self._capacity:
                yield buffer, rng.permutation(filled) if rng else np.arange(filled)
                filled = 0


class Passes:
    """A feed of the rows over and over, from `position` on. With a `seed`, each pass has an order of its own."""

    def __init__(self, rows: Rows, seed: tuple[int, ...] | None, position: int) -> None:
        self._rows, self._seed, self.position = rows, seed, position
        self._left = 0  # In this pass.
        self._open()

    def __call__(self, count: int) -> list[np.ndarray]:
        parts = []
        while count:
            if not self._left:
                self._open()
            parts.append(self._feed(some := min(count, self._left)))
            count, self._left, self.position = count - some, self._left - some, self.position + some
        return parts[0] if len(parts) == 1 else [ragged.concatenated(column) for column in zip(*parts, strict=True)]

    def _open(self) -> None:
        number, skip = divmod(self.position, self._rows.count)
        rng = np.random.default_rng((*self._seed, number)) if self._seed else None
        self._feed, self._left = self._rows.epoch(rng, skip), self._rows.count - skip


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


class Interruptible(Rows):
    """A view of `rows` that calls `check` before any are taken. By raising, that ends a round within a few steps."""

    def __init__(self, rows: Rows, check: Callable[[], None]) -> None:
        self.record, self.count, self._rows, self._check = rows.record, rows.count, rows, check

    def epoch(self, rng: np.random.Generator | None, skip: int = 0) -> Feed:
        feed = self._rows.epoch(rng, skip)

        def take(count: int) -> list[np.ndarray]:
            self._check()
            return feed(count)

        return take

    def digests(self, seed: int | None) -> tuple[str, str]:
        return self._rows.digests(seed)


class _BufferFeed:
    def __init__(self, buffers: Iterator[Buffer], skip: int) -> None:
        self._buffers = buffers
        self._records, self._order = next(buffers)
        for _ in self._advance(skip):
            pass

    def __call__(self, count: int) -> list[np.ndarray]:
        names = self._records.dtype.names or ()
        parts = [[records[name][order] for name in names] for records, order in self._advance(count)]
        return parts[0] if len(parts) == 1 else [np.concatenate(column) for column in zip(*parts, strict=True)]

    def _advance(self, count: int) -> Iterator[Buffer]:
        while count:
            if not len(self._order):
                self._records, self._order = next(self._buffers)
            taken, self._order = self._order[:count], self._order[count:]
            count -= len(taken)
            yield self._records, taken
