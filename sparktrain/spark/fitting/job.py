"""The Spark job that runs the workers, on a thread of its own so that the driver can watch and cancel it."""

from __future__ import annotations

import secrets
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol

from py4j.protocol import Py4JError
from pyspark import InheritableThread

from sparktrain import spark_private
from sparktrain.driver.job import Job
from sparktrain.errors import SparkTrainError
from sparktrain.spark import failures, sessions
from sparktrain.spark.fitting.supervisor import last_fault
from sparktrain.spark.fitting.triage import Fault

CANCEL_SECONDS = 10.0


class Handle(Protocol):
    """How a session marks the jobs of one thread, and finds them again."""

    def thread(self, target: Callable[[], None]) -> threading.Thread: ...

    def mark(self) -> None: ...

    def cancel(self) -> None: ...

    def is_stopped(self) -> bool: ...

    def running_tasks(self) -> int: ...

    def fault(self, error: Exception | None = None) -> Fault | None:
        """Of the task that has failed a job with `error`; or with none, of one that Spark has tried again."""


class SparkJob(Job):
    why_callbacks_hang = "A Spark job in a callback gets no slot while the workers run."

    def __init__(self, handle: Handle, action: Callable[[], Any], abort: failures.AbortSignal) -> None:
        self._handle, self._action, self._abort = handle, action, abort
        self._error: Exception | None = None
        self._ended = threading.Event()
        thread = handle.thread(self._run)
        thread.daemon = True
        thread.start()

    def wait(self, seconds: float) -> bool:
        ended = self._ended.wait(seconds)
        self._abort.check()
        if ended and self._error:
            if self._handle.is_stopped():
                raise sessions.stopped()
            raise self._error if isinstance(self._error, SparkTrainError) else failures.translate(self._error)
        return ended

    def cancel(self) -> None:
        # More than once, because the job may not have been submitted yet, or may be between two of its parts.
        deadline = time.monotonic() + CANCEL_SECONDS
        while not self._ended.is_set() and time.monotonic() < deadline:
            failures.harmless(self._handle.cancel)()  # Ctrl-C under spark-submit ends the JVM too.
            self._ended.wait(0.2)

    def running_tasks(self) -> int:
        """How many of this job's tasks Spark is running. Before workers join, those read and partition the rows."""
        try:
            return self._handle.running_tasks()
        except (Py4JError, OSError, AttributeError):  # The JVM is gone, or has forgotten the job. Its thread will say.
            return 0

    def _run(self) -> None:
        try:
            self._handle.mark()
            self._action()
        except Exception as error:
            self._error = error
        finally:
            self._ended.set()


class JobTag:
    """A tag, not a group: notebooks put each cell's jobs in a group of their own, to cancel them by."""

    def __init__(self, context: Any, description: str) -> None:
        self._context, self._description, self.tag = context, description, f"sparktrain-{secrets.token_hex(8)}"

    def thread(self, target: Callable[[], None]) -> threading.Thread:
        return InheritableThread(target=target)

    def mark(self) -> None:
        self._context.addJobTag(self.tag)
        self._context.setJobDescription(self._description)

    def cancel(self) -> None:
        self._context.cancelJobsWithTag(self.tag)

    def is_stopped(self) -> bool:
        return sessions.is_stopped(self._context)

    def running_tasks(self) -> int:
        tracker, jobs = spark_private.java_context(self._context).sc().statusTracker(), self._context.statusTracker()
        stages = [stage for job in tracker.getJobIdsForTag(self.tag) for stage in jobs.getJobInfo(job).stageIds]
        return sum(info.numActiveTasks for info in map(jobs.getStageInfo, set(stages)) if info)

    def fault(self, error: Exception | None = None) -> Fault | None:
        return last_fault(self._context, self.tag, error)
