"""The fields of each request, and the refusals that a request can meet. Fields travel as the query string."""

from __future__ import annotations

import dataclasses
import functools
import math
import re
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

VERSION_HEADER = "Weights-Version"
# For each field of Guidance.
GUIDANCE_HEADERS = {
    "running": "Workers-Running",
    "learning_rate": "Learning-Rate",
    "round_steps": "Round-Steps",
    "schedule_step": "Schedule-Step",
    "schedule_tick": "Schedule-Tick",
}
WATCHING_HEADER = "Sparktrain-Watching"  # From a viewer that polls. The driver lets it see how the run ends.

MAX_TEXT = 200
MAX_NUMBER = 2**53  # Beyond this, JSON readers lose digits.

STATUS_OF = {
    "bad_field": 400,
    "malformed": 400,
    "truncated": 400,
    "wrong_tensors": 400,
    "wrong_id": 400,
    "unauthorized": 401,
    "view_only": 403,
    "too_slow": 408,
    "wrong_run": 409,  # The caller belongs to another start of the server.
    "superseded": 409,  # A later attempt has joined as this worker.
    "wrong_seq": 409,
    "wrong_base": 409,
    "wrong_epoch": 409,
    "rolled_back": 409,  # The push was trained from weights that have since been discarded.
    "too_stale": 409,
    "too_many_workers": 409,
    "run_closed": 409,
    "length_required": 411,
    "too_large": 413,
    "not_finite": 422,
    "negative_variance": 422,
    "absurd": 422,
    "busy": 503,
    "tables_full": 507,
}
GUARD_CODES = ("absurd", "not_finite", "negative_variance")  # The values are to blame, not the request.


class Refusal(Exception):
    """The server said no, and changed nothing. `code` is a key of STATUS_OF."""

    def __init__(self, code: str, message: str, tensor: str | None = None) -> None:
        super().__init__(code, message, tensor)
        self.code, self.message, self.tensor = code, message, tensor

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True, kw_only=True)
class Caller:
    worker: str
    generation: int | None = None
    run: str | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", self.worker):
            raise Refusal("bad_field", "worker must be 1 to 64 letters, digits, dots, dashes or underscores")


@dataclass(frozen=True, kw_only=True)
class Join(Caller):
    attempt: int | None = None  # Rises with each attempt of a task. Joining again as the same one is free.
    takeover: bool = False  # An earlier attempt asks for the place of a later one that has gone silent.
    rows: int | None = None
    rows_skipped: int = 0
    host: str | None = None
    # An offset counts into one order of one set of rows. These change whenever the set does, or the order.
    rows_digest: str | None = None
    order_digest: str | None = None
    fingerprint: str | None = None  # Of all workers' rows together, for the checkpoints.


@dataclass(frozen=True, kw_only=True)
class Pull(Caller):
    base: int | None = None  # In mid-round, the version that the worker holds.


@dataclass(frozen=True, kw_only=True)
class Push(Caller):
    seq: int
    base: int
    rows: int
    epoch: int | None = None  # The epoch that this round belongs to, from 1.
    offset: int = 0  # Rows of that epoch now done; 0 if the round ends the epoch.
    verified: bool = False  # The worker has checked that this unusually large move did not hurt its loss.
    train_seconds: float = 0.0  # Of this round.
    exchange_seconds: float = 0.0  # Of the last push, and of the pull in this round.


@dataclass(frozen=True, kw_only=True)
class RowPush(Caller):
    """What one window has done to the tables' rows."""

    seq: int  # Counted apart from the pushes of weights.
    rows: int  # Of data, behind this push.
    # Where the window ends, as for a push. A later attempt pushes no rows for the data before that.
    epoch: int | None = None
    offset: int = 0
    verified: bool = False


