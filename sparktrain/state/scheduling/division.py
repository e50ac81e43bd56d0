"""Which rows an epoch has, in what order, and whose they are at first: those of a pool, or those of streams.

Under `steps_per_epoch`, an epoch is a window on endless passes over the shards. A shard's positions then count on from
pass to pass. Which rows a window holds does not depend on the workers, so a run resumes with any number. Checkpoints
count in these positions, so the rule must never change.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from sparktrain.protocol.claims import ShardsReady, stream_bits
from sparktrain.state.scheduling.spans import Parts, Span, cut, divide, rows_in, whole

# Neighbouring shards form a lane, in which they are trained one after the other, and all lanes advance together. So
# every worker holds its part of each window, and reads only one shard of a lane for it.
LANES = 256

Weights = Mapping[str, float]  # The speeds of the workers that are present.


class Pool:
    """Shuffled rows, which any worker may train. They are divided by speed."""

    count = 0  # Of streams.

    def __init__(self, sizes: Sequence[int], seed: int, window: int | None) -> None:
        """`window` is the rows of an epoch, if that is not one pass."""
        self._sizes, self._seed, self._window = list(sizes), seed, window
        self.whole, self.rows = whole(sizes), window or sum(sizes)

    def due(self, epoch: int, weights: Weights) -> Parts:
        starts, stops = [0] * len(self._sizes), self._sizes
        if window := self._window:
            starts, stops = (positions(self._sizes, self._seed, done * window) for done in (epoch - 1, epoch))

        def in_epoch(part: Span) -> Span:
            """The same part of what is due in a shard as `part` is of the whole shard."""
            first, rows, size = starts[part.shard], stops[part.shard] - starts[part.shard], self._sizes[part.shard]
            return Span(part.shard, first + rows * part.start // size, first + rows * part.stop // size)

        return {name: self.in_order(epoch, map(in_epoch, part)) for name, part in self.holdings(weights).items()}

    def holdings(self, weights: Weights) -> Parts:
        """The rows that each worker needs for the epochs to come."""
        return divide(self.whole, weights)

    def shares(self, weights: Weights) -> dict[str, int]:
        return {name: rows_in(part) for name, part in divide([Span(0, 0, self.rows)], weights).items()}

    def deal(self, epoch: int, lost: Parts, weights: Weights) -> Parts:
        """Give the rows of absent workers to the others."""
        parts = divide((span for spans in lost.values() for span in spans), weights)
        return {name: self.in_order(epoch, part) for name, part in parts.items()}

    def in_order(self, epoch: int, spans: Iterable[Span]) -> list[Span]:
        return _shuffled((span for span in spans if span.rows), self._seed, epoch)


class Streams:
    """Rows that must stay together, or in order. A stream is a series of shards that one worker trains at a time.

    Stream N belongs to worker N, and moves whole to another worker while that one is absent.
    """

    def __init__(self, count: int, workers: int, batch: int, seed: int | None, window: int | None) -> None:
        """Without a `seed`, shards keep their order. The streams take equal steps of a `window`."""
        self.count, self._workers, self._batch, self._seed, self._window = count, workers, batch, seed, window
        self.shards: dict[int, list[Span]] = {}  # By stream.

    @property
    def whole(self) -> list[Span]:
        return [span for spans in self.shards.values() for span in spans]

    @property
    def rows(self) -> int:
        return sum(map(self._epoch_rows, self.shards))

    def due(self, epoch: int, weights: Weights) -> Parts:
        parts: Parts = {}
        for name, stream, first, rows in self._stretches(weights):
            parts.setdefault(name, []).extend(cut(cut(self.due_of(stream, epoch), first)[1], rows)[0])
        return parts

    def due_of(self, stream: int, epoch: int) -> list[Span]:
        """In a window, a shard's positions count on from pass to pass."""
        shards, rows = self.shards[stream], self._epoch_rows(stream)
        if not (self._window and rows):
            return self._in_order(shards, epoch) if rows else []
        size, start = rows_in(shards), (epoch - 1) * rows
        passes = [
            Span(shard, number * stop, (number + 1) * stop)
            for number in range(start // size, (start + rows - 1) // size + 1)
            for shard, _, stop in self._in_order(shards, number)
        ]
        return cut(cut(passes, start % size)[1], rows)[0]

    def holdings(self, weights: Weights) -> Parts:
        parts: Parts = {}
        for name, stream, _, _ in self._stretches(weights):
            parts.setdefault(name, []).extend(self.shards[stream])
        return parts

    def shares(self, weights: Weights) -> dict[str, int]:
        shares = Counter[str]()
        for name, _, _, rows in self._stretches(weights):
            shares[name] += rows
        return shares

    def deal(self, epoch: int, lost: Parts, weights: Weights) -> Parts:
        parts: Parts = {}
        for name, spans in lost.items():
            parts.setdefault(_owner(int(name), list(weights)), []).extend(spans)
        return parts

    def _stretches(self, weights: Weights) -> list[tuple[str, int, int, int]]:
        """Each is a worker, a stream, a first row in an epoch, and a number of rows.

        If a resumed run has more workers than streams, they take the second halves of the longest.
        """
        found = {stream: (stream, 0, self._epoch_rows(stream)) for stream in sorted(self.shards)}
        for extra in range(self.count, self._workers):
            longest = max(found, key=lambda number: found[number][2])
            stream, first, rows = found[longest]
            half = rows // self._batch // 2 * self._batch
            found[longest], found[extra] = (stream, first, half), (stream, first + half, rows - half)
        present = list(weights)
        return [(str(n) if str(n) in weights else _owner(n, present), *stretch) for n, stretch in found.items()]

    def _epoch_rows(self, stream: int) -> int:
        if not (self._window and self.shards[stream]):
            return rows_in(self.shards[stream])
        steps, spare = divmod(self._window // self._batch, self.count)
        return (steps + (stream < spare)) * self._batch

    def _in_order(self, shards: list[Span], turn: int) -> list[Span]:
        return list(shards) if self._seed is None else _shuffled(shards, self._seed, turn)


def of(ready: ShardsReady, sizes: Sequence[int], workers: int, batch: int, seed: int) -> Pool | Streams:
    """Nodes get one stream each, which has no shards until its node joins."""
    order, window = seed if ready.shuffle else None, ready.epoch_rows
    if ready.node is not None:
        return Streams(workers, workers, batch, order, window)
    if not ready.streams:
        return Pool(sizes, seed, window)
    streams, width = Streams(ready.streams, workers, batch, order, window), len(sizes) >> stream_bits(ready.streams)
    for stream in range(ready.streams):
        streams.shards[stream] = whole(sizes[stream * width : (stream + 1) * width], stream * width)
    return streams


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
            for shard in sorted(range(first, end), key=lambda shard: _rank(seed, passes, shard)):
                found[shard] += min(rows, sizes[shard])
                rows -= min(rows, sizes[shard])

    deal(0, len(sizes), rest)
    return found


def _shuffled(spans: Iterable[Span], seed: int, turn: int) -> list[Span]:
    return sorted(spans, key=lambda span: (_rank(seed, turn, span.shard), span.start))


def _rank(seed: int, turn: int, shard: int) -> bytes:
    """Shuffles the shards anew for each epoch or pass, in a way that does not depend on which of them are left."""
    return hashlib.blake2b(f"{seed} {turn} {shard}".encode(), digest_size=8).digest()


def _owner(absent: int, present: Sequence[str]) -> str:
    return present[absent % len(present)]
