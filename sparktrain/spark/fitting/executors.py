"""Which executors get tasks. One that is excluded stays alive, and still serves its shuffle files and cached rows."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from py4j.protocol import Py4JError

from sparktrain import spark_private
from sparktrain.errors import SparkTrainError
from sparktrain.spark import failures, sessions
from sparktrain.spark.fitting.triage import Fault


class SparkExecutors:
    """The executors of the running SparkContext. Local mode has none, and neither has a client of Spark Connect."""

    def __init__(self) -> None:
        self._excluded: list[tuple[Any, str]] = []

    def usable(self) -> set[str]:
        context = spark_private.active_context()
        return set(spark_private.usable_executors(context)) if context and not sessions.is_local(context) else set()

    def is_excluded(self, executor: str) -> bool:
        return spark_private.is_excluded(spark_private.active_context(), executor)

    def exclude(self, executor: str) -> None:
        self._excluded.append((context := spark_private.active_context(), executor))
        spark_private.exclude(context, executor)

    def readmit(self) -> None:
        """Undo every `exclude` of this object."""
        while self._excluded:
            failures.harmless(lambda: spark_private.readmit(*self._excluded.pop()))()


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


@contextlib.contextmanager
def without_spare(context: Any, workers: int | None) -> Iterator[bool]:
    """Under dynamic allocation, what is cached in this block goes only to as many executors as `workers` need.

    Spark never releases an executor that has cached rows. Yields whether any are spare.
    """
    executors, spare = SparkExecutors(), []
    if workers and context.getConf().get("spark.dynamicAllocation.enabled", "false").lower() == "true":
        oldest_first = sorted(executors.usable(), key=lambda name: (len(name), name))
        needed = math.ceil(workers * len(oldest_first) / max(1, spark_private.task_slots(context)))
        spare = oldest_first[max(2, needed) :]  # Two, for the second copy.
    try:
        for executor in spare:
            executors.exclude(executor)
            spark_private.send_no_replicas_to(context, executor)
        yield bool(spare)
    finally:
        executors.readmit()
