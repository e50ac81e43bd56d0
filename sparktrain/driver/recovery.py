"""What a run goes back to when its server has died or has diverged, and when it gives up."""

from __future__ import annotations

import logging

from sparktrain.driver.checkpoints import Checkpoints
from sparktrain.driver.resuming import position
from sparktrain.embeddings.driver import Rollbacks
from sparktrain.errors import ServerError
from sparktrain.protocol.status import Status
from sparktrain.state.snapshot import Snapshot

logger = logging.getLogger(__name__)

MAX_RESTORES = 3  # In a row, with no newer copy in between.


class Recovery:
    def __init__(self, checkpoints: Checkpoints | None, start: Snapshot) -> None:
        self._deaths = 0
        self._rollbacks = Rollbacks(checkpoints, start)
        self.start = start  # For the next server.
        self.restores = 0

    @property
    def back_off(self) -> float:
        return 0.5**self._rollbacks.count

    def after_death(self, cause: str, copy: Snapshot) -> None:
        """`copy` is the driver's latest. Raises ServerError if there is no point in going on from it."""
        self._deaths = 1 if copy.changes > self.start.changes else self._deaths + 1
        if self._deaths > MAX_RESTORES:
            for_tables = ", and four times that of its tables" if copy.tables else ""
            raise ServerError(
                f"The weight server died {self._deaths} times at the same point ({cause}).\n"
                f"Its machine may lack memory: allow 16 times the size of its weights outside the JVM{for_tables}."
            )
        self._go_back_to(copy if copy.changes > self.start.changes else self.start)
        logger.warning("The weight server died (%s). Going on %s, from the driver's copy.", cause, position(self.start))

    def may_roll_back(self, error: BaseException) -> bool:
        return self._rollbacks.may_help(error)

    def after_divergence(self, status: Status) -> bool:
        """The server has given up on rolling back by itself. Returns whether a checkpoint is worth a try."""
        if not (snapshot := self._rollbacks.choose(status)):
            return False
        self._go_back_to(snapshot)
        logger.warning(self._rollbacks.WARNING, status.failure, position(snapshot))
        return True

    def _go_back_to(self, start: Snapshot) -> None:
        self.start = start
        self.restores += 1
