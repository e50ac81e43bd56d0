"""Count a CSV's rows and cells by kind, and find the line of one that a message needs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

from sparktrain.cli.reading import csv_head, csv_numbers, csv_rows, files
from sparktrain.cli.reading.csv_head import CsvFile, Wanted

SEARCH_BYTES = 16 << 20  # Spark does not know line numbers. The driver looks this far into a file for one.

ROW = -1  # The `column` of a finding about whole rows.
# The kinds of row. BREAK is a line break in a cell, in a file whose quotes do not pair up.
FINE, RAGGED, BREAK, TOTAL = "fine", "ragged", "break", "total"
GARBLED = "garbled"  # Text with bytes that its encoding does not have.
FAULTS = (RAGGED, GARBLED, csv_numbers.EMPTY, csv_numbers.INVALID)

_TOTAL = r"(?i)^[~\s]*(?:(?:grand |sub)?totals?|totale|totaal|sum|summe|gesamt(?:ergebnis)?|somme|suma):?\s*~"


@dataclass(frozen=True)
class Finding:
    file: CsvFile
    column: int  # Among the wanted ones, or ROW.
    kind: str
    size: str
    count: int


class Census:
    def __init__(self, spark: SparkSession, wanted: Wanted) -> None:
        self._spark, self.wanted = spark, wanted

    def take(self, sources: Sequence[CsvFile]) -> list[Finding]:
        by_path, groups = {file.path: file for file in sources}, csv_rows.grouped(sources, lambda file: file.dialect)
        cells = self._classified(functools.reduce(DataFrame.union, map(self._rows, groups)))
        # No example is kept: an aggregate of strings would make Spark sort every cell.
        counts = cells.groupBy("path", "column", "kind", "size").count().collect()
        return [Finding(by_path[files.from_uri(path)], *rest) for path, *rest in sorted(counts)]

    def example(self, finding: Finding) -> str:
        """The start of a sentence about the first such row or cell: its file, line, column and value."""
        file, dialect = finding.file, finding.file.dialect
        alike = f"column = {finding.column} AND kind = '{finding.kind}' AND size = '{finding.size}'"
        row = self._classified(self._rows([file])).where(alike).first()
        if finding.column == ROW:
            where, cells = self._search(file, lambda cells: len(cells) != dialect.width or any(cells[dialect.named :]))
            count = {0: "another number of cells", 1: "1 cell"}.get(len(cells), f"{len(cells)} cells")
            shown = _shown(cells or row.cells, file)
            if "\0" in "".join(row.cells):
                shown += ", which holds NUL bytes,"
            return f"{where}: the row {shown} has {count}, and the header has {dialect.named}"
        at, value = dialect.positions[finding.column], row.cell.strip()
        where, _ = self._search(file, lambda cells: len(cells) == dialect.width and _same(cells[at], value))
        holds = f"holds {value[:60]!r}" if value else "is empty"
        if "\0" in value:
            holds = f"holds NUL bytes, in {value[:60]!r}"
        return f"{where}: column {self.wanted.columns[finding.column]!r} {holds}"

    def final_total(self, file: CsvFile) -> str | None:
        """The last row, if it is labelled as a total. Further up, that may be a name like any other."""
        (last,) = self._rows([file]).tail(1)
        return _shown(last.cells, file) if last.shape == TOTAL else None

    def misquoted(self, file: CsvFile) -> str:
        head = files.head(self._spark, file.path, SEARCH_BYTES)
        if len(head) == SEARCH_BYTES or file.dialect.escape != '"':
            return file.name
        rows = csv_head.rows(head, file.dialect.encoding, file.dialect.separator, strict=True)
        return next((f"{file.name}, line {line}" for line, cells in rows if not cells), file.name)

    def _rows(self, group: Sequence[CsvFile]) -> DataFrame:
        text = sql.array_join("cells", "~")
        shape = (
            sql.when(text.rlike("[\r\n]") if group[0].dialect.unpaired else sql.lit(False), BREAK)
            .when(sql.col("ragged"), RAGGED)
            .when(text.rlike(_TOTAL), TOTAL)
            .otherwise(FINE)
        )
        wanted = csv_rows.picked(group[0].dialect.positions)
        return csv_rows.rows(self._spark, group).select("path", "cells", shape.alias("shape"), wanted.alias("wanted"))

    def _classified(self, rows: DataFrame) -> DataFrame:
        """A record for each row, and one for each wanted cell of the rows that have the right shape."""
        cells = rows.selectExpr(
            "path",
            "cells",
            f"posexplode(if(shape IN ('{FINE}', '{TOTAL}'), concat(array(shape), wanted), array(shape))) AS (at, cell)",
        ).withColumn("column", sql.col("at") - 1)
        column, cell, kind = sql.col("column"), sql.col("cell"), sql.col("kind")
        is_text = column.isin([at for at, name in enumerate(self.wanted.columns) if name in self.wanted.text])
        # Whoever names the encoding vouches for it: scraped text may rightly hold the mark of a lost character.
        is_garbled = cell.contains("\ufffd") & sql.lit(self.wanted.encoding is None)
        kinds = (
            sql.when(column == ROW, cell)
            .when(is_text, sql.when(is_garbled, GARBLED).otherwise(FINE))
            .otherwise(csv_numbers.kind(cell))
        )
        has_size = (kind == csv_numbers.PLAIN) | kind.startswith(csv_numbers.DECIMAL)
        sizes = sql.when(has_size | kind.startswith(csv_numbers.GROUPED), csv_numbers.size(cell, kind)).otherwise("")
        return cells.withColumn("kind", kinds).withColumn("size", sizes)

    def _search(self, file: CsvFile, matches: Callable[[list[str]], bool]) -> tuple[str, list[str]]:
        head, dialect = files.head(self._spark, file.path, SEARCH_BYTES), file.dialect
        is_cut, line = len(head) == SEARCH_BYTES, 0
        found: tuple[str, list[str]] | None = None
        for line, cells in csv_head.rows(head, dialect.encoding, dialect.separator):
            if found:  # Only now is it sure that the row was whole.
                return found
            if matches(cells) and csv_head.signature(cells, dialect.width) not in file.not_data:
                found = f"{file.name}, line {line}", cells
        if is_cut:
            return f"{file.name}, after line {line - 1}", []
        return found or (file.name, [])


def _same(ours: str, sparks: str) -> bool:
    return ours.split() == sparks.replace("\0", "").split()


def _shown(cells: Sequence[str], file: CsvFile) -> str:
    text = file.dialect.separator.join(cells)
    return repr(f"{text[:80]}..." if len(text) > 80 else text)
