"""A DataFrame from the name of a table, or from files whose format is told by their content."""

import contextlib
import logging
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import quote

from py4j.protocol import Py4JError
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession

from sparktrain import checks
from sparktrain.cli.reading import columnar, csv_files, files
from sparktrain.cli.reading.wanted import NO_TABLE, Wanted
from sparktrain.errors import DataError
from sparktrain.spark.cluster import Cluster
from sparktrain.spark.fitting.supervisor import retried
from sparktrain.storage import locate

__all__ = ["Wanted", "read_files", "read_table"]

logger = logging.getLogger(__name__)

OPEN_FILES = 16  # At a time, since a remote store is slow to answer.
_CHOOSE = "Choose the files to read with a pattern, such as 'folder/*.csv'."
_NOTES = re.compile(
    r"(?i)/(?:readme|licen[cs]e|notice|changelog|manifest)(?:\.txt)?$"
    r"|\.(?:md|rst|pdf|docx|html?|png|jpe?g|json|ya?ml|toml|ini|xml|log|py|ipynb|sh|sql|crc|md5|sha\d*)$|/thumbs\.db$"
)
_COLUMNAR = {b"PAR1": "parquet", b"ORC": "orc"}
_FOREIGN = {
    b"PK\x03\x04": "an Excel workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x1f\x8b": "compressed with gzip, but its name does not end in .gz",
    b"Obj\x01": "an Avro file",
    b"ARROW1\0": "a Feather file",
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
    """The wanted columns of a file, a folder or a glob of Parquet, ORC or CSV."""
    source = locate(uri)
    with _explained(source.uri):
        paths = files.find(spark, source)
        if source.is_local and (preflight := Cluster(spark.sparkContext).preflight()):
            preflight.check_python()
            preflight.check_files([f"file:{quote(files.shown(path))}" for path in paths[:1]])
        if not (parts := _examine_all(spark, paths, wanted)):
            raise DataError(f"{source} is empty.")
        formats = {part.format if isinstance(part, columnar.Part) else "csv": part.path for part in parts}
        if len(formats) > 1:
            listed = ", and ".join(f"{files.shown(path)} is {kind}" for kind, path in formats.items())
            raise DataError(f"{listed}.\n{_CHOOSE}")
        return retried(lambda: (csv_files if "csv" in formats else columnar).read(spark, parts, wanted))


def _examine_all(spark: SparkSession, paths: list[str], wanted: Wanted) -> list[Any]:
    """Each file is read, or is named in a warning, or raises DataError."""
    data = [path for path in paths if not _NOTES.search(path)] or paths
    is_mixed = not all(path.lower().endswith(".txt") for path in data)

    def examine(path: str) -> Any:
        try:
            return _examine(spark, path, wanted)
        except DataError as error:
            if error.fault != NO_TABLE or len(data) == 1:
                raise
            if is_mixed and path.lower().endswith(".txt"):  # Notes and tables both have such names.
                return None
            raise DataError(f"{error}\n{_CHOOSE}") from None

    with ThreadPoolExecutor(OPEN_FILES) as pool:
        parts = list(filter(None, pool.map(examine, data)))
    if parts and (passed := sorted(set(paths) - {part.path for part in parts})):
        listed = ", ".join(map(files.shown, passed[:5])) + ", ..." * (len(passed) > 5)
        logger.warning("Reading %d of %d files. Empty, or no table: %s", len(parts), len(paths), listed)
    return parts


def _examine(spark: SparkSession, path: str, wanted: Wanted) -> Any:
    with _explained(files.shown(path)):
        start = files.start(spark, path, 4096)
        for magic, what in _FOREIGN.items():
            if start.startswith(magic):
                raise DataError(f"{files.shown(path)} is {what}.\nGive Parquet, ORC or CSV.", fault=NO_TABLE)
        for magic, kind in _COLUMNAR.items():
            if start.startswith(magic) and min(start) < ord("\t"):  # A CSV may start with a column ORCID.
                return columnar.examine(spark, path, kind)
        return csv_files.examine(path, files.head(spark, path), wanted) if start else None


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
        if "Unescaped quote" in str(error):  # Its advice is about options that the command does not have.
            gist[1:] = ['A quote does not end with its cell. Close it, and write a quote inside a cell as "".']
        raise DataError(f"Spark cannot read {what}: " + "\n".join(dict.fromkeys(gist))) from error
