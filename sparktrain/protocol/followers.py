"""What the servers of one run say to each other. The leader decides, and each follower applies that to its slice."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from sparktrain.protocol.status import ServerStatus, TableStatus

OFFER_HEADER = "Offer"  # The decision under which each follower has its part of this reply.
DECISIONS_HEADER = "Decisions"  # Every server has this push of vectors once it has applied so many.
Kind = Literal["weights", "vectors", "assigned"]  # Of an upload.
Decision = tuple[str, dict[str, Any]]  # The name of a method of `Replica`, and its arguments.


@dataclass(frozen=True)
class Sliced:
    sliced: Annotated[bool, "The caller exchanges each slice with the server that holds it."] = False
    upload: Annotated[str | None, "The name under which the other servers get their parts."] = None


@dataclass(frozen=True)
class Upload:
    upload: Annotated[str, "New with each try of a request."]


@dataclass(frozen=True)
class After:
    after: Annotated[int, "Answer once this many of the leader's decisions are applied."] = 0
    run: Annotated[str | None, "Whose decisions those are."] = None

    def __str__(self) -> str:
        return f"{self.after} {self.run}"

    @classmethod
    def parse(cls, header: str) -> "After":
        after, _, run = header.partition(" ")
        return cls(int(after), run)


@dataclass(frozen=True)
class Report:
    """What a follower has found in its part of an upload."""

    refusal: tuple[str, str, str | None] | None = None
    squares: dict[str, float] = field(default_factory=dict)  # The squared norm of each delta.
    square: float = 0.0  # Of the follower's weights.
    tables: dict[str, tuple[float, float, int]] = field(default_factory=dict)  # As `Sums`, by table.


@dataclass(frozen=True, kw_only=True)
class Sync:
    """A follower's reports. With `wait`, it also asks for the decisions after the `applied` ones."""

    status: ServerStatus
    servers: int
    attempt: int
    certificate: str | None
    run: str | None = None  # Whose slice it holds.
    tables: list[TableStatus] = field(default_factory=list)
    wait: bool = False
    outcome: str | None = None  # Once it has heard it.
    applied: int = 0
    steps: dict[int, float] = field(default_factory=dict)  # How far the versions since its last sync moved its slice.
    reports: dict[str, Report] = field(default_factory=dict)


@dataclass(frozen=True)
class Decided:
    decisions: Annotated[list[Any], "In their order."]
    closed: Annotated[bool, "The driver is about to take the last snapshot."]
    outcome: Annotated[str | None, "How the run has ended."]


@dataclass(frozen=True)
class Ended:
    outcome: Annotated[str | None, "How the run has ended."] = None
    error: Annotated[str | None, "Why the follower has given up on the leader."] = None
