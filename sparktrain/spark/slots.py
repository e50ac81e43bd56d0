"""Workers that wait for each other hold their task slots, so they deadlock if another worker never gets one.

Settings do not show that in advance: dynamic allocation may find no room, another job may hold the slots, and a lost
executor may not be replaced. So it is watched for while the job runs.
"""

from __future__ import annotations

import logging
import time

from sparktrain.driver.job import Job
from sparktrain.errors import ClusterError
from sparktrain.protocol.client import Client
from sparktrain.protocol.status import Status

logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 1.0  # For a request that is made again at the next poll.
ASK_SECONDS = 1.0  # Between calls to the JVM, in which PySpark cannot handle Ctrl-C.
STALL_SECONDS = 10.0  # For which all workers wait for a missing one before the driver acts.


def too_few(needy: str, workers: int, found: str) -> str:
    """`needy` is "Synchronous mode", or the name of a callback."""
    other = 'use mode="asynchronous"' if needy == "Synchronous mode" else "leave that callback out"
    return (
        f"{needy} needs all {workers} workers to run at once, and {found}.\n"
        f"Lower num_workers, add executors, or {other}."
    )


class SlotWatch(Job):
    """A job whose workers wait for each other.

    `needy` names what cannot do without that, and the job fails after a stall of `patience` seconds. With no `needy`,
    the workers stop waiting for as long as one of them is missing.
    """

    def __init__(self, job: Job, client: Client, needy: str | None, patience: float) -> None:
        self._job, self._client, self._needy, self._patience = job, client, needy, patience
        self.why_callbacks_hang = job.why_callbacks_hang
        self._asked = self._stalled_since = time.monotonic()
        self._present = 0
        self._lockstep, self._warned = True, False

    def wait(self, seconds: float) -> bool:
        return self._job.wait(seconds)

    def cancel(self) -> None:
        self._job.cancel()

    def running_tasks(self) -> int:
        return self._job.running_tasks()

    def observe(self, status: Status) -> None:
        now, present = time.monotonic(), status.count("running", "waiting")
        missing = status.workers_planned > present + status.count("finished")
        if not missing and not self._lockstep:
            self._set_lockstep(True)
        if not (missing and status.count("waiting")) or status.count("running") or present != self._present:
            self._stalled_since, self._present = now, present
        elif now - self._stalled_since > min(STALL_SECONDS, self._patience) and now - self._asked > ASK_SECONDS:
            self._asked = now
            if self.running_tasks() > present:  # The missing worker has a slot, and is reading its rows.
                self._stalled_since = now
            else:
                self._on_stall(now - self._stalled_since, present, status.workers_planned)

    def _on_stall(self, seconds: float, present: int, workers: int) -> None:
        found = f"Spark has had task slots for only {present} of them for {seconds:.0f} s"
        if not self._needy:
            self._set_lockstep(False)
            warning = (
                f"Spark has task slots for only {present} of the {workers} workers, so they run in waves, and "
                "do not wait for the callbacks. To have them wait, lower num_workers or add executors."
            )
        elif seconds > self._patience:
            raise ClusterError(
                f"{too_few(self._needy, workers, found)} To wait longer, raise SPARKTRAIN_RETRY_SECONDS."
            )
        else:
            warning = f"{too_few(self._needy, workers, found)} The fit fails after {self._patience:g} s of this."
        if not self._warned:
            self._warned = True
            logger.warning("%s", warning)

    def _set_lockstep(self, on: bool) -> None:
        self._client.set_lockstep(on)
        self._lockstep = on
