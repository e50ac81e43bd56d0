"""Every route, declared once. The server's routing and parsing, the client and the OpenAPI document all read this."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Literal

from sparktrain.protocol import claims, followers, messages, nodes, replies
from sparktrain.protocol.followers import Sliced
from sparktrain.protocol.messages import AtEpoch, Pull, WeightsOptions
from sparktrain.protocol.status import ResumePosition, Status

SAFETENSORS, JSON, HTML = "application/octet-stream", "application/json", "text/html"


@dataclass(frozen=True)
class Route:
    method: Literal["GET", "POST"]
    path: str
    name: str  # The OpenAPI document's operationId.
    summary: str
    takes: Sequence[type] = ()  # The messages whose fields make up the path and the query string.
    reply: type | str = replies.Empty  # A dataclass that is sent as JSON, or else a media type.
    _: KW_ONLY
    optional: type | None = None  # One of `takes`, which the caller may leave out as a whole.
    body: str | None = None  # What the request's body holds, if it may have one.
    needs_body: bool = False
    # For a reply with weights, the statuses that it can have: 200 with them, 202 to wait, 204 if they are unchanged.
    weights: tuple[int, ...] = ()
    access: Literal["anyone", "view_token", "token"] = "token"
    internal: bool = False  # Only sparktrain's own processes call it, so it may change in any release.


get, post, _view = partial(Route, "GET"), partial(Route, "POST"), partial(Route, "GET", access="view_token")
_own_get, _own_post = partial(get, internal=True), partial(post, internal=True)
_WORKER, _EPOCH = "/v1/workers/{worker}", "/v1/epochs/{epoch}"

# For workers.
JOIN = post(f"{_WORKER}/join", "join", "Fence earlier attempts.", [messages.Join], ResumePosition)
BEAT = post(f"{_WORKER}/beat", "beat", "A sign of life.", [messages.Beat])
FAIL = post(f"{_WORKER}/failure", "failure", "Report a round thrown away.", [messages.Failure])
CLAIM = _own_post(f"{_WORKER}/claim", "claim", "More rows to train.", [claims.Claim], claims.Grant)
PULL = get(
    "/v1/weights",
    "pull",
    "The weights.",
    [WeightsOptions, Pull, Sliced],
    SAFETENSORS,
    optional=Pull,
    weights=(200, 202, 204),
)
PUSH = post(
    "/v1/updates",
    "push",
    "Apply a push, once.",
    [messages.Push, WeightsOptions, Sliced],
    SAFETENSORS,
    body="A safetensors file: deltas, and values for statistics.",
    needs_body=True,
    weights=(200, 202),
)
LOCAL_STATE = get("/v1/local-state", "localState", "The mean state of the workers' optimizers.", reply=SAFETENSORS)
SEND_STATE = post(
    f"{_WORKER}/local-state",
    "sendState",
    "Add to that mean.",
    [messages.LocalState],
    body="A safetensors file of floats.",
    needs_body=True,
)

# For the driver.
HEALTH = get("/health", "health", "Liveness.", reply=replies.Health, access="anyone")
SHARDS = _own_post(
    "/v1/shards",
    "shards",
    "The rows are cut into shards.",
    [claims.ShardsReady],
    body="A safetensors file with `sizes`, the rows of each shard as int64.",
    needs_body=True,
)
PLACE = _own_post(
    f"{_WORKER}/place", "place", "Choose the shards of its next task.", [messages.Caller], claims.Placement
)
FLUSH = post("/v1/flush", "flush", "Wait out arriving pushes.", [messages.Flush], replies.Flushed)
SNAPSHOT = get(
    "/v1/snapshot",
    "snapshot",
    "A checkpoint without its checksum.",
    [messages.Slots, WeightsOptions, Sliced],
    SAFETENSORS,
)
CHECKPOINTED = post("/v1/checkpoints", "checkpointed", "Put a checkpoint on show.", [messages.Checkpoint])
OUTCOME = _own_post(
    "/v1/outcome", "outcome", "Put the ending on show.", [messages.Outcome], body="The reason, in UTF-8."
)
EPOCH_WEIGHTS = _own_get(
    f"{_EPOCH}/weights",
    "epochWeights",
    "As the epoch closed.",
    [AtEpoch, WeightsOptions, Sliced],
    SAFETENSORS,
    weights=(200,),
)
RELEASE_EPOCH = _own_post(
    f"{_EPOCH}/review",
    "review",
    "The driver is done with an epoch.",
    [AtEpoch, messages.EpochDecision, Sliced],
    body="A safetensors file with any weights to set, and `metrics` in its metadata.",
)
METRIC_STATE = get(f"{_EPOCH}/metric-state", "metricState", "Sums of the metrics' variables.", [AtEpoch], SAFETENSORS)
SET_METRICS = post(
    f"{_EPOCH}/metrics", "setMetrics", "Replace an epoch's means.", [AtEpoch], body="A float64 tensor for each metric."
)

# For those who watch.
STATUS = _view("/v1/status", "status", "The run's state.", reply=Status)
HISTORY = _view("/v1/history", "history", "Metrics per epoch.", [messages.AfterEpoch], replies.HistoryReply)
TENSORS = _view("/v1/tensors", "tensors", "Statistics of each tensor.", reply=replies.TensorsReply)
DASHBOARD = _view("/", "dashboard", "The dashboard.", reply=HTML)
DASHBOARD_DATA = _view("/dashboard.json", "dashboardData", "The page's own. It may change in any release.", reply=JSON)
PROMETHEUS = _view("/metrics", "metrics", "For Prometheus.", reply="text/plain")
OPENAPI = _view("/openapi.json", "openapi", "This document.", reply=JSON)

# For nodes.
HANDSHAKE = _own_get("/v1/terms", "terms", "What the nodes of this run must agree on.", reply=nodes.HandshakeReply)
SESSION = _own_post(
    f"{_WORKER}/seat", "seat", "Open, renew or end a session.", [nodes.SessionRequest], nodes.SessionReply
)
LEASE = post("/v1/save-lease", "saveLease", "The save election.", [nodes.LeaseRequest], nodes.LeaseReply)
END_SESSIONS = _own_post("/v1/ending", "ending", "Tell the nodes how the run has ended.", [nodes.NodeEnding])

# For a run with several servers: the leader's, and then a follower's.
SYNC = _own_post("/v1/servers/sync", "sync", "Report, and get decisions.", reply=followers.Decided, body="JSON.")
FOLLOWERS = _own_get("/v1/servers", "servers", "The addresses of the other servers.", reply=JSON)
LOAD_SLICE = _own_post("/v1/slice", "loadSlice", "Start on a run.", body="As a server's standard input.")
UPLOAD = _own_post("/v1/slice/upload", "upload", "Stage a part of a request.", [followers.Upload], body="Tensors.")
DOWNLOAD = _own_get("/v1/slice/offer", "download", "Its part of a reply.", [followers.After], SAFETENSORS)
SLICE_ENDED = _own_get("/v1/slice/ending", "sliceEnding", "Wait a moment for the run's end.", reply=followers.Ended)
