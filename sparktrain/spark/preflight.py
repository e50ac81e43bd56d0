"""Compare the executors with the driver before any row is read.

Spark tries a failed task again and again, so these tasks do not fail: they return what they found. A fault is an
error if every executor has it, and otherwise the executors that have it are given up.
They must run where a package is missing, so this file imports only the standard library and PySpark at its top.
"""

import contextlib
import functools
import importlib.metadata
import importlib.util
import logging
import os
import socket
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote, urlsplit

from pyspark import TaskContext

from sparktrain import spark_private
from sparktrain.errors import ClusterError, DataError, DeviceError, ModelError, SparkTrainError
from sparktrain.spark import failures
from sparktrain.spark.fitting import supervisor, triage

logger = logging.getLogger(__name__)

MAX_TASKS = 64
_DECISIVE = ("keras", "keras_hub", "tensorflow", "jax", "torch")  # Another version may not take the driver's model.
_ASK_VERSION = '"$0" -c "import sys; print(\'version %d.%d\' % sys.version_info[:2])" 2>/dev/null || echo "status $?"'
_NOT_RUNNABLE = ("status 126", "status 127")  # As the shell reports it.

_passed: weakref.WeakKeyDictionary[Any, dict[Any, str | None]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class _Finding:
    host: str
    versions: dict[str, str]
    fault: SparkTrainError | None = None
    gpu: str | None = None  # The UUID of the one that Spark assigned.
    executor: str = ""  # Its working folder, which no other on the host has.


class Preflight:
    """Of a cluster that has executors of its own. What has passed is not checked again in the same context."""

    def __init__(self, context: Any, slots: int, patience: float) -> None:
        self._context, self._tasks, self._patience = context, min(slots, MAX_TASKS), patience

    def check_environment(self, backend: str, packages: Sequence[str], device: str) -> str | None:
        """Returns a sentence on how versions differ, if they do."""
        passed, key = _passed.setdefault(self._context, {}), (backend, tuple(packages), device)
        if key in passed:
            return passed[key]
        with supervisor.supervised():
            has_python = self.check_python()
            findings = self._run(functools.partial(_inspect, backend, packages, device))
            has_packages = self._judge([one.fault for one in findings])
        _warn_of_shared_gpus(findings)
        difference = _difference([one for one in findings if not one.fault], _versions(packages))
        if has_python and has_packages:
            passed[key] = difference
        return difference

    def check_model(self, difference: str, open_model: Callable[[], Any], backend: str, device: str) -> None:
        """Versions differ, which often does no harm. So one executor tries the model."""
        if fault := self._run(functools.partial(_try_model, open_model, backend, device), tasks=1)[0]:
            raise _final(ClusterError(f"{difference} It cannot rebuild the model: {fault}\nInstall the same versions."))
        logger.warning("%s It can rebuild the model, but the same versions are safer.", difference)

    def check_files(self, uris: Iterable[str]) -> None:
        for uri in [one for one in uris if one.startswith("file:")][:1]:
            self._judge(self._run(functools.partial(_look_for, unquote(urlsplit(uri).path))))

    def check_python(self) -> bool:
        """From the JVM, since PySpark fails any task whose Python differs. Returns whether all executors pass."""
        python, ours = self._context.pythonExec, self._context.pythonVer
        java = spark_private.java_context(self._context)
        tasks = java.parallelize([], self._tasks).pipe(["sh", "-c", _ASK_VERSION, python], self._context.environment)
        faults: list[SparkTrainError | None] = []
        for line in supervisor.retried(lambda: self._collect(tasks)):
            theirs = line.removeprefix("version ")
            if line in _NOT_RUNNABLE:
                faults.append(ClusterError(f"An executor cannot run {python}.\nSet spark.pyspark.python to theirs."))
            elif line.startswith("version ") and theirs != ours:
                text = f"The driver has Python {ours}, and an executor's {python} is {theirs}."
                faults.append(ClusterError(f"{text}\nSet spark.pyspark.python to a Python {ours}, or ship one."))
            else:
                faults.append(None)
        return self._judge(faults)

    def _judge(self, faults: Sequence[SparkTrainError | None]) -> bool:
        """`faults` are by the tasks of the last job. Returns whether there are none."""
        if faults and (first := faults[0]) and all(faults):
            raise _final(first)
        if not any(faults):
            return True
        with supervisor.supervised() as call:
            for task in spark_private.tasks_of(self._context, self._tag, "SUCCESS", self._tasks):
                if fault := faults[task.partition]:
                    triage.Triage(call.executors).judge(triage.Fault(fault, *task.place))
        return False

    def _run(self, work: Callable[[], Any], tasks: int | None = None) -> list[Any]:
        count = tasks or self._tasks
        rdd = self._context.parallelize(range(count), count).map(lambda _: work())
        return supervisor.retried(lambda: self._collect(rdd))

    def _collect(self, rdd: Any) -> list[Any]:
        from sparktrain.spark.fitting.job import JobTag, SparkJob

        found: list[Any] = []
        tag, deadline = JobTag(self._context, "sparktrain: check the executors"), time.monotonic() + self._patience
        self._tag, job = tag.tag, SparkJob(tag, lambda: found.extend(rdd.collect()), failures.AbortSignal(None))
        try:
            while not job.wait(1):
                if time.monotonic() > deadline:
                    raise ClusterError(
                        f"No executor has run a task in {self._patience:g} s. Check that the cluster has room for one."
                    )
        finally:
            job.cancel()
        return found


def _final(error: SparkTrainError) -> SparkTrainError:
    """YARN is to make no second attempt."""
    vars(error)["_bound_to_recur"] = True
    return error


def _difference(findings: Sequence[_Finding], ours: dict[str, str]) -> str | None:
    for one in findings:
        if names := [name for name in _DECISIVE if name in ours and one.versions.get(name, ours[name]) != ours[name]]:
            there, here = (" and ".join(f"{name} {of.get(name)}" for name in names) for of in (one.versions, ours))
            return f"The driver has {here}, and the executor on {one.host} has {there}."
    return None


def _warn_of_shared_gpus(findings: Sequence[_Finding]) -> None:
    holders: dict[str, str] = {}
    for one in findings:
        if one.gpu and holders.setdefault(one.gpu, one.executor) != one.executor:
            logger.warning(
                "Two executors on %s were given the same GPU, %s. Have the cluster isolate GPUs, "
                "or run one executor a node with all of its GPUs.",
                one.host,
                one.gpu,
            )
            return


def _versions(packages: Sequence[str]) -> dict[str, str]:
    found = {}
    for name in packages:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # Such as a build by another name.
            found[name] = importlib.metadata.version(name)
    return found


def _inspect(backend: str, packages: Sequence[str], wanted: str) -> _Finding:
    host, versions, context = socket.gethostname(), _versions(packages), TaskContext.get()
    if missing := [name for name in packages if name not in sys.modules and not importlib.util.find_spec(name)]:
        return _Finding(host, versions, ClusterError(failures.missing_package(", ".join(missing))))
    if wanted == "cpu" or not (wanted == "gpu" or context.resources().get("gpu")):
        return _Finding(host, versions)

    from sparktrain.spark import devices
    from sparktrain.worker import device, gpus

    try:
        device.start(claim := devices.claim(context, wanted, backend), context.partitionId())
    except device.SpentProcessError:
        raise  # Spark's next try has a new process.
    except (DeviceError, ClusterError) as error:
        return _Finding(host, versions, error)
    uuid = ""  # A number does not tell GPUs apart, since each container counts from 0.
    with contextlib.suppress(DeviceError):
        uuid = gpus.on_host().get(claim.gpu, claim.gpu) if claim.gpu else ""
    return _Finding(host, versions, None, uuid if uuid.startswith("GPU-") else None, os.getcwd())


def _try_model(open_model: Callable[[], Any], backend: str, wanted: str) -> str | None:
    from sparktrain.spark import devices
    from sparktrain.worker import device

    with failures.reported():
        device.start(devices.claim(TaskContext.get(), wanted, backend), 0)
    try:
        open_model().open()
    except Exception as error:
        return str(error).partition("\n")[0] if isinstance(error, ModelError) else f"{type(error).__name__}: {error}"
    return None


def _look_for(path: str) -> DataError | None:
    if os.path.exists(path):
        return None
    return DataError(
        f"{path} is on the driver's disk, and the executor on {socket.gethostname()} has no such file.\n"
        "Put the data on HDFS, an object store or a mount that every node has."
    )
