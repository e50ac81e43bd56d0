"""The settings of `sparktrain train`, from its flags and from its TOML file, whose keys are the flags' names."""

from __future__ import annotations

import argparse
import codecs
import contextlib
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from sparktrain import advice, checks, decoding, settings
from sparktrain.advice import Argument
from sparktrain.errors import SettingError, SparkTrainError
from sparktrain.settings import COMMAND, Option, choice, option
from sparktrain.storage import locate

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Columns = str | list[str] | dict[str, str | list[str]]
Job = dict[str, Any]  # The value of every setting, by its name in Python.

REQUIRED = ("model", "data", "output")
TORCH_SUFFIX = ".safetensors"  # Of an output. It tells the framework, which is seeded before the model is built.
_SUFFIXES = (".keras", ".weights.h5", TORCH_SUFFIX)
DECIMAL_MARKS = {"point": ".", "comma": ",", ".": ".", ",": ","}
_SYNTAX = "Write a setting as name = value, with text in straight quotes, and a Windows path in single ones."


def key(name: str) -> str:
    """A setting's name in the TOML file: `features` for `features_col`, and `workers` for `num_workers`."""
    return name.removesuffix("_col").removeprefix("num_")


def flag(name: str) -> str:
    return "--" + key(name).replace("_", "-")


def _decimal_mark(name: str, value: str) -> str:
    return value if value in DECIMAL_MARKS else checks.one_of(name, value, ["point", "comma"])


def _encoding(name: str, value: str) -> str:
    try:
        b"a".decode(codecs.lookup(value).name, "replace")
    except LookupError:
        raise checks.refuse(name, value, "an encoding, such as windows-1252") from None
    return value


class _Own:
    """The settings that only the command has."""

    model: str = option(None, None, "a compiled model: a .keras file, or FILE.py:FUNCTION", COMMAND, "M")
    data: str = option(None, None, "Parquet, ORC or CSV, as a file, a folder or a glob; or table:NAME", COMMAND, "URI")
    csv_decimal: str = option(None, _decimal_mark, "point or comma, for a CSV that does not show it", COMMAND, "MARK")
    csv_encoding: str = option(None, _encoding, "such as windows-1252, for a CSV that is not Unicode", COMMAND, "NAME")
    token_file: str = option(
        None, None, "the server's token, made if missing (default: SPARKTRAIN_TOKEN, or random)", COMMAND, "PATH"
    )
    tls: bool = option("auto", choice("auto", True, False), "encrypt; auto does so except on loopback", COMMAND)
    tls_cert: str = option(None, None, "or with this certificate, as PEM", COMMAND, "PATH")
    tls_key: str = option(None, None, "and this key", COMMAND, "PATH")


FLAGGED = settings.taken_by(COMMAND) | settings.declared(_Own)
NAMES = {key(name): name for name in FLAGGED}


def _is_text(one: Option) -> bool:
    """Whether the value is a string even if it looks like a number."""
    return not {"int", "float", "bool"} & set(one.type.split(" | "))


def add_flags(parser: argparse.ArgumentParser, names: Iterable[str] = (*REQUIRED, *FLAGGED)) -> None:
    """A flag that is absent leaves no attribute, so that the file's value can stand."""
    for name in dict.fromkeys(names):
        one = FLAGGED[name]
        takes: dict[str, Any] = {"metavar": one.metavar, "type": str if _is_text(one) else _literal}
        takes = {"action": argparse.BooleanOptionalAction} if one.type == "bool" else takes
        default = f" (default: {str(one.default).lower()})" if one.default else ""
        parser.add_argument(flag(name), dest=name, help=one.help + default, default=argparse.SUPPRESS, **takes)


def job_of(options: argparse.Namespace) -> Job:
    """The flags, over the values of the file. Raises SettingError if a value is wrong, or a required one is missing."""
    values = read_config(options.config) if options.config else {}
    flags = {name: value for name, value in vars(options).items() if name in FLAGGED}
    if flags.keys() & (either := {"validation_data", "validation_split"}):  # Either flag overrides both.
        values = {name: value for name, value in values.items() if name not in either}
    values |= flags
    if missing := [flag(name) for name in REQUIRED if name not in values]:
        raise SettingError(f"train needs {', '.join(missing)}, as flags or in the file given by --config.")
    return _checked(values, flag)


