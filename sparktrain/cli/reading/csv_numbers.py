"""How a number is spelled in a CSV: Spark sorts every cell into a kind, and the driver weighs the kinds."""

from __future__ import annotations

from collections.abc import Collection

from pyspark.sql import Column
from pyspark.sql import functions as sql

MARKS = {".": "point", ",": "comma"}
OTHER = {".": ",", ",": "."}

# The kinds of cell. The last three are followed by the decimal mark that they imply.
EMPTY, INVALID, PLAIN = "empty", "invalid", "plain"  # PLAIN has no mark: 12, 1 200, 1e5, true.
AMBIGUOUS = "ambiguous"  # 1.234, whose mark may as well separate thousands.
DECIMAL = "decimal"  # 1.5
GROUPED = "grouped"  # 1,234.5 or 1,234,567

# The sizes of a number.
FRACTION, SMALL = "fraction", "small"
LONG = "long"  # Whole, and more than a double holds exactly.
HUGE = "huge"  # Whole, and more than 64 bits hold.

_GAPS = " \u00a0\u2009\u202f'\u2019"  # These separate thousands, and never anything else.
_LEAD = "[1-9][0-9]{0,2}"
_WHOLE = f"(?:[0-9]+|{_LEAD}(?:[{_GAPS}][0-9]{{3}})+)"
_POWER = "(?:[eE][-+]?[0-9]+)?"
_PATTERNS = {PLAIN: f"{_WHOLE}{_POWER}|(?i:true|false)"}
for _mark, _other in OTHER.items():
    _PATTERNS[AMBIGUOUS + _mark] = f"{_LEAD}[{_mark}][0-9]{{3}}"
    _PATTERNS[DECIMAL + _mark] = f"(?:{_WHOLE}[{_mark}][0-9]*|[{_mark}][0-9]+){_POWER}"
for _mark, _other in OTHER.items():  # After both ambiguous kinds, which these patterns match too.
    _PATTERNS[GROUPED + _mark] = f"{_LEAD}(?:[{_other}][0-9]{{3}})+(?:[{_mark}][0-9]*)?"


def kind(cell: Column) -> Column:
    result = sql.when(cell.isNull(), EMPTY)
    for name, pattern in _PATTERNS.items():
        result = result.when(cell.rlike(_whole_cell(pattern)), name)
    return result.when(cell.rlike(r"^\h*\z"), EMPTY).otherwise(INVALID)


def size(cell: Column, kind: Column) -> Column:
    """For a cell that is a number, and not an ambiguous one."""
    digits = sql.when(kind.endswith(","), _bare(cell, ",")).otherwise(_bare(cell, "."))
    value = _long(digits)
    return (
        sql.when((kind == PLAIN) & (sql.length(cell) < 16) & ~cell.rlike("[0-9][eE]"), SMALL)
        .when(kind.startswith(DECIMAL) & ~cell.rlike(r"[.,]0*\h*\z"), FRACTION)
        .when(value.between(-(2**53), 2**53), SMALL)
        .when(value.isNotNull(), LONG)
        .when(digits.rlike(r"^[-+]?[0-9]+\z"), HUGE)
        .otherwise(FRACTION)
    )


def value(cell: Column, mark: str, *, whole: bool) -> Column:
    """A long or a double. Null if the cell is not a number with this decimal mark."""
    spellings = "|".join(_PATTERNS[name] for name in (PLAIN, DECIMAL + mark, GROUPED + mark))
    digits = _bare(cell, mark)
    # Spark's own cast would also take 1d, 0x1p3 and NaN.
    number = _long(digits) if whole else digits.cast("double")
    truth = sql.when(cell.rlike("(?i)true"), 1).otherwise(0)
    spelled = sql.when(cell.rlike("[uUsS]"), truth).otherwise(number)
    # The usual spelling is cast as it is, which is several times as fast.
    if whole:
        usual = sql.when(cell.rlike(r"^-?[0-9]{1,18}\z"), cell.cast("long"))
    else:
        pointed = cell if mark == "." else sql.replace(cell, sql.lit(mark), sql.lit("."))
        usual = sql.when(cell.rlike(rf"^-?[0-9]+(?:[{mark}][0-9]+)?\z"), pointed.cast("double"))
    return usual.when(cell.rlike(_whole_cell(spellings)), spelled)


def marks_shown(kinds: Collection[str]) -> list[str]:
    """The decimal marks that these kinds of cell prove."""
    return [mark for mark in MARKS if DECIMAL + mark in kinds or GROUPED + mark in kinds]


def _whole_cell(pattern: str) -> str:
    return rf"^\h*(?:[-+\u2212](?=[0-9.,]))?(?:{pattern})\h*\z"


def _bare(cell: Column, mark: str) -> Column:
    # translate() drops the characters that have no partner.
    return sql.trim(sql.translate(cell, f"{mark}\u2212{OTHER[mark]}\t{_GAPS}", ".-"))


def _long(digits: Column) -> Column:
    """Never by way of a double. Null for a fraction, and for what overflows."""
    whole = sql.regexp_extract(digits, r"^([-+]?0*[0-9]{1,19})(?:\.0*)?\z", 1)
    exact = sql.when(digits.rlike(r"^[-+]?\.0+\z"), "0").when(whole != "", whole).cast("decimal(19,0)")
    return sql.when(exact.between(-(2**63), 2**63 - 1), exact.cast("long"))
