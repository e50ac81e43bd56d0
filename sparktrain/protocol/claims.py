"""How the driver or a node describes its shards, and how workers claim rows. The OpenAPI document quotes this."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Annotated, Literal

from sparktrain.protocol.messages import Caller, HoldSeconds

MAX_SHARDS = 4096
SIZES = "sizes"  # The tensor that gives the rows of each shard.


def stream_bits(streams: int) -> int:
    """How many first bits of a row's key, and of a shard's number, name its stream. A pool has none."""
    return (max(streams, 1) - 1).bit_length()


@dataclass(frozen=True, kw_only=True)
class ShardsReady:
    digest: Annotated[str, "Any text that changes with the shards' rows, or with their order in an epoch."]
    slots: Annotated[int, "How many workers can start at once. The first epoch is divided among those."] = 1
    workers: Annotated[int | None, "If the rows can use fewer than were planned, the run goes on with these."] = None
    everywhere: Annotated[bool, "Every worker holds every shard."] = False
    rows_skipped: Annotated[int, "Invalid rows that were left out."] = 0
    fingerprint: Annotated[str | None, "Of the rows. Checkpoints keep the first."] = None
    epoch_rows: Annotated[int | None, "If an epoch is not one pass. Spans then count on from pass to pass."] = None
    streams: Annotated[int, "If rows must stay together, how many series of shards there are, each for one worker."] = 0
    shuffle: Annotated[bool, "False keeps the order of a stream's shards."] = True
    node: Annotated[str | None, "The worker that has these shards as its stream, and that alone can train them."] = None


@dataclass(frozen=True)
class Placement:
    shards: Annotated[list[int], "Those that the worker's next task is to hold."]
    wait: Annotated[bool, "The task slots are needed for validation, so ask again."] = False


@dataclass(frozen=True, kw_only=True)
class Claim(Caller):
    have: Annotated[int, "Rows that the worker has been granted and has not pushed. It makes a repeat harmless."] = 0
    rows: Annotated[int, "The fewest that are worth granting, if there are as many."] = 1
    rows_per_second: Annotated[float | None, "The worker's speed, once it has measured that."] = None
    fetch_seconds: Annotated[float, "How long it takes the worker to get other shards."] = 0.0
    hold_seconds: HoldSeconds = None


@dataclass(frozen=True, kw_only=True)
class Grant:
    state: Annotated[
        Literal["train", "wait", "fetch", "finished"],
        "With `wait` there are no rows for now: push what is trained, and claim again. With `fetch` the next rows are "
        "in shards that the worker does not hold, or validation needs its slot.",
    ]
    epoch: Annotated[int, "That the rows belong to, from 1."] = 0
    spans: Annotated[list[list[int]], "Each a shard, and a start and a stop in that shard's order for the epoch."] = (
        field(default_factory=list)
    )
    queued: Annotated[int, "Further rows of the epoch that are set aside for the worker. Others may take them."] = 0
    rows: Annotated[int, "The worker's share of an epoch, at its speed."] = 0
    offset: Annotated[int, "How far into that share these spans take it."] = 0
    rows_trained: Annotated[int, "All that the worker has pushed."] = 0
    pull: Annotated[bool, "The weights that the worker holds are not the ones to train from."] = False
    last: Annotated[bool, "With `finished`: this worker's push ended the run."] = False
