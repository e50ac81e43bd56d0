"""Check every cell that training would use, and only then turn the text into numbers.

Spark makes one pass that counts the cells of each file and column by kind. The driver decides from those counts.
"""

from __future__ import annotations

import collections
import functools
import logging
from collections.abc import Iterable, Sequence

from py4j.protocol import Py4JError
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

from sparktrain.cli.reading import csv_census, csv_head, csv_numbers, csv_rows, files
from sparktrain.cli.reading.csv_census import BREAK, GARBLED, RAGGED, ROW, TOTAL, Census, Finding
from sparktrain.cli.reading.csv_head import CsvFile, Wanted
from sparktrain.cli.reading.csv_numbers import AMBIGUOUS, EMPTY, GROUPED, INVALID, MARKS, OTHER
from sparktrain.cli.reading.csv_rows import grouped
from sparktrain.errors import DataError

logger = logging.getLogger(__name__)

_SKIP = "pass --handle-invalid skip to leave such rows out"
_TEXT_LABEL = "A label must be a number. In the data, replace each class's name by a number, counting from 0."
_TEXT_FEATURE = (
    "Write the column as plain numbers, or leave it out. To train on text, give the model an input of dtype "
    '"string", with a StringLookup.'
)
_QUOTES = 'End the cell with a quote, and write a quote inside it as "".'
_MOST_ENDS = 5  # Looking at a file's last row takes a Spark job.


def read(spark: SparkSession, heads: Iterable[tuple[str, bytes]], wanted: Wanted) -> DataFrame:
    """The wanted columns, as strings, longs or doubles. Raises DataError for whatever could be misread."""
    sources = csv_rows.with_quoting(spark, [csv_head.examine(path, head, wanted) for path, head in heads])
    census = Census(spark, wanted)
    findings = _count(census, sources)
    if not findings:
        raise DataError(f"{sources[0].name} has a header, but no rows.")
    _check_rows(census, findings)
    _check_cells(census, findings)

    marks = {own[0].file: _decimal_mark(census, own) for own in grouped(findings, lambda finding: finding.file)}
    whole = _whole_columns(census, findings, marks)
    groups = grouped([file for file in sources if file in marks], lambda file: (file.dialect, marks[file]))
    frames = (_typed(csv_rows.rows(spark, group), group[0], marks[group[0]], whole, wanted) for group in groups)
    return functools.reduce(DataFrame.union, frames).toDF(*wanted.columns)


def _count(census: Census, sources: Sequence[CsvFile]) -> list[Finding]:
    try:
        return census.take(sources)
    except (Py4JError, PySparkException) as error:
        text = files.from_uri(str(error))
        suspects = [file for file in sources if file.dialect.spans_lines]
        if not suspects or "Unescaped quote" not in text:
            raise
        file = next((file for file in suspects if file.name in text), suspects[0])
        raise DataError(f"{census.misquoted(file)}: a quote does not end with its cell.\n{_QUOTES}") from None


def _check_rows(census: Census, findings: Sequence[Finding]) -> None:
    for finding in findings:
        if finding.kind == BREAK:
            raise DataError(f"{census.misquoted(finding.file)}: a quote is never closed.\n{_QUOTES}")
    for finding in sorted((one for one in findings if one.kind == TOTAL), key=lambda one: one.count)[:_MOST_ENDS]:
        if row := census.final_total(finding.file):
            raise DataError(f"{finding.file.name} ends in what looks like a row of totals: {row}.\nRemove that row.")


def _check_cells(census: Census, findings: Sequence[Finding]) -> None:
    faults = [finding for finding in findings if finding.kind in csv_census.FAULTS]
    faults = [finding for finding in faults if not (census.wanted.keep and finding.kind == EMPTY)]
    # Skipping is no cure for a wrong encoding: it would drop just the rows that have accents.
    if garbled := [finding for finding in faults if finding.kind == GARBLED]:
        raise DataError(
            f"{census.example(garbled[0])}, which is not valid {garbled[0].file.dialect.encoding.upper()}.\n"
            "Name the file's encoding, as in --csv-encoding windows-1252; or utf-8, to take the text as it is."
        )
    if not faults:
        return
    rows = sum(finding.count for finding in findings if finding.column == ROW)
    ragged = sum(finding.count for finding in faults if finding.kind == RAGGED)
    lost: collections.Counter[int] = collections.Counter()  # By column, the rows that skipping would leave out.
    for finding in faults:
        lost[finding.column] += finding.count
    # Where most rows have a fault, the column or the file is wrong, and skipping is no cure either.
    worst, count = lost.most_common(1)[0]
    is_general, is_total = count > max(1, rows / 2), count == (rows if worst == ROW else rows - ragged)
    candidates = [finding for finding in faults if finding.column == worst] if is_general or is_total else faults
    first = min(candidates, key=lambda finding: (finding.kind != RAGGED, is_general and finding.kind != INVALID))
    cause, remedy = {
        RAGGED: ("", "Quote each cell that holds the separator, and give every row all its cells"),
        EMPTY: ("", "Fill it in"),
        INVALID: (", which is not a number", "Mend it"),
    }[first.kind]
    message = f"{census.example(first)}{cause}."
    if first.count > 1:
        message += f" The file has {first.count - 1} more like it."
    if census.wanted.skip and not is_total:
        logger.warning("%s Such rows are skipped.", message)
    elif not (is_general or is_total):
        raise DataError(f"{message}\n{remedy}, or {_SKIP}.")
    elif first.kind == INVALID:
        is_label = census.wanted.columns[worst] in census.wanted.labels
        raise DataError(f"{message}\n{_TEXT_LABEL if is_label else _TEXT_FEATURE}")
    else:
        raise DataError(f"{message}\n{remedy}.")


