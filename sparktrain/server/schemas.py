"""The JSON Schemas of the server's replies. A test holds them to what it really sends, key for key."""

from __future__ import annotations

from typing import Any

from sparktrain.protocol import endings
from sparktrain.protocol.messages import STATUS_OF
from sparktrain.protocol.nodes import OUTCOMES
from sparktrain.state.election import STATUSES

Schema = dict[str, Any]


def _of(type_: str, description: str, *, null: bool = False, **more: Any) -> Schema:
    return {"type": [type_, "null"] if null else type_, "description": description, **more}


def _object(always: dict[str, Schema], sometimes: dict[str, Schema] | None = None) -> Schema:
    return {"type": "object", "required": list(always), "properties": always | (sometimes or {})}


def _list(name: str, description: str) -> Schema:
    return _of("array", description, items=ref(name))


def ref(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


_METRICS = _of("object", "By name.", additionalProperties={"type": "number"})
_VERSION = _of("integer", "The version of the weights.")
_WHEN = _of("number", "When, on the clock of the status's `seconds`.")
_TENSOR = _of("string", "The tensor that is to blame.", null=True)
_LEASE_STATUSES = " ".join(f"`{name}`: {text}" for name, text in STATUSES.items())
_PLACE = {
    "generation": _of("integer", "Rises with each attempt that joins as this worker; 0 until one does."),
    "epoch": _of("integer", "Epochs pushed."),
    "offset": _of("integer", "Rows pushed of the next epoch."),
    "row_epoch": _of("integer", "Epochs whose table rows are pushed."),
    "row_offset": _of("integer", "Rows of data of the next epoch whose table rows are pushed."),
}
_TABLE_VERSION = _of("integer", "Rises with every applied push of rows.")
_OUTCOMES = _object(
    {
        "applied": _of("integer", "Merged."),
        "duplicate": _of("integer", "Repeats of an applied push."),
        "rejected": _of("integer", "Refused."),
        "clipped": _of("integer", "Applied after being scaled down."),
    }
)

_WORKER = _object(
    {
        "worker": _of("string", "Its name."),
        "state": _of(
            "string", "What it is doing.", enum=["running", "waiting", "finished", "stopped", "silent", "not_joined"]
        ),
        "straggler": _of("boolean", "It trains at under two thirds of the median pace."),
        "failing": _of(
            "boolean", "It has lost a round in the last 2 minutes, and nothing of its has been applied since."
        ),
        "attempt": _of("integer", "From its join.", null=True),
        "host": _of("string", "From its join.", null=True),
        "rows": _of("integer", "In one of its epochs.", null=True),
        "rows_skipped": _of("integer", "Invalid rows that it left out."),
        "seq": _of("integer", "Of its last applied push."),
        "row_seq": _of("integer", "Of its last applied push of rows."),
        **_PLACE,
        "epochs_done": _of("number", "Epochs trained, with the part of the one under way."),
        "loss": _of("number", "Over its most recent rows.", null=True),
        "rows_per_second": _of("number", "Recent, and leaving out its waits for other workers.", null=True),
        "staleness": _of("integer", "Of its last applied push."),
        "silent_seconds": _of("number", "Since it was last heard from.", null=True),
    },
    {
        "steps": _of("integer", "Batches trained. This and the rest are from its last beat."),
        "device": _of("string", "What it trains on.", null=True),
        "xla": _of("boolean", "Its steps are compiled with XLA."),
        "startup_seconds": _of("number", "Receiving rows and building the model."),
        "train_seconds": _of("number", "Training."),
        "exchange_seconds": _of("number", "Pushing, pulling and waiting."),
    },
)

_STATUS = _object(
    {
        "run": _of("string", "The id of this start of the server."),
        "model": _of("string", "The model's name."),
        "version": _VERSION,
        "queue_depth": _of("integer", "Pushes that are arriving or waiting."),
        "pushes": _OUTCOMES,
        "epoch": _of("integer", "The last epoch that every worker has pushed."),
        "epochs": _of("integer", "The number planned.", null=True),
        "progress": _of("number", "The share of the planned epochs that is trained."),
        "completion": _of("number", "The same, with workers that train side by side counted as the slowest of them."),
        "seconds": _of("number", "Since the run began, and until its ending."),
        "seconds_left": _of("number", "At the recent pace.", null=True),
        "loss": _of("number", "The mean of the running workers' recent losses.", null=True),
        "metrics": _METRICS,
        "rollbacks": _of("integer", "Returns to the last good weights."),
        "closed": _of("boolean", "The run admits no more pushes."),
        "ending": {"description": "Null until the driver has told it.", "oneOf": [ref("Ending"), {"type": "null"}]},
        "failure": _of("string", "Why the run gave up.", null=True),
        "failure_code": _of("string", "If the server itself gave up: `diverged` or `tables_full`.", null=True),
        "round_steps": _of("integer", 'The most steps that a round has now, under `frequency="auto"`.', null=True),
        "shortest_round": _of("integer", "In steps, of the rounds that a fit has pushed to this server.", null=True),
        "longest_round": _of("integer", "Likewise.", null=True),
        "schedule_steps": _of("string", "What a learning-rate schedule counts: `run` or `worker`.", null=True),
        "workers_planned": _of("integer", "How many the run was started for."),
        "workers": _list("Worker", "Those that have been heard from."),
        "events": _list("Event", "The last 100, oldest first."),
        "checkpoints": _list("Checkpoint", "The last 20, oldest first."),
        "tables": _list("Table", "One for each ServerEmbedding of the model."),
        "table_version": _TABLE_VERSION,
        "table_bytes": _of("integer", "The memory that all tables take."),
        "table_memory": _of("integer", "The cap on that."),
        "row_pushes": _OUTCOMES,
    }
)

SCHEMAS: dict[str, Schema] = {
    "Health": _object({"status": {"const": "ok"}}),
    "Status": _STATUS,
    "Worker": _WORKER,
    "Ending": _object(
        {
            "outcome": _of("string", "`stopped` is by a callback.", enum=list(endings.OUTCOMES)),
            "reason": _of("string", "The whole error, or what stopped the run.", null=True),
            "time": _of("number", "When, in seconds since 1970."),
        }
    ),
    "Table": _object(
        {
            "table": _of("string", "Its position, and its name in a safetensors body."),
            "name": _of("string", "Its layer's."),
            "input_dim": _of("integer", "Null if it takes any id.", null=True),
            "output_dim": _of("integer", "The values in a row."),
            "trainable": _of("boolean", "It takes pushes."),
            "slots": _of("array", "The optimizer state that each row has.", items={"type": "string"}),
            "rows": _of("integer", "Those that are stored."),
            "bytes": _of("integer", "Their memory, with their state and their index."),
            "rows_prefetched": _of("integer", "Sent out by this server."),
            "rows_pushed": _of("integer", "Applied by this server."),
        }
    ),
    "Event": _object(
        {
            "number": _of("integer", "Counts from 1."),
            "seconds": _WHEN,
            "kind": _of(
                "string",
                "An error code, or `clipped`, `round_failed`, `rollback`, `rewound`, `left`, `refused`, "
                "`long_rounds`, `schedule_over` or `worse_merged`.",
            ),
            "worker": _of("string", "Whom it concerns.", null=True),
            "message": _of("string", "For people."),
            "tensor": _TENSOR,
        }
    ),
    "Checkpoint": _object(
        {
            "version": _VERSION,
            "epoch": _of("integer", "The last closed epoch in it."),
            "bytes": _of("integer", "The size of its tensors."),
            "seconds": _WHEN,
            "write_seconds": _of("number", "How long the writing took."),
            "error": _of("string", "Why it was not written.", null=True),
        }
    ),
    "History": _object({"epochs": _list("Epoch", "Those that every worker has pushed.")}),
    "Epoch": _object({"epoch": _of("integer", "Counts from 1."), "metrics": _METRICS}),
    "Tensors": _object({"version": _VERSION, "tensors": _list("Tensor", "In the order of `model.weights`.")}),
    "Tensor": _object(
        {
            "name": _of("string", "Its position, and its name in a safetensors body."),
            "path": _of("string", "Keras's name for it."),
            "shape": _of("array", "Empty for a scalar.", items={"type": "integer"}),
            "dtype": _of("string", "NumPy's name for its type."),
            "role": _of("string", "How it is merged.", enum=["trainable", "statistic", "variance", "fixed"]),
            "norm": _of("number", "Euclidean. Null if it holds an infinity, as a fixed mask may.", null=True),
            "largest": _of("number", "The largest magnitude in it. Null likewise.", null=True),
            "change": _of("number", "The norm of its last change. Null if this server has seen none.", null=True),
            "changed_version": _of("integer", "The version that made that change.", null=True),
        }
    ),
    "Place": _object(
        {
            **_PLACE,
            "seq": _of("integer", "For its next push."),
            "row_seq": _of("integer", "For its next push of rows."),
            "back_off": _of(
                "number", "The share of its learning rate to start at. Below 1 once tables have rolled back."
            ),
        }
    ),
    "Rows": _object({"table_version": _TABLE_VERSION}),
    "Terms": _object(
        {
            "run": _of("string", "The id of this start of the server."),
            "terms": _of("object", "Null unless a Node serves. Its form may change in any release.", null=True),
        }
    ),
    "Seats": _object({"seats": _list("Seat", "One for each planned worker.")}),
    "Seat": _object(
        {
            "worker": _of("string", "Its index."),
            "occupied": _of("boolean", "A process has attended lately, and has not left."),
            "left": _of("boolean", "Its last process has left."),
            "done": _of("boolean", "As its last process has said."),
            "finished": _of("boolean", "The worker has pushed every epoch."),
            "silent_seconds": _of("number", "Since a process last attended.", null=True),
        }
    ),
    "Seated": _object(
        {
            "status": _of("string", "Whose the seat is now.", enum=["seated", "taken", "left"]),
            "attempt": _of("integer", "For the seated process to join with."),
            "host": _of("string", "Where that runs.", null=True),
            "silent_seconds": _of("number", "Since that last attended.", null=True),
            "outcome": _of("string", "Null while the run goes on.", null=True, enum=[*OUTCOMES, None]),
            "failure": _of("string", "Why the run has failed.", null=True),
        }
    ),
    "Lease": _object(
        {
            "status": _of("string", _LEASE_STATUSES, enum=list(STATUSES)),
            "lease": _of("string", "Its id, if it is the caller's.", null=True),
            "holder": _of("string", "The worker whose lease is running.", null=True),
            "seconds_left": _of("number", "Of that lease.", null=True),
            "version": _VERSION,
            "epoch": _of("integer", "The last epoch that every worker has pushed."),
        }
    ),
    "Flushed": _object({"version": _VERSION}),
    "Waiting": _object({"waiting": {"const": True}}),
    "Nothing": _object({}),
    "Error": _object(
        {
            "code": _of("string", "Names the cause.", examples=sorted(STATUS_OF)),
            "message": _of("string", "For people."),
        },
        {"tensor": _TENSOR},
    ),
}
