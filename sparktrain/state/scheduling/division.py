"""Which rows an epoch has, in what order, and whose they are at first: those of a pool, or those of streams."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from sparktrain.state.scheduling import windows
from sparktrain.state.scheduling.spans import Parts, Span, cut, divide, rows_in, whole

Weights = Mapping[str, float]  # The speeds of the workers that are present.


class Pool:
    """Shuffled rows, which any worker may train. They are divided by speed."""

    def __init__(self, sizes: Sequence[int], seed: int, window: int | None) -> None:
        """`window` is the rows of an epoch, if that is not one pass."""
        self._sizes, self._seed, self._window = list(sizes), seed, window
        self.whole, self.rows = whole(sizes), window or sum(sizes)

    def due(self, epoch: int, weights: Weights) -> Parts:
        starts, stops = [0] * len(self._sizes), self._sizes
        if window := self._window:
            starts, stops = (windows.positions(self._sizes, self._seed, done * window) for done in (epoch - 1, epoch))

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
        return windows.shuffled((span for span in spans if span.rows), self._seed, epoch)


class Streams:
    """Rows that must stay together, or in order. A stream is a series of shards that one worker trains at a time.

    Stream N belongs to worker N, and moves whole to another worker while that one is absent.
    """

    def __init__(self, count: int, workers: int, batch: int, seed: int | None, window: int | None) -> None:
        """Without a `seed`, shards keep their order. The streams take equal steps of a `window`."""
        self.count, self._workers, self._batch, self._seed, self._window = count, workers, batch, seed, window
        self.shards: dict[int, list[Span]] = {}  # By stream. A node's are known once it has come.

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
        shares: dict[str, int] = {}
        for name, _, _, rows in self._stretches(weights):
            shares[name] = shares.get(name, 0) + rows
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
        return list(shards) if self._seed is None else windows.shuffled(shards, self._seed, turn)


def _owner(absent: int, present: Sequence[str]) -> str:
    return present[absent % len(present)]
