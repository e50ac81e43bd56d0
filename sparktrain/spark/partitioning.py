"""Deal records out to the workers: evenly, at random, and the same way every time.

Rows are checked and packed before the shuffle that takes them to their workers. Spark finishes that stage
before it starts the next, so an invalid row anywhere stops the run before any worker has pushed.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sparktrain.data.fingerprint import Fingerprint
from sparktrain.data.records import as_bytes

# In place of a hand's source:
ABORTED = -1  # some row was invalid, so nobody is to train;
FINGERPRINT = -2  # it holds no rows, but the fingerprint of a whole partition.


class Shard(NamedTuple):
    """Some of one source partition's rows, for one worker."""

    source: int
    skipped: int
    packed: bytes | memoryview
    sizes: np.ndarray | None = None  # Of each row in bytes, where those vary.

    @classmethod
    def of(cls, source: int, skipped: int, records: np.ndarray) -> Shard:
        return cls(source, skipped, *as_bytes(records))


@dataclass(frozen=True)
class Partitioner:
    workers: int
    seed: int
    keep_partitions: bool
    fingerprints: bool = False  # Each worker also gets every partition's, so the first to join knows that of all rows.

    def shards(
        self, source: int, batches: Iterable[tuple[np.ndarray, int]]
    ) -> Iterator[tuple[int, int, np.ndarray, int]]:
        """All that one source partition sends, as (worker, source, records, rows skipped)."""
        total = Fingerprint()

        def counted() -> Iterator[tuple[np.ndarray, int]]:
            nonlocal total
            for records, skipped in batches:
                total += Fingerprint.of(records)
                yield records, skipped

        for worker, records, skipped in self.partition(source, counted() if self.fingerprints else batches):
            yield worker, source, records, skipped
        for worker in range(self.workers) if total.rows else ():
            yield worker, FINGERPRINT, total.pack(), 0

    def partition(
        self, source: int, batches: Iterable[tuple[np.ndarray, int]]
    ) -> Iterator[tuple[int, np.ndarray, int]]:
        """For each (records, rows skipped) of one source partition, yields (worker, records, rows skipped)."""
        rng = np.random.default_rng((self.seed, source))
        turn = source  # So that small partitions do not all favour the first worker.
        for records, skipped in batches:
            if self.keep_partitions or self.workers == 1:
                yield source % self.workers, records, skipped
                continue
            order = rng.permutation(len(records))
            # As plain bytes, since NumPy copies a structured record field by field.
            plain = records if records.dtype == object else records.view(np.dtype((np.void, records.itemsize)))
            for place in range(min(self.workers, max(len(records), 1))):
                # Sorted, so that each worker's rows keep the order that they had, for shuffle=False.
                chosen = np.sort(order[place :: self.workers])
                yield (turn + place) % self.workers, plain.take(chosen), 0 if place else skipped
            turn += len(records)
