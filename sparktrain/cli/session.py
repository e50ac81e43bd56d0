"""The Spark session of a command. The master and all else come from spark-submit, or from the site's defaults."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from sparktrain import spark_private
from sparktrain.errors import ClusterError

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


def is_submitted() -> bool:
    """Whether spark-submit started this process."""
    return "PYSPARK_GATEWAY_PORT" in os.environ


@contextlib.contextmanager
def started(*, tables: bool) -> Iterator[SparkSession]:
    """Start a session, and stop it afterwards. One that was already running is used as it is, and left running."""
    from py4j.protocol import Py4JError
    from pyspark.sql import SparkSession

    from sparktrain.spark import sessions

    if spark_private.active_context():
        yield SparkSession.builder.getOrCreate()
        return
    try:
        spark = _start(tables=tables)
    except Exception as error:  # A PySpark that does not match the JVM's Spark can fail in any way.
        lines = [line.strip(": ") for line in str(error).splitlines() if not line.startswith("An error occurred while")]
        remedy = "\nInstall Java 17 or later, or set JAVA_HOME." if "JAVA_GATEWAY_EXITED" in str(error) else ""
        with contextlib.suppress(Py4JError, OSError, AttributeError):  # There may be no JVM to ask.
            version = getattr(getattr(spark_private.jvm(), "org.apache.spark.package$"), "MODULE$").SPARK_VERSION()
            remedy = f"\n{clash}" if (clash := sessions.clash(version)) else remedy
        raise ClusterError(f"Spark did not start: {''.join(lines[:1])[:600]}{remedy}") from error
    try:
        yield spark
    finally:
        with contextlib.suppress(Py4JError, OSError):  # Ctrl-C ends the JVM too.
            spark.stop()


def _start(*, tables: bool) -> SparkSession:
    from pyspark import SparkConf, SparkContext
    from pyspark.sql import SparkSession

    SparkContext._ensure_initialized()  # Only the JVM knows what has been set.
    conf = SparkConf()
    is_local = conf.get("spark.master", "local").startswith("local")
    # Spark logs a failed task as pages of stack, and we report it in a few lines. On a cluster, warnings are news.
    conf.setIfMissing("spark.log.level", "FATAL" if is_local else "WARN")
    conf.set("spark.ui.showConsoleProgress", "false")
    if conf.get("spark.app.name", "pyspark-shell") in ("pyspark-shell", "run_sparktrain.py"):
        conf.setAppName("sparktrain train")
    if is_local and "SPARK_LOCAL_IP" not in os.environ:
        conf.setIfMissing("spark.driver.host", "127.0.0.1")
    if tables:
        conf.setIfMissing("spark.sql.catalogImplementation", "hive")
    return SparkSession.builder.config(conf=conf).getOrCreate()
