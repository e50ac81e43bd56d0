"""The requests of workers that no cluster manager has started, and that must sort out among themselves who is who."""

from __future__ import annotations

from dataclasses import dataclass

from sparktrain.protocol.messages import Caller, Refusal

ACTIONS = ("acquire", "publish", "release")
OUTCOMES = ("finished", "diverged", "failed", "interrupted")


@dataclass(frozen=True, kw_only=True)
class SessionRequest(Caller):
    """A process asks for a worker's seat, or shows that it is still in it."""

    process: str  # Random, and new with each start.
    host: str | None = None
    done: bool = False  # It has nothing left to train or to check.
    leaving: bool = False
    trouble: str | None = None  # Why it is leaving, if not because the run has ended.


@dataclass(frozen=True, kw_only=True)
class LeaseRequest(Caller):
    """A request in the save election."""

    action: str = "acquire"
    lease: str | None = None  # The one that the worker holds, or believes that it does.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.action not in ACTIONS:
            raise Refusal("bad_field", f"action must be {' or '.join(ACTIONS)}")
