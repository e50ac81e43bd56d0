"""Which rows an epoch has, in what order, and whose they are at first: those of a pool, of streams or of nodes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sparktrain.protocol.claims import MAX_SHARDS, ShardsReady, stream_bits
from sparktrain.state.scheduling import windows
from sparktrain.state.scheduling.spans import Parts, Span, cut, divide, rows_in, whole

Weights = Mapping[str, float]  # The speeds of the workers that are present.


class Division:
    count = 0  # Of streams.
    movable = True  # Whether the rows of an absent worker can go to another.

    def __init__(self) -> None:
        self.missing: set[str] = set()  # Nodes that have yet to tell of their shards. No epoch closes without them.
        self.nodes: dict[str, Sequence[Any]] = {}  # The digest and the sizes of the others' shards.


class Pool(Division):
    """Shuffled rows, which any worker may train. They are divided by speed."""

    def __init__(self, sizes: Sequence[int], seed: int, window: int | None) -> None:
        """`window` is the rows of an epoch, if that is not one pass."""
        super().__init__()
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


class Streams(Division):
    """Rows that must stay together, or in order. A stream is a series of shards that one worker trains at a time.

    Stream N belongs to worker N, and moves whole to another worker while that one is absent.
    """

    def __init__(self, count: int, workers: int, batch: int, seed: int | None, window: int | None) -> None:
        """Without a `seed`, shards keep their order. The streams take equal steps of a `window`."""
        super().__init__()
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


class Nodes(Streams):
    """Each node brings a stream as it joins, which no other can train."""

    movable = False

    def __init__(self, workers: int, batch: int, seed: int | None, window: int | None) -> None:
        super().__init__(workers, workers, batch, seed, window)
        self.missing.update(map(str, range(workers)))

    def add(self, node: str, digest: str, sizes: Sequence[int]) -> bool:
        """Returns whether these shards are new to the run."""
        if is_new := node not in self.nodes or self.nodes[node][0] != digest:
            self.nodes[node], self.shards[int(node)] = (digest, list(sizes)), whole(sizes, int(node) * MAX_SHARDS)
        return is_new


def of(ready: ShardsReady, sizes: Sequence[int], workers: int, batch: int, seed: int) -> Pool | Streams:
    order, window = seed if ready.shuffle else None, ready.epoch_rows
    if ready.node is not None:
        return Nodes(workers, batch, order, window)
    if not ready.streams:
        return Pool(sizes, seed, window)
    streams, width = Streams(ready.streams, workers, batch, order, window), len(sizes) >> stream_bits(ready.streams)
    for stream in range(ready.streams):
        streams.shards[stream] = whole(sizes[stream * width : (stream + 1) * width], stream * width)
    return streams


def _owner(absent: int, present: Sequence[str]) -> str:
    return present[absent % len(present)]
