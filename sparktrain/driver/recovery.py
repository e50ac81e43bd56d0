"""What a run goes back to when its server has died or has diverged, and when it gives up."""

from __future__ import annotations

import logging

from sparktrain.advice import marked
from sparktrain.driver.checkpointing import snapshots
from sparktrain.driver.checkpoints import Checkpoints
from sparktrain.driver.resuming import position
from sparktrain.embeddings.driver import Rollbacks
from sparktrain.errors import ServerError, StorageError
from sparktrain.protocol.status import Status
from sparktrain.state.snapshot import Snapshot

logger = logging.getLogger(__name__)

MAX_RESTORES = 3  # In a row, with no newer checkpoint in between.


class Recovery:
    def __init__(self, checkpoints: Checkpoints | None, start: Snapshot) -> None:
        self._checkpoints = checkpoints
        self._deaths = 0
        self._rollbacks = Rollbacks(checkpoints, start)
        self.start = start  # For the next server.
        self.stored = True  # Whether a file holds `start`.
        self.restores = 0

    @property
    def back_off(self) -> float:
        return 0.5**self._rollbacks.count

    def after_death(self, cause: str, copy: Snapshot) -> None:
        """`copy` is the driver's latest. Raises ServerError if there is nothing to go on from, or no point in it."""
        if not self._checkpoints:
            raise ServerError(
                f"The weight server died ({cause}).", *marked("\nWith `checkpoint_dir`, fit would go on.")
            )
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
                f"Its machine may lack memory: allow {snapshots.memory_needed(snapshot)}."
            )
        self._go_back_to(snapshot if newer else self.start)
        source = "the checkpoint" if self.stored else "the latest copy in memory"
        logger.warning("The weight server died (%s). Going on %s, where %s is.", cause, position(self.start), source)

    def may_roll_back(self, error: BaseException) -> bool:
        return self._rollbacks.may_help(error)

    def after_divergence(self, status: Status) -> bool:
        """The server has given up on rolling back by itself. Returns whether a checkpoint is worth a try."""
        if not (snapshot := self._rollbacks.choose(status)):
            return False
        self.stored = True
        self._go_back_to(snapshot)
        logger.warning(self._rollbacks.WARNING, status.failure, position(snapshot))
        return True

    def _go_back_to(self, start: Snapshot) -> None:
        self.start = start
        self.restores += 1
