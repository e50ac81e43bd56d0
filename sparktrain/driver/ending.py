"""What a run leaves behind, and the steps that secure it. `Supervisor.run` takes them, however the run ends."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator

from sparktrain.driver.server_process import ServerProcess
from sparktrain.errors import SparkTrainError
from sparktrain.monitoring.status_monitor import message_of
from sparktrain.state.snapshot import Snapshot

logger = logging.getLogger(__name__)


class Result:
    """The caller's part in an ending, in the order of its methods. A server that runs alone has none."""

    def conclude(self) -> None:
        """Only if training ended with no error. What this raises fails the run."""

    def for_checkpoint(self, snapshot: Snapshot) -> Snapshot:
        """What the last checkpoint is to hold, given the newest state of the server."""
        return snapshot

    def save(self, error: BaseException | None) -> None:
        """Put the model somewhere that outlasts the process."""

    def farewell(self, server: ServerProcess, error: BaseException | None) -> None:
        """Just before a server that is still alive is stopped."""


class Steps:
    """No step that fails keeps the next from running. The first error is the run's, and later ones are added to it."""

    def __init__(self) -> None:
        self.error: BaseException | None = None

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self.error is None:
                self.error = error
            elif isinstance(error, Exception):
                add_note(self.error, message_of(error))

    def raise_first(self) -> None:
        try:
            if self.error is not None:
                raise self.error
        finally:
            self.error = None  # Or a cycle through the traceback would keep the run's weights in memory.


def add_note(error: BaseException, note: str) -> None:
    """An exception that is not ours reaches its owner with its message unchanged, and may never be printed."""
    if isinstance(error, SparkTrainError):
        error.args = (f"{error}\n{note}",)
    else:
        logger.warning("%s", note)
