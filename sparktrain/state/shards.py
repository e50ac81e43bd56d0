"""The account of which rows of which shard are still to be trained in each open epoch, and by whom.

An epoch takes each shard's rows in an order that every worker can work out, so a span of positions names rows. Each
row of an open epoch is in exactly one place: in a worker's queue, in its claim, or trained.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sparktrain.state import windows


class Span(NamedTuple):
    shard: int
    start: int
    stop: int

    @property
    def rows(self) -> int:
        return self.stop - self.start


def rows_in(spans: Iterable[Span]) -> int:
    return sum(stop - start for _, start, stop in spans)


def cut(spans: Sequence[Span], rows: int) -> tuple[list[Span], list[Span]]:
    """The first `rows` rows, and the others."""
    for at, (shard, start, stop) in enumerate(spans):
        if rows < stop - start:
            head = [Span(shard, start, start + rows)] if rows else []
            return [*spans[:at], *head], [Span(shard, start + rows, stop), *spans[at + 1 :]]
        rows -= stop - start
    return list(spans), []


def divide(spans: Iterable[Span], weights: Mapping[str, float]) -> dict[str, list[Span]]:
    """Each worker gets neighbouring shards, which Spark stores together, so it has few partitions to read."""
    rest, parts, weight_left = sorted(spans), {}, sum(weights.values())
    rows_left = rows_in(rest)
    for number, (name, weight) in enumerate(weights.items(), 1):
        rows = rows_left if number == len(weights) else round(rows_left * weight / weight_left)
        parts[name], rest = cut(rest, rows)
        rows_left, weight_left = rows_left - rows, weight_left - weight
    return parts


@dataclass(frozen=True)
class ShardProgress:
    """What a checkpoint keeps of the account. It names no worker, so any number of them can go on from it."""

    digest: str
    rows: int  # In an epoch.
    untrained: Mapping[int, Sequence[Span]]  # For each epoch that is open.

    @property
    def open_epochs_done(self) -> float:
        return sum(1 - rows_in(spans) / self.rows for spans in self.untrained.values())

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> ShardProgress:
        untrained = {int(epoch): [Span(*span) for span in spans] for epoch, spans in fields["untrained"].items()}
        return cls(fields["digest"], fields["rows"], untrained)


@dataclass
class Claimed:
    """Rows that a worker is training, in its order. A push commits the first of them."""

    epoch: int
    spans: list[Span] = field(default_factory=list)


class ShardAccount:
    def __init__(self, sizes: Sequence[int], digest: str, seed: int, closed: int, window: int | None = None) -> None:
        """`window` is the rows of an epoch, if that is not one pass."""
        self._sizes, self._window = list(sizes), window
        self.whole = [Span(shard, 0, size) for shard, size in enumerate(sizes) if size]
        self.rows, self.digest, self.closed, self._seed = window or sum(sizes), digest, closed, seed
        self.queues: dict[int, dict[str, list[Span]]] = {}  # By open epoch and worker.
        self.claims: dict[str, Claimed] = {}
        self._untrained: dict[int, int] = {}  # By open epoch.

    def epochs_done(self, planned: int | None) -> float:
        """A checkpoint may hold part of an epoch beyond those that are now `planned`."""
        wanted = (rows for epoch, rows in self._untrained.items() if epoch <= (planned or epoch))
        return self.closed + sum(1 - rows / self.rows for rows in wanted)

    def open(self, epoch: int, weights: Mapping[str, float], spans: Sequence[Span] | None = None) -> None:
        """Divide the epoch's rows among workers. On a resume, each gets those of its part that `spans` leave."""
        due, left = self._due(epoch), defaultdict(list)
        for span in due if spans is None else spans:
            left[span.shard].append(span)
        self.queues[epoch] = {}
        for worker, part in divide(self.whole, weights).items():
            both = (
                Span(shard, max(start, one.start), min(stop, one.stop))
                for shard, start, stop in (self._same_part_of(due[span.shard], span) for span in part)
                for one in left[shard]
            )
            self.queues[epoch][worker] = self._in_order(epoch, (span for span in both if span.rows > 0))
        self._untrained[epoch] = sum(map(rows_in, self.queues[epoch].values()))

    def queue(self, epoch: int, worker: str) -> list[Span]:
        return self.queues[epoch].get(worker, [])

    def claimed(self, worker: str) -> list[Span]:
        return self.claims[worker].spans if worker in self.claims else []

    def grant(self, epoch: int, worker: str, rows: int, held: Container[int]) -> int:
        """Move up to `rows` from the worker's queue to its claim, of shards that it holds. Returns how many."""
        queue = self.queue(epoch, worker)
        granted, rest = cut([span for span in queue if span.shard in held], rows)
        if granted:
            self.queues[epoch][worker] = rest + [span for span in queue if span.shard not in held]
            if not self.queues[epoch][worker]:  # So that a search for rows to steal passes over it.
                del self.queues[epoch][worker]
            self.claims.setdefault(worker, Claimed(epoch)).spans += granted
        return rows_in(granted)

    def commit(self, worker: str, rows: int) -> None:
        claim = self.claims[worker]
        claim.spans = cut(claim.spans, rows)[1]
        if not claim.spans:
            del self.claims[worker]
        self._untrained[claim.epoch] -= rows
        while self._untrained.get(self.closed + 1) == 0:
            self.closed += 1
            del self._untrained[self.closed], self.queues[self.closed]

    def steal(self, epoch: int, victim: str, thief: str, rows: int, among: Container[int] | None = None) -> None:
        """Move `rows` from the far end of the victim's shards, or of those of them that are `among` these."""
        queue = self.queue(epoch, victim)
        open_to_it = sorted(span for span in queue if among is None or span.shard in among)
        kept, taken = cut(open_to_it, rows_in(open_to_it) - rows)
        kept += [span for span in queue if among is not None and span.shard not in among]
        self.queues[epoch][victim] = self._in_order(epoch, kept)
        self.queues[epoch][thief] = self.queue(epoch, thief) + self._in_order(epoch, taken)

    def give_back(self, epoch: int, worker: str, spans: Sequence[Span]) -> None:
        """Undo a commit: the rows go to the end of this worker's queue."""
        while self.closed >= epoch:
            self.queues[self.closed], self._untrained[self.closed] = {}, 0
            self.closed -= 1
        self.queues[epoch][worker] = [*self.queue(epoch, worker), *spans]
        self._untrained[epoch] += rows_in(spans)

    def release(self, worker: str) -> None:
        """Put the worker's claim back in front of its queue."""
        if claim := self.claims.pop(worker, None):
            self.queues[claim.epoch][worker] = claim.spans + self.queue(claim.epoch, worker)

    def hand_over(self, workers: Sequence[str], weights: Mapping[str, float]) -> None:
        """Divide all that these workers were to train among others."""
        for worker in workers:
            self.release(worker)
        for epoch, queues in self.queues.items():
            self._deal(epoch, [span for worker in workers for span in queues.pop(worker, [])], weights)

    def progress(self) -> ShardProgress:
        untrained = {epoch: [span for one in queues.values() for span in one] for epoch, queues in self.queues.items()}
        for claim in self.claims.values():
            untrained[claim.epoch] += claim.spans
        return ShardProgress(self.digest, self.rows, {epoch: _joined(spans) for epoch, spans in untrained.items()})

    def _due(self, epoch: int) -> list[Span]:
        """The epoch's rows, as one span for each shard."""
        if not self._window:
            return [Span(shard, 0, size) for shard, size in enumerate(self._sizes)]
        starts, stops = (windows.positions(self._sizes, self._seed, done * self._window) for done in (epoch - 1, epoch))
        return [Span(shard, *ends) for shard, ends in enumerate(zip(starts, stops, strict=True))]

    def _same_part_of(self, due: Span, part: Span) -> Span:
        """Of what is `due` in a shard, as `part` is of the whole shard."""
        start, stop = (due.start + due.rows * at // self._sizes[part.shard] for at in (part.start, part.stop))
        return Span(part.shard, start, stop)

    def _deal(self, epoch: int, spans: Sequence[Span], weights: Mapping[str, float]) -> None:
        for worker, part in divide(spans, weights).items():
            self.queues[epoch][worker] = self.queue(epoch, worker) + self._in_order(epoch, part)

    def _in_order(self, epoch: int, spans: Iterable[Span]) -> list[Span]:
        return sorted(spans, key=lambda span: (windows.rank(self._seed, epoch, span.shard), span.start))


def _joined(spans: Iterable[Span]) -> list[Span]:
    joined: list[Span] = []
    for span in sorted(spans):
        if joined and (joined[-1].shard, joined[-1].stop) == (span.shard, span.start):
            span = span._replace(start=joined.pop().start)
        joined.append(span)
    return joined
