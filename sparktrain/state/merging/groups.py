"""A group is the pushes that are merged as one update: what it holds, and when it closes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median_low
from typing import NamedTuple

from sparktrain.protocol.layout import Layout
from sparktrain.protocol.tensors import Tensors
from sparktrain.state.ledger import Record
from sparktrain.state.merging.guards import square, widen
from sparktrain.state.scheduling.account import Account

GRACE = 0.5  # How much longer than the usual round a group waits for a worker, as a share of that round.


class Member(NamedTuple):
    """What a group knows of a push, beside its tensors."""

    rows: int
    share: float  # Its part of a round of all workers.
    last: bool  # Its worker has no more to train.
    loss: float | None
    seconds: float | None  # From its pull to its push. None for a client that does not time its rounds.


@dataclass(frozen=True)
class Group:
    members: Mapping[str, Member] = field(default_factory=dict)
    # Deltas are summed, each weighted by its rows over the first member's. Counters are sums, statistics means.
    tensors: Tensors = field(default_factory=dict)
    squares: Mapping[str, float] = field(default_factory=dict)  # The deltas' squared norms, summed likewise.
    weight: float = 0.0  # The sum of those weights.

    def plus(self, layout: Layout, worker: str, member: Member, pushed: Tensors, squares: Mapping[str, float]) -> Group:
        """Built in the memory of `pushed`, so this group stays as it is."""
        weight = member.rows / next(iter(self.members.values()), member).rows
        tensors = {one.key: widen(pushed[one.key]) for one in (*layout.trainable, *layout.statistics)}
        tensors |= {one.key: pushed[one.key].reshape(-1) for one in layout.counters}
        for key, old in self.tensors.items():
            new, role = tensors[key], layout.by_key[key].role
            if role in ("statistic", "variance"):  # In this form an unchanged value stays exact, and none overflows.
                new -= old
                new *= weight / (self.weight + weight)
            elif role == "trainable" and weight != 1:
                new *= weight
            new += old
        summed = {key: self.squares.get(key, 0.0) + weight * value for key, value in squares.items()}
        return Group({**self.members, worker: member}, tensors, summed, self.weight + weight)

    def mean(self) -> tuple[Tensors, dict[str, float]]:
        """The mean by rows, in the group's own memory, and for each delta the gain that makes it as long as a worker's.

        The gain is 1 where the workers agree, and the root of their number where their deltas are independent.
        """
        gains = {}
        for key in self.squares if len(self.members) > 1 else ():
            self.tensors[key] /= self.weight
            if mean_square := square(self.tensors[key]):
                gains[key] = math.sqrt(min(max(self.squares[key] / self.weight / mean_square, 1), len(self.members)))
        return self.tensors, gains

    def has_everyone(self, account: Account) -> bool:
        """When a synchronous group closes: no worker outside it has rows of the epoch left to push."""
        workers = itertools.chain(account.claims, account.queues.get(account.closed + 1, ()))
        return not account.missing and not any(name not in self.members and account.owed(name) for name in workers)

    def deadline(self, training: Sequence[Record]) -> float:
        """When an asynchronous group closes, unless more pushes come. `training` are the workers in mid-round.

        The quorum is half of the workers: the usual round is the time in which that many finish theirs. Each of the
        others has the grace on top of that, unless its last round took longer still. So a worker that is slow holds
        nobody up, and one that is lost costs one grace.
        """
        own = [one.seconds for one in self.members.values() if one.seconds is not None]
        if len(own) < len(self.members):
            return -math.inf
        others = [one.round_seconds for one in training if one.round_seconds is not None]
        limit = (1 + GRACE) * max(median_low(own), median_low(own + others))
        return max((one.began + limit for one in training if (one.round_seconds or 0) <= limit), default=-math.inf)
