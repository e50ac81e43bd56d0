"""Carry a task's error through the JVM to the driver, without Py4J's pages of stack traces."""

import contextlib
import errno
import json
import re
import socket
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from py4j.protocol import Py4JError
from pyspark import AccumulatorParam
from pyspark.errors import PySparkException

from sparktrain import errors, spark_private
from sparktrain.advice import Argument, marked
from sparktrain.errors import ClusterError, DataError, ModelError, SparkTrainError, StorageError
from sparktrain.spark import sessions

_MARK = "SPARKTRAIN-FAILURE "


class ExecutorTraceback(Exception):
    """The cause of an error that was raised on an executor."""

    def __init__(self, text: str, host: str | None = None) -> None:
        super().__init__(text)
        self.host = host


class TaskFailure(Exception):
    """Spark gives the driver only an error's text, so the text holds all that is needed to raise it again."""


class AbortSignal:
    """Ends a run over invalid rows without failing a task, which Spark would log at length, and retry in vain."""

    def __init__(self, context: Any) -> None:
        """With no `context`, as under Spark Connect, there is no way but to fail the task."""
        self._error = context and context.accumulator(None, _First())

    def send(self, error: DataError) -> None:
        """On an executor. The driver hears of the error when the task ends."""
        if self._error is None:
            raise error
        self._error.add(error)

    def check(self) -> None:
        if self._error is not None and self._error.value:
            raise self._error.value


class _First(AccumulatorParam):
    def zero(self, value: Any) -> None:
        return None

    def addInPlace(self, value1: Any, value2: Any) -> Any:
        return value1 or value2


def missing_package(package: str, python: str | None = None) -> str:
    python = python or f"{sys.executable} on {socket.gethostname()}"
    return (
        f"The executors' Python ({python}) has no {package}.\n"
        "Install it on every node, or ship a packed environment: spark-submit --archives env.tar.gz#environment "
        "--conf spark.pyspark.python=./environment/bin/python, and in client mode "
        "--conf spark.pyspark.driver.python=python\n"
        "A module of your own can go with --py-files."
    )


@contextlib.contextmanager
def reported() -> Iterator[None]:
    """On an executor: raise any error as a TaskFailure, which `translate` turns back on the driver."""
    try:
        yield
    except SparkTrainError as error:
        raise _failure(error) from None
    except ModuleNotFoundError as error:
        raise _failure(ClusterError(missing_package(error.name or "such module"))) from None
    except Exception as error:
        lines = [line.strip() for line in re.sub(r"\x1b\[\d+m", "", str(error)).splitlines() if line.strip()]
        gist = " ".join(lines if len(lines) <= 3 else [*lines[:2], "...", *lines[-2:]])[:600]
        in_model = any(
            f"/{package}/" in frame.filename
            for package in ("keras", "tensorflow", "torch")
            for frame in traceback.extract_tb(error.__traceback__)
        )
        message = f"A task on {socket.gethostname()} failed with {type(error).__name__}: {gist}"
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise _failure(StorageError(message)) from None
        raise _failure(ModelError(message) if in_model else ClusterError(message)) from None


@contextlib.contextmanager
def readable() -> Iterator[None]:
    """Shorten the errors of lazy work. The user's own action raises them, so the driver cannot translate them."""
    try:
        yield
    except SparkTrainError as error:
        raise type(error)(str(error)) from None
    except ModuleNotFoundError as error:
        raise ClusterError(missing_package(error.name or "such module")) from None


def harmless(clean_up: Callable[[], Any]) -> Callable[[], None]:
    """Ignore errors of `clean_up`. The JVM may be gone by then, and that error would hide the one that matters."""

    def call() -> None:
        with contextlib.suppress(Exception):
            clean_up()

    return call


def _failure(error: SparkTrainError) -> TaskFailure:
    public = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
    parts = [(str(part), isinstance(part, Argument)) for part in error.parts]
    fields = [public.__name__, parts, error.column, error.fault, traceback.format_exc()[-20_000:], socket.gethostname()]
    return TaskFailure(f"{error}\n{_MARK}{json.dumps(fields)}")


