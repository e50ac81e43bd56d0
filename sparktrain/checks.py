"""Checks of single arguments, each raising a SettingError that says what would be right."""

import difflib
import math
import numbers
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sparktrain.errors import SettingError


class UnknownArgumentError(SettingError, TypeError):
    """An argument that the function does not take. It is also the TypeError that Python would raise."""


def refuse(name: str, value: Any, wanted: str, hint: str = "") -> SettingError:
    return SettingError(name, f" must be {wanted}, not {repr(value)[:80]}.{hint}")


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
    raise refuse(name, value, " or ".join(map(repr, choices)), nearest(value, choices))


def size(name: str, value: Any) -> int:
    """A number of bytes."""
    if isinstance(value, str) and (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt])(?:i?b)?", value.lower())):
        value = int(float(match[1]) * 2 ** {"k": 10, "m": 20, "g": 30, "t": 40}[match[2]])
    if not isinstance(value, numbers.Integral):
        raise refuse(name, value, 'a size such as "512m" or "2g"')
    if int(value) < 1 << 20:
        raise SettingError(name, f', in bytes, must be {1 << 20} or more, not {value}. Give a size such as "512m".')
    return int(value)


def host(name: str, value: Any) -> str:
    if isinstance(value, str) and re.fullmatch(r"[\w.-]+|\[?[\da-fA-F.]*(:[\da-fA-F.]*){2,}(%\w+)?\]?", value):
        return value.strip("[]")
    raise refuse(name, value, "a host name or an IP address, with no scheme or port")


def ports(name: str, value: Any) -> range:
    if isinstance(value, str) and (match := re.fullmatch(r"(\d+)(?:-(\d+))?", value)):
        value = (int(match[1]), int(match[2] or match[1]))
    if not isinstance(value, range):
        first, last = value if isinstance(value, tuple | list) and len(value) == 2 else (value, value)
        value = range(whole(name, first, 0, 65535), whole(name, last, 0, 65535) + 1)
    if not value or min(value[0], value[-1]) < 0 or max(value[0], value[-1]) > 65535:
        raise refuse(name, value, "a range of at least one port from 0 to 65535")
    return value


def token(_name: str, value: Any) -> str:
    if not (isinstance(value, str) and re.fullmatch(r"[!-~]{1,1024}", value)):  # The message must not show it.
        raise SettingError("The token must be 1 to 1024 printable ASCII characters, with no spaces.")
    return value


def tls(name: str, value: Any) -> bool | str | tuple[Path, Path]:
    """The files are not read."""
    if isinstance(value, bool) or (isinstance(value, str) and value == "auto"):
        return value
    is_pair = isinstance(value, list | tuple) and len(value) == 2
    if not (is_pair and all(isinstance(one, str | os.PathLike) and str(one) for one in value)):
        raise refuse(name, value, "'auto', True, False, or the paths (certfile, keyfile)")
    return Path(value[0]).expanduser(), Path(value[1]).expanduser()


def nearest(value: Any, choices: Sequence[Any]) -> str:
    """A sentence that offers the choice closest to a mistyped word, or nothing."""
    words = {choice.lower(): choice for choice in choices if isinstance(choice, str)}
    close = difflib.get_close_matches(str(value).lower(), words, n=1, cutoff=0.5)
    return f" Did you mean {words[close[0]]!r}?" if close else ""


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
