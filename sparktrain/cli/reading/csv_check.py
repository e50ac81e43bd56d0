"""The wanted columns of CSV files, typed. First Spark counts their cells by kind, and the driver judges the counts."""

from __future__ import annotations

import collections
import functools
import logging
from collections.abc import Iterable, Sequence

from py4j.protocol import Py4JError
from pyspark.errors import PySparkException
from pyspark.sql import Column, DataFrame, Row, SparkSession
from pyspark.sql import functions as sql

from sparktrain.cli.reading import csv_head, csv_rows, files
from sparktrain.cli.reading.csv_head import CsvFile, Wanted
from sparktrain.cli.reading.csv_rows import RAGGED, SUBTOTAL, UNCLOSED
from sparktrain.errors import DataError

logger = logging.getLogger(__name__)

SEARCH_BYTES = 16 << 20  # The driver looks this far into a file for the line of a fault.
MARKS = {".": "point", ",": "comma"}
# A cell's kind is its row's fault, one of these, or the decimal mark that it proves. 1.234 is AMBIGUOUS + ".".
FINE, GARBLED, EMPTY, INVALID, AMBIGUOUS = "fine", "garbled", "empty", "invalid", "ambiguous"
# A whole number is LONG if a double would round it, and HUGE if 64 bits cannot hold it.
FRACTION, LONG, HUGE = "fraction", "long", "huge"
_REMEDIES = {  # For the rows that can be skipped, in the order in which they are reported.
    RAGGED: ".\nQuote each cell that holds the separator, and give every row all its cells",
    SUBTOTAL: " looks like a subtotal.\nRemove it",
    INVALID: ", which is not a number.\nFix it",
    EMPTY: ".\nFill it in",
}
_GAPS = " \u00a0\u2009\u202f'\u2019"  # These separate thousands, and never anything else.
_TOTAL = r"(?i)^~*(?:(?:grand )?totals?|totale|totaal|sum|summe|gesamt(?:ergebnis)?|somme|suma)(?: \(.*?\))?:?~"
_MOST_ENDS = 5  # Looking at a file's last row takes a Spark job.


def read(spark: SparkSession, heads: Iterable[tuple[str, bytes]], wanted: Wanted) -> DataFrame:
    """The wanted columns, as strings, longs or doubles. Raises DataError for whatever could be misread."""
    sources = csv_rows.with_quoting(spark, [csv_head.examine(path, head, wanted) for path, head in heads])
    census = _Census(spark, sources, wanted)
    census.check_rows()
    census.check_cells()
    marks = {own[0].path: census.decimal_mark(own) for own in files.grouped(census.counts, lambda one: one.path)}
    fractions = census.fraction_columns(marks)
    groups = files.grouped([one for one in sources if one.path in marks], lambda one: (one.layout, marks[one.path]))
    frames = (_typed(spark, group, marks[group[0].path], fractions, wanted) for group in groups)
    return functools.reduce(DataFrame.union, frames).toDF(*wanted.columns)


def digits(cell: Column, mark: str) -> Column:
    """A cell as Spark spells numbers, or null if it is none with this decimal mark. A cast would take 1d and NaN."""
    other = "," if mark == "." else "."
    grouped = rf"[1-9]\d{{0,2}}(?:(?:[{_GAPS}]\d{{3}})+|(?:[{other}]\d{{3}})+)(?:[{mark}]\d*)?"
    number = rf"^\h*[-+\u2212]?(?:(?:\d+(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?|{grouped})\h*\z"
    return (
        # The usual spelling comes first, and is several times as fast.
        sql.when(cell.rlike(rf"^-?\d+(?:[{mark}]\d+)?\z"), sql.replace(cell, sql.lit(mark), sql.lit(".")))
        .when(cell.rlike(number), sql.translate(cell, f"{mark}\u2212{other}\t{_GAPS}", ".-"))  # It drops the rest.
        .when(cell.rlike(r"(?i)^ *(?:true|false) *\z"), sql.trim(cell).cast("boolean").cast("int").cast("string"))
    )


def _typed(spark: SparkSession, group: Sequence[CsvFile], mark: str, fractions: set[int], wanted: Wanted) -> DataFrame:
    # One expression for each type, not for each column, since there may be thousands of those.
    converters = {
        "texts": lambda cell: sql.regexp_replace(cell, "\r\n", "\n"),
        "longs": lambda cell: sql.substring_index(digits(cell, mark), ".", 1).cast("long"),
        "doubles": lambda cell: digits(cell, mark).cast("double"),
    }
    positions: dict[str, list[int]] = collections.defaultdict(list)
    selected = []
    for column, name in enumerate(wanted.columns):
        array = "texts" if name in wanted.text else "doubles" if column in fractions else "longs"
        selected.append(f"{array}[{len(positions[array])}] AS c{column}")
        positions[array].append(group[0].layout.positions[column])
    arrays = [
        sql.when(sql.isnull("fault"), sql.transform(csv_rows.picked(own), converters[array])).alias(array)
        for array, own in positions.items()
    ]
    return csv_rows.rows(spark, group).select(arrays).selectExpr(selected)


