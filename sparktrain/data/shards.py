"""Shards of packed rows. A row's key comes from its contents, its shard from the key's first bits, and its place in
the shard from the others. So a shard is the same whatever order and partitions its rows arrive in.

Rows that must stay together get keys within the range of their stream, and those that keep their order rising ones.

Checkpoints count in these shards, so keys must never change.
"""

from __future__ import annotations

import hashlib
import itertools
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sparktrain.data import fingerprint, ragged, records
from sparktrain.data.fingerprint import Fingerprint
from sparktrain.data.signature import Piece, Signature
from sparktrain.protocol.claims import MAX_SHARDS, stream_bits
from sparktrain.settings import Schedule

SHARD_BYTES, FEWEST_SHARD_ROWS = 4 << 20, 256
# Equal rows have equal keys, which would put all copies of a common row side by side. So in each source partition,
# copies beyond this many get keys of their own. Only the shards of such data depend on its partitions.
ALIKE_COPIES = 4
SAMPLED_KEYS = 1024

Pieces = Iterator[Piece]

_HEADER = struct.Struct("<Q")


@dataclass(frozen=True)
class Keyed:
    """Rows with their keys. A row is plain bytes: a void scalar, or where sizes vary, a bytes object."""

    keys: np.ndarray
    rows: np.ndarray

    @classmethod
    def sorted(cls, parts: Sequence[Keyed]) -> Keyed:
        keys, rows = np.concatenate([part.keys for part in parts]), np.concatenate([part.rows for part in parts])
        order = np.argsort(keys)
        return cls(keys[order], rows.take(order))

    @classmethod
    def gathered(cls, parts: Iterable[Keyed], size: int) -> Iterator[Keyed]:
        """The same rows, in sorted runs of about `size` bytes."""
        pending: list[Keyed] = []
        filled = 0
        for part in parts:
            pending.append(part)
            if (filled := filled + part.nbytes + part.keys.nbytes) >= size:
                run, pending, filled = cls.sorted(pending), [], 0
                yield run
        if pending:
            yield cls.sorted(pending)

    @classmethod
    def decode(cls, cell: bytes, signature: Signature) -> Keyed:
        (count,) = _HEADER.unpack_from(cell)
        keys, start = np.frombuffer(cell, "<u8", count, _HEADER.size), _HEADER.size + 8 * count
        if not signature.ragged:
            return cls(keys, np.frombuffer(cell, (np.void, signature.record.itemsize), count, start))
        edges = start + 8 * count + np.append(0, np.cumsum(np.frombuffer(cell, "<i8", count, start)))
        return cls(keys, ragged.objects([cell[first:end] for first, end in itertools.pairwise(edges.tolist())]))

    def encode(self) -> bytes:
        """As a cell, which is how rows cross the shuffle and lie on disk."""
        head = _HEADER.pack(len(self.keys)), self.keys.tobytes()
        if self.rows.dtype != object:
            return b"".join([*head, self.rows.tobytes()])
        sizes = np.fromiter(map(len, self.rows), np.int64, len(self.rows))
        return b"".join([*head, sizes.data, *self.rows.tolist()])

    def split(self, parts: int) -> Iterator[tuple[int, Keyed]]:
        """Sorted rows, by which of `parts` equal ranges their keys lie in. Empty ones are left out."""
        edges = np.searchsorted(range_of(self.keys, parts), np.arange(parts + 1))
        for part in np.flatnonzero(np.diff(edges)).tolist():
            span = slice(edges[part], edges[part + 1])
            yield part, Keyed(self.keys[span], self.rows[span])

    def sliced(self, size: int | None) -> Iterator[Keyed]:
        """In parts of about `size` bytes."""
        step = max(1, size * len(self.keys) // (self.nbytes + self.keys.nbytes)) if size else len(self.keys)
        return (Keyed(self.keys[at : at + step], self.rows[at : at + step]) for at in range(0, len(self.keys), step))

    def records(self, signature: Signature) -> np.ndarray:
        return self.rows if signature.ragged else self.rows.view(signature.record)

    @property
    def nbytes(self) -> int:
        """Of the rows alone."""
        return sum(map(len, self.rows)) if self.rows.dtype == object else self.rows.nbytes


def range_of(keys: np.ndarray, parts: int) -> np.ndarray:
    """`parts` is a power of two, up to MAX_SHARDS."""
    return (keys // np.uint64(2**64 // MAX_SHARDS)).astype(np.intp) // (MAX_SHARDS // parts)


@dataclass(frozen=True)
class Arrangement:
    """How rows fall into shards. With `streams`, each of those has an equal range of keys, and so shards of its own."""

    streams: int = 0
    counts: Mapping[int, int] | None = None  # The rows of each source partition, if rows keep their order.
    dealt: bool = False  # Ordered rows go to the streams in turn. Otherwise each source partition is one stream.

    def keys(self, source: int, first: int, hashes: np.ndarray) -> np.ndarray:
        """For the rows of a source partition from its `first` on, whose contents have given `hashes`."""
        if not self.streams:
            return hashes
        streams, stream = np.uint64(self.streams), np.full(len(hashes), source % self.streams, np.uint64)
        if self.counts is not None:
            place, rows = np.arange(first, first + len(hashes), dtype=np.uint64), self.counts.get(source, 0)
            if self.dealt:
                before = sum(rows for number, rows in self.counts.items() if number < source)
                place, seat = np.divmod(place + np.uint64(before), streams)
                # Each turn begins with another stream, so that none gets only one kind of rows that alternate.
                stream = (seat + fingerprint.mixed(place) % streams) % streams
                rows = sum(self.counts.values()) // self.streams
            step = np.uint64((2**64 - 1) // (rows + 1))
            hashes = place * step + fingerprint.mixed(hashes + place) % (step // np.uint64(2))
        bits = np.uint64(stream_bits(self.streams))
        return stream << (np.uint64(64) - bits) | hashes >> bits


POOL = Arrangement()


@dataclass(frozen=True)
class Copies:
    """How often the lowest keys have come up. They are a fair sample of all, and such samples add up."""

    keys: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))
    counts: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))

    def __add__(self, other: Copies) -> Copies:
        wanted = other.keys <= self.keys[-1] if len(self.keys) == SAMPLED_KEYS else slice(None)
        keys, places = np.unique(np.append(self.keys, other.keys[wanted]), return_inverse=True)
        counts = np.bincount(places, np.append(self.counts, other.counts[wanted])).astype(np.int64)
        return Copies(keys[:SAMPLED_KEYS], counts[:SAMPLED_KEYS])


