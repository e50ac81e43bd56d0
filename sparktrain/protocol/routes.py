"""Every route, declared once. The server's routing and parsing, the client and the OpenAPI document all read this."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Literal

from sparktrain.protocol import messages, nodes, replies
from sparktrain.protocol.status import ResumePosition, Status

SAFETENSORS, JSON, HTML = "application/octet-stream", "application/json", "text/html"


@dataclass(frozen=True)
class Route:
    name: str  # The OpenAPI document's operationId.
    method: Literal["GET", "POST"]
    path: str
    summary: str
    _: KW_ONLY
    takes: tuple[type, ...] = ()  # The messages whose fields make up the path and the query string.
    optional: type | None = None  # One of those, which the caller may leave out as a whole.
    body: str | None = None  # What the request's body holds, if it may have one.
    needs_body: bool = False
    reply: type | str = replies.Empty  # A dataclass that is sent as JSON, or else a media type.
    # For a reply with weights, the statuses that it can have: 200 with them, 202 to wait, 204 if they are unchanged.
    weights: tuple[int, ...] = ()
    access: Literal["anyone", "view_token", "token"] = "token"


# Training.
JOIN = Route(
    "join", "POST", "/v1/workers/{worker}/join", "Fence earlier attempts.", takes=(messages.Join,), reply=ResumePosition
)
BEAT = Route("beat", "POST", "/v1/workers/{worker}/beat", "A sign of life.", takes=(messages.Beat,))
FAIL = Route("failure", "POST", "/v1/workers/{worker}/failure", "Report a lost round.", takes=(messages.Failure,))
PULL = Route(
    "pull",
    "GET",
    "/v1/weights",
    "The newest weights.",
    takes=(messages.WeightsOptions, messages.Pull),
    optional=messages.Pull,
    reply=SAFETENSORS,
    weights=(200, 202, 204),
)
PUSH = Route(
    "push",
    "POST",
    "/v1/updates",
    "Apply a push, once.",
    takes=(messages.Push, messages.WeightsOptions),
    body="A safetensors file: deltas, and values for statistics.",
    needs_body=True,
    reply=SAFETENSORS,
    weights=(200, 202),
)

# The driver's.
HEALTH = Route("health", "GET", "/health", "Liveness.", reply=replies.Health, access="anyone")
FLUSH = Route("flush", "POST", "/v1/flush", "Wait out arriving pushes.", takes=(messages.Flush,), reply=replies.Flushed)
SNAPSHOT = Route(
    "snapshot", "GET", "/v1/snapshot", "A checkpoint with no checksum.", takes=(messages.Slots,), reply=SAFETENSORS
)
CHECKPOINTED = Route("checkpointed", "POST", "/v1/checkpoints", "Show a checkpoint.", takes=(messages.Checkpoint,))
OUTCOME = Route(
    "outcome", "POST", "/v1/outcome", "Show the run's ending.", takes=(messages.Outcome,), body="The reason, in UTF-8."
)
LOCKSTEP = Route("lockstep", "POST", "/v1/lockstep", "Whether workers wait at epochs.", takes=(messages.Lockstep,))
EPOCH_WEIGHTS = Route(
    "epochWeights",
    "GET",
    "/v1/epochs/{epoch}/weights",
    "The weights of an epoch that waits for the driver.",
    takes=(messages.AtEpoch, messages.WeightsOptions),
    reply=SAFETENSORS,
    weights=(200,),
)
RELEASE_EPOCH = Route(
    "review",
    "POST",
    "/v1/epochs/{epoch}/review",
    "The driver is done with an epoch.",
    takes=(messages.AtEpoch, messages.EpochDecision),
    body="A safetensors file with any weights to set, and `metrics` in its metadata.",
)
METRIC_STATE = Route(
    "metricState",
    "GET",
    "/v1/epochs/{epoch}/metric-state",
    "The sums of the metrics' variables.",
    takes=(messages.AtEpoch,),
    reply=SAFETENSORS,
)
SET_METRICS = Route(
    "setMetrics",
    "POST",
    "/v1/epochs/{epoch}/metrics",
    "Put results in place of an epoch's means.",
    takes=(messages.AtEpoch,),
    body="A safetensors file with a float64 tensor for each metric.",
)

# For those who watch.
STATUS = Route("status", "GET", "/v1/status", "The run's state.", reply=Status, access="view_token")
HISTORY = Route(
    "history",
    "GET",
    "/v1/history",
    "Metrics per epoch.",
    takes=(messages.AfterEpoch,),
    reply=replies.HistoryReply,
    access="view_token",
)
TENSORS = Route("tensors", "GET", "/v1/tensors", "Tensor statistics.", reply=replies.TensorsReply, access="view_token")
DASHBOARD = Route("dashboard", "GET", "/", "The dashboard.", reply=HTML, access="view_token")
DASHBOARD_DATA = Route(
    "dashboardData",
    "GET",
    "/dashboard.json",
    "Its data, which any release may change.",
    reply=JSON,
    access="view_token",
)
PROMETHEUS = Route("metrics", "GET", "/metrics", "For Prometheus.", reply="text/plain", access="view_token")
OPENAPI = Route("openapi", "GET", "/openapi.json", "This document.", reply=JSON, access="view_token")

# For nodes.
HANDSHAKE = Route("terms", "GET", "/v1/terms", "What all nodes must agree on.", reply=nodes.HandshakeReply)
SESSIONS = Route("seats", "GET", "/v1/seats", "Which workers have a process.", reply=nodes.SessionsReply)
SESSION = Route(
    "seat",
    "POST",
    "/v1/workers/{worker}/seat",
    "Open, renew or end a process's session as this worker.",
    takes=(nodes.SessionRequest,),
    reply=nodes.SessionReply,
)
LEASE = Route(
    "saveLease", "POST", "/v1/save-lease", "The save election.", takes=(nodes.LeaseRequest,), reply=nodes.LeaseReply
)
END_SESSIONS = Route("ending", "POST", "/v1/ending", "Tell the nodes how the run has ended.", takes=(nodes.NodeEnding,))
