"""Gathers pushes into the open group, and makes the next version of the weights from each group that closes."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import NamedTuple

from sparktrain import optimizers
from sparktrain.protocol.messages import Push
from sparktrain.state.decisions import Decisions
from sparktrain.state.epoch_barrier import EpochBarrier
from sparktrain.state.ledger import Ledger, Record
from sparktrain.state.merging.groups import Group, Member
from sparktrain.state.merging.rate import RateFactor
from sparktrain.state.merging.rules import Step
from sparktrain.state.merging.weights import Version
from sparktrain.state.plan import Plan
from sparktrain.state.slice import Slice


class Prepared(NamedTuple):
    """What a push would change. To throw it away is free."""

    group: Group
    deadline: float
    merged: tuple[Version, Step] | None  # If the push closes the group.


class Merger:
    def __init__(
        self,
        plan: Plan,
        own: Slice,
        decisions: Decisions,
        ledger: Ledger,
        barrier: EpochBarrier,
        moved: Callable[[Version], None],
    ) -> None:
        """`moved` hears of each version that a group has made."""
        self._plan, self._slice, self._decisions, self._moved = plan, own, decisions, moved
        self._ledger, self._barrier = ledger, barrier
        self.deadline = math.inf  # When the open group closes at the latest.
        self.returning: set[str] = set()  # The members of closed groups that have yet to pull.
        self.rounds = 0.0  # Of all workers, merged by this server.
        self.rate = RateFactor()

    @property
    def group(self) -> Group:
        return self._slice.group

    def member(self, push: Push, record: Record, loss: float | None, now: float) -> Member:
        workload = self._plan.workload
        return Member(
            rows=push.rows,
            share=self._ledger.share(push, record, now, workload.frequency if workload else None),
            last=not push.offset and push.epoch is not None and push.epoch == self._plan.epochs,
            loss=loss,
            seconds=now - record.began if push.train_seconds and record.base is not None else None,
        )

    def prepare(self, group: Group, now: float) -> Prepared:
        """For the open group with one more push. Raises Refusal if the merged weights would not be finite."""
        deadline = self._deadline_of(group, now)
        return Prepared(group, deadline, self._merged(group, in_place=True) if deadline <= now else None)

    def accept(self, prepared: Prepared, now: float) -> None:
        self._slice.group, self.deadline = prepared.group, prepared.deadline
        if prepared.merged:
            self._commit(*prepared.merged, now)

    def is_due(self, now: float) -> bool:
        """Whether the open group has waited long enough. A worker that it waited for may have failed or gone since."""
        if self.group.members and not self._plan.synchronous and now < self.deadline:
            self.deadline = min(self.deadline, self._deadline_of(self.group, now))
        return self.deadline <= now

    def reconsider(self, now: float) -> None:
        """Rows have changed hands, so a synchronous group may have nobody left to wait for."""
        if self.group.members and self._plan.synchronous:
            self.deadline = self._deadline_of(self.group, now)

    def close(self, now: float) -> None:
        """Merge the open group as it is. If the result would not be finite, it drops the group and raises Refusal."""
        try:
            if self.group.members:
                self._commit(*self._merged(self.group, in_place=True), now)
        finally:
            self.drop()

    def drop(self) -> None:
        if self.group.members:
            self._decisions.add("drop")
        self._slice.group, self.deadline = Group(), math.inf

    def preview(self) -> tuple[Version, Step]:
        """The weights with the open group in them, which stays open."""
        return self._merged(copy.deepcopy(self.group), in_place=False)

    def _deadline_of(self, group: Group, now: float) -> float:
        ledger, barrier = self._ledger, self._barrier
        if self._plan.synchronous:
            return now if not ledger.account or group.has_everyone(ledger.account) else math.inf
        if isinstance(self._plan.optimizer, optimizers.GradientOptimizer):  # Those take one gradient at a time.
            return now
        training = [
            one
            for name, one in ledger.records.items()
            if name not in group.members and ledger.running(one, now)
            if one.base is not None or (name in self.returning and not (one.idle or barrier.holds(one)))
        ]
        return group.deadline(training)

    def _merged(self, group: Group, *, in_place: bool) -> tuple[Version, Step]:
        plan, ledger, members = self._plan, self._ledger, group.members.values()
        if plan.synchronous:
            active = {name for name, record in ledger.records.items() if ledger.takes_part(record)}
            share = len(members) / len(active.union(group.members))
            last = share < 1 or all(one.last for one in members)
        else:
            share = min(1.0, sum(one.share for one in members))
            last = any(one.last for one in members)
        # A lone worker's rounds are the server's own choice. Cutting its training up must not change it.
        automatic = plan.workload and plan.workload.frequency == "auto" and plan.optimizer.learning_rate is None
        last |= bool(automatic and ledger.workers == 1)
        step = Step(share, len(members), last=last, in_place=in_place)
        return self._slice.merged(group, step), step

    def _commit(self, version: Version, step: Step, now: float) -> None:
        ledger, members = self._ledger, self.group.members
        self._decisions.add("merge", share=step.share, last=step.last)
        self._slice.commit(version)
        self.drop()
        self.returning.update(members)
        for name in members:
            ledger.records[name].began = now
        share = min(1.0, sum(one.share for one in members.values()))
        self.rounds += share
        if self._plan.workload and self._plan.epochs:
            losses = [one.loss for one in members.values() if one.loss is not None]
            left = max(0.0, 1 - ledger.epochs_done() / self._plan.epochs)
            self.rate.merged(losses, share=share, workers=ledger.count_running(now), left=left)
        self._moved(version)
