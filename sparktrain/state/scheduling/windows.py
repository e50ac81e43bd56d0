"""Under `steps_per_epoch`, an epoch is a window on endless passes over the shards.

A shard's positions then count on from pass to pass. Which rows a window holds does not depend on the workers, so a
run resumes with any number. Checkpoints count in these positions, so the rule must never change.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Sequence

from sparktrain.state.scheduling.spans import Span

# Neighbouring shards form a lane, in which they are trained one after the other, and all lanes advance together. So
# every worker holds its part of each window, and reads only one shard of a lane for it.
LANES = 256


def positions(sizes: Sequence[int], seed: int, trained: int) -> list[int]:
    """How far each shard has come after `trained` rows. They add up to that, and none falls as it rises."""
    passes, rest = divmod(trained, sum(sizes))
    found, width = [passes * size for size in sizes], math.ceil(len(sizes) / LANES)

    def deal(first: int, end: int, rows: int) -> None:
        if rows and end - first > width:
            middle = (first + end) // 2
            left = rows * sum(sizes[first:middle]) // sum(sizes[first:end])
            deal(first, middle, left)
            deal(middle, end, rows - left)
        elif rows:
            for shard in sorted(range(first, end), key=lambda shard: rank(seed, passes, shard)):
                found[shard] += min(rows, sizes[shard])
                rows -= min(rows, sizes[shard])

    deal(0, len(sizes), rest)
    return found


def shuffled(spans: Iterable[Span], seed: int, turn: int) -> list[Span]:
    return sorted(spans, key=lambda span: (rank(seed, turn, span.shard), span.start))


def rank(seed: int, turn: int, shard: int) -> bytes:
    """Shuffles the shards anew for each epoch or pass, in a way that does not depend on which of them are left."""
    return hashlib.blake2b(f"{seed} {turn} {shard}".encode(), digest_size=8).digest()
