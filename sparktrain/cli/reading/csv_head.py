"""The layout of a CSV file, from its first bytes.

The header is the first row that names every wanted column. That one rule finds the separator, too, and passes
over a title or a `sep=` line. csv.Sniffer cannot pass over a title, and can take a decimal comma for the separator.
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

HEAD_ROWS = 100
NOISE = '[\\x00-\\x20"\\\\\ufeff]'  # What Python's parser and Spark's may keep or drop of the same row.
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
class Layout:
    """How a file is written. Spark reads the files of one layout together."""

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
    layout: Layout
    not_data: frozenset[str]  # The signatures of the header and of the rows above it.


def examine(path: str, head: bytes, wanted: Wanted) -> CsvFile:
    """Find a file's header and layout. Raises DataError if no row names the wanted columns."""
    name, marked = files.shown(path), json.detect_encoding(head)  # By the byte-order mark.
    encoding = wanted.encoding if wanted.encoding and marked == "utf-8" else marked.removesuffix("-sig")
    text, keys = head.decode(encoding, "replace"), set(map(_key, wanted.columns))
    tables = {separator: list(itertools.islice(rows(text, separator), HEAD_ROWS)) for separator in "|\t;,"}
    candidates = [
        (len(keys & set(map(_key, cells))), len(cells) > 1, -line, len(cells), separator, index)
        for separator, table in tables.items()
        for index, (line, cells) in enumerate(table)
    ]
    matches, *_, separator, index = max(candidates, default=(0, ",", 0))
    if not matches and b"\0" in head and marked not in ("utf-16", "utf-32"):  # Those have a byte-order mark.
        raise DataError(f"{name} has no header. It holds NUL bytes, and is damaged or is not {encoding.upper()} text.")
    if not candidates:
        raise DataError(f"{name} is empty.")
    above, (line, header), below = tables[separator][:index], tables[separator][index], tables[separator][index + 1 :]
    positions = tuple(_position(name, header, column, wanted) for column in wanted.columns)
    width = _width(header, [cells for _, cells in below])
    numeric = [at for column, at in zip(wanted.columns, positions, strict=True) if column not in wanted.text]
    for number, cells in above:
        if numeric and len(cells) == width and all(_NUMBER.fullmatch(cells[at]) for at in numeric):
            raise DataError(f"{name}, line {number}, looks like data, but the header is on line {line}. Move it up.")
    line_end = "\r" if re.match("[^\r\n]*\r(?!\n)", text) else "\n"
    not_data = frozenset(signature(cells[:width]) for _, cells in [*above, (line, header)])
    return CsvFile(path, Layout(encoding, separator, line_end, len(header), width, positions), not_data)


def rows(text: str, separator: str, *, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not empty, each with its first line. If `strict`, a misquoted row ends them, with no cells."""
    lines, line = io.StringIO(text.lstrip("\ufeff").replace("\0", ""), newline=""), 1
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error:  # Otherwise a cell is longer than Python allows. Spark has no such limit.
        if strict:
            yield line, []


def signature(cells: Sequence[str]) -> str:
    """The text that tells a row from others. Spark knows no line numbers, so rows are dropped and found by this."""
    return re.sub(NOISE, "", "~".join(cells)).rstrip("~")


def _key(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _position(name: str, header: list[str], column: str, wanted: Wanted) -> int:
    exact = [at for at, cell in enumerate(header) if cell.strip() == column]
    found = exact or [at for at, cell in enumerate(header) if _key(cell) == _key(column)]
    if len(found) == 1:
        return found[0]
    if found:
        raise DataError(f"{name} has {len(found)} columns named {column!r}. Rename all but one.")
    listed = ", ".join(repr(cell[:40]) for cell in header[:20]) + ", ..." * (len(header) > 20)
    if "\ufffd" in listed and not column.isascii():
        remedy = "The file is not UTF-8. Save it as that, or name its encoding, as in --csv-encoding windows-1252."
    elif len(header) == 1:
        remedy = "Columns must be separated by commas, semicolons, tabs or |. In a folder, choose files with a pattern."
    elif any(map(_NUMBER.fullmatch, header)):
        remedy = "If the file has no header, add a first row that names the columns."
    else:
        remedy = checks.nearest(column, [cell for cell in header if cell not in wanted.columns]).strip()
    raise DataError(f"{name} has no column {column!r}; it has {listed}.\n{remedy}".strip())


def _width(header: list[str], below: list[list[str]]) -> int:
    sample = below[:-1] or below  # The last row may have been cut short with the head.
    widths = set(map(len, sample))
    surplus = [cell for cells in [header, *sample] for cell in cells[min([len(header), *widths]) :] if cell.strip()]
    return widths.pop() if len(widths) == 1 and not surplus else len(header)
