"""Spark's GPU scheduling: what the driver tells the executors' Python, and how a task claims its device."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pyspark import TaskContext

from sparktrain.spark import python_worker
from sparktrain.worker import device

_EXECUTOR_GPUS = "SPARKTRAIN_EXECUTOR_GPUS"
_CPU_ONLY = "SPARKTRAIN_CPU_ONLY"

Setting = Callable[[str, str], str]  # One of Spark's, by its name and its default.


def tasks_per_executor(setting: Setting) -> int | None:
    """As many as its GPUs allow, or None if tasks ask for none. A fraction of a GPU never spans two."""
    if not (share := float(setting("spark.task.resource.gpu.amount", "0"))):
        return None
    gpus = int(float(setting("spark.executor.resource.gpu.amount", "1")))
    return gpus * int(1 / share) if share < 1 else int(gpus / share)


def prepare(context: Any, wanted: str) -> None:
    """For the jobs that are made next. Spark keeps Python workers apart whose environments differ.

    So a task for the CPU never gets a process that has started on a GPU, nor the other way round.
    """
    gpus = context.getConf().get("spark.executor.resource.gpu.amount", "")
    for name, value in {_EXECUTOR_GPUS: gpus, _CPU_ONLY: "1" if wanted == "cpu" else ""}.items():
        if value:
            context.environment[name] = value
        else:
            context.environment.pop(name, None)


def claim(context: TaskContext, wanted: str, framework: str) -> device.Assignment:
    """On an executor."""
    assigned = found.addresses if (found := context.resources().get("gpu")) else ()
    assignment = device.claim(wanted, assigned, context.cpus(), framework, () if wanted == "cpu" else _own_gpus())
    if device.held():
        python_worker.between_tasks(_keeps_gpu)
    return assignment


def _own_gpus() -> list[str]:
    """The addresses of all of this executor's. A task is told only of one, and Spark fills that before the next."""
    if not (count := int(float(os.environ.get(_EXECUTOR_GPUS, "0")))):
        return []
    for path in Path().glob("resource-executor-*.json"):  # A standalone worker leaves it in the executor's folder.
        resources = json.loads(path.read_text())
        return [address for one in resources if one["id"]["resourceName"] == "gpu" for address in one["addresses"]]
    return list(map(str, range(count))) if count > 1 and count == len(device.visible_gpus()) else []


def _keeps_gpu(task_arrives: Callable[[float], bool]) -> bool:
    hold = device.held()
    if hold and not hold.keep_until(task_arrives):
        device.restore_visible()
        return False
    return True
