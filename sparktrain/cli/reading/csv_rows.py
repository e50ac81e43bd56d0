"""The rows of CSV files as text, parsed by Spark on the executors."""

from __future__ import annotations

import codecs
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from pyspark.sql import Column, DataFrame, DataFrameReader, SparkSession
from pyspark.sql import functions as sql

from sparktrain.cli.reading import files
from sparktrain.cli.reading.csv_head import NOISE, CsvFile, Dialect

T = TypeVar("T")


def with_quoting(spark: SparkSession, sources: Sequence[CsvFile]) -> list[CsvFile]:
    """Look at the quotes of every line, since the first that matters may be far beyond the head."""
    alike = grouped(sources, lambda file: (file.dialect.encoding, file.dialect.line_end))
    lines = functools.reduce(DataFrame.union, (_lines(spark, group) for group in alike))

    def odd(text: Column) -> Column:
        return (sql.length(text) - sql.length(sql.replace(text, sql.lit('"')))) % 2

    line = sql.col("value")
    doubled, slashed = odd(line), odd(sql.regexp_replace(line, r"\\.", ""))
    # Where quotes are doubled, a \" is followed by another quote or by the end of the cell.
    shows_backslash = line.rlike(r'\\"(?!"| *(?:[,;\t|]|$))')
    by_file = lines.where(line.contains('"')).groupBy("path")
    counts = by_file.agg(sql.max(shows_backslash), sql.sum(doubled), sql.sum(slashed)).collect()
    quoting: dict[str, dict[str, Any]] = {}
    for path, shown, odd_if_doubled, odd_if_slashed in counts:
        backslash = shown or odd_if_doubled > odd_if_slashed == 0
        escape, count = ("\\", odd_if_slashed) if backslash else ('"', odd_if_doubled)
        quoting[files.from_uri(path)] = {"escape": escape, "spans_lines": count > 0, "unpaired": count % 2 == 1}
    return [replace(file, dialect=replace(file.dialect, **quoting.get(file.path, {}))) for file in sources]


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def rows(spark: SparkSession, group: Sequence[CsvFile]) -> DataFrame:
    """The data rows of files that have one dialect: `path`, `cells`, and whether the row is `ragged`."""
    dialect = group[0].dialect
    names = [f"c{at}" for at in range(dialect.width)]
    reader = _reader(spark, dialect)
    frame = reader.options(
        sep=dialect.separator,
        escape=dialect.escape,
        # Otherwise a stray quote would take the rows up to the next one into its cell.
        unescapedQuoteHandling="RAISE_ERROR" if dialect.spans_lines else "STOP_AT_DELIMITER",
        ignoreLeadingWhiteSpace=True,
        ignoreTrailingWhiteSpace=True,
        mode="PERMISSIVE",
        columnNameOfCorruptRecord="misfit",
    ).csv([files.literal(file.path) for file in group], ", ".join(f"{name} string" for name in [*names, "misfit"]))

    # Spark counts a row's cells only if every column is asked for. The filter below sees to that.
    cells = ", ".join(f"coalesce({name}, '')" for name in names)
    surplus = "".join(f" OR {name} IS NOT NULL" for name in names[dialect.named :])
    frame = frame.selectExpr(
        "_metadata.file_path AS path", f"array({cells}) AS cells", f"misfit IS NOT NULL{surplus} AS ragged"
    )
    not_data = {"", *(text for file in group for text in file.not_data)}
    signature = sql.regexp_replace(sql.regexp_replace(sql.array_join("cells", "~"), NOISE, ""), "~+$", "")
    # The first cell clears nearly every row, at a fraction of the cost.
    start = sql.substring_index(sql.regexp_replace(sql.col("cells")[0], NOISE, ""), "~", 1)
    is_suspect = start.isin(sorted({text.partition("~")[0] for text in not_data}))
    return frame.where(sql.when(is_suspect, ~signature.isin(sorted(not_data))).otherwise(True))


def picked(positions: Sequence[int]) -> Column:
    return sql.expr(f"array({', '.join(f'cells[{at}]' for at in positions)})")


def _reader(spark: SparkSession, dialect: Dialect) -> DataFrameReader:
    reader = spark.read.option("encoding", _java_name(spark, dialect.encoding))
    unsplit = dialect.spans_lines or _is_wide(dialect.encoding)
    # Left to detect the line end, the parser would take only the first kind that it meets. A \r left over is trimmed.
    return reader.options(multiLine=True, lineSep=dialect.line_end) if unsplit else reader


def _lines(spark: SparkSession, group: Sequence[CsvFile]) -> DataFrame:
    patterns, dialect = [files.literal(file.path) for file in group], group[0].dialect
    if _is_wide(dialect.encoding):
        frame = _reader(spark, dialect).csv(patterns, "value string", sep="\x01", quote="")
    else:
        frame = spark.read.text(patterns)
    return frame.selectExpr("_metadata.file_path AS path", "value")


def _is_wide(encoding: str) -> bool:
    """Spark splits lines before it decodes them, which cuts such characters in two."""
    return codecs.lookup(encoding).name.startswith(("utf-16", "utf-32"))


def _java_name(spark: SparkSession, encoding: str) -> str:
    name = codecs.lookup(encoding).name.replace("-le", "le").replace("-be", "be").removesuffix("-sig")
    if name not in ("utf-8", "utf-16", "utf-16le", "utf-16be", "utf-32"):
        spark.conf.set("spark.sql.legacy.javaCharsets", "true")  # Spark 4 refuses most others without it.
    return {"mac-roman": "x-MacRoman"}.get(name, name)
