"""Which rows `validation_split` holds out. It goes by their contents, so every fit holds out the same ones."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from sparktrain.data import fingerprint
from sparktrain.data.shards import ALIKE_COPIES, Seen
from sparktrain.data.signature import Piece

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # Multiples of it are spread as evenly as any.


@dataclass(frozen=True)
class Split:
    """A row's first few copies in a partition stay together. Later ones are split, or none might be trained on."""

    share: float
    salt: int = 0  # With any other, the partition has a say too.

    def flags(self, partition: int, pieces: Iterable[Piece]) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
        """Each piece, with a flag for each row that is held out, and its count of invalid rows."""
        seen, (own,) = Seen(), fingerprint.mixed(np.array([partition << 8 | self.salt], np.uint64))
        for records, skipped in pieces:
            hashes, together = fingerprint.hashes(records), 0 if self.salt else ALIKE_COPIES - 1
            copies = np.maximum(seen.copies_before(hashes) - together, 0).astype(np.uint64)
            draws = fingerprint.mixed(np.where(copies | np.uint64(self.salt), hashes ^ own, hashes)) + copies * _GOLDEN
            yield records, draws / 2**64 < self.share, skipped

    def side(self, held: bool, partition: int, pieces: Iterable[Piece]) -> Iterator[Piece]:
        """Invalid rows count among those to train on."""
        for records, flags, skipped in self.flags(partition, pieces):
            yield records[flags == held], 0 if held else skipped

    def is_fair(self, held: int, rows: int) -> bool:
        """It is not where there are few rows, or few kinds of row in many small partitions."""
        expected, smaller = self.share * rows, min(self.share, 1 - self.share) * rows
        return 0 < held < rows and abs(held - expected) <= max(4 * math.sqrt(smaller), smaller / 4)
