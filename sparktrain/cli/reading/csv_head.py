"""Learn how a CSV file is laid out from its first bytes, with Python's own reader.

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
from sparktrain.cli.reading import files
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
    keep: bool = False  # Whether an empty cell is a null that the model is to get.


@dataclass(frozen=True)
class Dialect:
    """Files with equal dialects can be read together."""

    encoding: str
    separator: str
    line_end: str  # Its last character.
    named: int  # Cells in the header.
    width: int  # Cells in a row. It differs if only the header, or only the rows, end in a separator.
    positions: tuple[int, ...]  # Of the wanted columns.
    # The head cannot show the rest: `csv_rows.with_quoting` sets them.
    escape: str = '"'  # Or a backslash, as Spark itself writes.
    spans_lines: bool = False  # Whether a quoted cell may hold a line break. If not, Spark can split the file.
    unpaired: bool = False  # The file has an odd number of quotes.


@dataclass(frozen=True)
class CsvFile:
    path: str
    dialect: Dialect
    line: int  # The header's.
    not_data: frozenset[str]  # The signatures of the header and of the rows above it.

    @property
    def name(self) -> str:
        return files.shown(self.path)


def examine(path: str, head: bytes, wanted: Wanted) -> CsvFile:
    """Raises DataError if the file has no header with the wanted columns."""
    name, marked = files.shown(path), json.detect_encoding(head)  # By the byte-order mark.
    encoding = wanted.encoding if wanted.encoding and marked == "utf-8" else marked.removesuffix("-sig")
    # Not csv.Sniffer, which can take a decimal comma for the separator, and cannot pass over a title.
    tables = {one: list(itertools.islice(rows(head, encoding, one), HEAD_ROWS)) for one in SEPARATORS}
    keys = set(map(_key, wanted.columns))
    candidates = [
        (len(keys & set(map(_key, cells))), -line, len(cells), separator, index)
        for separator, table in tables.items()
        for index, (line, cells) in enumerate(table)
    ]
    matches, *_, separator, index = max(candidates, default=(0, ",", 0))
    if matches < len(keys):
        nearest = tables[separator][index][1] if matches else _likely_header(tables)
        fault = _no_header(nearest, wanted) if candidates else "is empty."
        if not matches and b"\0" in head and marked not in ("utf-16", "utf-32"):  # Those have a byte-order mark.
            fault += f"\nIt holds NUL bytes, so it may be damaged, or not text. It was read as {encoding.upper()}."
        raise DataError(f"{name} {fault}")

    above, (line, header), below = tables[separator][:index], tables[separator][index], tables[separator][index + 1 :]
    positions = tuple(_position(name, header, column) for column in wanted.columns)
    line_end = "\r" if _text(head, encoding).readline().endswith("\r") else "\n"
    width = _width(header, [cells for _, cells in below])
    numeric = [at for column, at in zip(wanted.columns, positions, strict=True) if column not in wanted.text]
    for number, cells in above:
        if numeric and len(cells) == width and all(_NUMBER.fullmatch(cells[at]) for at in numeric):
            raise DataError(
                f"{name}, line {number}, looks like data, but the header is on line {line}.\n"
                "Move the header to the top, or remove what is above it."
            )
    not_data = frozenset(signature(cells, width) for _, cells in [*above, (line, header)])
    return CsvFile(path, Dialect(encoding, separator, line_end, len(header), width, positions), line, not_data)


def rows(head: bytes, encoding: str, separator: str, *, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not empty, each with its first line. If `strict`, a misquoted row ends them, with no cells."""
    reader, line = csv.reader(_text(head, encoding), delimiter=separator, skipinitialspace=True, strict=strict), 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error:  # Otherwise a cell is longer than Python allows. Spark has no such limit.
        if strict:
            yield line, []


def signature(cells: Sequence[str], width: int) -> str:
    """What tells a row from others, for Spark to drop it by: it cannot skip lines by their number."""
    return re.sub(NOISE, "", "~".join(cells[:width])).rstrip("~")


def _text(head: bytes, encoding: str) -> io.StringIO:
    return io.StringIO(head.decode(encoding, "replace").lstrip("\ufeff").replace("\0", ""), newline="")


def _key(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _position(name: str, header: list[str], column: str) -> int:
    exact = [at for at, cell in enumerate(header) if cell.strip() == column]
    found = exact or [at for at, cell in enumerate(header) if _key(cell) == _key(column)]
    if len(found) > 1:
        raise DataError(f"{name} has {len(found)} columns named {column!r}. Rename all but one.")
    return found[0]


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


def _no_header(cells: list[str], wanted: Wanted) -> str:
    cells = [cell.strip() for cell in cells if cell.strip()]
    keys = set(map(_key, cells))
    missing = next(column for column in wanted.columns if _key(column) not in keys)
    listed = ", ".join(repr(cell[:40]) for cell in cells[:20]) + ", ..." * (len(cells) > 20)
    if "\ufffd" in listed and not missing.isascii():
        remedy = "The file is not UTF-8. Save it as that, or name its encoding, as in --csv-encoding windows-1252."
    elif len(cells) == 1:
        remedy = "Columns must be separated by commas, semicolons, tabs or |. In a folder, choose files with a pattern."
    elif not keys & set(map(_key, wanted.columns)) and any(map(_NUMBER.fullmatch, cells)):
        return f"has no header: it starts with {listed}.\nAdd a first row that names the columns."
    else:
        remedy = checks.nearest(missing, [cell for cell in cells if cell not in wanted.columns]).strip()
    return f"has no column {missing!r}; it has {listed}.\n{remedy}".strip()
