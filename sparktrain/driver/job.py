"""A server's workers, as the driver sees them. Executors import this module, so it loads no Keras."""

from __future__ import annotations

import time

from sparktrain.protocol.status import Status


class Job:
    """This base class stands for workers that somebody else starts and ends, and that are never done."""

    why_callbacks_hang = ""  # A sentence for the error when they do.

    def wait(self, seconds: float) -> bool:
        """Whether they are all done. Raises SparkTrainError if they have failed."""
        time.sleep(seconds)
        return False

    def observe(self, status: Status) -> None:
        """The server's account of the workers, after each wait. Raises SparkTrainError if they cannot finish."""

    def cancel(self) -> None:
        """End the workers. Those that it cannot end stop when they find the run closed."""

    def running_tasks(self) -> int:
        """Tasks that are not workers yet do work that the server cannot see."""
        return 0
