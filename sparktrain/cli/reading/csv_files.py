"""The wanted columns of CSV files, typed. The driver reads each file's head; Spark parses the rows and counts cells."""

import csv
import functools
import io
import itertools
import logging
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from pyspark.sql import Column, DataFrame, Row, SparkSession
from pyspark.sql import functions as sql

from sparktrain import decoding
from sparktrain.cli.reading import files
from sparktrain.cli.reading.wanted import Wanted, match
from sparktrain.errors import DataError

SEARCH_BYTES = 16 << 20  # The driver looks this far into a file for the line of a fault.
_NOISE = '[\\x00\\n\\r "\\\\\ufeff]'  # What Python's parser and Spark's may keep or drop of the same row.
_GAPS = " \u00a0\u2009\u202f'\u2019"  # These separate thousands, and never anything else.
_TOTAL = r"(?i)^(?:(?:grand )?totals?|totale|totaal|sum|summe|gesamt(?:ergebnis)?|somme|suma)(?: \(.*\))?:?$"
_HEADER = "A row must name the columns, between commas, semicolons, tabs or |. The file was read as {}."
_SKIPPABLE = {
    "ragged": "the row {row} has more or fewer cells than the header.\nQuote each cell that holds the separator",
    "subtotal": "the row {row} looks like a subtotal.\nRemove it",
    "invalid": "{cell}, which is not a number with the decimal mark {mark!r}.\nFix it",
    "empty": "{cell}.\nFill it in",
}
_FATAL = {
    "total": "the last row, {row}, looks like a row of totals.\nRemove it.",
    "garbled": "{cell}, read as {encoding}.\nName the file's encoding, as in --csv-encoding windows-1252, or utf-8.",
    "grouped": "{cell}, which may have decimals or thousands.\nPass --csv-decimal point, or --csv-decimal comma.",
    "huge": "{cell}, which does not fit a signed 64-bit integer.\nIf it may be rounded, end it in .0",
    "long": "{cell}, which would be rounded, since the column has fractions or exponents too.\nWrite ids in full.",
    "classes": "{cell}.\nA label must be a number. Replace each class's name by a number, counting from 0.",
    "words": "{cell}, which is not a number with the decimal mark {mark!r}.\n"
    'Write plain numbers, or give the model an input of dtype "string", with a StringLookup.',
}


@dataclass(unsafe_hash=True)
class CsvFile:
    path: str = field(compare=False)  # Spark reads files that compare equal together.
    not_data: list[str] = field(compare=False)  # The header and the rows above it, without _NOISE.
    encoding: str
    separator: str
    line_end: str
    named: int  # Cells in the header.
    width: int  # Cells in a row. It differs if only the header, or only the rows, end in a separator.
    columns: tuple[str, ...]  # Spark's name for each wanted one: `_c` and its position, or that of a partition.
    partitions: tuple[str, ...]  # The folder above the partitions, and their names.
    escape: str = '"'  # Or a backslash, as Spark itself writes; or nothing, if quotes are ordinary characters.
    spans_lines: bool = False  # Whether a quoted cell may hold a line break. If not, Spark can split the file.


def examine(path: str, head: bytes, wanted: Wanted) -> CsvFile:
    """The header is the first row with the most wanted columns. That finds the separator too, and skips a title."""
    found = decoding.decode(head, files.shown(path))
    encoding = wanted.encoding if wanted.encoding and not found.bom else found.encoding
    text = head.decode(encoding, "replace")
    tables = {one: [cells for _, cells in itertools.islice(_split(text, one), 100)] or [[]] for one in "|\t;,"}
    *_, separator, index = max(
        (wanted.count_in(cells), len(cells) > 1, -index, len(cells), separator, index)
        for separator, table in tables.items()
        for index, cells in enumerate(table)
    )
    above, (header, *below) = tables[separator][:index], tables[separator][index:]
    root, values = files.partitions(path)
    names = [match(column, header, path) or match(column, list(values), path) or "" for column in wanted.columns]
    if "" in names:
        raise wanted.missing(wanted.columns[names.index("")], header, path, _HEADER.format(encoding))
    numeric = [header.index(names[at]) for at in wanted.numeric if names[at] in header]
    for row in above:
        if numeric and len(row) == len(header) and all(re.fullmatch(r"[-+.,]*\d[-+.,\de]*", row[n]) for n in numeric):
            raise DataError(f"{files.shown(path)} has data above its header: {row[:5]}.\nMove the header up.")
    not_data = [re.sub(_NOISE, "", separator.join(row)) for row in [*above, header]]
    line_end = "\r" if re.match("[^\n]*?\r(?!\n)", text) else "\n"
    width = statistics.mode(len(row) for row in [*below, header] if not any(row[len(header) :] + header[len(row) :]))
    columns = tuple(f"_cell{header.index(name)}" if name in header else name for name in names)
    partitions = (root, *values) if set(names) - set(header) else ("",)
    return CsvFile(path, not_data, encoding, separator, line_end, len(header), width, columns, partitions)


