"""The account of which rows of which shard are still to be trained in each open epoch, and by whom.

Each row of an open epoch is in exactly one place: in a worker's queue, in its claim, or trained.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sparktrain.protocol.claims import MAX_SHARDS
from sparktrain.state.scheduling.division import Pool, Streams, Weights
from sparktrain.state.scheduling.spans import Parts, Span, cut, joined, rows_in, whole


@dataclass(frozen=True)
class ShardProgress:
    """What a checkpoint keeps of the account. Its rows name no worker, so any number of them can go on from it."""

    digest: str
    rows: int  # In an epoch.
    untrained: Mapping[int, Sequence[Span]]  # For each epoch that is open.
    streams: int = 0  # 0 for a pool.
    nodes: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # The digest and the sizes of each one's shards.

    @property
    def open_epochs_done(self) -> float:
        return sum(1 - rows_in(spans) / max(self.rows, 1) for spans in self.untrained.values())

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "ShardProgress":
        untrained = {int(epoch): [Span(*span) for span in spans] for epoch, spans in fields["untrained"].items()}
        return cls(**{**fields, "untrained": untrained})


@dataclass
class Claimed:
    """Rows that a worker is training, in its order. A push commits the first of them."""

    epoch: int
    spans: list[Span] = field(default_factory=list)


class Account:
    def __init__(self, division: Pool | Streams, digest: str, closed: int, nodes: Iterable[str]) -> None:
        """Each of the `nodes` brings a stream as it joins, which no other worker can train."""
        self.division, self.rows, self.digest, self.closed = division, division.rows, digest, closed
        self.pinned = isinstance(division, Streams)
        self.queues: dict[int, Parts] = {}  # By open epoch.
        self.claims: dict[str, Claimed] = {}
        self.missing = set(nodes)  # Those that have yet to tell of their shards. No epoch closes without them.
        self.nodes: dict[str, Sequence[Any]] = {}  # The digest and the sizes of each one's shards, once known.
        self._untrained: dict[int, int] = {}  # By open epoch.

    def epochs_done(self, planned: int | None) -> float:
        """A checkpoint may hold part of an epoch beyond those that are now `planned`."""
        wanted = (rows for epoch, rows in self._untrained.items() if epoch <= (planned or epoch))
        known = len(self.nodes) / len(self.missing.union(self.nodes)) if self.missing else 1.0
        return self.closed + known * sum(1 - rows / max(self.rows, 1) for rows in wanted)

    def open(self, epoch: int, weights: Weights, untrained: Sequence[Span] | None = None) -> None:
        """Divide the epoch's rows among workers. On a resume, each gets those of its part that are `untrained`."""
        self.queues[epoch] = queues = self.division.due(epoch, weights)
        if untrained is not None:
            left = defaultdict(list)
            for span in sorted(untrained):
                left[span.shard].append(span)
            for worker, part in queues.items():
                both = (Span(s, max(a, one.start), min(b, one.stop)) for s, a, b in part for one in left[s])
                queues[worker] = [span for span in both if span.rows > 0]
        self._untrained[epoch] = sum(map(rows_in, queues.values()))

    def add_node(self, node: str, digest: str, sizes: Sequence[int]) -> bool:
        """Returns whether its shards are new to the run. Its part of each open epoch then starts again."""
        assert isinstance(self.division, Streams)
        if node in self.nodes and self.nodes[node][0] == digest:
            return False
        self.nodes[node], self.division.shards[int(node)] = (digest, list(sizes)), whole(sizes, int(node) * MAX_SHARDS)
        self.rows = self.division.rows
        self.release(node)
        for epoch, queues in self.queues.items():
            due = self.division.due_of(int(node), epoch)
            self._untrained[epoch] += rows_in(due) - rows_in(self.queue(epoch, node))
            queues[node] = due
        return True

    def queue(self, epoch: int, worker: str) -> list[Span]:
        return self.queues.get(epoch, {}).get(worker, [])

    def claimed(self, worker: str) -> list[Span]:
        return self.claims[worker].spans if worker in self.claims else []

    def owed(self, worker: str) -> int:
        """The rows that the worker has yet to push before the next epoch can close."""
        return rows_in(self.claimed(worker)) + rows_in(self.queue(self.closed + 1, worker))

    def position(self, worker: str) -> tuple[int, int]:
        """The epochs in which the worker has nothing left, and its rows of the next: 0 if that is not open."""
        claim = self.claims.get(worker)
        for epoch in sorted(self.queues):
            if left := rows_in(self.queue(epoch, worker) + (claim.spans if claim and claim.epoch == epoch else [])):
                return epoch - 1, left
        return max(self.queues, default=self.closed), 0

    def grant(self, epoch: int, worker: str, rows: int, held: Container[int]) -> int:
        """Move up to `rows` from the worker's queue to its claim, of shards that it holds. Returns how many."""
        queue = self.queue(epoch, worker)
        lacking = [span for span in queue if span.shard not in held]
        if lacking and self.pinned:  # To pass over them would break the order.
            return 0
        granted, rest = cut([span for span in queue if span.shard in held], rows)
        if granted:
            self.queues[epoch][worker] = rest + lacking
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
        self.close_trained()

    def close_trained(self) -> None:
        while self._untrained.get(self.closed + 1) == 0 and not self.missing:
            self.closed += 1
            del self._untrained[self.closed], self.queues[self.closed]

    def steal(self, epoch: int, victim: str, thief: str, rows: int, among: Container[int] | None = None) -> None:
        """Move `rows` from the far end of the victim's shards, or of those of them that are `among` these."""
        assert isinstance(self.division, Pool)
        queue = self.queue(epoch, victim)
        open_to_it = sorted(span for span in queue if among is None or span.shard in among)
        kept, taken = cut(open_to_it, rows_in(open_to_it) - rows)
        kept += [span for span in queue if among is not None and span.shard not in among]
        self.queues[epoch][victim] = self.division.in_order(epoch, kept)
        self.queues[epoch][thief] = self.queue(epoch, thief) + self.division.in_order(epoch, taken)

    def give_back(self, epoch: int, worker: str, spans: Sequence[Span]) -> None:
        """Undo a commit: the rows go to the front of this worker's queue."""
        while self.closed >= epoch:
            self.queues[self.closed], self._untrained[self.closed] = {}, 0
            self.closed -= 1
        self.queues[epoch][worker] = [*spans, *self.queue(epoch, worker)]
        self._untrained[epoch] += rows_in(spans)

    def release(self, worker: str) -> None:
        """Put the worker's claim back in front of its queue."""
        if claim := self.claims.pop(worker, None):
            self.queues[claim.epoch][worker] = claim.spans + self.queue(claim.epoch, worker)

    def hand_over(self, workers: Sequence[str], weights: Weights) -> None:
        """Give all that these workers were to train to others."""
        for worker in workers:
            self.release(worker)
        for epoch, queues in self.queues.items():
            lost = {worker: queues.pop(worker, []) for worker in workers}
            for worker, part in self.division.deal(epoch, lost, weights).items():
                queues[worker] = self.queue(epoch, worker) + part

    def progress(self) -> ShardProgress:
        left = {epoch: [span for one in queues.values() for span in one] for epoch, queues in self.queues.items()}
        for claim in self.claims.values():
            left[claim.epoch] += claim.spans
        untrained = {epoch: joined(spans) for epoch, spans in left.items()}
        return ShardProgress(self.digest, self.rows, untrained, self.division.count, dict(self.nodes))
