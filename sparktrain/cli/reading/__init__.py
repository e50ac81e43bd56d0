"""A DataFrame from the name of a table, or from files whose format is told by their content."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterator
from urllib.parse import quote

from py4j.protocol import Py4JError
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession

from sparktrain import checks
from sparktrain.cli.reading import csv_check, files
from sparktrain.cli.reading.csv_head import Wanted
from sparktrain.errors import DataError
from sparktrain.spark.cluster import Cluster
from sparktrain.storage import locate

__all__ = ["Wanted", "read_files", "read_table"]

_FOREIGN = {
    b"PK\x03\x04": "an Excel workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x1f\x8b": "compressed with gzip, but its name does not end in .gz",
    b"Obj\x01": "an Avro file",
    b"\x93NUMPY": "a NumPy file",
    b'{"': "JSON",
    b"[{": "JSON",
}


def read_table(spark: SparkSession, name: str) -> DataFrame:
    with _explained(f"the table {name}"):
        try:
            frame = spark.table(name)
            frame.columns  # noqa: B018 - Spark may not look the table up before it is asked for its schema.
        except PySparkException as error:
            if "TABLE_OR_VIEW_NOT_FOUND" not in str(error):
                raise
            raise DataError(f"There is no table {name}.{_nearest_table(spark, name)}") from None
        return frame


def read_files(spark: SparkSession, uri: str, wanted: Wanted) -> DataFrame:
    """A file, a folder or a glob of Parquet, ORC or CSV. A CSV is checked whole, and gives only the wanted columns."""
    source = locate(uri)
    with _explained(source.uri):
        pattern, paths = files.find(spark, source)
        if source.is_local and (preflight := Cluster(spark.sparkContext).preflight()):
            preflight.check_python()
            preflight.check_files([f"file:{quote(files.shown(path))}" for path in paths[:1]])
        heads = _heads(spark, paths)
        if (first := next(heads, None)) is None:
            raise DataError(f"{source} is empty.")
        if (kind := _format(*first)) == "csv":
            return csv_check.read(spark, itertools.chain([first], heads), wanted)
        spark.conf.set("spark.sql.legacy.parquet.nanosAsLong", "true")  # Or a column of pandas's times stops Spark.
        return _columnar(spark, pattern, paths, kind)


def _columnar(spark: SparkSession, pattern: str, paths: list[str], kind: str) -> DataFrame:
    # Among folders named column=value, Spark passes over all other files. Told not to, it loses those columns.
    partitioned = [path for path in paths if "=" in "".join(files.below(pattern, path))]
    if len(partitioned) in (0, len(paths)):
        return spark.read.load(pattern, kind, recursiveFileLookup=not partitioned)
    root = partitioned[0].rsplit("/", len(files.below(pattern, partitioned[0])) + 1)[0]
    frame = spark.read.load(list(map(files.literal, partitioned)), kind, basePath=root)
    others = spark.read.load(list(map(files.literal, sorted(set(paths) - set(partitioned)))), kind)
    return frame.unionByName(others, allowMissingColumns=True)


def _heads(spark: SparkSession, paths: list[str]) -> Iterator[tuple[str, bytes]]:
    """Each file that is not empty, with its first bytes. All after the first must be CSV."""
    first = None
    for path in paths:
        with _explained(files.shown(path)):
            head = files.head(spark, path)
        if not head:
            continue
        if first and (kind := _format(path, head)) != "csv":
            raise DataError(
                f"{files.shown(path)} is {kind}, and {files.shown(first)} is not.\n"
                "Choose one kind of file with a pattern, such as 'folder/*.csv'."
            )
        first = first or path
        yield path, head


def _format(path: str, head: bytes) -> str:
    for start, what in _FOREIGN.items():
        if head.startswith(start):
            raise DataError(f"{files.shown(path)} is {what}.\nGive Parquet, ORC or CSV.")
    is_binary = b"\0" in head  # A CSV may start with a column called ORCID.
    if is_binary and head.startswith(b"PAR1"):
        return "parquet"
    return "orc" if is_binary and head.startswith(b"ORC") else "csv"


def _nearest_table(spark: SparkSession, name: str) -> str:
    database = name.rpartition(".")[0]
    if database and not spark.catalog.databaseExists(database):
        known = [row[0] for row in spark.sql("SHOW DATABASES").collect()]
        return f" There is no database {database}.{checks.nearest(database, known)}"
    tables = spark.sql(f"SHOW TABLES IN {database}" if database else "SHOW TABLES").collect()
    return checks.nearest(name, [f"{database}.{row.tableName}".lstrip(".") for row in tables])


@contextlib.contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except (Py4JError, PySparkException) as error:
        lines = [line for line in str(error).splitlines() if line.strip() and "An error occurred while" not in line]
        causes = [line for line in lines if line.startswith("Caused by: ")]
        # Spark's outermost error names the file, and the innermost one the cause.
        gist = [re.sub(r"^.*?(?:[\w.$]+(?:Exception|Error): )+", "", line) for line in (*lines[:1], *causes[-1:])]
        gist = [re.sub(r"^Job aborted.*?(?:Exception|Error): | ?SQLSTATE: \w+", "", line)[:400] for line in gist]
        raise DataError(f"Spark cannot read {what}: " + "\n".join(dict.fromkeys(gist))) from error