@dataclass(frozen=True, kw_only=True)
class Beat(Caller):
    """A sign of life, with what the worker has to say about itself."""

    steps: int = 0
    epochs_done: float = 0.0  # With the part of the one under way.
    loss: float | None = None  # Of the round so far.
    device: str | None = None
    xla: bool = False
    startup_seconds: float = 0.0
    train_seconds: float = 0.0
    exchange_seconds: float = 0.0
    merged_loss: float | None = None  # Of the final weights, if that is clearly worse than `loss`.


@dataclass(frozen=True, kw_only=True)
class Failure(Caller):
    """A round that the worker threw away."""

    base: int
    epoch: int
    reason: str
    tensor: str | None = None
    untouched: bool = False  # The pulled weights fail as they are, before any training.
    once: str | None = None  # Any text that is new with each report. One that repeats it is not counted again.


@dataclass(frozen=True, kw_only=True)
class EpochDecision:
    """What the driver's callbacks made of an epoch."""

    learning_rate: float | None = None
    stop: bool = False


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """The driver has written one, or with `error`, has failed to."""

    version: int
    epoch: int
    bytes: int = 0
    write_seconds: float = 0.0
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class Guidance:
    """What a worker is told with the weights, in the reply's headers."""

    running: int
    learning_rate: float | None = None  # Set by a callback, in place of the model's own.
    round_steps: int | None = None  # The most for the next round, under frequency="auto".
    schedule_step: float | None = None  # Where the pushes so far have taken the learning-rate schedule,
    schedule_tick: float | None = None  # and how far one step of one worker takes it.

    def to_headers(self) -> dict[str, str]:
        return {GUIDANCE_HEADERS[name]: repr(value) for name, value in vars(self).items() if value is not None}

    @classmethod
    def from_headers(cls, header: Callable[[str], str | None]) -> Guidance:
        """Raises ValueError for a reply that is not a weight server's."""
        values = {}
        for name, (type_, required) in fields_of(typing.cast(type, cls)).items():
            if (text := header(GUIDANCE_HEADERS[name])) or required:
                values[name] = type_(text or "")
        return cls(**values)


Message = TypeVar("Message", bound=Caller | EpochDecision | Checkpoint)


def to_query(message: Caller | EpochDecision | Checkpoint) -> dict[str, str]:
    return {
        name: _encodable(str(int(value) if isinstance(value, bool) else value))[:MAX_TEXT]
        for name, value in vars(message).items()
        if value is not None
    }


def from_query(kind: type[Message], query: Mapping[str, str]) -> Message:
    """Unknown fields are passed over, so that a newer client can talk to an older server."""
    values = {}
    for name, (type_, required) in fields_of(typing.cast(type, kind)).items():
        if name in query:
            values[name] = parse_field(name, type_, query[name])
        elif required:
            raise Refusal("bad_field", f"the field {name} is missing")
    return kind(**values)


def parse_field(name: str, type_: type, text: str) -> Any:
    if len(text) > MAX_TEXT:
        raise Refusal("bad_field", f"{name} is longer than {MAX_TEXT} characters")
    if type_ is str:
        return text
    if type_ is bool:
        if text.lower() not in ("0", "1", "false", "true"):
            raise Refusal("bad_field", f"{name} must be true or false")
        return text.lower() in ("1", "true")
    try:
        if 0 <= (number := type_(text)) < MAX_NUMBER or (name.endswith("loss") and math.isfinite(number)):
            return number
    except ValueError:
        pass
    raise Refusal("bad_field", f"{name} must be a {'whole ' if type_ is int else ''}number from 0 to 2^53")


def _encodable(text: str) -> str:
    # A path or a host name that is not valid UTF-8 holds surrogates, which no URL can.
    return text.encode(errors="backslashreplace").decode()


@functools.cache
def fields_of(kind: Any) -> dict[str, tuple[type, bool]]:
    """The type of each field of a message, and whether it is required."""
    hints = typing.get_type_hints(kind)
    return {
        field.name: (
            (typing.get_args(hints[field.name]) or [hints[field.name]])[0],
            field.default is dataclasses.MISSING,
        )
        for field in dataclasses.fields(kind)
    }
