"""Whether a job has failed because of its executor, or would fail on any.

An error's type does not tell: a GPU that drops out and a bug in a layer raise the same. So the executor is excluded
and the work is tried elsewhere, and an error that follows the work is the work's own.
"""

import logging
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from sparktrain.errors import DeviceError, SparkTrainError, StorageError
from sparktrain.spark_private import Executors

logger = logging.getLogger(__name__)

MOST_HOSTS = 3  # An error on this many hosts is the work's own, however many executors are left.

_lock = threading.Lock()  # Or two fits could each exclude the executor that the other counts on.


@dataclass(frozen=True)
class Fault:
    """A task's error, and where the task ran."""

    error: SparkTrainError
    host: str
    executor: str | None = None  # Spark Connect does not tell.

    @property
    def place(self) -> str:
        name = getattr(self.error.__cause__, "host", None) or self.host  # Spark often knows only the address.
        host = name if name == self.host else f"{name} ({self.host})"
        return f"executor {self.executor} on {host}" if self.executor else host


class Triage:
    """Judges the faults of one piece of work. A fault stops counting against the work after `memory` seconds."""

    def __init__(
        self, executors: Executors, memory: float = math.inf, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._executors, self._memory, self._clock = executors, memory, clock
        self._failed: dict[str, float] = {}  # When the work last failed on each host.

    def judge(self, fault: Fault, *, others_work: bool = False) -> bool:
        """Raises the fault's error, unless the work can go on. Returns whether the executor is excluded.

        An executor that is gone or unknown cannot be. Then the work goes on only if `others_work` on it.
        """
        executors, executor, now = self._executors, fault.executor, self._clock()
        with _lock:
            if executor and executors.is_excluded(executor):  # Another of its slots has failed first.
                return True
            if not isinstance(fault.error, DeviceError | StorageError):  # No row and no model causes those.
                self._failed[fault.host] = now
            usable = executors.usable()
            can_go_on = len(usable) > 1 if executor in usable else others_work
            if not can_go_on or sum(now - at < self._memory for at in self._failed.values()) >= MOST_HOSTS:
                raise fault.error
            if executor and executor in usable:
                executors.exclude(executor)
                logger.warning("Giving up %s, and going on with the others. %s", fault.place, fault.error)
                return True
        logger.warning("A worker keeps failing on %s, so the others take its rows. %s", fault.place, fault.error)
        return False