def _decimal_mark(census: Census, findings: Sequence[Finding]) -> str:
    """The decimal mark of one file, from its findings."""

    def showing(mark: str) -> Finding:
        return next(one for one in findings if csv_numbers.marks_shown([one.kind]) == [mark])

    shown, told = csv_numbers.marks_shown({one.kind for one in findings}), census.wanted.decimal
    if len(shown) > 1:
        raise DataError(
            f"{census.example(showing('.'))}, with a decimal point, but\n"
            f"{census.example(showing(','))}, with a decimal comma.\nUse one of them throughout the file."
        )
    if told and shown == [OTHER[told]]:
        raise DataError(f"{census.example(showing(shown[0]))}, which does not fit --csv-decimal {MARKS[told]}.")
    if told:
        return told

    usual = "." if findings[0].file.dialect.separator == "," else None
    mark = shown[0] if shown else usual
    with_thousands = {one.column for one in findings if one.kind.startswith(GROUPED)}
    for one in findings:
        # A guess of thousands is wrong by a factor of 1000, so it takes proof from the very column.
        if one.kind.startswith(AMBIGUOUS) and one.kind[-1] != mark and one.column not in with_thousands:
            raise DataError(
                f"{census.example(one)}, whose {MARKS[one.kind[-1]]} may mark decimals or thousands.\n"
                "Name the decimal mark: --csv-decimal point, or --csv-decimal comma."
            )
    return mark or "."


def _whole_columns(census: Census, findings: Sequence[Finding], marks: dict[CsvFile, str]) -> set[int]:
    """The columns with no fraction. Their numbers never pass through a double, so ids stay exact."""
    fractions: dict[int, Finding] = {}
    for one in findings:
        is_ambiguous = one.kind.startswith(AMBIGUOUS)
        if one.kind[-1] == marks[one.file] if is_ambiguous else one.size == csv_numbers.FRACTION:
            fractions.setdefault(one.column, one)
    for one in findings:
        if one.size == csv_numbers.HUGE:
            raise DataError(
                f"{census.example(one)}, which does not fit a signed 64-bit integer.\n"
                "Give ids smaller numbers, or a model input that takes strings. If it may be rounded, end it in .0"
            )
        if one.size == csv_numbers.LONG and one.column in fractions:
            raise DataError(
                f"{census.example(one)}, which would be rounded, because\n{census.example(fractions[one.column])}.\n"
                "Write all of this column's numbers in full. A spreadsheet keeps long ids only in cells of text."
            )
    return set(range(len(census.wanted.columns))) - set(fractions)


def _typed(rows: DataFrame, file: CsvFile, mark: str, whole: set[int], wanted: Wanted) -> DataFrame:
    # One expression for each type, not for each column, since there may be thousands of those.
    converters = {
        "texts": lambda cell: sql.regexp_replace(cell, "\r\n", "\n"),
        "longs": lambda cell: csv_numbers.value(cell, mark, whole=True),
        "doubles": lambda cell: csv_numbers.value(cell, mark, whole=False),
    }
    positions: dict[str, list[int]] = collections.defaultdict(list)
    selected = []
    for column, name in enumerate(wanted.columns):
        numbers = "longs" if column in whole else "doubles"
        array = "texts" if name in wanted.text else numbers
        selected.append(f"{array}[{len(positions[array])}] AS c{column}")
        positions[array].append(file.dialect.positions[column])
    arrays = [
        sql.when(~sql.col("ragged"), sql.transform(csv_rows.picked(own), converters[array])).alias(array)
        for array, own in positions.items()
    ]
    return rows.select(arrays).selectExpr(selected)
