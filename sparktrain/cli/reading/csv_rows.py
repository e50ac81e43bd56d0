"""The rows of CSV files, as Spark's own reader parses them on the executors."""

from __future__ import annotations

import codecs
import functools
from collections.abc import Sequence
from dataclasses import replace

from pyspark.sql import Column, DataFrame, DataFrameReader, SparkSession
from pyspark.sql import functions as sql

from sparktrain.cli.reading import files
from sparktrain.cli.reading.csv_head import NOISE, CsvFile, Layout

# The faults of a whole row. UNCLOSED is a line break in a cell, in a file whose quotes do not pair up.
UNCLOSED, RAGGED, SUBTOTAL = "unclosed", "ragged", "subtotal"


def with_quoting(spark: SparkSession, sources: Sequence[CsvFile]) -> list[CsvFile]:
    """Look at the quotes of every line, since the first that matters may be far beyond the head."""
    alike = files.grouped(sources, lambda file: file.layout)
    lines = functools.reduce(DataFrame.union, (_lines(spark, group) for group in alike))

    def odd_lines(text: Column) -> Column:
        return sql.sum(sql.regexp_count(text, sql.lit('"')) % 2)

    line = sql.col("value")
    # Where quotes are doubled, a \" is followed by another quote or by the end of the cell.
    shows_backslash = sql.max(line.rlike(r'\\"(?!"| *(?:[,;\t|]|$))'))
    counts = shows_backslash, odd_lines(line), odd_lines(sql.regexp_replace(line, r"\\.", ""))
    found = {file.path: file for file in sources}
    for uri, shown, if_doubled, if_slashed in lines.where(line.contains('"')).groupBy("path").agg(*counts).collect():
        escape, odd = ("\\", if_slashed) if shown or if_doubled > if_slashed == 0 else ('"', if_doubled)
        file = found[files.from_uri(uri)]
        layout = replace(file.layout, escape=escape, spans_lines=odd > 0, unpaired=odd % 2 == 1)
        found[file.path] = replace(file, layout=layout)
    return list(found.values())


def rows(spark: SparkSession, group: Sequence[CsvFile]) -> DataFrame:
    """The data rows of files that have one layout: `path`, `cells`, their joined `text`, and the row's `fault`."""
    layout = group[0].layout
    names = [f"c{at}" for at in range(layout.width)]
    frame = _reader(spark, layout).csv(
        [files.literal(file.path) for file in group],
        ", ".join(f"{name} string" for name in [*names, "misfit"]),
        sep=layout.separator,
        escape=layout.escape,
        # Otherwise a stray quote would take the rows up to the next one into its cell.
        unescapedQuoteHandling="RAISE_ERROR" if layout.spans_lines else "STOP_AT_DELIMITER",
        ignoreLeadingWhiteSpace=True,
        ignoreTrailingWhiteSpace=True,
        columnNameOfCorruptRecord="misfit",
    )
    # Spark counts a row's cells only if every column is asked for. The filter below sees to that.
    cells = ", ".join(f"coalesce({name}, '')" for name in names)
    ragged = " OR ".join(f"{name} IS NOT NULL" for name in ["misfit", *names[layout.named :]])
    frame = frame.selectExpr("_metadata.file_path AS path", f"array({cells}) AS cells", f"{ragged} AS ragged")
    text, not_data = sql.array_join("cells", "~"), sorted({"", *(one for file in group for one in file.not_data)})
    signature = sql.regexp_replace(sql.regexp_replace(text, NOISE, ""), "~+$", "")
    # The first cell clears nearly every row, at a fraction of the cost.
    start = sql.substring_index(sql.regexp_replace(sql.col("cells")[0], NOISE, ""), "~", 1)
    is_header = start.isin([one.partition("~")[0] for one in not_data]) & signature.isin(not_data)
    fault = (
        sql.when(sql.lit(layout.unpaired) & text.rlike("[\r\n]"), UNCLOSED)
        .when(sql.col("ragged"), RAGGED)
        .when(text.rlike("(?i)^~*sub-?totals?:?~"), SUBTOTAL)
    )
    return frame.where(~is_header).select("path", "cells", text.alias("text"), fault.alias("fault"))


def picked(positions: Sequence[int]) -> Column:
    return sql.expr(f"array({', '.join(f'cells[{at}]' for at in positions)})")


def _lines(spark: SparkSession, group: Sequence[CsvFile]) -> DataFrame:
    patterns = [files.literal(file.path) for file in group]
    frame = _reader(spark, group[0].layout).csv(patterns, "value string", sep="\x01", quote="")
    return frame.selectExpr("_metadata.file_path AS path", "value")


def _reader(spark: SparkSession, layout: Layout) -> DataFrameReader:
    name = codecs.lookup(layout.encoding).name.replace("-le", "le").replace("-be", "be").removesuffix("-sig")
    if name not in ("utf-8", "utf-16", "utf-16le", "utf-16be", "utf-32"):
        spark.conf.set("spark.sql.legacy.javaCharsets", "true")  # Spark 4 refuses most others without it.
    reader = spark.read.option("encoding", {"mac-roman": "x-MacRoman"}.get(name, name))
    # Spark splits lines before it decodes them, which cuts wide characters in two.
    unsplit = layout.spans_lines or name.startswith(("utf-16", "utf-32"))
    # Left to detect the line end, the parser would take only the first kind that it meets. A \r left over is trimmed.
    return reader.options(multiLine=True, lineSep=layout.line_end) if unsplit else reader
