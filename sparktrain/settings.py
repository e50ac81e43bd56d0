"""Every option, declared once in `_Options`, and the frozen settings of a run that are made of them.

The arguments of `SparkModel` and `Node`, the flags of `sparktrain train` and the Params of the Spark ML stages are
all derived from `OPTIONS`.
"""

from __future__ import annotations

import enum
import functools
import inspect
import os
import sys
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

from sparktrain import certificates, checks, optimizers
from sparktrain.advice import Argument, marked
from sparktrain.certificates import Credentials
from sparktrain.errors import SettingError
from sparktrain.optimizers import Optimizer

F = TypeVar("F", bound=Callable[..., Any])
Check = Callable[[str, Any], Any]  # From an option's name and a value to the value to use, which must pass it again.
Uri = str | os.PathLike[str]
ColumnNames = str | Sequence[str] | Mapping[str, str | Sequence[str]]
# The columns behind each tensor, by its kind and, where there are several of a kind, by the model's name for it.
Columns = Mapping[tuple[str, str | int | None], Sequence[str]]

MOST_SERVERS = 256
_KINDS = [kind for name, kind in vars(optimizers).items() if name in optimizers.__all__]
# The server's optimizers that can be asked for by name.
OPTIMIZERS = {kind.__name__.lower(): kind for kind in _KINDS if not issubclass(kind, optimizers.GradientOptimizer)}


class Taker(enum.Flag):
    """What takes an option."""

    MODEL = enum.auto()  # SparkModel(...)
    FIT = enum.auto()  # SparkModel.fit
    NODE = enum.auto()  # Node(...)
    SERVE = enum.auto()  # Node.serve
    COMMAND = enum.auto()  # sparktrain train, as a flag and a key of its file
    STAGE = enum.auto()  # The Spark ML stages, as a Param


MODEL, FIT, NODE, SERVE, COMMAND, STAGE = Taker
_ON_SPARK = MODEL | COMMAND | STAGE
_EVERY_RUN = MODEL | NODE | COMMAND | STAGE
_EVERY_FIT = FIT | NODE | COMMAND | STAGE


@dataclass(frozen=True)
class Option:
    default: Any
    check: Check | None  # None if the value is checked where it is used.
    help: str
    takers: Taker
    metavar: str  # The word for a flag's value.
    name: str = ""  # This and `type` are filled in by `declared`.
    type: str = "Any"

    def checked(self, value: Any, name: str = "") -> Any:
        """`name` is what a message calls the option, if not as Python does."""
        if self.check is None or (value is None and self.default is None):
            return value
        return self.check(name or Argument(self.name), value)


def option(default: Any, check: Check | None, help: str, takers: Taker, metavar: str = "N") -> Any:
    return Option(default, check, help, takers, metavar)


def declared(namespace: type) -> dict[str, Option]:
    """The options of a class whose attributes are each `name: type = option(...)`."""
    types = inspect.get_annotations(namespace)
    return {name: replace(getattr(namespace, name), name=name, type=types[name]) for name in types}


def whole(least: int, most: int | None = None) -> Check:
    return functools.partial(checks.whole, least=least, most=most)


def choice(*choices: Any) -> Check:
    return functools.partial(checks.one_of, choices=choices)


_boolean, _auto_or_boolean = choice(True, False), choice("auto", True, False)


def _optimizer(name: str, value: Any) -> Optimizer:
    if type(value) in _KINDS:
        return value
    if not isinstance(value, str):
        hint = " It is the server's optimizer; a Keras one belongs in model.compile()."
        raise checks.refuse(name, value, "a name or an object from sparktrain.optimizers", hint)
    return OPTIMIZERS[checks.one_of(name, value.lower(), list(OPTIMIZERS))]()


def _frequency(name: str, value: Any) -> str | int:
    return (choice("auto", "epoch", "batch") if isinstance(value, str) else whole(1))(name, value)


def _compression(name: str, value: Any) -> str | None:
    """The word "none" is for flags, TOML and Params, which cannot say None."""
    return None if value in (None, "none") else checks.one_of(name, value, ["auto", "int8", "int4", "none"])


