"""The save election: at any moment, at most one worker may publish the model."""

from dataclasses import dataclass, replace

from sparktrain.protocol.nodes import LeaseRequest, LeaseResult

LEASE_SECONDS = 15.0  # A holder renews every few seconds.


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

    def decide(self, request: LeaseRequest, now: float, *, closed: bool) -> LeaseResult:
        if closed:
            self._lease = None
            return "closed"
        lease = self.current(now)
        if lease and (lease.id, lease.worker) == (request.lease, request.worker):
            if request.action == "release":
                self._lease = None
                return "released"
            self._lease = replace(lease, expires=now + LEASE_SECONDS)
            return "approved" if request.action == "publish" else "renewed"
        if request.action != "acquire":
            return "lost"
        if lease:
            return "held"
        self._granted += 1
        self._lease = Lease(f"{self._run}-{self._granted}", request.worker, now + LEASE_SECONDS)
        return "granted"
