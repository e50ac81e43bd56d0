"""Checks of single arguments, each raising a SettingError that says what would be right."""

from __future__ import annotations

import difflib
import math
import numbers
from collections.abc import Sequence
from typing import Any

from sparktrain.errors import SettingError


def refuse(name: str, value: Any, wanted: str) -> SettingError:
    return SettingError(f"{name} must be {wanted}, not {repr(value)[:80]}.")


def whole(name: str, value: Any, least: int, most: int | None = None) -> int:
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_whole or value < least or (most is not None and value > most):
        span = f"of {least} or more" if most is None else f"from {least} to {most}"
        raise refuse(name, value, f"a whole number {span}")
    return int(value)


def as_int(value: Any) -> Any:
    """10 for 10.0, and any other value as it is. Spark ML's labels are doubles, and tuning libraries pass floats."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def positive(name: str, value: Any) -> float:
    if not _is_number(value) or not 0 < value < math.inf:
        raise refuse(name, value, "a number above 0")
    return float(value)


def fraction(name: str, value: Any) -> float:
    if not _is_number(value) or not 0 <= value < 1:
        raise refuse(name, value, "a number from 0 up to, but not including, 1")
    return float(value)


def one_of(name: str, value: Any, choices: Sequence[Any]) -> Any:
    # The types are compared too, because 1 == True.
    if any(type(value) is type(choice) and value == choice for choice in choices):
        return value
    error = refuse(name, value, " or ".join(map(repr, choices)))
    raise SettingError(f"{error}{nearest(value, choices)}")


def nearest(value: Any, choices: Sequence[Any]) -> str:
    """A sentence that offers the choice closest to a mistyped word, or nothing."""
    words = {choice.lower(): choice for choice in choices if isinstance(choice, str)}
    close = difflib.get_close_matches(str(value).lower(), words, n=1, cutoff=0.5)
    return f" Did you mean {words[close[0]]!r}?" if close else ""


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