def read(spark: SparkSession, sources: Sequence[CsvFile], wanted: Wanted) -> DataFrame:
    """The wanted columns, as strings, longs or doubles. Raises DataError for whatever could be misread."""
    for group in files.grouped(sources, lambda file: file):
        _learn_quoting(spark, group)
    rows = functools.reduce(DataFrame.union, (_rows(spark, one) for one in files.grouped(sources, lambda file: file)))
    cells, by_path = _cells(rows, wanted), {file.path: file for file in sources}

    def say(one: Row, kind: str) -> str:
        row = cells.where(f"row = {one.last if kind == 'total' else one.first} AND column = {one.column}").first()
        cell = f"column {wanted.columns[one.column]!r} " + (f"holds {row.cell[:60]!r}" if row.cell else "is empty")
        about = {"cell": cell, "row": repr(row.text.strip()[:80]), "mark": one.mark, "encoding": row.encoding}
        place = _place(spark, by_path[files.from_uri(one.path)], row.text)
        return f"{place}: {(_SKIPPABLE | _FATAL)[kind].format(**about)}"

    totals = map(sql.expr, ["min(row) AS first", "max(row) AS last", "count(*) AS cells"])
    found = cells.groupBy("path", "mark", "column", "kind", "is_total").agg(*totals).collect()
    counts = []
    for own in files.grouped(sorted(found, key=lambda one: (one.first, one.column)), lambda one: one.path):
        counts += _under_one_mark(own, by_path[files.from_uri(own[0].path)], wanted, say)
    if not counts:
        raise DataError(f"{files.shown(sources[0].path)} has a header, but no rows.")
    _check(counts, wanted, say)

    has_commas = sql.col("path").isin({one.path for one in counts if one.mark == ","})
    texts = sql.when(sql.isnull("fault"), sql.col("wanted"))  # One array, since there may be thousands of columns.
    numbers = sql.transform(texts, lambda cell: sql.when(has_commas, digits(cell, ",")).otherwise(digits(cell, ".")))
    typed = {at: f"bigint(substring_index(numbers[{at}], '.', 1))" for at in range(len(wanted.columns))}
    typed |= {one.column: f"double(numbers[{one.column}])" for one in counts if one.kind == "fraction"}
    typed |= {at: rf"replace(texts[{at}], '\r\n', '\n')" for at in typed.keys() - wanted.numeric}
    return rows.select(texts.alias("texts"), numbers.alias("numbers")).selectExpr(*typed.values()).toDF(*wanted.columns)


def digits(cell: Column, mark: str) -> Column:
    """A cell as Spark spells numbers, or null if it is none with this decimal mark. A cast would take 1d and NaN."""
    other = "," if mark == "." else "."
    grouped = rf"[1-9]\d{{0,2}}(?:(?:[{_GAPS}]\d{{3}})+|(?:[{other}]\d{{3}})+)(?:[{mark}]\d*)?"
    number = rf"^\h*[-+\u2212]?(?:(?:\d+(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?|{grouped})\h*\z"
    return (
        sql.when(cell.rlike(rf"^-?\d+(?:[{mark}]\d+)?\z"), sql.replace(cell, sql.lit(mark), sql.lit(".")))  # Fastest.
        .when(cell.rlike(number), sql.translate(cell, f"{mark}\u2212{other}\t{_GAPS}", ".-"))  # It drops the rest.
        .when(cell.rlike(r"(?i)^ *(?:true|false) *\z"), sql.trim(cell).cast("boolean").cast("int").cast("string"))
    )


