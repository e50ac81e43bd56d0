"""The fields of each request, which travel as the query string, and the refusals that a request can meet.

They are standard dataclasses, because executors have no msgspec. The OpenAPI document quotes the annotations.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import re
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from sparktrain.protocol.status import Blamed, RunOutcome, Version

VERSION_HEADER = "Weights-Version"
# For each field of Guidance.
GUIDANCE_HEADERS = {
    "running": "Workers-Running",
    "learning_rate": "Learning-Rate",
    "rate_factor": "Learning-Rate-Factor",
    "round_steps": "Round-Steps",
    "schedule_step": "Schedule-Step",
    "schedule_tick": "Schedule-Tick",
}
KEYFRAME_HEADER = "Keyframe"
WATCHING_HEADER = "Sparktrain-Watching"  # From a viewer that polls. The driver lets it see how the run ends.

MAX_TEXT = 200
MAX_NUMBER = 2**53  # Beyond this, JSON readers lose digits.

NEEDS_TLS_STATUS = 426  # For plain HTTP to a server that takes only TLS. The reply is plain text.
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
    "wrong_version": 409,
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


Host = Annotated[str | None, "Where the worker runs."]
Release = Annotated[str | None, "The version of sparktrain that the caller runs, which must be the server's."]
HoldSeconds = Annotated[float | None, "How long the server may hold the request while the worker must wait: up to 50."]
Keyframe = Annotated[int | None, "Asks for the weights in 8 bits: the keyframe that the worker holds, or 0 for none."]
Codec = Annotated[Literal["int8", "int4"], "With keyframe. The form of `int4` is internal."]
Base = Annotated[int, "The version that the worker has trained from."]


@dataclass(frozen=True, kw_only=True)
class Caller:
    worker: Annotated[str, "1 to 64 letters, digits, dots, dashes or underscores."]
    generation: Annotated[int | None, "From the join. Optional while nobody has joined as this worker."] = None
    run: Annotated[str | None, "From the status. With it, the request cannot reach a later start of the server."] = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", self.worker):
            raise Refusal("bad_field", "worker must be 1 to 64 letters, digits, dots, dashes or underscores")


@dataclass(frozen=True, kw_only=True)
class Join(Caller):
    attempt: Annotated[int | None, "Rises with each attempt of a task. Joining again as the same one is free."] = None
    takeover: Annotated[bool, "Replace a later attempt that has gone silent."] = False
    rows: Annotated[int | None, "In one of the worker's epochs."] = None
    rows_skipped: Annotated[int, "Invalid rows that the worker left out."] = 0
    host: Host = None
    rows_digest: Annotated[str | None, "Any text that changes with the worker's rows, or with their order."] = None
    version: Release = None
    fingerprint: Annotated[str | None, "Of the rows of all workers together. Checkpoints keep the first."] = None


@dataclass(frozen=True, kw_only=True)
class Pull(Caller):
    base: Annotated[int | None, "In mid-round, the version that the worker holds."] = None
    hold_seconds: HoldSeconds = None
    keyframe: Keyframe = None
    compression: Codec = "int8"


@dataclass(frozen=True, kw_only=True)
class Update(Caller):
    """What both kinds of push have."""

    seq: Annotated[int, "Counts this worker's applied pushes to this route, from 1."]
    rows: Annotated[int, "The rows of data behind this push."]
    epoch: Annotated[int | None, "The epoch that those belong to, from 1."] = None
    offset: Annotated[int, "The rows of that epoch that are now done; 0 ends the epoch."] = 0
    verified: Annotated[bool, "The worker has checked that this unusually large move lowers its loss."] = False

    @property
    def position(self) -> tuple[int, int] | None:
        """The epochs that are done with this push, and the rows of the next."""
        return None if self.epoch is None else (max(0, self.epoch - bool(self.offset)), self.offset)


@dataclass(frozen=True, kw_only=True)
class Push(Update):
    base: Base
    train_seconds: Annotated[float, "Spent training this round. With it, the push may wait for a group."] = 0.0
    exchange_seconds: Annotated[float, "Spent on the last push, and on receiving the weights after it."] = 0.0
    keyframe: Keyframe = None
    compression: Codec = "int8"


@dataclass(frozen=True, kw_only=True)
class RowPush(Update):
    """What one window has done to the tables."""


@dataclass(frozen=True, kw_only=True)
class LocalState(Caller):
    """The state of the worker's own optimizers, for the run's mean."""

    steps: Annotated[int, "That the worker has trained. It is the state's weight in the mean."] = 1
    final: Annotated[bool, "The worker will train no more."] = False


@dataclass(frozen=True, kw_only=True)
class Beat(Caller):
    """A sign of life, with what the worker has to say about itself."""

    steps: Annotated[int, "Batches trained."] = 0
    epochs_done: Annotated[float, "With the part of the one under way."] = 0.0
    rows_trained: Annotated[int | None, "With those of the round under way."] = None
    loss: Annotated[float | None, "Of the round so far."] = None
    device: Annotated[str | None, "What the worker trains on."] = None
    xla: Annotated[bool, "The steps are compiled with XLA."] = False
    compressed: Annotated[bool, "Its pushes and pulls are sent in 8 or 4 bits."] = False
    startup_seconds: Annotated[float, "Spent receiving rows and building the model."] = 0.0
    train_seconds: Annotated[float, "Spent training."] = 0.0
    exchange_seconds: Annotated[float, "Spent pushing, pulling and waiting."] = 0.0
    merged_loss: Annotated[float | None, "Of the final weights, if that is clearly worse than `loss`."] = None


@dataclass(frozen=True, kw_only=True)
class Failure(Caller):
    """A round that the worker threw away."""

    base: Base
    epoch: Annotated[int, "Counts from 1."]
    reason: Annotated[str, "Why the round was thrown away."]
    tensor: Blamed = None
    untouched: Annotated[bool, "The pulled weights fail as they are, before any training."] = False
    once: Annotated[str | None, "Any text that is new with each report, so that a repeat is not counted."] = None


@dataclass(frozen=True, kw_only=True)
class EpochDecision:
    """What the driver's callbacks made of an epoch."""

    learning_rate: Annotated[float | None, "For the workers, from now on."] = None
    stop: Annotated[bool, "Close the run."] = False


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """The driver has written one, or with `error`, has failed to."""

    version: Version
    epoch: Annotated[int, "The last closed epoch in it."]
    bytes: Annotated[int, "The size of its tensors."] = 0
    write_seconds: Annotated[float, "How long the writing took."] = 0.0
    error: Annotated[str | None, "Why it was not written."] = None


