"""Whether a Spark session has been stopped. PySpark's own errors for that do not say so."""

from __future__ import annotations

from typing import Any

from py4j.protocol import Py4JError
from pyspark import RDD, SparkContext
from pyspark.sql import SparkSession

from sparktrain.errors import ClusterError


def is_stopped(holder: Any) -> bool:
    """`holder` is a SparkContext, a session, a DataFrame or an RDD. Anything else belongs to no session."""
    if not type(holder).__module__.startswith("pyspark."):
        return False
    holder = holder.context if isinstance(holder, RDD) else getattr(holder, "sparkSession", holder)
    if type(holder).__module__.startswith("pyspark.sql.connect"):
        return bool(holder.client.is_closed)
    context = holder.sparkContext if isinstance(holder, SparkSession) else holder
    if not isinstance(context, SparkContext):
        return False
    try:
        # The JVM knows first: jobs fail while `stop` is still under way.
        return (java := context._jsc) is None or java.sc().isStopped()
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
