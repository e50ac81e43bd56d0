"""The API's description. Fields come from the messages that the routes parse, and permissions from `access`."""

from __future__ import annotations

import re
from typing import Any

import sparktrain
from sparktrain.protocol import messages
from sparktrain.protocol.messages import Beat, Checkpoint, EpochDecision, Failure, Join, Pull, Push, RowPush, fields_of
from sparktrain.protocol.nodes import LeaseRequest, SessionRequest
from sparktrain.server import access
from sparktrain.server.schemas import SCHEMAS, Schema, ref

Fields = dict[str, tuple[type, bool]]

_TYPES: dict[type, Schema] = {
    str: {"type": "string", "maxLength": messages.MAX_TEXT},
    int: {"type": "integer", "minimum": 0, "exclusiveMaximum": messages.MAX_NUMBER},
    float: {"type": "number"},
    bool: {"type": "boolean"},
}
_MEANINGS = {
    "action": "`acquire`, which also renews, and is the default; `publish`; or `release`.",
    "after": "Leave out the epochs up to this one.",
    "attempt": "Rises with each attempt of a task.",
    "base": "The version that the worker trains from.",
    "bytes": "The size of the tensors.",
    "device": "What the worker trains on.",
    "done": "The process has nothing left to train or to check.",
    "epoch": "Counts from 1.",
    "epochs_done": "With the part of the one under way.",
    "error": "Why the checkpoint was not written.",
    "exchange_seconds": "Spent pushing, pulling and waiting; or for a push, on one round's exchanges.",
    "final": "Close the run first.",
    "failure": "Why the run has failed. A flush takes it only with final.",
    "fixed": "False leaves frozen and integer weights out of the reply.",
    "generation": "From the join. It may be left out while nobody has joined as this worker.",
    "host": "Where the worker runs.",
    "learning_rate": "For the workers, from now on.",
    "lease": "The id of the lease that the worker holds.",
    "leaving": "Give up the seat.",
    "loss": "Of the round so far.",
    "merged_loss": "Of the final weights, if that is clearly worse than the loss.",
    "offset": "The rows of the epoch that are now done; 0 ends the epoch.",
    "on": "False lets workers start an epoch before the last one has been reviewed.",
    "once": "Any text that is new with each report, so that a repeat is not counted.",
    "order_digest": "Any text that changes with the order in which an epoch takes the worker's rows.",
    "outcome": "`finished`, the default; `failed`; `interrupted`; for nodes, `diverged`; for watchers, `stopped`.",
    "process": "Any text that is new with each start of the worker.",
    "reason": "Why the round was thrown away.",
    "rows": "Behind this push; or for a join, in one epoch.",
    "fingerprint": "Of the rows of all workers together. Checkpoints keep the first that is given.",
    "rows_digest": "Any text that changes with the worker's rows.",
    "rows_skipped": "Invalid rows that the worker left out.",
    "run": "From the status. With it, the request cannot reach a later start of the server.",
    "seq": "Counts this worker's applied pushes, from 1. Pushes of rows have a count of their own.",
    "slots": "False leaves the optimizers' state out of the reply.",
    "startup_seconds": "Spent receiving rows and building the model.",
    "steps": "Batches trained.",
    "stop": "Close the run.",
    "takeover": "Ask for the place of a later attempt that has gone silent.",
    "tensor": "The one that is to blame.",
    "train_seconds": "Spent training; or for a push, on its round.",
    "trouble": "With leaving: why, for the events.",
    "untouched": "The pulled weights fail before any training.",
    "verified": "The worker has checked that this unusually large move lowers its loss.",
    "version": "Of the weights.",
    "wait": "Answer once those who watch the run have heard.",
    "worker": "1 to 64 letters, digits, dots, dashes or underscores.",
    "write_seconds": "How long the writing took.",
    "xla": "The steps are compiled with XLA.",
}
_FILE: Schema = {"application/octet-stream": {}}
_GUIDANCE = {
    "running": "How many workers are running.",
    "learning_rate": "Once a callback has set it.",
    "round_steps": 'The most steps for the next round, in a fit with `frequency="auto"`.',
    "schedule_step": "Where the pushes so far have taken the model's learning-rate schedule.",
    "schedule_tick": "How far one step of one worker takes that schedule.",
}
_HEADERS = {
    messages.VERSION_HEADER: {"required": True, "schema": {"type": "integer"}},
    **{
        messages.GUIDANCE_HEADERS[name]: {
            "description": _GUIDANCE[name],
            "required": required,
            "schema": {"type": "integer" if type_ is int else "number"},
        }
        for name, (type_, required) in fields_of(messages.Guidance).items()
    },
}


def document() -> dict[str, Any]:
    return {
        "openapi": "3.1.0",
        "info": {"title": "sparktrain weight server", "version": sparktrain.__version__},
        "servers": [{"url": "."}],  # Beside this document, and so right behind a proxy's prefix too.
        "paths": _paths(),
        "components": {
            "schemas": SCHEMAS,
            "securitySchemes": {
                "token": {"type": "http", "scheme": "bearer", "description": "The run's token."},
                "viewToken": {"type": "http", "scheme": "bearer", "description": "From the dashboard's link."},
                "link": {"type": "apiKey", "in": "query", "name": "token", "description": "The view token only."},
            },
        },
    }


