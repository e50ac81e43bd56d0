"""Learn how a CSV file is laid out from its first bytes. No Spark.

The header is the first row that names every wanted column. That one rule finds the separator, too, and passes
over a title or a `sep=` line.
"""

from __future__ import annotations

import csv
import io
import itertools
import json
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from sparktrain import checks
from sparktrain.errors import DataError

SEPARATORS = ",;\t|"
HEAD_ROWS = 100
# What two parsers may keep or drop of the same row. Both Python and Java read this pattern.
NOISE = '[\\x00-\\x20"\\\\\ufeff]'
_NUMBER = re.compile(r"\s*[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?\s*")


@dataclass(frozen=True, kw_only=True)
class Wanted:
    """The columns to take from a CSV, and what the file itself cannot say about them."""

    columns: Sequence[str]
    text: Collection[str] = ()  # The others are numbers.
    labels: Collection[str] = ()  # For the advice in errors.
    decimal: str | None = None  # "." or ",". None is what each file shows.
    encoding: str | None = None  # For a file with no byte-order mark. None is UTF-8.
    skip: bool = False  # Whether an invalid row becomes nulls, rather than an error.


@dataclass(frozen=True)
class Layout:
    """Files with equal layouts can be read together."""

    encoding: str
    separator: str
    line_end: str  # Its last character.
    named: int  # Cells in the header.
    width: int  # Cells in a row. It differs if only the header, or only the rows, end in a separator.
    places: tuple[int, ...]  # Of the wanted columns.


@dataclass(frozen=True)
class Head:
    layout: Layout
    line: int  # The header's.
    not_data: frozenset[str]  # The signatures of the header and of the rows above it.


def examine(name: str, head: bytes, wanted: Wanted) -> Head:
    """Raises DataError if the file has no header with the wanted columns."""
    marked = json.detect_encoding(head)  # By the byte-order mark.
    encoding = wanted.encoding if wanted.encoding and marked == "utf-8" else marked.removesuffix("-sig")
    tables = {one: list(itertools.islice(rows(head, encoding, one), HEAD_ROWS)) for one in SEPARATORS}
    keys = set(map(_key, wanted.columns))
    found = max(
        (
            (len(keys & set(map(_key, cells))), -line, len(cells), separator, index)
            for separator, table in tables.items()
            for index, (line, cells) in enumerate(table)
        ),
        default=None,
    )
    if found is None:
        raise DataError(f"{name} is empty.")
    matches, *_, separator, index = found
    if matches < len(keys):
        raise _no_header(name, tables[separator][index][1] if matches else _likely_header(tables), wanted)

    above, (line, header), below = tables[separator][:index], tables[separator][index], tables[separator][index + 1 :]
    places = tuple(_place(name, header, column) for column in wanted.columns)
    line_end = "\r" if _text(head, encoding).readline().endswith("\r") else "\n"
    layout = Layout(encoding, separator, line_end, len(header), _width(header, [cells for _, cells in below]), places)
    numeric = [place for column, place in zip(wanted.columns, places, strict=True) if column not in wanted.text]
    for number, cells in above:
        if numeric and len(cells) == layout.width and all(_NUMBER.fullmatch(cells[place]) for place in numeric):
            raise DataError(
                f"{name}, line {number}, looks like data, but the header is on line {line}.\n"
                "Move the header to the top, or remove what is above it."
            )
    return Head(layout, line, frozenset(signature(cells, layout) for _, cells in [*above, (line, header)]))


def rows(head: bytes, encoding: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not empty, each with the line that it starts on."""
    reader, line = csv.reader(_text(head, encoding), delimiter=separator, skipinitialspace=True), 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error:  # A cell longer than Python allows. Spark has no such limit.
        return


def misquoted_line(head: bytes, layout: Layout) -> int | None:
    """Where the first row starts that has a quote which does not end with its cell."""
    text, line = _text(head, layout.encoding), 1
    reader = csv.reader(text, delimiter=layout.separator, skipinitialspace=True, strict=True)
    try:
        for _ in reader:
            line = reader.line_num + 1
    except csv.Error:
        return line
    return None


def signature(cells: Sequence[str], layout: Layout) -> str:
    """What tells a row from others, for Spark to drop it by: it cannot skip lines by their number."""
    return re.sub(NOISE, "", "~".join(cells[: layout.width])).rstrip("~")


def _text(head: bytes, encoding: str) -> io.StringIO:
    return io.StringIO(head.decode(encoding, "replace").lstrip("\ufeff").replace("\0", ""), newline="")


def _key(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _place(name: str, header: list[str], column: str) -> int:
    exact = [place for place, cell in enumerate(header) if cell.strip() == column]
    places = exact or [place for place, cell in enumerate(header) if _key(cell) == _key(column)]
    if len(places) > 1:
        raise DataError(f"{name} has {len(places)} columns named {column!r}. Rename all but one.")
    return places[0]


def _width(header: list[str], below: list[list[str]]) -> int:
    # The last row may have been cut short with the head.
    sample = below[:-1] or below
    if len(widths := set(map(len, sample))) == 1:
        (width,) = widths
        surplus = header[width:] + [cell for cells in sample for cell in cells[len(header) :]]
        if not any(map(str.strip, surplus)):
            return width
    return len(header)


def _likely_header(tables: dict[str, list[tuple[int, list[str]]]]) -> list[str]:
    """The first of the fullest rows, under the separator that splits the most rows."""
    table = max(tables.values(), key=lambda table: (sum(len(cells) > 1 for _, cells in table), table is tables[";"]))
    return max((cells for _, cells in table), key=lambda cells: sum(map(bool, cells)), default=[])


def _no_header(name: str, cells: list[str], wanted: Wanted) -> DataError:
    cells = [cell.strip() for cell in cells if cell.strip()]
    keys = set(map(_key, cells))
    missing = next(column for column in wanted.columns if _key(column) not in keys)
    listed = ", ".join(repr(cell[:40]) for cell in cells[:20]) + ", ..." * (len(cells) > 20)
    if "\ufffd" in listed and not missing.isascii():
        remedy = "The file is not UTF-8. Save it as that, or name its encoding, as in --csv-encoding windows-1252."
    elif len(cells) == 1:
        remedy = "Columns must be separated by commas, semicolons, tabs or |. In a folder, choose files with a pattern."
    elif not keys & set(map(_key, wanted.columns)) and any(map(_NUMBER.fullmatch, cells)):
        return DataError(f"{name} has no header: it starts with {listed}.\nAdd a first row that names the columns.")
    else:
        remedy = checks.nearest(missing, [cell for cell in cells if cell not in wanted.columns]).strip()
    return DataError(f"{name} has no column {missing!r}; it has {listed}.\n{remedy}".strip())
