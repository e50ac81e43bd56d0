"""Sees the Spark jobs of one call, such as a fit, through the faults of single executors, until cancelled."""

from __future__ import annotations

import contextlib
import functools
import secrets
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

from py4j.protocol import Py4JError

from sparktrain import spark_private
from sparktrain.errors import ClusterError, SparkTrainError
from sparktrain.spark import failures, sessions
from sparktrain.spark.fitting.triage import Fault, Triage

T = TypeVar("T")

_current: ContextVar[Supervisor | None] = ContextVar("supervisor", default=None)
_listening: weakref.WeakSet[Cancellation] = weakref.WeakSet()


class Supervisor:
    def __init__(self) -> None:
        self.executors, self.cancellation = spark_private.Executors(), Cancellation(spark_private.active_context())

    def retried(self, work: Callable[[], T]) -> T:
        """Call `work`, which may run Spark jobs. If an executor fails one of them, call it again without that one."""
        if not (context := spark_private.active_context()):
            return work()
        triage = Triage(self.executors)
        while True:
            self.cancellation.check()
            context.addJobTag(tag := f"sparktrain-{secrets.token_hex(8)}")
            try:
                return work()
            except Exception as error:
                if not (fault := last_fault(context, tag, error)):
                    raise
            finally:
                failures.harmless(lambda: context.removeJobTag(tag))()
            triage.judge(fault)


@contextlib.contextmanager
def supervised() -> Iterator[Supervisor]:
    """Executors that are given up get no task until the outermost of these blocks on this thread has ended."""
    if supervisor := _current.get():
        yield supervisor
        return
    token = _current.set(supervisor := Supervisor())
    try:
        yield supervisor
    finally:
        _current.reset(token)
        supervisor.executors.readmit()


def retried(work: Callable[[], T]) -> T:
    with supervised() as supervisor:
        return supervisor.retried(work)


def last_fault(context: Any, tag: str, error: Exception | None = None) -> Fault | None:
    """Of the task that has failed most often in the last jobs with this tag.

    With the `error` that a job has ended in, there is a fault only if that task has used up its tries.
    """
    if sessions.is_local(context) or sessions.is_stopped(context):
        return None
    with contextlib.suppress(Py4JError):  # The JVM has died.
        task = max(spark_private.tasks_of(context, tag, "FAILED", 1), key=lambda one: one.tries, default=None)
        if task and (not error or task.tries >= spark_private.most_tries(context)):
            error = error or Exception(task.error)
            return Fault(error if isinstance(error, SparkTrainError) else failures.translate(error), *task.place)
    return None


class Cancellation:
    """Hears the calls on Python's SparkContext that would cancel a job of this thread.

    Spark itself forgets a cancellation that comes between two jobs.
    """

    def __init__(self, context: Any) -> None:
        self._calls: set[tuple[str, ...]] = set()
        self._heard: str | None = None
        if context:
            self._calls = {("cancelAllJobs",), ("cancelJobGroup", context.getLocalProperty("spark.jobGroup.id"))}
            self._calls |= {("cancelJobsWithTag", tag) for tag in context.getJobTags()}
            for method, *_ in self._calls:
                vars(context).setdefault(method, functools.partial(_cancel, context, method))
            _listening.add(self)

    def hear(self, method: str, *arguments: str) -> None:
        if (method, *arguments) in self._calls:
            self._heard = method

    def check(self) -> None:
        if self._heard:
            raise ClusterError(f"The Spark jobs were cancelled by {self._heard}.")


def _cancel(context: Any, method: str, *arguments: str, **named: str) -> None:
    for one in list(_listening):
        one.hear(method, *arguments, *named.values())
    getattr(type(context), method)(context, *arguments, **named)
