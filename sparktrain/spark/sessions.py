"""What works alike in classic Spark and Spark Connect: telling them apart, mapping a DataFrame, noticing a stop."""

import pickle
import re
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import pyspark
from py4j.protocol import Py4JError
from pyspark import RDD, SparkContext
from pyspark.sql import SparkSession
from pyspark.sql import functions as sql

from sparktrain import quiet, spark_private
from sparktrain.errors import ClusterError

_partitions: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def is_connect(holder: Any) -> bool:
    return type(holder).__module__.startswith("pyspark.sql.connect")


def is_local(context: Any) -> bool:
    return bool(re.fullmatch(r"local(\[.*\])?", context.master))


def allocates_dynamically(context: Any) -> bool:
    return not is_local(context) and context.getConf().get("spark.dynamicAllocation.enabled", "").lower() == "true"


def clash(spark_version: str) -> str | None:
    """What to say if Python has imported another PySpark than the one that belongs to the JVM's Spark."""
    if pyspark.__version__.split(".")[:2] == spark_version.split(".")[:2]:
        return None
    return (
        f"Spark is {spark_version}, but Python has imported PySpark {pyspark.__version__} from {pyspark.__path__[0]}.\n"
        "If pip put that beside a platform's own Spark, run: pip uninstall pyspark"
    )


def count_partitions(frame: Any) -> int:
    """Under Spark Connect it takes a job, and empty partitions at the end are not counted."""
    if not is_connect(frame):
        if frame not in _partitions:  # It runs the frame's shuffles, and a DataFrame keeps the error of one that fails.
            _partitions[frame] = frame.select("*").rdd.getNumPartitions()
        return _partitions[frame]
    return 1 + (frame.select(sql.spark_partition_id().alias("n")).agg(sql.max("n")).first()[0] or 0)


def quietly() -> AbstractContextManager[None]:
    """PySpark warns about the version of pandas wherever Arrow is used. No row of ours goes through pandas."""
    return quiet.ignoring(".*pandas", FutureWarning)


def map_in_arrow(frame: Any, function: Callable[[Iterator[Any]], Iterable[Any]], schema: Any) -> Any:
    with quietly():
        return frame.mapInArrow(function, schema)


def map_partitions(
    frame: Any, function: Callable[[Iterator[Any]], Iterable[Any]], *, lazily: bool = False
) -> Iterator[Any]:
    """Bring to the driver what `function` yields for each partition; if `lazily`, one partition at a time."""

    def pickled(batches: Iterator[Any]) -> Iterator[Any]:
        import pyarrow as pa  # Not at the top: the checks of executors import this module where it may be missing.

        for result in function(batches):
            yield pa.RecordBatch.from_pydict({"result": pa.array([pickle.dumps(result)], pa.binary())})

    results = map_in_arrow(frame, pickled, "result binary")
    return (pickle.loads(row.result) for row in (results.toLocalIterator() if lazily else results.collect()))


def is_stopped(holder: Any) -> bool:
    """`holder` is a SparkContext, a session, a DataFrame or an RDD. Anything else belongs to no session."""
    if not type(holder).__module__.startswith("pyspark."):
        return False
    holder = holder.context if isinstance(holder, RDD) else getattr(holder, "sparkSession", holder)
    if is_connect(holder):
        return bool(holder.client.is_closed)
    context = holder.sparkContext if isinstance(holder, SparkSession) else holder
    if not isinstance(context, SparkContext):
        return False
    try:
        # The JVM knows first: jobs fail while `stop` is still under way.
        return (java := spark_private.java_context(context)) is None or java.sc().isStopped()
    except Py4JError:  # The JVM has died, which is another fault.
        return False


def require_running(holder: Any) -> None:
    if is_stopped(holder):
        raise stopped()


def stopped() -> ClusterError:
    return ClusterError(
        "The Spark session that this data belongs to was stopped.\n"
        "Start a new session, and make the DataFrame or RDD again from that."
    )
