"""What a run goes back to when its server has died or its tables are spoiled, and when it gives up."""

from __future__ import annotations

import logging

from sparktrain.driver.checkpoints import Checkpoints
from sparktrain.driver.resuming import position
from sparktrain.errors import ServerError, StorageError
from sparktrain.protocol.status import Status
from sparktrain.state.snapshot import Snapshot

logger = logging.getLogger(__name__)

MAX_RESTORES = 3  # In a row, with no newer checkpoint in between.
MAX_TABLE_ROLLBACKS = 3


class Recovery:
    def __init__(self, checkpoints: Checkpoints | None, start: Snapshot) -> None:
        self._checkpoints = checkpoints
        # The file that this fit resumed from carries an earlier fit's counters and workers, so this stands for it.
        self._first = start
        self._deaths = 0
        self._rollbacks = 0
        self._ruled_out: set[int] = set()  # The `changes` of checkpoints that were passed over, or gone back to.
        self.start = start  # For the next server.
        self.stored = True  # Whether a file holds `start`.
        self.restores = 0

    @property
    def back_off(self) -> float:
        return 0.5**self._rollbacks

    def after_death(self, cause: str, copy: Snapshot) -> None:
        """`copy` is the driver's latest. Raises ServerError if there is nothing to go on from, or no point in it."""
        if not self._checkpoints:
            raise ServerError(f"The weight server died ({cause}).\nWith checkpoint_dir, fit would go on.")
        try:
            snapshot = self._checkpoints.latest()
        except StorageError as error:
            logger.warning("The checkpoints cannot be read. %s", error)
            snapshot = None
        self.stored = snapshot is not None and snapshot.changes >= copy.changes
        if snapshot is None or not self.stored:
            snapshot = copy
        newer = snapshot.changes > self.start.changes
        self._deaths = 1 if newer else self._deaths + 1
        if self._deaths > MAX_RESTORES:
            raise ServerError(
                f"The weight server died {self._deaths} times at the same point ({cause}).\n"
                "The driver's machine may lack memory: allow 15 times the model's size outside the JVM"
                f"{', and four times that of its tables' * bool(snapshot.tables)}."
            )
        self._go_back_to(snapshot if newer else self.start)
        source = "the checkpoint" if self.stored else "the driver's latest copy"
        logger.warning("The weight server died (%s). Going on %s, where %s is.", cause, position(self.start), source)

    def after_divergence(self, status: Status) -> bool:
        """The server has given up, and rows that it cannot put back may be to blame. Returns whether to go on."""
        first = self._first
        met: list[int] = []

        def may_help(one: Snapshot) -> bool:
            met.append(one.changes)
            untried = one.changes >= first.changes and one.changes not in self._ruled_out
            return untried and one.table_version < status.table_version

        hopeless = status.table_version == first.table_version or self._rollbacks >= MAX_TABLE_ROLLBACKS
        if hopeless or not self._checkpoints or not (snapshot := self._checkpoints.latest(may_help)):
            return False
        self._ruled_out.update(met)
        self._rollbacks, self.stored = self._rollbacks + 1, True
        if len(met) > 1:  # Or a restore or a resume would go on from one that has been passed over.
            try:
                self._checkpoints.write(snapshot, prune=False)  # The oldest may yet be the only sound one.
            except StorageError as error:
                logger.warning("The newest checkpoint may hold spoiled rows, and could not be replaced. %s", error)
        self._go_back_to(first if snapshot.changes == first.changes else snapshot)
        logger.warning(
            "%s. The tables may be to blame, so the run goes back to a checkpoint, and on %s at half the rate.",
            status.failure,
            position(self.start),
        )
        return True

    def _go_back_to(self, start: Snapshot) -> None:
        self.start = start
        self.restores += 1