class _Census:
    """How many wanted cells there are of each path, column, kind and size, and the checks that read those counts."""

    def __init__(self, spark: SparkSession, sources: Sequence[CsvFile], wanted: Wanted) -> None:
        self._spark, self._files, self._wanted = spark, {file.path: file for file in sources}, wanted
        cells = functools.reduce(DataFrame.union, map(self._cells, files.grouped(sources, lambda file: file.layout)))
        try:
            # No example is kept: an aggregate of strings would make Spark sort every cell.
            counts = cells.groupBy("path", "column", "kind", "size", "is_total").agg(sql.count("*").alias("cells"))
            self.counts = [Row(**one.asDict() | {"path": files.from_uri(one.path)}) for one in sorted(counts.collect())]
        except (Py4JError, PySparkException) as error:
            if "Unescaped quote" not in (text := files.from_uri(str(error))):
                raise
            suspects = [file for file in sources if file.layout.spans_lines]
            file = next((file for file in suspects if files.shown(file.path) in text), suspects[0])
            raise self._misquoted(file, "does not end with its cell") from None
        if not self.counts:
            raise DataError(f"{files.shown(sources[0].path)} has a header, but no rows.")

    def check_rows(self) -> None:
        if unclosed := self._of_kind(UNCLOSED):
            raise self._misquoted(self._files[unclosed[0].path], "is never closed")
        # Only a last row is taken for a total. Further up, that may be a name like any other.
        for path in list(dict.fromkeys(one.path for one in self.counts if one.is_total))[:_MOST_ENDS]:
            last = self._cells([self._files[path]]).tail(1)[0]
            if last.is_total:
                row = self._files[path].layout.separator.join(last.cells)[:80]
                raise DataError(f"{files.shown(path)} ends in what looks like a row of totals: {row!r}.\nRemove it.")

    def check_cells(self) -> None:
        # Skipping is no cure for a wrong encoding: it would drop just the rows that have accents.
        if garbled := self._of_kind(GARBLED):
            raise DataError(
                f"{self._example(garbled[0])}, which is not valid UTF-8.\n"
                "Name the file's encoding, as in --csv-encoding windows-1252; or utf-8, to take the text as it is."
            )
        faults = self._of_kind(*(kind for kind in _REMEDIES if not (kind == EMPTY and self._wanted.keep)))
        if not faults:
            return
        rows = sum(one.cells for one in self.counts if one.column == 0)
        worst = max(files.grouped(faults, lambda one: one.column), key=lambda own: sum(one.cells for one in own))
        first, lost = worst[0], sum(one.cells for one in worst)
        cause, remedy = f"{self._example(first)}{_REMEDIES[first.kind]}".split("\n")
        if lost > 1:
            cause += f" In all, {lost:,} of {rows:,} rows have a fault in that column."
        if self._wanted.skip and lost < rows:
            logger.warning("%s Such rows are skipped.", cause)
        elif lost < rows and lost <= max(1, rows / 2):  # With more, the column or the file is wrong.
            raise DataError(f"{cause}\n{remedy}, or pass --handle-invalid skip to leave such rows out.")
        elif first.kind != INVALID:
            raise DataError(f"{cause}\n{remedy}.")
        elif self._wanted.columns[first.column] in self._wanted.labels:
            raise DataError(
                f"{cause}\nA label must be a number. "
                "In the data, replace each class's name by a number, counting from 0."
            )
        else:
            raise DataError(
                f"{cause}\nWrite the column as plain numbers, or leave it out. "
                'To train on text, give the model an input of dtype "string", with a StringLookup.'
            )

    def decimal_mark(self, counts: Sequence[Row]) -> str:
        """The decimal mark of one file, from its counts."""
        kinds, told = {one.kind: one for one in reversed(counts)}, self._wanted.decimal
        proven = [mark for mark in MARKS if mark in kinds]
        if len(proven) > 1:
            point, comma = (f"{self._example(kinds[mark])}, with a decimal {MARKS[mark]}" for mark in MARKS)
            raise DataError(f"{point}, but\n{comma}.\nUse one of them throughout the file.")
        if told and proven and proven != [told]:
            raise DataError(f"{self._example(kinds[proven[0]])}, which does not fit --csv-decimal {MARKS[told]}.")
        if told or proven:
            return told or proven[0]
        # Between commas, a point is taken for decimal.
        for mark in "," if self._files[counts[0].path].layout.separator == "," else MARKS:
            if AMBIGUOUS + mark in kinds:
                raise DataError(
                    f"{self._example(kinds[AMBIGUOUS + mark])}, whose {MARKS[mark]} may mark decimals or thousands.\n"
                    "Name the decimal mark: --csv-decimal point, or --csv-decimal comma."
                )
        return "."

    def fraction_columns(self, marks: dict[str, str]) -> set[int]:
        """The columns that hold a fraction. The others never pass through a double, so ids stay exact."""
        found = {one.column: one for one in self.counts if one.size == FRACTION}
        found |= {one.column: one for one in self.counts if one.kind == AMBIGUOUS + marks[one.path]}
        for one in self.counts:
            if one.size == HUGE:
                raise DataError(
                    f"{self._example(one)}, which does not fit a signed 64-bit integer.\n"
                    "Give ids smaller numbers, or a model input that takes strings. If it may be rounded, end it in .0"
                )
            if one.size == LONG and one.column in found:
                raise DataError(
                    f"{self._example(one)}, which would be rounded, because\n{self._example(found[one.column])}.\n"
                    "Write all of this column's numbers in full. A spreadsheet keeps long ids only in cells of text."
                )
        return set(found)

    def _of_kind(self, *kinds: str) -> list[Row]:
        return [one for kind in kinds for one in self.counts if one.kind == kind]

    def _cells(self, group: Sequence[CsvFile]) -> DataFrame:
        """A record for each wanted cell, with its kind and size."""
        cell, point, comma, kind, number, whole = map(sql.col, ("cell", "point", "comma", "kind", "number", "whole"))
        is_text = sql.col("column").isin(
            [at for at, name in enumerate(self._wanted.columns) if name in self._wanted.text]
        )
        # Whoever names the encoding vouches for it: scraped text may rightly hold the mark of a lost character.
        is_garbled = cell.contains("\ufffd") & sql.lit(self._wanted.encoding is None)
        kinds = (
            sql.when(is_text, sql.when(is_garbled, GARBLED).otherwise(FINE))
            .when(number.isNull(), sql.when(cell.rlike(r"^\h*\z"), EMPTY).otherwise(INVALID))
            .when(comma.isNull(), ".")
            .when(point.isNull(), ",")
            .when(point != comma, sql.when(cell.contains("."), AMBIGUOUS + ".").otherwise(AMBIGUOUS + ","))
            .otherwise(FINE)
        )
        sizes = (
            sql.when(is_text | ~kind.isin(FINE, *MARKS), "")
            .when(~number.rlike(r"^[-+]?\d+(?:\.0*)?\z"), FRACTION)
            .when(whole.between(-(2**53), 2**53), "")
            .when(whole.isNotNull(), LONG)
            .otherwise(sql.when(number.contains("."), FRACTION).otherwise(HUGE))
        )
        return (
            csv_rows.rows(self._spark, group)
            .withColumn("is_total", sql.col("text").rlike(_TOTAL))
            .select("*", sql.posexplode(csv_rows.picked(group[0].layout.positions)).alias("column", "cell"))
            .withColumns({"point": digits(cell, "."), "comma": digits(cell, ",")})
            .withColumn("number", sql.coalesce(point, comma))
            .withColumn("whole", sql.expr("try_cast(substring_index(number, '.', 1) AS long)"))
            .withColumn("kind", sql.coalesce("fault", kinds))
            .withColumn("size", sizes)
        )

    def _example(self, count: Row) -> str:
        """The start of a sentence about the first cell of a count: its file, line, column and value."""
        file, layout = self._files[count.path], self._files[count.path].layout
        alike = f"column = {count.column} AND kind = '{count.kind}' AND size = '{count.size}'"
        row, head = self._cells([file]).where(alike).first(), files.head(self._spark, file.path, SEARCH_BYTES)
        where, cells, signature = files.shown(file.path), [], csv_head.signature(row.cells)
        for line, other in csv_head.rows(head.decode(layout.encoding, "replace"), layout.separator):
            is_ragged = len(other) != layout.width or any(other[layout.named :])
            if csv_head.signature(other[: layout.width]) == signature and is_ragged == (row.fault == RAGGED):
                where, cells = f"{where}, line {line}", other
                break
        if "\0" in row.text:
            where += ", which holds NUL bytes"
        if row.fault:
            size = {0: "another number of cells", 1: "1 cell"}.get(len(cells), f"{len(cells)} cells")
            misfit = f" has {size}, and the header has {layout.named}"
            shown = layout.separator.join(cells or row.cells)[:80]
            return f"{where}: the row {shown!r}{misfit if row.fault == RAGGED else ''}"
        holds = f"holds {row.cell.strip()[:60]!r}" if row.cell.strip() else "is empty"
        return f"{where}: column {self._wanted.columns[count.column]!r} {holds}"

    def _misquoted(self, file: CsvFile, fault: str) -> DataError:
        # Python's reader knows only doubled quotes, and would blame a cell that is cut short with the head.
        head, where = files.head(self._spark, file.path, SEARCH_BYTES), files.shown(file.path)
        if file.layout.escape == '"' and len(head) < SEARCH_BYTES:
            rows = csv_head.rows(head.decode(file.layout.encoding, "replace"), file.layout.separator, strict=True)
            where += next((f", line {line}" for line, cells in rows if not cells), "")
        return DataError(f'{where}: a quote {fault}.\nEnd the cell with a quote, and write a quote inside it as "".')
