"""Partition the rows among workers that keep their own: evenly, at random, and the same way every time.

Rows are checked and packed before the shuffle that takes them to their workers. Spark finishes that stage
before it starts the next, so an invalid row anywhere stops the run before any worker has pushed.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sparktrain.data.fingerprint import Fingerprint
from sparktrain.data.records import as_bytes

Pieces = Iterator[tuple[np.ndarray, int]]  # Packed rows, each piece with the count of invalid rows left out of it.

# A portion's `source` is the number of the partition that it comes from, or one of these:
ABORTED = -1  # Some row was invalid, so no worker may train.
FINGERPRINT = -2  # The portion holds no rows, but the fingerprint of a whole partition.


class Portion(NamedTuple):
    """Some of one source partition's rows, for one worker."""

    source: int
    skipped: int
    packed: bytes | memoryview
    sizes: np.ndarray | None = None  # Of each row in bytes, where those vary.

    @classmethod
    def of(cls, source: int, skipped: int, records: np.ndarray) -> Portion:
        return cls(source, skipped, *as_bytes(records))


@dataclass(frozen=True)
class Partitioner:
    workers: int
    seed: int
    keep_partitions: bool
    fingerprints: bool = False  # Send every partition's to each worker, so the first to join knows that of all rows.

    def portions(self, source: int, pieces: Pieces) -> Iterator[tuple[int, int, np.ndarray, int]]:
        """All that one source partition sends, as (worker, source, records, rows skipped)."""
        total = Fingerprint()

        def counted() -> Pieces:
            nonlocal total
            for records, skipped in pieces:
                total += Fingerprint.of(records)
                yield records, skipped

        for worker, records, skipped in self.partition(source, counted() if self.fingerprints else pieces):
            yield worker, source, records, skipped
        if total.rows:
            yield from ((worker, FINGERPRINT, total.pack(), 0) for worker in range(self.workers))

    def partition(self, source: int, pieces: Pieces) -> Iterator[tuple[int, np.ndarray, int]]:
        """Split each piece of one source partition into (worker, records, rows skipped)."""
        rng = np.random.default_rng((self.seed, source))
        turn = source  # So that small partitions do not all favour the first worker.
        for records, skipped in pieces:
            if self.keep_partitions or self.workers == 1:
                yield source % self.workers, records, skipped
                continue
            order = rng.permutation(len(records))
            # As plain bytes, since NumPy copies a structured record field by field.
            plain = records if records.dtype == object else records.view(np.dtype((np.void, records.itemsize)))
            for offset in range(min(self.workers, max(len(records), 1))):
                # Sorted, so that each worker's rows keep the order that they had, for shuffle=False.
                chosen = np.sort(order[offset :: self.workers])
                yield (turn + offset) % self.workers, plain.take(chosen), 0 if offset else skipped
            turn += len(records)