@dataclass(frozen=True)
class Flush:
    final: Annotated[bool, "Close the run first."] = False
    failure: Annotated[str | None, "With final: why the run has failed."] = None


@dataclass(frozen=True)
class Outcome:
    outcome: Annotated[RunOutcome, "`finished` by default. `stopped` is by a callback."] = "finished"
    wait: Annotated[bool, "Answer once those who watch the run have heard."] = False


@dataclass(frozen=True)
class AtEpoch:
    epoch: Annotated[int, "Counts from 1."]


@dataclass(frozen=True)
class AfterEpoch:
    after: Annotated[int, "Leave out the epochs up to this one."] = 0


@dataclass(frozen=True)
class WeightsOptions:
    fixed: Annotated[bool, "False leaves frozen and integer weights out of the reply."] = True


@dataclass(frozen=True)
class Slots:
    slots: Annotated[bool, "False leaves the optimizers' state out of the reply."] = True


@dataclass(frozen=True, kw_only=True)
class Guidance:
    """What a worker is told with the weights, in the reply's headers."""

    running: Annotated[int, "How many workers are running."]
    learning_rate: Annotated[float | None, "In place of the model's own, once a callback has set it."] = None
    rate_factor: Annotated[float | None, "In a fit: what a worker may multiply its learning rate by."] = None
    round_steps: Annotated[int | None, 'The most steps for the next round, under `frequency="auto"`.'] = None
    schedule_step: Annotated[
        float | None, "The steps that the pushes so far have taken, as a schedule counts them."
    ] = None
    schedule_tick: Annotated[float | None, "How far one step of one worker takes that schedule."] = None

    def to_headers(self) -> dict[str, str]:
        return {GUIDANCE_HEADERS[name]: repr(value) for name, value in vars(self).items() if value is not None}

    @classmethod
    def from_headers(cls, header: Callable[[str], str | None]) -> Guidance:
        """Raises ValueError for a reply that is not a weight server's."""
        values = {}
        for name, field in fields_of(typing.cast(type, cls)).items():
            if (text := header(GUIDANCE_HEADERS[name])) or field.required:
                values[name] = field.type(text or "")
        return cls(**values)


Message = TypeVar("Message")


class FieldSpec(NamedTuple):
    type: Any  # Without its `| None`.
    required: bool
    description: str


@functools.cache
def fields_of(kind: Any) -> dict[str, FieldSpec]:
    """The fields of a request or a reply, by name."""
    hints, specs = typing.get_type_hints(kind, include_extras=True), {}
    for field in dataclasses.fields(kind):
        hint = hints[field.name]
        type_, description = typing.get_args(hint) if typing.get_origin(hint) is Annotated else (hint, "")
        if type(None) in typing.get_args(type_):
            type_ = typing.get_args(type_)[0]
        specs[field.name] = FieldSpec(type_, field.default is dataclasses.MISSING, description)
    return specs


def to_query(message: Any) -> dict[str, str]:
    return {
        # A path or a host name that is not valid UTF-8 holds surrogates, which no URL can.
        name: str(int(value) if isinstance(value, bool) else value)
        .encode(errors="backslashreplace")
        .decode()[:MAX_TEXT]
        for name, value in vars(message).items()
        if value is not None
    }


def from_query(kind: type[Message], query: Mapping[str, str]) -> Message:
    """Unknown fields are passed over, so that a newer client can talk to an older server."""
    values = {}
    for name, field in fields_of(typing.cast(type, kind)).items():
        if name in query:
            values[name] = _parse(name, field.type, query[name])
        elif field.required:
            raise Refusal("bad_field", f"the field {name} is missing")
    return kind(**values)


def _parse(name: str, type_: Any, text: str) -> Any:
    if len(text) > MAX_TEXT:
        raise Refusal("bad_field", f"{name} is longer than {MAX_TEXT} characters")
    if type_ is int or type_ is float:
        with contextlib.suppress(ValueError):
            if 0 <= (number := type_(text)) < MAX_NUMBER or (name.endswith("loss") and math.isfinite(number)):
                return number
        raise Refusal("bad_field", f"{name} must be a {'whole ' if type_ is int else ''}number from 0 to 2^53")
    if type_ is bool:
        if text.lower() not in ("0", "1", "false", "true"):
            raise Refusal("bad_field", f"{name} must be true or false")
        return text.lower() in ("1", "true")
    if type_ is not str and text not in (choices := typing.get_args(type_)):
        raise Refusal("bad_field", f"{name} must be {' or '.join(choices)}")
    return text
