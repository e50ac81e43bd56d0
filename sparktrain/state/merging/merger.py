"""Gathers pushes into the open group, and makes the next version of the weights from each group that closes."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from sparktrain import optimizers
from sparktrain.protocol.messages import Push
from sparktrain.protocol.tensors import Tensors
from sparktrain.state.epoch_barrier import EpochBarrier
from sparktrain.state.ledger import Ledger, Record
from sparktrain.state.merging.groups import Group, Member
from sparktrain.state.merging.guards import square
from sparktrain.state.merging.rate import RateFactor
from sparktrain.state.merging.rules import TAME_NORM, Step, rule_for
from sparktrain.state.merging.weights import Version, Weights
from sparktrain.state.plan import Plan
from sparktrain.state.snapshot import Snapshot


class Prepared(NamedTuple):
    """What a push would change. To throw it away is free."""

    group: Group
    deadline: float
    version: Version | None  # If the push closes the group.


class Merger:
    def __init__(
        self,
        plan: Plan,
        start: Snapshot,
        weights: Weights,
        ledger: Ledger,
        barrier: EpochBarrier,
        moved: Callable[[float], None],
    ) -> None:
        """`moved` hears how far each group has moved the weights."""
        self._plan, self._layout, self._moved = plan, start.layout, moved
        self._weights, self._ledger, self._barrier = weights, ledger, barrier
        self.group, self.deadline = Group(), math.inf  # The open one, and when it closes at the latest.
        self.returning: set[str] = set()  # The members of closed groups that have yet to pull.
        self.rounds = 0.0  # Of all workers, merged by this server.
        self.rate = RateFactor()
        # The optimizer's state is overwritten where that is safe, which saves two copies of the model, and time.
        self.slots_shared, self.slots_lent = True, 0  # With a snapshot: for good, or while it is being sent.
        self._tame = (
            rule_for(plan.optimizer).cannot_overflow
            and all(weight.dtype == "float32" for weight in start.layout.trainable)
            and all(square(tensor) < TAME_NORM**2 for tensor in start.slots.values() if tensor.ndim)
        )

    def prepare(
        self, push: Push, record: Record, tensors: Tensors, squares: Mapping[str, float], loss: float | None, now: float
    ) -> Prepared:
        """For a push that has passed the guards. Raises Refusal if the merged weights would not be finite."""
        workload = self._plan.workload
        member = Member(
            rows=push.rows,
            share=self._ledger.share(push, record, now, workload.frequency if workload else None),
            last=not push.offset and push.epoch is not None and push.epoch == self._plan.epochs,
            loss=loss,
            seconds=now - record.began if push.train_seconds and record.base is not None else None,
        )
        self._tame &= sum(squares.values()) < TAME_NORM**2
        group = self.group.plus(self._layout, push.worker, member, tensors, squares)
        deadline = self._deadline_of(group, now)
        return Prepared(group, deadline, self._merged(group, in_place=True) if deadline <= now else None)

    def accept(self, prepared: Prepared, now: float) -> None:
        self.group, self.deadline = prepared.group, prepared.deadline
        if prepared.version:
            self._commit(prepared.version, now)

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
                self._commit(self._merged(self.group, in_place=True), now)
        finally:
            self.drop()

    def drop(self) -> None:
        self.group, self.deadline = Group(), math.inf

    def preview(self) -> Version:
        """The weights with the open group in them, which stays open."""
        return self._merged(copy.deepcopy(self.group), in_place=False) if self.group.members else self._weights.current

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

    def _merged(self, group: Group, *, in_place: bool) -> Version:
        plan, ledger, current, members = self._plan, self._ledger, self._weights.current, group.members.values()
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
        in_place &= self._tame and current.square < TAME_NORM**2 and not (self.slots_shared or self.slots_lent)
        step = Step(share, len(members), last=last, in_place=in_place)
        return current.merged(self._layout, plan.optimizer, group, step)

    def _commit(self, version: Version, now: float) -> None:
        ledger, members, before = self._ledger, self.group.members, self._weights.current
        self.drop()
        self.slots_shared &= any(slots is version.slots.get(key) for key, slots in before.slots.items())
        self._weights.commit(version)
        self.returning.update(members)
        for name in members:
            ledger.records[name].began = now
        share = min(1.0, sum(one.share for one in members.values()))
        self.rounds += share
        if self._plan.workload and self._plan.epochs:
            losses = [one.loss for one in members.values() if one.loss is not None]
            left = max(0.0, 1 - ledger.epochs_done() / self._plan.epochs)
            self.rate.merged(losses, share=share, workers=ledger.count_running(now), left=left)
        self._moved(version.step)