def _learn_quoting(spark: SparkSession, group: Sequence[CsvFile]) -> None:
    """Find the files in which a cell starts with a quote, and is no quoted cell on one line. The head cannot tell."""
    line, sep, by_path = sql.col("line"), f"[{group[0].separator}]", {file.path: file for file in group}
    rest = sql.regexp_replace(line, rf'(?<=^|{sep}) *"(?:[^"]++|"")*+" *(?={sep}|$)', "")
    lines = _load(spark, group, ["line"], sep="\x01", quote="").where(line.contains('"'))
    facts = lines.groupBy(sql.col("_metadata.file_path").alias("path")).agg(
        sql.some(rest.rlike(f'(?:^|{sep}) *"')).alias("unusual"),
        sql.some(line.rlike(rf'\\"(?:(?!"|{sep}|$)|"(?:{sep}|$))')).alias("has_backslash"),
        sql.every(sql.size(sql.split(line, sep)) == group[0].width).alias("lines_are_rows"),
        sql.sum(sql.regexp_count(line, sql.lit('"')) % 2).alias("odd_lines"),
    )
    for one in facts.where("unusual").collect():
        file = by_path[files.from_uri(one.path)]
        if one.lines_are_rows and (file.separator == "\t" or not one.odd_lines) and not one.has_backslash:
            file.escape = ""
        elif one.odd_lines % 2 and not one.has_backslash:
            raise DataError(f'{_place(spark, file)}: a quote is not closed.\nClose it. Write one inside a cell as "".')
        else:
            file.escape, file.spans_lines = "\\" if one.has_backslash else '"', True


def _rows(spark: SparkSession, group: Sequence[CsvFile]) -> DataFrame:
    file, names = group[0], [f"_cell{at}" for at in range(group[0].width)]
    options = {"sep": file.separator, "escape": file.escape, "quote": '"' if file.escape else ""}
    frame = _load(spark, group, [*names, "_corrupt_record", *file.partitions[1:]], **options)
    cells, wanted = (sql.array([sql.expr(f"nvl(`{name}`, '')") for name in some]) for some in (names, file.columns))
    text = sql.coalesce("_corrupt_record", sql.array_join(cells, file.separator))
    title, surplus = sql.get(sql.array_remove(cells, ""), 0), sql.coalesce("_corrupt_record", *names[file.named :])
    fault = sql.when(surplus.isNotNull(), "ragged").when(title.rlike("(?i)^sub-?totals?:?$"), "subtotal")
    # Spark counts a row's cells only if every column is asked for. This filter sees to that.
    plain, not_data = sql.regexp_replace(text, _NOISE, ""), {row for one in group for row in one.not_data}
    frame = frame.where(~plain.isin(not_data) & plain.rlike(f"[^{file.separator}]"))
    frame = frame.select(wanted, text, fault, title.rlike(_TOTAL), "_metadata.file_path", sql.lit(file.encoding))
    return frame.toDF("wanted", "text", "fault", "is_total", "path", "encoding")


def _load(spark: SparkSession, group: Sequence[CsvFile], names: Sequence[str], **options: object) -> DataFrame:
    file, schema = group[0], ", ".join(f"`{name}` string" for name in names)
    if file.spans_lines or re.match("(?i)utf.?(16|32)", file.encoding):  # Spark splits lines before it decodes them.
        options |= {"multiLine": True, "lineSep": file.line_end, "unescapedQuoteHandling": "RAISE_ERROR"}
    options |= {"encoding": file.encoding, "ignoreLeadingWhiteSpace": True, "ignoreTrailingWhiteSpace": True}
    return files.load(spark, [one.path for one in group], "csv", schema, file.partitions[0], **options)