def _batch_size(name: str, value: Any) -> int:
    return OPTIONS["batch_size"].default if value is None else checks.whole(name, value, 1)


def _validation_freq(name: str, value: Any) -> int | list[int]:
    if isinstance(value, list | tuple | set | frozenset | range):
        return [checks.whole(f"Each of {name}", epoch, 1) for epoch in value]
    return checks.whole(name, value, 1)


def _class_weight(name: str, value: Any) -> dict[int, float] | None:
    if not isinstance(value, Mapping):
        raise checks.refuse(name, value, "a dict from class index to weight")
    found = {}
    for index, weight in value.items():
        factor = 0.0 if weight == 0 else checks.positive("A class's weight", weight)
        found[checks.whole(f"A key of {name}", checks.as_int(index), 0)] = factor
    return found or None


def _column(name: str, value: Any) -> str:
    if not (isinstance(value, str) and value):
        raise checks.refuse(name, value, "a column's name")
    return value


def _function(name: str, value: Any) -> Callable[..., Any]:
    if not callable(value):
        raise checks.refuse(name, value, "a function of a batch of features")
    return value


class _Options:
    """To add an option, add it here. Its takers then find the checked value under its name.

    A field of that name in `Training`, `Schedule` or `Listen` gets the value too.
    """

    # The rows.
    features_col: ColumnNames = option("features", None, "the columns that make the model's input", _ON_SPARK, "A,B")
    label_col: ColumnNames | None = option("label", None, "the column, or columns, to predict", _ON_SPARK, "Y")
    sample_weight_col: str | Sequence[str | None] | Mapping[str, str | None] | None = option(
        None, None, "the column with each row's weight in the loss", _ON_SPARK, "W"
    )
    output_col: str = option("prediction", _column, "the column that predict adds", MODEL)
    transform: Callable[..., Any] | None = option(None, _function, "turns a batch of rows into model input", MODEL)
    handle_invalid: str = option(
        "error", choice("error", "skip", "keep"), "for invalid rows: error, skip, or keep their NaN", _EVERY_RUN, "HOW"
    )
    repartition: bool = option(True, _boolean, "shuffle the rows; False gives each partition a worker", MODEL)
    custom_objects: Mapping[str, Any] | None = option(None, None, "the model's classes and functions, by name", MODEL)

    # One fit.
    epochs: int = option(1, whole(1), "passes over all rows (>= 1)", _EVERY_FIT)
    batch_size: int | None = option(32, _batch_size, "rows in a step of one worker", _EVERY_FIT)
    steps_per_epoch: int | None = option(None, whole(1), "end an epoch after so many steps of all workers", _EVERY_FIT)
    initial_epoch: int = option(0, whole(0), "the epochs before this fit, which `epochs` then includes", FIT)
    shuffle: bool = option(True, _boolean, "shuffle the rows for every epoch", FIT | NODE)
    class_weight: Mapping[int, float] | None = option(None, _class_weight, "each class's weight in the loss", FIT)
    validation_data: Any = option(None, None, "rows to validate on after each epoch", FIT | SERVE | COMMAND, "URI")
    validation_split: float = option(0.0, checks.fraction, "the share of rows to validate on", FIT | COMMAND, "F")
    validation_freq: int | Collection[int] = option(
        1, _validation_freq, "validate only after every Nth epoch", FIT | SERVE | COMMAND
    )
    validation_batch_size: int | None = option(
        None, whole(1), "rows in a step of validation (default: the batch size)", FIT | SERVE | COMMAND
    )
    output: Uri | None = option(None, None, "a path or URI to write the trained model to", FIT | COMMAND, "URI")
    checkpoint_dir: Uri | None = option(None, None, "a path or URI of a folder for checkpoints", FIT | COMMAND, "URI")
    resume: bool = option(True, _boolean, "go on from the newest checkpoint", FIT | COMMAND)
    verbose: int | str = option("auto", choice("auto", 0, 1, 2, False, True), "what to print, as in Keras", FIT | NODE)

    # How workers train, and how the server merges.
    num_workers: int | None = option(None, whole(1), "how many train at once (default: all useful slots)", _ON_SPARK)
    optimizer: str | Optimizer = option(
        "adam", _optimizer, f"the server's optimizer, not the model's: {', '.join(OPTIMIZERS)}", _EVERY_RUN, "NAME"
    )
    mode: str = option(
        "asynchronous", choice("asynchronous", "synchronous"), "asynchronous or synchronous", _EVERY_RUN, "MODE"
    )
    frequency: str | int = option(
        "auto", _frequency, "when a worker pushes: auto, epoch, batch, or a number of batches", _EVERY_RUN, "WHEN"
    )
    max_staleness: int | None = option(None, whole(0), "the most versions that a push may lag behind", MODEL | NODE)
    scale_learning_rate: bool | str = option(
        "auto", _auto_or_boolean, "raise the learning rate with the workers: auto, True or False", _EVERY_RUN, "HOW"
    )
    schedule_steps: str = option(
        "auto",
        choice("auto", "run", "worker"),
        "whose steps a learning-rate schedule counts: auto, run or worker",
        _EVERY_RUN,
        "WHOSE",
    )
    compression: str | None = option(
        "auto", _compression, "send weights as int8, int4 or none; auto picks the fastest", _EVERY_RUN, "HOW"
    )
    jit_compile: bool | str = option("auto", _auto_or_boolean, "XLA on the workers: auto, True or False", MODEL | NODE)
    device: str = option("auto", choice("auto", "gpu", "cpu"), "auto, gpu (required) or cpu", _ON_SPARK, "KIND")
    memory_budget: str | int = option("2g", checks.size, "memory for the rows of each worker", MODEL | COMMAND, "SIZE")
    table_memory: str | int = option(
        "4g", checks.size, "the server's memory for ServerEmbedding tables", _ON_SPARK | SERVE, "SIZE"
    )
    seed: int | None = option(None, whole(0, 2**63 - 1), "fixes the shuffles and dropout (default: random)", _EVERY_RUN)

    # The weight server.
    num_servers: int = option(
        1,
        whole(1, MOST_SERVERS),
        "slice the weights over this many servers; each but the first takes a task slot",
        _ON_SPARK,
    )
    host: str | None = option(
        None, checks.host, "the server's address, for workers (default: Spark's driver host)", _ON_SPARK, "HOST"
    )
    bind_host: str | None = option(None, checks.host, "the address to listen on", MODEL | SERVE | COMMAND, "HOST")
    port: int | range | tuple[int, int] | str | None = option(
        None, checks.ports, 'the server\'s port, or a range such as "8000-8009"', _ON_SPARK, "PORT"
    )
    token: str | None = option(None, checks.token, "what the server wants from its clients (default: random)", MODEL)
    tls: bool | str | tuple[Uri, Uri] = option(
        "auto", checks.tls, "auto (TLS except on loopback), True, False or (certfile, keyfile)", MODEL | NODE | STAGE
    )


