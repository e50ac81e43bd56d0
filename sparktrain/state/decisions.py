"""The leader's decisions, in order, for the followers to apply to their slices. With one server, none is kept."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from sparktrain.protocol.followers import Decision, Report
from sparktrain.protocol.messages import Refusal


class Parts(NamedTuple):
    """The parts of a request's body that the followers have staged, and what they have found in them."""

    upload: str | None
    reports: Sequence[Report]

    def accepted(self) -> Sequence[Report]:
        """Raises the first refusal. One part that is refused refuses the whole."""
        for report in self.reports:
            if report.refusal:
                raise Refusal(*report.refusal)
        return self.reports


NO_PARTS = Parts(None, ())


class Decisions:
    def __init__(self, servers: int) -> None:
        self.count = 0
        self._applied = dict.fromkeys(range(1, servers), 0)
        self._kept: deque[Decision] = deque()  # The latest, from the first that some follower may still ask for.
        self.on_add = lambda: None

    def add(self, method: str, **arguments: Any) -> None:
        """`method` is one of `Replica`."""
        if self._applied:
            self._kept.append((method, arguments))
            self.count += 1
            self.on_add()

    def after(self, server: int, applied: int) -> list[Decision]:
        self._applied[server] = applied = max(applied, self._applied[server])
        while len(self._kept) > self.count - min(self._applied.values()):
            self._kept.popleft()
        return list(self._kept)[len(self._kept) - (self.count - applied) :]
