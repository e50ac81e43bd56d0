"""The requests and replies of nodes: workers that no cluster manager has started, and that sort out who is who."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from sparktrain.protocol.messages import Caller, Host, Release
from sparktrain.protocol.status import ClosedEpoch, RunId, Version

NodeOutcome = Literal["finished", "diverged", "failed", "interrupted"]
SessionResult = Literal["seated", "taken", "left"]
LeaseAction = Literal["acquire", "publish", "release"]
LeaseResult = Literal["granted", "renewed", "held", "approved", "lost", "released", "closed"]
Silence = Annotated[float | None, "Since a process last renewed this worker's session."]


@dataclass(frozen=True, kw_only=True)
class HandshakeReply:
    run: RunId
    terms: Annotated[dict[str, Any] | None, "Null unless a Node serves. Its form may change in any release."]
    version: Annotated[str | None, "Of sparktrain."] = None


@dataclass(frozen=True, kw_only=True)
class SessionRequest(Caller):
    """A process asks to be a worker, or shows that it still is."""

    process: Annotated[str, "Any text that is new with each start of the worker."]
    version: Release = None
    host: Host = None
    done: Annotated[bool, "The process has nothing left to train or to check."] = False
    leaving: Annotated[bool, "End the session."] = False
    trouble: Annotated[str | None, "With leaving: why, if not because the run has ended."] = None


@dataclass(frozen=True, kw_only=True)
class SessionReply:
    status: Annotated[SessionResult, "The session is the caller's, or another process's, or the caller has left."]
    attempt: Annotated[int, "For the session's process to join with."]
    host: Annotated[str | None, "Where that runs."]
    silent_seconds: Silence
    outcome: Annotated[NodeOutcome | None, "Null while the run goes on."]
    failure: Annotated[str | None, "Why the run has failed."]


@dataclass(frozen=True, kw_only=True)
class LeaseRequest(Caller):
    """A request in the save election."""

    action: Annotated[LeaseAction, "`acquire`, the default, also renews."] = "acquire"
    lease: Annotated[str | None, "The id of the lease that the worker holds, or believes that it does."] = None


@dataclass(frozen=True, kw_only=True)
class LeaseReply:
    status: Annotated[
        LeaseResult,
        "The caller's lease is new (`granted`), runs on (`renewed`), may publish its file (`approved`), has ended "
        "(`released`), or has run out or was never granted (`lost`). With `held`, another lease is running. With "
        "`closed`, the run is, and the only model still to come is the final one.",
    ]
    lease: Annotated[str | None, "Its id, if it is the caller's."]
    holder: Annotated[str | None, "The worker whose lease is running."]
    seconds_left: Annotated[float | None, "Of that lease."]
    version: Version
    epoch: ClosedEpoch


@dataclass(frozen=True, kw_only=True)
class NodeEnding:
    outcome: Annotated[NodeOutcome, "`finished` by default."] = "finished"
    failure: Annotated[str | None, "Why the run has failed."] = None