@dataclass
class Census:
    """Of the rows of some source partitions, in the finest ranges of keys. Censuses add up."""

    counts: np.ndarray = field(default_factory=lambda: np.zeros(MAX_SHARDS, np.int64))
    sums: np.ndarray = field(default_factory=lambda: np.zeros(MAX_SHARDS, np.uint64))  # Of the keys.
    nbytes: int = 0
    skipped: int = 0
    fingerprint: Fingerprint = field(default_factory=Fingerprint)
    copies: Copies = field(default_factory=Copies)

    def __add__(self, other: Census) -> Census:
        return Census(*(mine + theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))

    def __getstate__(self) -> dict[str, Any]:
        """Each source partition sends its census to one task, so it holds only the ranges that have rows."""
        used = np.flatnonzero(self.counts).astype(np.uint16)
        return vars(self) | {"counts": (used, self.counts[used]), "sums": self.sums[used]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        (used, counts), whole = state["counts"], Census()
        whole.counts[used], whole.sums[used] = counts, state["sums"]
        vars(self).update(state, counts=whole.counts, sums=whole.sums)

    @property
    def is_clumped(self) -> bool:
        """Whether a shard has many copies of few rows, as when each copy came from another partition."""
        counts = self.copies.counts
        return len(self.manifest().sizes) > 1 and (counts**2).sum() > (ALIKE_COPIES + 1) * counts.sum()

    def count(self, keyed: Keyed) -> None:
        ranges = range_of(keyed.keys, MAX_SHARDS)
        self.counts += np.bincount(ranges, minlength=MAX_SHARDS)
        np.add.at(self.sums, ranges, keyed.keys)
        self.nbytes += keyed.nbytes
        self.copies += Copies(keyed.keys, np.ones(len(keyed.keys), np.int64))

    def manifest(self, streams: int = 0) -> Manifest:
        shards = 1 << stream_bits(streams)
        rows = shards * int(self.counts.reshape(shards, -1).sum(axis=1).max())  # As if all streams were the longest.
        nbytes = self.nbytes * rows // max(1, int(self.counts.sum()))
        while shards < MAX_SHARDS and nbytes > shards * SHARD_BYTES and rows >= 2 * shards * FEWEST_SHARD_ROWS:
            shards *= 2
        sizes, sums = (values.reshape(shards, -1).sum(axis=1).tolist() for values in (self.counts, self.sums))
        return Manifest(sizes, sums, self.nbytes, self.skipped, self.fingerprint, streams)


@dataclass(frozen=True)
class Manifest:
    sizes: Sequence[int]  # The rows of each shard.
    sums: Sequence[int]  # Of each shard's keys.
    nbytes: int
    skipped: int
    fingerprint: Fingerprint
    streams: int = 0

    @property
    def rows(self) -> int:
        return sum(self.sizes)

    @property
    def stream_rows(self) -> list[int]:
        return np.reshape(self.sizes, (1 << stream_bits(self.streams), -1)).sum(axis=1).tolist()

    def digest(self, seed: int, schedule: Schedule) -> str:
        """Of all that decides which row a position in a shard names. A release of NumPy may shuffle in another way."""
        sample, window = order(seed if schedule.shuffle else None, 1, 0, 32).tolist(), schedule.epoch_rows
        digest = hashlib.sha256(repr((self.sizes, self.sums, sample)).encode()).hexdigest()[:16]
        if self.streams:  # They divide a short epoch by steps.
            return f"{digest}/{self.streams}" + (f"-{window}/{schedule.batch_size}" if window else "")
        return digest + (f"-{window}" if window else "")


def order(seed: int | None, epoch: int, shard: int, rows: int) -> np.ndarray:
    """In which an epoch takes a shard's rows. With no `seed`, they are not shuffled."""
    return np.arange(rows) if seed is None else np.random.default_rng((seed, epoch, shard)).permutation(rows)


def cells(
    source: int,
    pieces: Iterable[Piece],
    parts: int,
    census: Census,
    arrangement: Arrangement = POOL,
    cell_bytes: int | None = None,
) -> Iterator[tuple[int, bytes]]:
    """One source partition's pieces, as cells for each of `parts` ranges of keys."""
    for run in Keyed.gathered(_keyed(source, pieces, census, arrangement), records.PIECE_BYTES // 2):
        yield from ((part, cell.encode()) for part, some in run.split(parts) for cell in some.sliced(cell_bytes))


def in_one_stream(pieces: Callable[[], Pieces], *, shuffle: bool) -> tuple[Manifest, Iterator[bytes]]:
    """The shards of rows that are all in this process, and their cells. It reads the rows again for each step."""
    arrangement = Arrangement(1, None if shuffle else {0: count(0, pieces())[1]})
    for _ in _keyed(0, pieces(), census := Census(), arrangement):
        pass
    return census.manifest(1), (cell for _, cell in cells(0, pieces(), 1, Census(), arrangement))


def count(source: int, pieces: Pieces) -> tuple[int, int]:
    """An item of `Arrangement.counts`."""
    return source, sum(len(packed) for packed, _ in pieces)


def unpacked(stored: Iterable[bytes], signature: Signature) -> Pieces:
    runs = Keyed.gathered((Keyed.decode(cell, signature) for cell in stored), records.PIECE_BYTES // 2)
    return ((run.records(signature), 0) for run in runs)


def _keyed(source: int, pieces: Iterable[Piece], census: Census, arrangement: Arrangement) -> Iterator[Keyed]:
    seen, first = Seen(), 0
    for packed, skipped in pieces:
        census.skipped += skipped
        if not len(packed):
            continue
        keys = hashes = fingerprint.hashes(packed)
        census.fingerprint += Fingerprint.of_hashes(hashes)
        if packed.dtype == object:  # A fingerprint's 32 bits would give unequal rows one key, and so no order.
            keys = np.frombuffer(b"".join(hashlib.blake2b(row, digest_size=8).digest() for row in packed), "<u8")
        else:
            packed = packed.view((np.void, packed.itemsize))
        if arrangement.counts is None:
            copies = seen.copies_before(keys)
            own = fingerprint.mixed(keys + fingerprint.mixed(copies.astype(np.uint64) + np.uint64(source << 40)))
            keys = np.where(copies < ALIKE_COPIES, keys, own)
        census.count(keyed := Keyed(arrangement.keys(source, first, keys), packed))
        first += len(keys)
        yield keyed


class Seen:
    """The keys so far, as a few sorted runs, each at least twice as long as the next."""

    def __init__(self) -> None:
        self._runs: list[np.ndarray] = []

    def copies_before(self, keys: np.ndarray) -> np.ndarray:
        """For each key, how often it has come up: in earlier calls, or earlier in this one."""
        places = np.argsort(keys)
        run = keys[places]
        counts = np.arange(len(run)) - np.searchsorted(run, run)
        for earlier in self._runs:
            counts += np.searchsorted(earlier, run, "right") - np.searchsorted(earlier, run)
        while self._runs and len(self._runs[-1]) < 2 * len(run):
            run = np.concatenate([self._runs.pop(), run])
            run.sort(kind="stable")  # It merges the two runs.
        self._runs.append(run)
        copies = np.empty_like(counts)
        copies[places] = counts
        return copies
