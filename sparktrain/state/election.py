"""The save election: at any moment, at most one worker may publish the model."""

from __future__ import annotations

from dataclasses import dataclass, replace

from sparktrain.protocol.nodes import LeaseRequest

LEASE_SECONDS = 15.0  # A holder renews every few seconds.
STATUSES = {
    "granted": "The lease is new, and the caller's.",
    "renewed": "The caller's lease runs on.",
    "held": "Another lease is running.",
    "approved": "The caller's lease is the current one: it may publish what it has written.",
    "lost": "The caller's lease has run out, or was never granted.",
    "released": "The caller's lease has ended.",
    "closed": "The run is closed, so the only model still to come is the final one.",
}


@dataclass(frozen=True)
class Lease:
    id: str  # Never granted twice, also not by another start of the server.
    worker: str
    expires: float


class Election:
    """A lease that has ended never comes back. The holders' fencing rests on that."""

    def __init__(self, run: str) -> None:
        self._run, self._granted = run, 0
        self._lease: Lease | None = None

    def current(self, now: float) -> Lease | None:
        return self._lease if self._lease and now < self._lease.expires else None

    def decide(self, bid: LeaseRequest, now: float, *, closed: bool) -> str:
        """Returns a key of STATUSES."""
        if closed:
            self._lease = None
            return "closed"
        lease = self.current(now)
        if lease and (lease.id, lease.worker) == (bid.lease, bid.worker):
            if bid.action == "release":
                self._lease = None
                return "released"
            self._lease = replace(lease, expires=now + LEASE_SECONDS)
            return "approved" if bid.action == "publish" else "renewed"
        if bid.action != "acquire":
            return "lost"
        if lease:
            return "held"
        self._granted += 1
        self._lease = Lease(f"{self._run}-{self._granted}", bid.worker, now + LEASE_SECONDS)
        return "granted"
