"""How a run has ended, as the driver tells it to the server, the dashboard and the report."""

from __future__ import annotations

from dataclasses import dataclass

from sparktrain.protocol.status import RunOutcome

MAX_REASON_BYTES = 32 << 10
_GAP = b"\n[...]\n"


@dataclass(frozen=True)
class Ending:
    """A callback has "stopped" a run, and Ctrl-C or SIGTERM has "interrupted" one.

    `reason` names that callback and its epoch, or is the whole error of a run that has "failed".
    """

    outcome: RunOutcome
    reason: str | None = None


def bounded(reason: str) -> str:
    """At most MAX_REASON_BYTES of UTF-8. The middle goes, since an error has its cause first and its remedy last."""
    data = reason.encode(errors="backslashreplace")
    if len(data) > MAX_REASON_BYTES:
        half = (MAX_REASON_BYTES - len(_GAP)) // 2
        data = data[:half] + _GAP + data[-half:]
    return data.decode(errors="ignore")  # A cut may fall inside a character.
