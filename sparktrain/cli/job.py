"""The settings of `sparktrain train`: one table serves the flags and the TOML file. Nothing heavy is imported."""

from __future__ import annotations

import argparse
import codecs
import contextlib
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from sparktrain import advice, checks, settings
from sparktrain.errors import SettingError

Columns = str | list[str] | dict[str, str | list[str]]

REQUIRED = ("model", "data", "output")
DECIMAL_MARKS = {"point": ".", "comma": ",", ".": ".", ",": ","}
# Python's names for the settings that are shorter here.
PYTHON_NAMES = {
    "features_col": "features",
    "label_col": "label",
    "sample_weight_col": "sample_weight",
    "num_workers": "workers",
}


def _setting(default: Any, metavar: str, help: str, *, text: bool = True) -> Any:
    """`text` is whether the value is always a string, even if it looks like a number."""
    return dataclasses.field(default=default, metadata={"metavar": metavar, "help": help, "text": text})


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainOptions:
    model: str = _setting(None, "M", "a compiled model: a .keras file, or FILE.py:FUNCTION that returns one")
    data: str = _setting(None, "URI", "Parquet, ORC or CSV, as a file, a folder or a glob; or table:NAME")
    features: Columns = _setting("features", "A,B", "the columns that make the model's input")  # noqa: RUF009
    label: Columns = _setting("label", "Y", "the column, or columns, to predict")  # noqa: RUF009
    output: str = _setting(None, "URI", "where to write the trained .keras file")
    epochs: int = _setting(1, "N", "passes over all rows", text=False)
    batch_size: int = _setting(32, "N", "rows in a step of one worker", text=False)
    steps_per_epoch: int | None = _setting(None, "N", "or end an epoch after N steps of all workers", text=False)
    sample_weight: str | None = _setting(None, "W", "the column with each row's weight in the loss")
    validation_data: str | None = _setting(None, "URI", "rows to validate on after each epoch, given as for --data")
    validation_split: float = _setting(0.0, "F", "or the share of --data to hold out for that", text=False)
    validation_freq: int = _setting(1, "N", "validate only after every Nth epoch", text=False)
    validation_batch_size: int | None = _setting(None, "N", "rows in a step of that (default: batch size)", text=False)
    handle_invalid: str = _setting("error", "HOW", "error, skip or keep, for rows with missing or invalid values")
    csv_decimal: str | None = _setting(None, "MARK", "point or comma, for a CSV that does not show which")
    csv_encoding: str | None = _setting(None, "NAME", "such as windows-1252, for a CSV that is not Unicode")
    checkpoint_dir: str | None = _setting(None, "URI", "write checkpoints here")
    resume: bool = _setting(True, "", "go on from the newest checkpoint", text=False)
    workers: int | None = _setting(None, "N", "how many train at once (default: the slots it can use)", text=False)
    optimizer: str = _setting("adam", "NAME", f"the server's: {', '.join(settings.OPTIMIZERS)}")
    mode: str = _setting("asynchronous", "MODE", "asynchronous or synchronous")
    frequency: str | int = _setting("auto", "WHEN", "to push: auto, epoch, batch, or every N batches", text=False)
    scale_learning_rate: bool | str = _setting("auto", "HOW", "auto, true or false", text=False)
    schedule_steps: str = _setting("auto", "WHOSE", "auto, run or worker: whose steps a learning-rate schedule counts")
    compression: str = _setting("auto", "HOW", "auto, int8 or none: how pushes and pulls travel")
    device: str = _setting("auto", "KIND", "auto, gpu or cpu")
    memory_budget: str = _setting("2g", "SIZE", "for the rows of each worker")
    table_memory: str = _setting("4g", "SIZE", "for the model's ServerEmbedding tables, on the server")
    seed: int | None = _setting(None, "N", "fixes the initial weights, shuffles and dropout", text=False)
    host: str | None = _setting(None, "HOST", "the server's address, for workers (default: Spark's driver host)")
    bind_host: str | None = _setting(None, "HOST", "the address that it listens on")
    port: str | int | None = _setting(None, "PORT", "its port, or a range such as 8000-8010", text=False)
    token_file: str | None = _setting(None, "PATH", "its token, made if missing (default: SPARKTRAIN_TOKEN, or random)")
    tls: bool = _setting(False, "", "encrypt its traffic, with a certificate that is made for the run", text=False)
    tls_cert: str | None = _setting(None, "PATH", "or with this certificate, as PEM")
    tls_key: str | None = _setting(None, "PATH", "and this key")

    @property
    def training(self) -> dict[str, Any]:
        """The arguments that `SparkModel` and `settings.training` both take."""
        names = ("optimizer", "mode", "frequency", "scale_learning_rate", "schedule_steps", "device", "seed")
        compression = checks.one_of("compression", self.compression, ["auto", "int8", "none"])
        found = {name: getattr(self, name) for name in (*names, "memory_budget", "table_memory")}
        return found | {"compression": None if compression == "none" else compression}


