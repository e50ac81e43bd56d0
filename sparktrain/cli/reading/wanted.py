"""Which columns the command wants of data files, and how they are found among a file's own."""

import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from sparktrain import checks
from sparktrain.cli.reading import files
from sparktrain.errors import DataError

NO_TABLE = "is no table with a wanted column"  # The `fault` of a file that may lie among the data by chance.


@dataclass(frozen=True, kw_only=True)
class Wanted:
    """The columns to read, and what the files themselves cannot say about them."""

    columns: Sequence[str]
    text: Collection[str] = ()  # The others are numbers.
    labels: Collection[str] = ()  # For the advice in errors.
    decimal: str | None = None  # "." or ",". None is what each CSV file shows.
    encoding: str | None = None  # For a CSV file with no byte-order mark.
    skip: bool = False  # Whether an invalid row becomes nulls, rather than an error.
    keep: bool = False  # Whether a missing number is a null that the model is to get.

    @property
    def numeric(self) -> list[int]:
        """The positions of the columns that are not text."""
        return [at for at, name in enumerate(self.columns) if name not in self.text]

    def count_in(self, names: Sequence[str]) -> int:
        return len(set(map(_key, self.columns)) & set(map(_key, names)))

    def missing(self, column: str, names: Sequence[str], path: str, remedy: str) -> DataError:
        listed = ", ".join(repr(name[:40]) for name in names[:20]) + ", ..." * (len(names) > 20)
        near = checks.nearest(column, [name for name in names if name not in self.columns])
        message = f"{files.shown(path)} has no column {column!r}; it has {listed or 'none'}.{near}\n{remedy}"
        return DataError(message, fault=None if self.count_in(names) else NO_TABLE)


def match(column: str, names: Sequence[str], path: str) -> str | None:
    """The file's own name for a column. Letter case and padding count only where they tell two names apart."""
    found = [name for name in names if name.strip() == column] or [name for name in names if _key(name) == _key(column)]
    if len(found) > 1:
        raise DataError(f"{files.shown(path)} has {len(found)} columns named {column!r}. Rename all but one.")
    return found[0] if found else None


def _key(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())
