"""Notice that the user has cancelled a call's jobs. Spark forgets a cancellation that comes between two jobs."""

from __future__ import annotations

import functools
import weakref
from typing import Any

from sparktrain.errors import ClusterError

_listening: weakref.WeakSet[Cancellation] = weakref.WeakSet()


class Cancellation:
    """Hears the calls on Python's SparkContext that would cancel a job of this thread."""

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