FIELDS = {field.name: field for field in dataclasses.fields(TrainOptions)}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_flags(parser: argparse.ArgumentParser) -> None:
    """A flag that is absent leaves no attribute, so that the file's value can stand."""
    for name, field in FIELDS.items():
        about = field.metadata
        takes = {"metavar": about["metavar"], "type": str if about["text"] else _literal}
        options = {"action": argparse.BooleanOptionalAction} if isinstance(field.default, bool) else takes
        default = f" (default: {str(field.default).lower()})" if field.default else ""
        parser.add_argument(flag(name), help=about["help"] + default, default=argparse.SUPPRESS, **options)


def from_values(values: Mapping[str, Any]) -> TrainOptions:
    """Raises SettingError if one is wrong, or one that is required is missing."""
    if missing := [flag(name) for name in REQUIRED if name not in values]:
        raise SettingError(f"train needs {', '.join(missing)}, as flags or in the file given by --config.")
    return checked(values)


def checked(values: Mapping[str, Any]) -> TrainOptions:
    columns = {name: _columns(name, values[name]) for name in ("features", "label") if name in values}
    for name, value in values.items():
        if FIELDS[name].metadata["text"] and name not in columns and not (isinstance(value, str) and value.strip()):
            raise checks.refuse(name, value, "a string that is not empty")
    job = TrainOptions(**{**values, **columns})

    settings.training(**job.training)
    settings.listen(host=job.host, bind_host=job.bind_host, port=job.port)
    checks.one_of("tls", job.tls, [True, False])
    checks.whole("epochs", job.epochs, 1)
    checks.whole("batch_size", job.batch_size, 1)
    checks.whole("validation_freq", job.validation_freq, 1)
    settings.optional_count("steps_per_epoch", job.steps_per_epoch)
    settings.optional_count("validation_batch_size", job.validation_batch_size)
    checks.fraction("validation_split", job.validation_split)
    checks.one_of("handle_invalid", job.handle_invalid, settings.HANDLE_INVALID)
    checks.one_of("resume", job.resume, [True, False])
    if job.workers is not None:
        checks.whole("workers", job.workers, 1)
    if job.csv_decimal is not None and job.csv_decimal not in DECIMAL_MARKS:
        checks.one_of("csv_decimal", job.csv_decimal, ["point", "comma"])
    if job.csv_encoding is not None:
        try:
            b"a".decode(codecs.lookup(job.csv_encoding).name, "replace")
        except LookupError:
            raise checks.refuse("csv_encoding", job.csv_encoding, "an encoding, such as windows-1252") from None
    if job.validation_data and job.validation_split:
        raise SettingError("Give validation_data or validation_split, not both.")
    if job.output is not None and not job.output.partition("?")[0].endswith(".keras"):
        raise SettingError("output must end in .keras, or Keras will not open it.")
    return job


def tls_of(tls: bool, certfile: str | None, keyfile: str | None) -> bool | tuple[str, str]:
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


def in_flags(message: str, verbatim: Iterable[str] = ()) -> str:
    """A message of the Python API, with the arguments that it recommends written as flags."""
    return advice.reworded(message, _as_flag, verbatim)


def _as_flag(argument: str, value: str | None) -> str | None:
    name = PYTHON_NAMES.get(argument, argument)
    if name not in FIELDS or not (value or "_" in argument):
        return None  # By itself, a word such as "model" is just a word.
    if name in ("resume", "tls"):
        return f"--no-{name}" if value == "False" else flag(name)
    value = value.lower() if value in ("True", "False") else (value or "").strip('"')
    return f"{flag(name)} {value}".strip()


def _columns(name: str, value: Any, *, nested: bool = False) -> Any:
    if isinstance(value, dict) and value and not nested:
        # An input may well be named "device" or "host". If it is not, the model's names will show that.
        odd = [key for key, part in value.items() if not isinstance(part, str | list) or str(part).endswith(".keras")]
        if strays := [key for key in odd if key.replace("-", "_") in FIELDS]:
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
