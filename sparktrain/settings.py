"""The options of a run, checked once and then frozen."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from sparktrain import certificates, checks, optimizers
from sparktrain.certificates import Credentials
from sparktrain.errors import SettingError

_KINDS = [kind for name, kind in vars(optimizers).items() if name in optimizers.__all__]
# Those that can be asked for by name.
OPTIMIZERS = {kind.__name__.lower(): kind for kind in _KINDS if not issubclass(kind, optimizers.GradientOptimizer)}

FREQUENCIES = ("auto", "epoch", "batch")
COMPRESSIONS = ("auto", "int8", None)
SCHEDULE_STEPS = ("auto", "run", "worker")

# The columns behind each tensor, by its kind and, where there are several of a kind, by the model's name for it.
Columns = Mapping[tuple[str, str | int | None], Sequence[str]]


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
    tls: bool | Credentials = False  # True is for a run to replace, once it knows the host.


@dataclass(frozen=True, kw_only=True)
class Training:
    """How workers train and how the server merges."""

    optimizer: optimizers.Optimizer = field(default_factory=optimizers.Adam)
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
                f"steps_per_epoch counts the batches of all workers together, and {self.steps_per_epoch} are too few "
                f"for {workers}.\nRaise steps_per_epoch, or lower num_workers."
            )


def listen(*, host: Any = None, bind_host: Any = None, port: Any = None, token: Any = None, tls: Any = False) -> Listen:
    if token is not None and not (isinstance(token, str) and re.fullmatch(r"[!-~]{1,1024}", token)):
        raise SettingError("The token must be 1 to 1024 printable ASCII characters, with no spaces.")
    return Listen(
        host=_host("host", host),
        bind_host=_host("bind_host", bind_host),
        ports=_ports(port),
        token=token,
        tls=_tls(tls),
    )


def training(
    *,
    optimizer: Any = "adam",
    mode: Any = "asynchronous",
    frequency: Any = "auto",
    max_staleness: Any = None,
    scale_learning_rate: Any = "auto",
    schedule_steps: Any = "auto",
    jit_compile: Any = "auto",
    compression: Any = "auto",
    device: Any = "auto",
    memory_budget: Any = "2g",
    table_memory: Any = "4g",
    seed: Any = None,
) -> Training:
    if isinstance(frequency, str):
        push_batches = 1 if checks.one_of("frequency", frequency, FREQUENCIES) == "batch" else None
    else:
        push_batches = checks.whole("frequency", frequency, 1)
    result = Training(
        optimizer=_optimizer(optimizer),
        synchronous=checks.one_of("mode", mode, ["asynchronous", "synchronous"]) == "synchronous",
        push_batches=push_batches,
        auto_rounds=frequency == "auto",
        max_staleness=None if max_staleness is None else checks.whole("max_staleness", max_staleness, 0),
        scale_learning_rate=checks.one_of("scale_learning_rate", scale_learning_rate, ["auto", True, False]),
        schedule_steps=checks.one_of("schedule_steps", schedule_steps, SCHEDULE_STEPS),
        jit_compile=checks.one_of("jit_compile", jit_compile, ["auto", True, False]),
        compression=checks.one_of("compression", compression, COMPRESSIONS),
        device=checks.one_of("device", device, ["auto", "gpu", "cpu"]),
        memory_budget=size("memory_budget", memory_budget),
        table_memory=size("table_memory", table_memory),
        seed=None if seed is None else checks.whole("seed", seed, 0, 2**63 - 1),
    )
    if result.gradients and push_batches != 1:
        raise SettingError(f'{type(optimizer).__name__} takes one gradient at a time: pass frequency="batch".')
    if result.synchronous and max_staleness is not None:
        raise SettingError("max_staleness is for asynchronous mode: a synchronous push is never stale.")
    return result


HANDLE_INVALID = ("error", "skip", "keep")


def columns(*, features: Any, label: Any, weight: Any) -> Columns:
    found: dict[tuple[str, str | int | None], Sequence[str]] = {}
    for kind, value in {"features": features, "label": label}.items():
        if value is None and kind != "features":
            continue
        keyed = isinstance(value, Mapping) and value and all(isinstance(key, str) for key in value)
        for key, group in value.items() if keyed else [(None, value)]:
            found[kind, key] = names = [group] if isinstance(group, str) else group
            if not (isinstance(names, list | tuple) and names and all(isinstance(name, str) for name in names)):
                raise checks.refuse(f"{kind}_col", value, "a column's name, a list of names, or a dict of those")
    return found | _weight_columns(weight)


def _weight_columns(value: Any) -> dict[tuple[str, str | int | None], Sequence[str]]:
    """As Keras's sample_weight: one for all outputs, or a dict or list with one for each, which may be None."""
    several = (
        value.items() if isinstance(value, Mapping) else enumerate(value) if isinstance(value, list | tuple) else ()
    )
    found = dict(several) or {None: value}
    named = not isinstance(value, Mapping) or all(isinstance(key, str) for key in value)
    if not (named and all(isinstance(name, str | None) for name in found.values())):
        raise checks.refuse("sample_weight_col", value, "a column's name, or a dict or list with one for each output")
    return {("weight", key): [name] for key, name in found.items() if name is not None}


