"""The weights of closed epochs, kept until the driver has validated them and run its callbacks."""

from __future__ import annotations

import math

from sparktrain.protocol.messages import Refusal
from sparktrain.state.decisions import Decisions
from sparktrain.state.ledger import Ledger, Record
from sparktrain.state.merging.weights import Version
from sparktrain.state.plan import BarrierPlan

BACKLOG = 2  # With this many epochs waiting for the driver, workers pause. That bounds the server's memory.


class EpochBarrier:
    def __init__(self, barrier_plan: BarrierPlan | None, decisions: Decisions) -> None:
        self._plan, self._decisions = barrier_plan, decisions
        self._waiting: dict[int, Version] = {}
        self._reopened: set[int] = set()  # Of those, the ones that a rollback has left rows to train in.
        self.done = barrier_plan.done if barrier_plan else 0
        self.learning_rate = barrier_plan.learning_rate if barrier_plan else None
        self.assigned = set(barrier_plan.assigned if barrier_plan else ())
        self.keeps_best = bool(barrier_plan and barrier_plan.keeps_best)
        self.needs_slots = bool(barrier_plan and barrier_plan.needs_slots)

    def is_due(self, ledger: Ledger) -> bool:
        """Whether an epoch has closed whose weights are yet to be kept."""
        return self._plan is not None and ledger.closed_epoch() > max(self._closed(), default=self.done)

    def keep(self, ledger: Ledger, current: Version) -> None:
        """Call after anything that can close an epoch."""
        if self._plan:
            for epoch in range(max(self._closed(), default=self.done) + 1, ledger.closed_epoch() + 1):
                self._reopened.discard(epoch)
                self._keep(epoch, current)

    def roll_back(self, ledger: Ledger, current: Version) -> None:
        """The driver may already be asking for an epoch that is open again, and must not get the discarded weights."""
        self._reopened = {epoch for epoch in self._waiting if epoch > ledger.closed_epoch()}
        for epoch in self._reopened:
            self._keep(epoch, current)

    def _keep(self, epoch: int, current: Version) -> None:
        self._waiting[epoch] = current.without_slots()
        self._decisions.add("keep_epoch", epoch=epoch)

    def _closed(self) -> set[int]:
        return self._waiting.keys() - self._reopened

    def weights(self, epoch: int) -> Version:
        if epoch not in self._waiting:
            raise Refusal("wrong_epoch", f"epoch {epoch} is not waiting to be released")
        return self._waiting[epoch]

    def accept(self, epoch: int, learning_rate: float | None) -> bool:
        """Returns False for a repeat."""
        if epoch <= self.done:
            return False
        self.weights(epoch)
        self._waiting = {number: version for number, version in self._waiting.items() if number > epoch}
        self._decisions.add("release_epochs", last=epoch)
        self.done = epoch
        if learning_rate is not None:
            self.learning_rate = learning_rate
        return True

    @property
    def last_open_epoch(self) -> int | None:
        """Under lockstep, the one that workers may train."""
        return self.done + 1 if self._plan and self._plan.lockstep else None

    def holds(self, record: Record) -> bool:
        """Whether the worker must wait for the driver. Others must then not wait for it."""
        return record.progress.epoch >= (self.last_open_epoch or math.inf) or len(self._closed()) >= BACKLOG