def _checked(values: Mapping[str, Any], spell: Callable[[str], str]) -> Job:
    """`spell` gives a setting's name for messages."""
    job = {name: one.default for name, one in FLAGGED.items()} | dict(values)
    for name, value in values.items():
        if name in ("features_col", "label_col"):
            job[name] = _columns(spell(name), value)
        elif _is_text(FLAGGED[name]) and not (isinstance(value, str) and value.strip()):
            raise checks.refuse(spell(name), value, "a string that is not empty")
        FLAGGED[name].checked(value, spell(name))
    if job["validation_data"] and job["validation_split"]:
        raise SettingError(f"Give {spell('validation_data')} or {spell('validation_split')}, not both.")
    if job["output"] is not None and not job["output"].partition("?")[0].endswith(_SUFFIXES):
        raise SettingError(
            f"{spell('output')} must end in .keras, or for the weights alone in .weights.h5, "
            f"or for a TorchModel in {TORCH_SUFFIX}."
        )
    return job


def read_config(uri: str) -> dict[str, Any]:
    """The file's values, by their names in Python. Each is checked, so that a message can name the file."""
    source = locate(uri)
    with tempfile.TemporaryDirectory(prefix="sparktrain-") as folder:
        source.fetch(path := Path(folder, "config"))
        content = decoding.decode(path.read_bytes(), source)
    try:
        values: dict[str, Any] = {}
        for written, value in _parse(str(content), content.encoding).items():
            if (name := _name(written, value)) in values:
                raise SettingError(f"{written} is set twice.")
            values[name] = value
        _checked(values, key)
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


def _name(written: str, value: Any) -> str:
    name = written.replace("-", "_")
    if name in NAMES:
        if isinstance(value, str) and re.search(r"[\x00-\x1f]", value):  # As "data\train.csv" does.
            raise SettingError(f"{written} holds a control character: {value!r}.\n{_SYNTAX}")
        return NAMES[name]
    if name == "token":
        raise SettingError("a token does not belong in this file. Set SPARKTRAIN_TOKEN, or token_file.")
    if name.partition(".")[0] == "spark":
        raise SettingError("Spark's properties do not go here. Give them to scripts/submit, or put them in a .conf.")
    near = checks.nearest(key(name), list(NAMES))
    if isinstance(value, dict):
        raise SettingError(f"there is no section [{written}]; settings go at the top of the file.{near}")
    raise SettingError(f"there is no setting {written!r}.{near or ' See sparktrain train --help.'}")


def tls_of(tls: bool | str, certfile: str | None, keyfile: str | None) -> bool | str | tuple[str, str]:
    """The three flags as the one argument."""
    if certfile and keyfile:
        return certfile, keyfile
    if certfile or keyfile:
        raise SettingError("--tls-cert and --tls-key go together. --tls alone makes a certificate.")
    return tls


def names_in(columns: Columns | None) -> list[str]:
    if isinstance(columns, dict):
        return [name for part in columns.values() for name in names_in(part)]
    return [columns] if isinstance(columns, str) else list(columns or ())


def in_flags(error: SparkTrainError) -> str:
    """The message of an error of the Python API, with the arguments that it recommends written as flags."""
    return advice.reworded(error, _as_flag)


def _as_flag(argument: Argument) -> str | None:
    if argument.name not in FLAGGED:
        return None
    if FLAGGED[argument.name].type == "bool":
        return f"--no-{argument.name}" if argument.value == "False" else flag(argument.name)
    value = argument.value.strip('"').lower()
    return f"{flag(argument.name)} {value}".strip()


def _columns(name: str, value: Any, *, nested: bool = False) -> Any:
    if isinstance(value, dict) and value and not nested:
        # An input may well be named "device" or "host". If it is not, the model's names will show that.
        odd = [key for key, part in value.items() if not isinstance(part, str | list) or str(part).endswith(".keras")]
        if strays := [key for key in odd if key.replace("-", "_") in NAMES]:
            raise SettingError(f"{strays[0]} is under [{name}], where it names a part of the model. Move it above.")
        return {key: _columns(f"{name}.{key}", part, nested=True) for key, part in value.items()}
    names = [part.strip() for part in value.split(",")] if isinstance(value, str) else value
    if not (isinstance(names, list) and names and all(isinstance(one, str) and one for one in names)):
        raise checks.refuse(name, value, "the name of a column, or several")
    return names[0] if len(names) == 1 else names


def _literal(text: str) -> Any:
    """The value that the same word would have in a TOML file. What it may be is checked with the file's values."""
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(text)
    return {"true": True, "false": False}.get(text.lower(), text)