OPTIONS = declared(_Options)


def taken_by(taker: Taker) -> dict[str, Option]:
    return {name: one for name, one in OPTIONS.items() if taker in one.takers}


def only(taker: Taker, values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `values` that `taker` takes."""
    return {name: values[name] for name in taken_by(taker) if name in values}


def checked(given: Mapping[str, Any], taker: Taker | None = None) -> dict[str, Any]:
    """The value of each option of `taker`, or of every option: the one that is given, or else the default."""
    options = taken_by(taker) if taker else OPTIONS
    for name in given:
        if name not in options:
            hint = checks.nearest(name, list(options))
            raise checks.UnknownArgumentError(f"There is no argument {name!r}.{hint}")
    return {name: one.checked(given.get(name, one.default)) for name, one in options.items()}


def shows(options: Mapping[str, Option]) -> Callable[[F], F]:
    """A decorator that makes `help` and `inspect.signature` show `options` in place of a function's `**options`."""

    def decorate(function: Any) -> Any:
        signature, text = inspect.signature(function), function.__doc__ or ""
        lines = [inspect.cleandoc(text), *([] if "Args:" in text else ["", "Args:"])]
        parameters = [one for one in signature.parameters.values() if one.kind is not one.VAR_KEYWORD]
        keyword = functools.partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
        for name, one in options.items():
            parameters.append(keyword(name, default=one.default, annotation=one.type))
            lines.append(f"    {name}: {one.help}")
        function.__signature__, function.__doc__ = signature.replace(parameters=parameters), "\n".join(lines)
        return function

    return decorate


@dataclass(frozen=True)
class Deadlines:
    """In seconds. Each is read on the driver from the environment variable SPARKTRAIN_<NAME>_SECONDS."""

    connect: float = 20.0  # For a worker's first contact with the server.
    retry: float = 300.0  # For any later request, and for the driver's.
    idle: float = 1800.0  # For a run in which nothing moves.

    @classmethod
    def from_environment(cls) -> Deadlines:
        values = {}
        for name in (item.name for item in fields(cls)):
            variable = f"SPARKTRAIN_{name.upper()}_SECONDS"
            if text := os.environ.get(variable):
                try:
                    values[name] = checks.positive(variable, float(text))
                except ValueError:
                    raise checks.refuse(variable, text, "a number above 0") from None
        return cls(**values)


@dataclass(frozen=True, kw_only=True)
class Listen:
    """Where the server listens, and the address at which workers reach it."""

    host: str | None = None
    bind_host: str | None = None
    ports: range = range(1)  # Port 0 is any free port.
    token: str | None = field(default=None, repr=False)
    tls: bool | str | Credentials = "auto"

    @property
    def hosts(self) -> list[str]:
        return [one for one in (self.host, self.bind_host) if one]

    @property
    def credentials(self) -> Credentials | None:
        return self.tls if isinstance(self.tls, Credentials) else None

    @property
    def lacks_certificate(self) -> bool:
        """Whether one must be made before the server starts: "auto" is TLS wherever another machine can connect."""
        return self.tls is True or (self.tls == "auto" and not all(map(certificates.is_loopback, self.hosts)))


@dataclass(frozen=True, kw_only=True)
class Training:
    """How workers train and how the server merges."""

    optimizer: Optimizer = field(default_factory=optimizers.Adam)
    synchronous: bool = False
    push_batches: int | None = None  # None is at the end of every epoch.
    auto_rounds: bool = True  # With no push_batches: also push within an epoch that is too long for one round.
    max_staleness: int | None = None
    scale_learning_rate: bool | str = "auto"
    schedule_steps: str = "auto"  # A learning-rate schedule counts the steps of the whole "run", or of one "worker".
    jit_compile: bool | str = "auto"
    compression: str | None = "auto"
    device: str = "auto"
    memory_budget: int = 2 << 30
    table_memory: int = 4 << 30
    num_servers: int = 1
    seed: int | None = None

    @property
    def frequency(self) -> str | int:
        """The number of batches in a round, or else "auto" or "epoch"."""
        return self.push_batches or ("auto" if self.auto_rounds else "epoch")

    @property
    def gradients(self) -> bool:
        return isinstance(self.optimizer, optimizers.GradientOptimizer)

    def scales_rate(self, *, set_by_callback: bool = False, several_optimizers: bool = False) -> bool:
        """Several optimizers may be adversaries, whose loss does not show whether a higher rate helps."""
        wanted, doubtful = self.scale_learning_rate, set_by_callback or several_optimizers
        return not self.gradients and (wanted is True or (wanted == "auto" and not doubtful))


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """One call of fit."""

    epochs: int = 1
    batch_size: int = 32
    shuffle: bool = True
    steps_per_epoch: int | None = None  # Of all workers together. None is one pass over the rows.
    initial_epoch: int = 0  # It only numbers the epochs. Server and workers count from the run's own start.

    @property
    def epoch_rows(self) -> int | None:
        return self.steps_per_epoch and self.steps_per_epoch * self.batch_size

    @property
    def keras_params(self) -> dict[str, Any]:
        """What callbacks find in `self.params`, once `epochs` counts from the run's own start."""
        return {"epochs": self.initial_epoch + self.epochs, "verbose": 0, "steps": self.steps_per_epoch}

    def require_steps_for(self, workers: int) -> None:
        if self.steps_per_epoch and self.steps_per_epoch < workers:
            raise SettingError(
                Argument("steps_per_epoch"),
                f" counts the batches of all workers together, and {self.steps_per_epoch} are too few for {workers}.\n",
                *marked("Raise it, or lower `num_workers`."),
            )


def listen(**options: Any) -> Listen:
    found = checked(options)
    tls = certificates.read(*found["tls"]) if isinstance(found["tls"], tuple) else found["tls"]
    return _filled(Listen, found | {"ports": found["port"] or range(1), "tls": tls})


def training(**options: Any) -> Training:
    found = checked(options)
    found["synchronous"] = found["mode"] == "synchronous"
    found["push_batches"] = {"auto": None, "epoch": None, "batch": 1}.get(found["frequency"], found["frequency"])
    found["auto_rounds"] = found["frequency"] == "auto"
    result = _filled(Training, found)
    if result.gradients and result.push_batches != 1:
        rule = type(result.optimizer).__name__
        raise SettingError(rule, *marked(' takes one gradient at a time: pass `frequency="batch"`.'))
    if result.synchronous and result.max_staleness is not None:
        raise SettingError("max_staleness is for asynchronous mode: a synchronous push is never stale.")
    return result


def schedule(**options: Any) -> Schedule:
    found = _filled(Schedule, checked(options))
    if (initial := found.initial_epoch) >= found.epochs:
        raise SettingError(
            f"As in Keras, epochs is the number of the last epoch, so it must be above initial_epoch, {initial}."
        )
    return found


def _filled(kind: Any, values: Mapping[str, Any]) -> Any:
    return kind(**{one.name: values[one.name] for one in fields(kind)})


def columns(*, features: Any, label: Any, weight: Any) -> Columns:
    found: dict[tuple[str, str | int | None], Sequence[str]] = {}
    for kind, value in {"features": features, "label": label}.items():
        if value is None and kind != "features":
            continue
        keyed = isinstance(value, Mapping) and value and all(isinstance(key, str) for key in value)
        for key, group in value.items() if keyed else [(None, value)]:
            found[kind, key] = names = [group] if isinstance(group, str) else group
            if not (isinstance(names, list | tuple) and names and all(isinstance(name, str) for name in names)):
                raise checks.refuse(
                    Argument(f"{kind}_col"), value, "a column's name, a list of names, or a dict of those"
                )
    return found | _weight_columns(weight)


def _weight_columns(value: Any) -> dict[tuple[str, str | int | None], Sequence[str]]:
    """As Keras's sample_weight: one for all outputs, or a dict or list with one for each, which may be None."""
    several = (
        value.items() if isinstance(value, Mapping) else enumerate(value) if isinstance(value, list | tuple) else ()
    )
    found = dict(several) or {None: value}
    named = not isinstance(value, Mapping) or all(isinstance(key, str) for key in value)
    if not (named and all(isinstance(name, str | None) for name in found.values())):
        raise checks.refuse(
            Argument("sample_weight_col"), value, "a column's name, or a dict or list with one for each output"
        )
    return {("weight", key): [name] for key, name in found.items() if name is not None}


def custom_objects(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping | None):
        raise checks.refuse("custom_objects", value, "a dict from names to classes or functions")
    return dict(value or {})


def validation_freq(value: Any) -> Container[int]:
    """The epochs to validate after, counting from 1."""
    found = OPTIONS["validation_freq"].checked(value)
    return range(0, sys.maxsize, found) if isinstance(found, int) else set(found)


def optional_count(name: str, value: Any) -> int | None:
    return None if value is None else checks.whole(name, value, 1)
