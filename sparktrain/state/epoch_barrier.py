"""The weights of closed epochs, kept until the driver has validated them and run its callbacks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sparktrain.protocol.messages import Refusal
from sparktrain.state.ledger import Ledger, Record
from sparktrain.state.weights import Version

BACKLOG = 2  # With this many epochs waiting for the driver, workers pause. That bounds the server's memory.


@dataclass(frozen=True)
class BarrierPlan:
    """How a run waits for the driver's validation and callbacks."""

    lockstep: bool  # No worker starts an epoch until the driver is done with the one before.
    done: int = 0  # The last epoch that the driver is done with.
    learning_rate: float | None = None  # In place of the model's own.
    assigned: Sequence[str] = ()  # The keys of weights that callbacks have set since the model was sent to workers.
    keeps_best: bool = False  # The fit returns its best epoch's weights, so it does not matter how the last ones do.
    needs_slots: bool = False  # Validation runs on Spark, so workers end their tasks while it does.


class EpochBarrier:
    def __init__(self, barrier_plan: BarrierPlan | None) -> None:
        self._plan = barrier_plan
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
                self._waiting[epoch] = Version(current.number, current.tensors, {}, current.square)

    def roll_back(self, ledger: Ledger, current: Version) -> None:
        """The driver may already be asking for an epoch that is open again, and must not get the discarded weights."""
        self._reopened = {epoch for epoch in self._waiting if epoch > ledger.closed_epoch()}
        self._waiting |= dict.fromkeys(self._reopened, Version(current.number, current.tensors, {}, current.square))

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
        self.done = epoch
        if learning_rate is not None:
            self.learning_rate = learning_rate
        return True

    def set_lockstep(self, on: bool) -> None:
        if self._plan:
            self._plan = replace(self._plan, lockstep=on)

    @property
    def last_open_epoch(self) -> int | None:
        """Under lockstep, the one that workers may train."""
        return self.done + 1 if self._plan and self._plan.lockstep else None

    def ahead(self, record: Record) -> bool:
        """Whether the worker must wait for an epoch to close. Others must then not wait for it."""
        return self._plan is not None and self._plan.lockstep and record.progress.epoch > self.done

    def holds(self, record: Record) -> bool:
        return self.ahead(record) or len(self._closed()) >= BACKLOG
