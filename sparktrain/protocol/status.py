"""The reply of `/v1/status`, and what it says about a run's health. The OpenAPI document quotes the annotations."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from sparktrain.advice import marked
from sparktrain.errors import DivergenceError, ServerError, SparkTrainError

Version = Annotated[int, "The version of the weights."]
RunId = Annotated[str, "The id of this start of the server."]
ClosedEpoch = Annotated[int, "The last epoch that every worker has pushed."]
Metrics = Annotated[dict[str, float], "By name."]
Blamed = Annotated[str | None, "The tensor that is to blame."]
When = Annotated[float, "When, on the clock of the status's `seconds`."]
WorkerState = Literal["running", "waiting", "finished", "stopped", "silent", "not_joined"]
SessionState = Literal["open", "done", "left", "expired"]
RunOutcome = Literal["finished", "stopped", "interrupted", "failed"]
_Preparing = Literal["reading", "waiting_for_executors", "waiting_for_workers", "compiling"]
Phase = Literal[_Preparing, "training", "serving", "saving", "closed", RunOutcome]


@dataclass(frozen=True, kw_only=True)
class Position:
    generation: Annotated[int, "Rises with each attempt that joins as this worker; 0 until one does."]
    epoch: Annotated[int, "Epochs pushed."]
    offset: Annotated[int, "Rows pushed of the next epoch."]
    row_epoch: Annotated[int, "Epochs whose table vectors are pushed."] = 0
    row_offset: Annotated[int, "Rows of the next epoch whose table vectors are pushed."] = 0


@dataclass(frozen=True, kw_only=True)
class ResumePosition(Position):
    """Where a worker that joins goes on from."""

    seq: Annotated[int, "For its next push."]
    row_seq: Annotated[int, "For its next push of vectors."] = 1
    back_off: Annotated[float, "The share of its learning rate to start at: less after a rollback of tables."] = 1.0


@dataclass(frozen=True, kw_only=True)
class WorkerStatus(Position):
    worker: Annotated[str, "Its name."]
    state: Annotated[WorkerState, "What it is doing."]
    straggler: Annotated[bool, "It trains at under two thirds of the median throughput."]
    failing: Annotated[bool, "It has lost a round in the last 2 minutes, and nothing of its has been applied since."]
    attempt: Annotated[int | None, "From its join."]
    host: Annotated[str | None, "From its join."]
    rows: Annotated[int | None, "Its part of an epoch."]
    rows_skipped: Annotated[int, "Invalid rows that it left out."]
    seq: Annotated[int, "Of its last applied push."]
    row_seq: Annotated[int, "Of its last applied push of vectors."]
    epochs_done: Annotated[float, "Epochs trained, with the part of the one under way."]
    loss: Annotated[float | None, "Over its most recent rows."]
    rows_per_second: Annotated[float | None, "Recent rows per second, leaving out its waits for others."]
    staleness: Annotated[int, "The staleness of its last applied push."]
    silent_seconds: Annotated[float | None, "The time since it was last heard from."]
    session: Annotated[
        SessionState | None,
        "Of a node's process: `open` while it is renewed, or `done` if the process also has nothing left to train or "
        "to check; then `left` or `expired`. Null if there has been none, as on Spark.",
    ] = None
    rows_trained: Annotated[int, "Rows in all its applied pushes."] = 0
    steps: Annotated[int, "Batches trained. This and the rest are from its last beat."] = 0
    device: Annotated[str | None, "What it trains on."] = None
    xla: Annotated[bool, "Its steps are compiled with XLA."] = False
    compressed: Annotated[bool, "Its pushes and pulls are sent in 8 or 4 bits."] = False
    startup_seconds: Annotated[float, "Receiving rows and building the model."] = 0.0
    train_seconds: Annotated[float, "Training."] = 0.0
    exchange_seconds: Annotated[float, "Pushing, pulling and waiting."] = 0.0


@dataclass(frozen=True, kw_only=True)
class PushCounts:
    applied: Annotated[int, "Merged."]
    duplicate: Annotated[int, "Repeats of an applied push."]
    rejected: Annotated[int, "Refused."]
    clipped: Annotated[int, "Applied after being scaled down."]


@dataclass(frozen=True, kw_only=True)
class Event:
    number: Annotated[int, "Counts from 1."]
    seconds: When
    kind: Annotated[
        str,
        "An error code, or `clipped`, `round_failed`, `rollback`, `rewound`, `taken_over`, `left`, `refused`, "
        "`long_rounds` or `schedule_over`.",
    ]
    worker: Annotated[str | None, "Whom it concerns."]
    message: Annotated[str, "For people."]
    tensor: Blamed


@dataclass(frozen=True, kw_only=True)
class CheckpointStatus:
    version: Version
    epoch: Annotated[int, "The last closed epoch in it."]
    bytes: Annotated[int, "The size of its tensors."]
    seconds: When
    write_seconds: Annotated[float, "How long the writing took."]
    error: Annotated[str | None, "Why it was not written."]


@dataclass(frozen=True, kw_only=True)
class EndingStatus:
    outcome: Annotated[RunOutcome, "`stopped` is by a callback."]
    reason: Annotated[str | None, "The whole error, or what stopped the run."]
    time: Annotated[float, "When, in seconds since 1970."]


@dataclass(frozen=True, kw_only=True)
class TableStatus:
    table: Annotated[str, "Its position, and its name in a safetensors body."]
    name: Annotated[str, "Its layer's."]
    input_dim: Annotated[int | None, "Null if it takes any id."]
    output_dim: Annotated[int, "The values in a vector."]
    trainable: Annotated[bool, "It takes pushes."]
    slots: Annotated[list[str], "The optimizer state that each vector has."]
    rows: Annotated[int, "The vectors that are stored."]
    bytes: Annotated[int, "Their memory, with their state and their index."]
    rows_prefetched: Annotated[int, "Sent out by this server."]
    rows_pushed: Annotated[int, "Applied by this server."]


@dataclass(frozen=True, kw_only=True)
class ServerStatus:
    server: Annotated[int, "Its number. Server 0 is the driver's."]
    host: Annotated[str | None, "Where workers reach it. Null for server 0."] = None
    port: Annotated[int | None, "Likewise."] = None
    weight_bytes: Annotated[int, "The size of its slice of the weights."]
    memory_bytes: Annotated[int, "The resident memory of its process."]
    cpu_seconds: Annotated[float, "That its process has used."]
    received_bytes: Annotated[int, "In the bodies of requests."]
    sent_bytes: Annotated[int, "In replies that hold tensors."]
    load: Annotated[float, "The mean number of transfers under way or in line, over about 10 s."]


@dataclass(frozen=True, kw_only=True)
class Status:
    run: RunId
    model: Annotated[str, "The model's name."]
    phase: Annotated[Phase, "What the run is doing, or how it has ended."]
    version: Version
    queue_depth: Annotated[int, "Pushes that are arriving or waiting."]
    pushes: PushCounts
    epoch: ClosedEpoch
    epochs: Annotated[int | None, "The number of epochs planned."]
    initial_epoch: Annotated[int, "The epochs before this run. Add it to any epoch here for the number that is shown."]
    progress: Annotated[float, "The share of the planned epochs that is trained."]
    completion: Annotated[float, "The same, but by the slowest worker if workers cannot share their rows."]
    seconds: Annotated[float, "The time since the run began, and until its ending."]
    seconds_left: Annotated[
        float | None, "The time for the rest at the recent throughput, unless the run stands still."
    ]
    loss: Annotated[float | None, "The mean of the running workers' recent losses."]
    metrics: Annotated[Mapping[str, float | None], "Of the latest epoch, by name."]
    rollbacks: Annotated[int, "Returns to the last good weights."]
    closed: Annotated[bool, "The run admits no more pushes."]
    ending: Annotated[EndingStatus | None, "Null until the driver has told it."]
    failure: Annotated[str | None, "Why the run gave up."]
    failure_code: Annotated[str | None, "If the server itself gave up: `diverged`, `worse_merged` or `tables_full`."]
    round_steps: Annotated[int | None, 'The most steps that a round has now, under `frequency="auto"`.']
    shortest_round: Annotated[int | None, "In steps, of the rounds that a fit has pushed to this server."]
    longest_round: Annotated[int | None, "Likewise."]
    schedule_steps: Annotated[str | None, "What a learning-rate schedule counts: `run` or `worker`."]
    workers_planned: Annotated[int, "How many workers the run was started for."]
    workers: Annotated[list[WorkerStatus], "Those that have been heard from."]
    events: Annotated[list[Event], "The last 100, oldest first."]
    checkpoints: Annotated[list[CheckpointStatus], "The last 20, oldest first."]
    tables: Annotated[list[TableStatus], "One for each ServerEmbedding of the model."]
    table_version: Annotated[int, "Rises with every applied push of vectors."]
    table_bytes: Annotated[int, "The memory that all tables take."]
    table_memory: Annotated[int, "The cap on that."]
    row_pushes: PushCounts
    servers: Annotated[Sequence[ServerStatus], "The weight servers that have been heard from."] = ()
    sharded: Annotated[bool, "The run is a fit, whose workers claim rows of shards."] = False

    @property
    def changes(self) -> int:
        """What `Snapshot.changes` would be for a snapshot of this moment."""
        return self.version + self.table_version

    @property
    def may_be_spoiled(self) -> bool:
        """Tables have no last good version, so a snapshot that is taken while a worker fails may hold the cause."""
        if not any(table.trainable for table in self.tables):
            return False
        return self.failure_code == "diverged" or any(one.failing for one in self.workers)

    def count(self, *states: WorkerState) -> int:
        """How many workers are in one of these states."""
        return sum(one.state in states for one in self.workers)

    def planned(self) -> dict[str, WorkerStatus | None]:
        """The workers that the run was started for, by name. None stands for one that has not been heard from."""
        known = {one.worker: one for one in self.workers}
        return {name: known.get(name) for name in map(str, range(self.workers_planned))}

    def error(self) -> SparkTrainError:
        """For a run that has a `failure`."""
        if self.failure_code == "tables_full":
            return ServerError(self.failure, *marked(".\nRaise `table_memory`, or hash the ids into fewer vectors."))
        if self.failure_code == "worse_merged":
            return DivergenceError(
                f"{self.failure}.\nThey have drifted apart between pushes, or their rows differ in kind. ",
                *marked('Use `frequency="auto"` and `repartition=True`, fewer workers, or a lower learning rate.'),
            )
        return DivergenceError(
            f"{self.failure}.\nLower rates and rolling back did not help. Look for huge values in "
            "the data, a loss that takes the log of zero or divides by it, or too high a learning rate."
        )
