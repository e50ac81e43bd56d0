"""Under YARN in cluster mode, send the error that ends the driver to the terminal that submitted the job.

That terminal shows only the application's diagnostics, and Spark has no public way to set them. So this reaches
into its ApplicationMaster. Where that fails, the error is still in the container's log.
"""

import contextlib
import os
import sys
import traceback
from types import TracebackType
from typing import Any

from sparktrain import spark_private
from sparktrain.errors import DataError, DeviceError, DivergenceError, ModelError, SettingError, SparkTrainError

MAX_CHARACTERS = 4000
_MASTER = "org.apache.spark.deploy.yarn.ApplicationMaster$"
_BOUND_TO_RECUR = (DataError, DeviceError, DivergenceError, ModelError, SettingError)


def is_application_master() -> bool:
    """Whether this is the driver in YARN's application master, and not a child that has inherited its variables."""
    if not all(name in os.environ for name in ("APPLICATION_WEB_PROXY_BASE", "CONTAINER_ID", "PYSPARK_GATEWAY_PORT")):
        return False
    return os.environ.setdefault("SPARKTRAIN_DRIVER_PID", str(os.getpid())) == str(os.getpid())


def report_uncaught_errors() -> None:
    """Send uncaught errors to YARN, after the hook that is there has printed them."""
    if not is_application_master():
        return
    before = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        before(kind, error, trace)
        if isinstance(error, Exception):
            report(error)

    sys.excepthook = hook


def report(error: Exception) -> None:
    """Fail the attempt, or the whole application if another attempt would end alike. The process is ended next."""
    if not is_application_master():
        return
    if isinstance(error, SparkTrainError):
        text = f"sparktrain: {error}"
    else:
        text = "".join(traceback.format_exception(error, limit=-3, chain=False))
    text = f"\n{text[:MAX_CHARACTERS]}\n"
    with contextlib.suppress(Exception):  # Spark's private parts can change in any way.
        sys.stdout.flush()
        from pyspark import SparkContext

        jvm = spark_private.gateway().jvm
        master = _field(getattr(getattr(jvm, _MASTER), "MODULE$"), "master")
        failed = jvm.org.apache.hadoop.yarn.api.records.FinalApplicationStatus.FAILED
        if not _field(master, "registered"):  # Until a context has started, YARN takes no word from the driver.
            SparkContext.getOrCreate()
        if is_bound_to_recur(error):
            master.unregister(failed, text)
        master.finish(failed, 1, text)


def is_bound_to_recur(error: Exception) -> bool:
    from_spark = type(error.__cause__).__module__.startswith(("py4j", "pyspark"))  # Such as a read that timed out.
    return getattr(error, "_bound_to_recur", isinstance(error, _BOUND_TO_RECUR) and not from_spark)


def _field(instance: Any, name: str) -> Any:
    """A private field's value. Scala puts the class's name before that of a field which an inner class uses."""
    field = next(one for one in instance.getClass().getDeclaredFields() if one.getName().rpartition("$")[2] == name)
    field.setAccessible(True)
    return field.get(instance)
