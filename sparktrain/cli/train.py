"""`sparktrain train`: a whole Spark job, from flags or a TOML file."""

from __future__ import annotations

import argparse
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import sparktrain
from sparktrain import advice, settings, spark_private, tokens
from sparktrain.cli import models
from sparktrain.cli.job import DECIMAL_MARKS, Job, add_flags, in_flags, job_of, names_in, tls_of
from sparktrain.errors import ClusterError
from sparktrain.storage import locate

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

TABLE = "table:"


def add_to(train: argparse.ArgumentParser) -> None:
    train.usage = "%(prog)s [--config FILE] --model M --data URI --features A,B --label Y --output URI [...]"
    train.description = "Train a model on Spark, and save it. For a cluster, run this under scripts/submit."
    train.set_defaults(command=run)
    train.add_argument("--config", metavar="FILE", help="a TOML file with any of these settings; flags override it")
    add_flags(train)


def run(options: argparse.Namespace) -> None:
    _train(job_of(options))


def _train(job: Job) -> None:
    """The checks that are quickest come first, and the rows are read last."""
    job["token"] = tokens.for_server(Path(job["token_file"]).expanduser() if job["token_file"] else None)
    job["tls"] = tls_of(job["tls"], job["tls_cert"], job["tls_key"])
    settings.listen(token=job["token"], tls=job["tls"])
    models.check_name(job["model"])
    sources = [name for name in (job["data"], job["validation_data"]) if name]
    for name in sources:
        if not name.startswith(TABLE):
            locate(name)
    targets = [locate(job["output"])]
    if job["checkpoint_dir"]:
        targets.append(locate(job["checkpoint_dir"]).child("checkpoint"))
    for target in targets:
        if target.is_local:
            target.check_writable()

    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    from sparktrain.spark.fitting.supervisor import supervised

    starting = _session(tables=any(name.startswith(TABLE) for name in sources))
    with contextlib.ExitStack() as stack:
        # YARN gives up on a driver that has no session after 100 seconds, and loading a model may take longer.
        spark = stack.enter_context(starting) if "PYSPARK_GATEWAY_PORT" in os.environ else None  # spark-submit sets it.
        model = models.load(job["model"], job["seed"], targets[0].name)
        job["features_col"] = models.features_for(model, job["features_col"])
        # Only around calls of the Python API. The user's model file speaks of Python, and the readers of flags already.
        with advice.rewording(in_flags):
            spark_model = sparktrain.SparkModel(model, **settings.only(settings.MODEL, job))
        spark = spark or stack.enter_context(starting)
        for target in targets:
            if not target.is_local:
                target.check_writable()
        stack.enter_context(supervised())  # An executor that cannot read the files gets none of the fit either.
        text = models.text_columns(model, job["features_col"])
        data, *validation = (_read(spark, name, job, text) for name in sources)
        job["validation_data"] = validation[0] if validation else None
        with advice.rewording(in_flags):
            spark_model.fit(data, **settings.only(settings.FIT, job))


def _read(spark: SparkSession, name: str, job: Job, text: set[str]) -> DataFrame:
    from sparktrain.cli import reading

    if name.startswith(TABLE):
        return reading.read_table(spark, name.removeprefix(TABLE))
    columns = [*names_in(job["features_col"]), *names_in(job["label_col"]), *names_in(job["sample_weight_col"])]
    wanted = reading.Wanted(
        columns=list(dict.fromkeys(columns)),
        text=text,
        labels=names_in(job["label_col"]),
        decimal=DECIMAL_MARKS.get(job["csv_decimal"] or ""),
        encoding=job["csv_encoding"],
        skip=job["handle_invalid"] == "skip",
        keep=job["handle_invalid"] == "keep",
    )
    return reading.read_files(spark, name, wanted)


@contextlib.contextmanager
def _session(*, tables: bool) -> Iterator[SparkSession]:
    """Start a session, and stop it afterwards. One that was already running is used as it is, and left running.

    The master and all else come from spark-submit, or from the site's defaults.
    """
    from py4j.protocol import Py4JError
    from pyspark.sql import SparkSession

    from sparktrain.spark import sessions

    if spark_private.active_context():
        yield SparkSession.builder.getOrCreate()
        return
    try:
        spark = _start_spark(tables=tables)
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


def _start_spark(*, tables: bool) -> SparkSession:
    from pyspark import SparkConf
    from pyspark.sql import SparkSession

    spark_private.gateway()  # Only the JVM knows what has been set.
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
