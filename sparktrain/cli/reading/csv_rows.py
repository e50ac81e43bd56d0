"""The rows of CSV files as text, parsed by Spark on the executors."""

from __future__ import annotations

import codecs
import collections
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pyspark.sql import Column, DataFrame, DataFrameReader, SparkSession
from pyspark.sql import functions as sql

from sparktrain.cli.reading import files
from sparktrain.cli.reading.csv_head import NOISE, Head, Layout


@dataclass(frozen=True)
class Quoting:
    escape: str = '"'  # Or a backslash, as Spark itself writes.
    # Whether a quoted cell may hold a line break. If not, Spark can split the file among tasks.
    spans_lines: bool = False
    unpaired: bool = False  # The file has an odd number of quotes.


@dataclass(frozen=True)
class File:
    path: str
    head: Head
    quoting: Quoting

    @property
    def name(self) -> str:
        return files.shown(self.path)

    @property
    def layout(self) -> Layout:
        return self.head.layout


def survey(spark: SparkSession, heads: Mapping[str, Head]) -> list[File]:
    """Look at the quotes of every line, since the first that matters may be far beyond the head."""
    alike = collections.defaultdict(list)
    for path, head in heads.items():
        alike[head.layout.encoding, head.layout.line_end].append(path)
    lines = functools.reduce(DataFrame.union, (_lines(spark, own, heads[own[0]].layout) for own in alike.values()))

    def odd(text: Column) -> Column:
        return (sql.length(text) - sql.length(sql.replace(text, sql.lit('"')))) % 2

    line = sql.col("value")
    doubled, slashed = odd(line), odd(sql.regexp_replace(line, r"\\.", ""))
    # Where quotes are doubled, a \" is followed by another quote or by the end of the cell.
    shows_backslash = line.rlike(r'\\"(?!"| *(?:[,;\t|]|$))')
    counts = (
        lines.where(line.contains('"'))
        .groupBy("path")
        .agg(sql.max(shows_backslash), sql.sum(doubled), sql.sum(slashed))
        .collect()
    )
    quoting = {}
    for path, shown, odd_if_doubled, odd_if_slashed in counts:
        backslash = shown or odd_if_doubled > odd_if_slashed == 0
        count = odd_if_slashed if backslash else odd_if_doubled
        quoting[files.from_uri(path)] = Quoting("\\" if backslash else '"', count > 0, count % 2 == 1)
    return [File(path, head, quoting.get(path, Quoting())) for path, head in heads.items()]


def rows(spark: SparkSession, group: Sequence[File]) -> DataFrame:
    """The data rows of files that have one layout and quoting: `path`, `cells`, and whether the row is `ragged`."""
    layout, quoting = group[0].layout, group[0].quoting
    names = [f"c{place}" for place in range(layout.width)]
    reader = _reader(spark, layout, unsplit=quoting.spans_lines or _is_wide(layout.encoding))
    frame = reader.options(
        sep=layout.separator,
        escape=quoting.escape,
        # Otherwise a stray quote would take the rows up to the next one into its cell.
        unescapedQuoteHandling="RAISE_ERROR" if quoting.spans_lines else "STOP_AT_DELIMITER",
        ignoreLeadingWhiteSpace=True,
        ignoreTrailingWhiteSpace=True,
        mode="PERMISSIVE",
        columnNameOfCorruptRecord="misfit",
    ).csv([files.literal(file.path) for file in group], ", ".join(f"{name} string" for name in [*names, "misfit"]))

    # Spark counts a row's cells only if every column is asked for. The filter below sees to that.
    cells = ", ".join(f"coalesce({name}, '')" for name in names)
    surplus = "".join(f" OR {name} IS NOT NULL" for name in names[layout.named :])
    frame = frame.selectExpr(
        "_metadata.file_path AS path", f"array({cells}) AS cells", f"misfit IS NOT NULL{surplus} AS ragged"
    )
    not_data = {"", *(text for file in group for text in file.head.not_data)}
    signature = sql.regexp_replace(sql.regexp_replace(sql.array_join("cells", "~"), NOISE, ""), "~+$", "")
    # The first cell clears nearly every row, at a fraction of the cost.
    start = sql.substring_index(sql.regexp_replace(sql.col("cells")[0], NOISE, ""), "~", 1)
    is_suspect = start.isin(sorted({text.partition("~")[0] for text in not_data}))
    return frame.where(sql.when(is_suspect, ~signature.isin(sorted(not_data))).otherwise(True))


def picked(places: Sequence[int]) -> Column:
    return sql.expr(f"array({', '.join(f'cells[{place}]' for place in places)})")


def _reader(spark: SparkSession, layout: Layout, *, unsplit: bool) -> DataFrameReader:
    reader = spark.read.option("encoding", _java_name(spark, layout.encoding))
    # Left to detect the line end, the parser would take only the first kind that it meets. A \r left over is trimmed.
    return reader.options(multiLine=True, lineSep=layout.line_end) if unsplit else reader


def _lines(spark: SparkSession, paths: list[str], layout: Layout) -> DataFrame:
    patterns = list(map(files.literal, paths))
    if _is_wide(layout.encoding):
        frame = _reader(spark, layout, unsplit=True).csv(patterns, "value string", sep="\x01", quote="")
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
