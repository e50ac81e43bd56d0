"""The tables as the driver sees them: what it tells its server, and how it recovers from spoiled vectors."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from sparktrain import optimizers
from sparktrain.advice import Argument
from sparktrain.embeddings.server.store import vector_bytes
from sparktrain.embeddings.server.tables import TablePlan, gradient_slots, size_text
from sparktrain.errors import DivergenceError, SettingError, StorageError
from sparktrain.framework.handle import ModelHandle
from sparktrain.protocol.status import Status
from sparktrain.settings import Training
from sparktrain.state.snapshot import Snapshot

if TYPE_CHECKING:
    from sparktrain.driver.checkpoints import Checkpoints

logger = logging.getLogger(__name__)

MAX_ROLLBACKS = 3


def plan_for(model: ModelHandle, training: Training, start: Snapshot) -> TablePlan:
    """Raises if the model's optimizer cannot train vectors, or if those that it starts with are over the cap."""
    slots = model.table_slots(local=not training.gradients)
    if isinstance(training.optimizer, optimizers.GradientOptimizer):
        slots = gradient_slots(training.optimizer)
    if any(one.slots and one.slots.keys() != slots.keys() for one in start.tables.values()):
        logger.warning("The tables have the state of another optimizer, so theirs starts afresh.")
    size = sum(len(start.tables[table.key].ids) * vector_bytes(table, slots) for table in start.layout.tables)
    if size > training.table_memory * training.num_servers:
        raise SettingError(
            f"The tables' vectors and their optimizer state already take {size_text(size)}, and ",
            Argument("table_memory"),
            f" is {size_text(training.table_memory)}. Raise it.",
        )
    return TablePlan(training.table_memory, slots)


class Rollbacks:
    """The server can put weights back, but not vectors. If those may have spoiled the run, a checkpoint has others."""

    WARNING = "%s. The tables may be to blame, so the run goes back to a checkpoint, and on %s at half the rate."

    def __init__(self, checkpoints: Checkpoints | None, first: Snapshot) -> None:
        # The file that this fit resumed from carries an earlier fit's counters and workers, so `first` stands for it.
        self._checkpoints, self._first = checkpoints, first
        self._ruled_out: set[int] = set()  # The `changes` of checkpoints that were passed over, or gone back to.
        self.count = 0

    def may_help(self, error: BaseException) -> bool:
        return isinstance(error, DivergenceError) and self._first.layout.trains_tables

    def choose(self, status: Status) -> Snapshot | None:
        first = self._first
        met: list[int] = []

        def is_candidate(one: Snapshot) -> bool:
            met.append(one.changes)
            untried = one.changes >= first.changes and one.changes not in self._ruled_out
            return untried and one.table_version < status.table_version

        hopeless = status.table_version == first.table_version or self.count >= MAX_ROLLBACKS
        hopeless |= status.failure_code == "worse_merged"  # No vector has failed a worker.
        if hopeless or not self._checkpoints or not (snapshot := self._checkpoints.latest(is_candidate)):
            return None
        self._ruled_out.update(met)
        self.count += 1
        if len(met) > 1:  # Or a restore or a resume would go on from one that has been passed over.
            try:
                self._checkpoints.write(snapshot, prune=False)  # The oldest may yet be the only sound one.
            except StorageError as error:
                logger.warning("The newest checkpoint may hold spoiled vectors, and could not be replaced. %s", error)
        return first if snapshot.changes == first.changes else snapshot