def _paths() -> dict[str, Any]:
    weights = {"200": {"description": "The weights, as a safetensors file.", "headers": _HEADERS, "content": _FILE}}
    turn = weights | _json("Waiting", "202", "It is not this worker's turn. Pull until it is.")
    unchanged = {"204": {"description": "`base` is still the newest version.", "headers": _HEADERS}}
    fixed: Fields = {"fixed": (bool, False)}
    pull = {name: (type_, False) for name, (type_, _) in fields_of(Pull).items()}
    delta = {"description": "A safetensors file: deltas, and values for statistics.", "required": True}
    metrics = {"description": "A safetensors file with any weights to set, and `metrics` in its metadata."}
    results = {"description": "A safetensors file with a float64 tensor for each metric."}
    slots: Fields = {"slots": (bool, False)}
    ids = {"description": "A safetensors file with `T/ids` for some tables T.", "required": True}
    rows = {"description": "A safetensors file with `T/ids` and `T/deltas`, and optionally more.", "required": True}
    ending: Fields = {"outcome": (str, False), "failure": (str, False)}
    outcome: Fields = {"outcome": (str, False), "wait": (bool, False)}
    reason = {"description": "The reason, as UTF-8 text."}
    done, worker, epoch = _json("Nothing"), "/v1/workers/{worker}", "/v1/epochs/{epoch}"
    return dict(
        [
            _route("get /", "dashboard", "The dashboard.", _raw("text/html")),
            _route("get /dashboard.json", "dashboardData", "The page's own. It may change in any release.", _raw()),
            _route("get /health", "health", "Liveness.", _json("Health")),
            _route("get /metrics", "metrics", "For Prometheus.", _raw("text/plain")),
            _route("get /openapi.json", "openapi", "This document.", _raw()),
            _route("get /v1/status", "status", "The run's state.", _json("Status")),
            _route("get /v1/history", "history", "Metrics per epoch.", _json("History"), {"after": (int, False)}),
            _route("get /v1/tensors", "tensors", "Statistics of each tensor.", _json("Tensors")),
            _route("get /v1/weights", "pull", "The newest weights.", turn | unchanged, pull | fixed),
            _route("get /v1/snapshot", "snapshot", "A checkpoint without its checksum.", _raw(*_FILE), slots),
            _route("post /v1/updates", "push", "Apply a push, once.", turn, fields_of(Push) | fixed, delta),
            _route("post /v1/tables/prefetch", "prefetch", "Rows of the tables.", _raw(*_FILE), slots, ids),
            _route("post /v1/tables/updates", "pushRows", "Apply rows, once.", _json("Rows"), fields_of(RowPush), rows),
            _route(
                "post /v1/flush",
                "flush",
                "Wait out arriving pushes.",
                _json("Flushed"),
                {"final": (bool, False), "failure": (str, False)},
            ),
            _route("post /v1/lockstep", "lockstep", "Whether workers wait for reviews.", done, {"on": (bool, False)}),
            _route("post /v1/checkpoints", "checkpointed", "Put a checkpoint on show.", done, fields_of(Checkpoint)),
            _route("post /v1/outcome", "outcome", "Put the run's ending on show.", done, outcome, reason),
            _route(f"post {worker}/join", "join", "Fence earlier attempts.", _json("Place"), fields_of(Join)),
            _route(f"post {worker}/beat", "beat", "A sign of life.", done, fields_of(Beat)),
            _route(f"post {worker}/failure", "failure", "Report a round thrown away.", done, fields_of(Failure)),
            _route(f"get {epoch}/weights", "epochWeights", "The weights of an epoch under review.", weights, fixed),
            _route(f"post {epoch}/review", "review", "End an epoch's review.", done, fields_of(EpochDecision), metrics),
            _route(f"get {epoch}/metric-state", "metricState", "The sums of the metrics' variables.", _raw(*_FILE)),
            _route(
                f"post {epoch}/metrics", "setMetrics", "Put results in place of an epoch's means.", done, None, results
            ),
            _route("get /v1/terms", "terms", "What the nodes of this run must agree on.", _json("Terms")),
            _route("get /v1/seats", "seats", "Which workers have a process.", _json("Seats")),
            _route(f"post {worker}/seat", "seat", "Take or leave a seat.", _json("Seated"), fields_of(SessionRequest)),
            _route("post /v1/save-lease", "saveLease", "The save election.", _json("Lease"), fields_of(LeaseRequest)),
            _route("post /v1/ending", "ending", "Tell the seated how the run has ended.", done, ending),
        ]
    )


def _route(
    line: str, name: str, summary: str, replies: Schema, fields: Fields | None = None, body: Schema | None = None
) -> tuple[str, Schema]:
    method, path = line.split()
    in_path: Fields = {one: (int if one == "epoch" else str, True) for one in re.findall(r"{(\w+)}", path)}
    schemes = ["token", "viewToken", "link"] if path in access.VIEWABLE else ["token"]
    operation = {
        "operationId": name,
        "summary": summary,
        "security": [] if path in access.OPEN else [{scheme: []} for scheme in schemes],
        "parameters": [
            {
                "name": one,
                "in": "path" if one in in_path else "query",
                "required": required,
                "description": _MEANINGS[one],
                "schema": _TYPES[type_],
            }
            for one, (type_, required) in ((fields or {}) | in_path).items()
        ],
        "responses": replies | _json("Error", "default", "Refused. The weights are as they were."),
    }
    if body:
        operation["requestBody"] = body | {"content": _FILE}
    return path, {method: operation}


def _json(schema: str, status: str = "200", description: str = "Done.") -> Schema:
    return {status: {"description": description, "content": {"application/json": {"schema": ref(schema)}}}}


def _raw(media_type: str = "application/json") -> Schema:
    return {"200": {"description": "Done.", "content": {media_type: {}}}}