def custom_objects(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping | None):
        raise checks.refuse("custom_objects", value, "a dict from names to classes or functions")
    return dict(value or {})


def class_weight(value: Any) -> dict[int, float] | None:
    if value is None:
        return None
    if not isinstance(value, Mapping):
        raise checks.refuse("class_weight", value, "a dict from class index to weight")
    found = {}
    for index, weight in value.items():
        factor = 0.0 if weight == 0 else checks.positive("A class's weight", weight)
        found[checks.whole("A key of class_weight", checks.as_int(index), 0)] = factor
    return found or None


def schedule(
    *, epochs: Any, batch_size: Any, shuffle: Any, steps_per_epoch: Any = None, initial_epoch: Any = 0
) -> Schedule:
    found = Schedule(
        epochs=checks.whole("epochs", epochs, 1),
        batch_size=checks.whole("batch_size", batch_size, 1),
        shuffle=checks.one_of("shuffle", shuffle, [True, False]),
        steps_per_epoch=optional_count("steps_per_epoch", steps_per_epoch),
        initial_epoch=checks.whole("initial_epoch", initial_epoch, 0),
    )
    if found.initial_epoch >= found.epochs:
        raise SettingError(
            f"As in Keras, epochs is the number of the last epoch, so it must be above initial_epoch, {initial_epoch}."
        )
    return found


def validation_freq(value: Any) -> Container[int]:
    """The epochs to validate after, counting from 1."""
    if isinstance(value, list | tuple | set | frozenset | range):
        return {checks.whole("Each of validation_freq", epoch, 1) for epoch in value}
    return range(0, sys.maxsize, checks.whole("validation_freq", value, 1))


def verbose(value: Any) -> int | str:
    return checks.one_of("verbose", value, ["auto", 0, 1, 2, False, True])


def optional_count(name: str, value: Any) -> int | None:
    return None if value is None else checks.whole(name, value, 1)


def _optimizer(value: Any) -> optimizers.Optimizer:
    if type(value) in _KINDS:
        return value
    if not isinstance(value, str):
        error = checks.refuse("optimizer", value, "a name or an object from sparktrain.optimizers")
        raise SettingError(f"{error} It is the server's optimizer; a Keras one belongs in model.compile().")
    return OPTIMIZERS[checks.one_of("optimizer", value.lower(), list(OPTIMIZERS))]()


def tls_option(value: Any) -> bool | tuple[Path, Path]:
    """It reads no file."""
    if isinstance(value, bool):
        return value
    is_pair = isinstance(value, list | tuple) and len(value) == 2
    if not (is_pair and all(isinstance(one, str | os.PathLike) and str(one) for one in value)):
        raise checks.refuse("tls", value, "True, False, or the paths (certfile, keyfile)")
    return Path(value[0]).expanduser(), Path(value[1]).expanduser()


def _tls(value: Any) -> bool | Credentials:
    return option if isinstance(option := tls_option(value), bool) else certificates.read(*option)


def _host(name: str, value: Any) -> str | None:
    if value is None:
        return None
    if isinstance(value, str) and re.fullmatch(r"[\w.-]+|\[?[\da-fA-F.]*(:[\da-fA-F.]*){2,}(%\w+)?\]?", value):
        return value.strip("[]")
    raise checks.refuse(name, value, "a host name or an IP address, with no scheme or port")


def _ports(value: Any) -> range:
    if value is None:
        return range(1)
    if isinstance(value, str) and (match := re.fullmatch(r"(\d+)(?:-(\d+))?", value)):
        value = (int(match[1]), int(match[2] or match[1]))
    if isinstance(value, tuple | list) and len(value) == 2:
        value = range(checks.whole("port", value[0], 0, 65535), checks.whole("port", value[1], 0, 65535) + 1)
    if not isinstance(value, range):
        port = checks.whole("port", value, 0, 65535)
        return range(port, port + 1)
    if not value or min(value[0], value[-1]) < 0 or max(value[0], value[-1]) > 65535:
        raise checks.refuse("port", value, "a range of at least one port from 0 to 65535")
    return value


def size(name: str, value: Any) -> int:
    units: Mapping[str, int] = {"k": 10, "m": 20, "g": 30, "t": 40}
    if isinstance(value, str):
        match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt])(?:i?b)?", value.lower())
        if not match:
            raise checks.refuse(name, value, 'a size such as "512m" or "2g"')
        value = int(float(match[1]) * 2 ** units[match[2]])
    return checks.whole(f"{name}, in bytes,", value, 1 << 20)