@contextlib.contextmanager
def translated(context: Any = None) -> Iterator[None]:
    """For calls on the driver that may run a Spark job, in `context` or else in the active one."""
    context = context or spark_private.active_context()
    try:
        yield
    except SparkTrainError:
        raise
    except Exception as error:
        if sessions.is_stopped(context):  # PySpark then fails in any way at all.
            raise sessions.stopped() from error
        if not isinstance(error, Py4JError | PySparkException):
            raise
        result = translate(error)
        raise result from result.__cause__


def translate(error: Exception) -> SparkTrainError:
    """A failed Spark job's error, as a few lines. The executor's traceback, or Spark's, is its cause."""
    try:
        text = str(error)
    except (Py4JError, OSError):  # Py4J asks the JVM for the text, and the JVM may be gone.
        text = type(error).__name__
    if match := re.search(rf"^\s*{_MARK}(\[.*\])\s*$", text, re.MULTILINE):
        name, parts, column, fault, trace, host = json.loads(match[1])
        words = (Argument(part) if is_argument else part for part, is_argument in parts)
        result = getattr(errors, name, SparkTrainError)(*words, column=column, fault=fault)
        result.__cause__ = ExecutorTraceback(f"\n{trace}", host)
        return result

    if "[NO_ACTIVE_SESSION]" in text:  # From Spark Connect.
        return sessions.stopped()
    kind: type[SparkTrainError] = ClusterError
    rest: tuple[str, ...] = ()
    lines = [line for line in text.splitlines() if line.strip() and not re.match(r"\s+(at |\.\.\. \d+ more)", line)]
    if match := re.search(r"ModuleNotFoundError: No module named '([\w]+)|\[PACKAGE_NOT_INSTALLED\] (\w+)", text):
        message = missing_package((match[1] or match[2]).lower(), "spark.pyspark.python")
    elif "PYTHON_VERSION_MISMATCH" in text:
        message = "The driver and the executors run different versions of Python. Set spark.pyspark.python."
    elif full := re.search(r"No space left on device|Disk quota exceeded|Failed to create local dir", text):
        kind = StorageError
        message = f"An executor cannot write to its disk: {full[0]}.\nGive spark.local.dir more room."
    elif "java.lang.OutOfMemoryError" in text:
        message = (
            "Spark ran out of memory.\nRaise spark.executor.memory, or spark.driver.memory in local mode. "
            "Arrays pass through the driver's heap, so give large data as a DataFrame."
        )
    elif "has failed the maximum allowable number of times" in text:
        message = "Too many executors were lost.\nRaise spark.stage.maxConsecutiveAttempts and spark.task.maxFailures."
    elif re.search(r"beyond (the )?'?virtual'? memory limit|exceeding virtual memory", text, re.IGNORECASE):
        message = (
            "YARN killed an executor for its virtual memory, of which TensorFlow and CUDA reserve far more than they "
            "use.\nOn the nodes, set yarn.nodemanager.vmem-check-enabled=false, or raise the vmem-pmem-ratio."
        )
    elif re.search(r"exited unexpectedly|ExecutorLostFailure|exceeding (physical )?memory", text):
        message = "A worker's process kept dying, most often for lack of memory.\nRaise spark.executor.memoryOverhead, "
        rest = marked("or lower `memory_budget` or `batch_size`; the executors' logs say more.")
    else:
        # The last exception of a Python traceback, or else the first of a Java one.
        python = re.findall(r"^[\w.]*(?:Error|Exception): .*", text, re.MULTILINE) if "Traceback" in text else []
        telling = [line for line in python if not line.startswith(("org.", "java."))][-1:]
        telling += [line.lstrip(": ") for line in lines if not line.startswith("An error occurred while calling")]
        message = f"The Spark job failed: {(telling or [text])[0][:600]}"
    result, lost = kind(message, *rest), re.search(r"Lost task .*? \((\S+) executor \w+\)", text)
    result.__cause__ = ExecutorTraceback("\n" + "\n".join(lines[:60]), lost[1] if lost else None)
    return result
