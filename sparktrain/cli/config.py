"""The TOML file of `sparktrain train`, whose keys are the flags' names."""

import re
import sys
import tempfile
from pathlib import Path
from typing import Any

from sparktrain import checks, decoding
from sparktrain.cli import job
from sparktrain.errors import SettingError
from sparktrain.storage import locate

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_SYNTAX = "Write a setting as name = value, with text in straight quotes, and a Windows path in single ones."


def read(uri: str) -> dict[str, Any]:
    """The file's values, by their names in Python. Each is checked, so that a message can name the file."""
    source = locate(uri)
    with tempfile.TemporaryDirectory(prefix="sparktrain-") as folder:
        source.fetch(path := Path(folder, "config"))
        content = decoding.decode(path.read_bytes(), source)
    try:
        values: dict[str, Any] = {}
        for key, value in _parse(str(content), content.encoding).items():
            if (name := _name(key, value)) in values:
                raise SettingError(f"{key} is set twice.")
            values[name] = value
        job.checked(values, job.key)
    except SettingError as error:
        raise SettingError(f"{source}: {error}") from None
    return values


def _parse(text: str, encoding: str) -> dict[str, Any]:
    lines = re.split(r"\r\n?|\n", text)
    for number, line in enumerate(lines, 1):
        if encoding not in decoding.UNICODE and not line.isascii() and not line.lstrip().startswith("#"):
            raise SettingError(f"line {number} is not UTF-8. Save the file as that.")  # A guess could name other data.
    try:
        return tomllib.loads("\n".join(lines))
    except tomllib.TOMLDecodeError as error:
        at = re.search(r"at line (\d+)", str(error))
        shown = lines[int(at[1]) - 1].strip()[:80] if at else ""
        ending = f": {shown!r}" if shown and "token" not in shown.lower() else "."
        raise SettingError(f"{error}{ending}\n{_SYNTAX}") from None


def _name(key: str, value: Any) -> str:
    name = key.replace("-", "_")
    if name in job.NAMES:
        if isinstance(value, str) and re.search(r"[\x00-\x1f]", value):  # As "data\train.csv" does.
            raise SettingError(f"{key} holds a control character: {value!r}.\n{_SYNTAX}")
        return job.NAMES[name]
    if name == "token":
        raise SettingError("a token does not belong in this file. Set SPARKTRAIN_TOKEN, or token_file.")
    if name.partition(".")[0] == "spark":
        raise SettingError("Spark's properties do not go here. Give them to scripts/submit, or put them in a .conf.")
    near = checks.nearest(job.key(name), list(job.NAMES))
    if isinstance(value, dict):
        raise SettingError(f"there is no section [{key}]; settings go at the top of the file.{near}")
    raise SettingError(f"there is no setting {key!r}.{near or ' See sparktrain train --help.'}")