def _cells(rows: DataFrame, wanted: Wanted) -> DataFrame:
    """A record for each wanted cell under each decimal mark that it may have, with its kind."""
    cell, number, whole, has_point = sql.col("cell"), sql.col("number"), sql.col("whole"), sql.expr("mark = '.'")
    # Only the user can vouch for an older encoding, or for the sign of a lost character.
    is_garbled = sql.expr(r"if(encoding LIKE 'utf%', contains(cell, '\uFFFD'), cell RLIKE '\\P{ASCII}')")
    kind = (
        sql.when(number.isNull() & sql.lit(not wanted.encoding) & is_garbled, "garbled")
        .when(~sql.col("column").isin(wanted.numeric), "text")
        .when(number.isNull(), sql.when(cell.rlike(r"^\h*\z"), "empty").otherwise("invalid"))
        .when(whole.isNull() & ~number.rlike("[.eE]"), "huge")
        .when(whole.isNull() | number.rlike(r"\.0*[^0]"), "fraction")
        .when(~whole.between(-(2**53), 2**53), "long")
        .otherwise(sql.expr("if(contains(cell, if(mark = '.', ',', '.')), 'grouped', 'whole')"))
    )
    return (
        rows.selectExpr("*", "monotonically_increasing_id() AS row")
        .selectExpr("*", "posexplode(wanted) AS (column, cell)")
        .withColumn("mark", sql.explode(sql.lit(list(wanted.decimal or ".,"))))
        .withColumn("number", sql.when(has_point, digits(cell, ".")).otherwise(digits(cell, ",")))
        .withColumn("whole", sql.expr("try_cast(substring_index(number, '.', 1) AS long)"))
        .withColumn("kind", sql.coalesce("fault", kind))
    )


def _under_one_mark(counts: list[Row], file: CsvFile, wanted: Wanted, say: Callable[..., str]) -> list[Row]:
    """One file's counts under the decimal mark that fits more of its cells. Between commas, 1.234 has decimals."""
    unread = [one for one in counts if one.kind in ("invalid", "garbled")]
    misfits = {mark: sum(one.cells for one in unread if one.mark == mark) for mark in ".,"}
    unsure = [one for one in counts if one.kind == "grouped" and not one.mark == file.separator == ","]
    if unsure and not wanted.decimal and misfits["."] == misfits[","]:
        raise DataError(say(unsure[0], "grouped"))
    if (last := max(counts, key=lambda one: one.last)).is_total:  # Further up, that may be a name like any other.
        raise DataError(say(last, "total"))
    return [one for one in counts if one.mark == (wanted.decimal or min(misfits, key=misfits.__getitem__))]


def _check(counts: list[Row], wanted: Wanted, say: Callable[..., str]) -> None:
    for own in files.grouped(counts, lambda one: one.column):
        firsts = {one.kind: one for one in reversed(own)}
        if "invalid" in firsts and firsts.keys() <= _SKIPPABLE.keys():  # Not one cell is a number.
            is_label = wanted.columns[own[0].column] in wanted.labels
            raise DataError(say(firsts["invalid"], "classes" if is_label else "words"))
        if fatal := firsts.get("garbled") or firsts.get("huge") or ("fraction" in firsts and firsts.get("long")):
            raise DataError(say(fatal, fatal.kind))
    kinds = _SKIPPABLE.keys() - ({"empty"} if wanted.keep else set())
    if fault := next((one for one in counts if one.kind in kinds), None):
        if not wanted.skip:
            raise DataError(f"{say(fault, fault.kind)}, or pass --handle-invalid skip to leave such rows out.")
        logging.getLogger(__name__).warning("%s Such rows are skipped.", say(fault, fault.kind).partition("\n")[0])


def _place(spark: SparkSession, file: CsvFile, text: str = "") -> str:
    """The file, and the line of the row with this text, or else of its first misquoted row. Spark knows no lines."""
    head, plain = files.start(spark, file.path, SEARCH_BYTES), re.sub(_NOISE, "", text)
    rows = _split(head.decode(file.encoding, "replace"), file.separator, strict=not text and len(head) < SEARCH_BYTES)
    lines = (f", line {line}" for line, cells in rows if re.sub(_NOISE, "", file.separator.join(cells)) == plain)
    return files.shown(file.path) + next(lines, "")


def _split(text: str, separator: str, *, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not empty, each with its first line. A row that cannot be parsed ends them, with no cells."""
    lines, line = io.StringIO(text.lstrip("\ufeff").replace("\0", ""), newline=""), 1
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, [cell.strip(" \t") for cell in cells]
            line = reader.line_num + 1
    except csv.Error:
        yield line, []
