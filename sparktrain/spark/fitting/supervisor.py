"""Sees the Spark jobs of one call, such as a fit, through the faults of single executors."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TypeVar

from sparktrain import spark_private
from sparktrain.spark import failures
from sparktrain.spark.fitting.cancelling import Cancellation
from sparktrain.spark.fitting.executors import SparkExecutors, last_fault
from sparktrain.spark.fitting.triage import Triage

T = TypeVar("T")

_current: ContextVar[Supervisor | None] = ContextVar("supervisor", default=None)


class Supervisor:
    def __init__(self) -> None:
        self.executors, self.cancellation = SparkExecutors(), Cancellation(spark_private.active_context())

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
