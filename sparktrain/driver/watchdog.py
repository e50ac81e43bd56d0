"""The deadlines of a run: for a server that stops answering, and for workers and callbacks that get nowhere."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from sparktrain.driver.job import Job
from sparktrain.errors import ClusterError, SparkTrainError
from sparktrain.protocol.client import Client
from sparktrain.protocol.messages import Refusal
from sparktrain.protocol.status import Status
from sparktrain.settings import Deadlines

_REMEDY = "If this much is normal, raise SPARKTRAIN_IDLE_SECONDS."


class Watchdog:
    def __init__(self, deadlines: Deadlines, job: Job) -> None:
        self._deadlines, self._job = deadlines, job
        self._position: object = None
        # When the server last answered, when training last advanced, and when anything did, if only a task's reading.
        self._answered = self._trained = self._moved = self._asked_job = time.monotonic()

    def note_answer(self) -> None:
        self._answered = time.monotonic()

    def server_is_lost(self) -> bool:
        return time.monotonic() - self._answered > self._deadlines.retry

    def job_outlasts_its_work(self, status: Status, closed_an_epoch: bool) -> bool:
        """Whether a task hangs after the last push. Raises ClusterError if the run stands still before that."""
        now = self._answered = time.monotonic()
        beats = [(one.steps, one.startup_seconds) for one in status.workers]  # The second rises as shards arrive.
        before, self._position = self._position, (status.version, beats)
        if closed_an_epoch or self._position != before:
            self._trained = self._moved = self._asked_job = now
        elif now - self._asked_job > self._deadlines.idle / 10:
            # Seldom: PySpark's handler for Ctrl-C fails if it interrupts a call to the JVM.
            self._asked_job = now
            if is_preparing(status, self._job.running_tasks()):
                self._moved = now
        all_finished = status.epochs is not None and status.count("finished") >= status.workers_planned
        if all_finished and now - self._trained > self._deadlines.retry:
            return True
        if now - self._moved > self._deadlines.idle:
            raise ClusterError(f"Nothing has moved for {self._deadlines.idle:g} s: {_idle_cause(status)}.\n{_REMEDY}")
        return False

    @contextlib.contextmanager
    def timing_hooks(self, due: bool, client: Client, validated: Callable[[], float]) -> Iterator[None]:
        """A callback that starts a Spark job waits for a slot, which a worker holds while it waits for the callback.

        Validation may take as long as its rows need. `validated` tells when it ended.
        """
        if not due:
            yield
            return
        late, over, idle = threading.Event(), threading.Event(), self._deadlines.idle

        def give_up() -> None:
            left = idle
            while left > 0:
                if over.wait(left):
                    return
                left = min(idle, validated() + idle - time.monotonic())
            late.set()
            with contextlib.suppress(SparkTrainError, Refusal):  # So that workers leave even if Spark cannot end them.
                client.flush(final=True)
            self._job.cancel()

        threading.Thread(target=give_up, daemon=True).start()
        try:
            yield
        finally:
            over.set()
        if late.is_set():
            cause = f"Callbacks took over {self._deadlines.idle:g} s. {self._job.why_callbacks_hang}"
            raise ClusterError(f"{cause.strip()}\n{_REMEDY}")


def is_preparing(status: Status, tasks: int) -> bool:
    """Whether rows are on their way to workers. The task of a worker that has gone silent is no sign of that."""
    return not status.count("running", "waiting") and tasks > status.count("silent")


def _idle_cause(status: Status) -> str:
    if stuck := [f"{one.worker} on {one.host}" for one in status.workers if one.state in ("running", "silent")]:
        return f"no step was trained by worker {', '.join(stuck[:5])}. Look at its log"
    joined = len(status.workers) - status.count("not_joined")
    return f"{joined} of {status.workers_planned} workers have started. Check that the cluster has room for the rest"
