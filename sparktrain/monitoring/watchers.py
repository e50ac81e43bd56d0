"""The pages and terminals that follow a run, and whether each has heard how it ended."""

import time
from collections import defaultdict
from collections.abc import Hashable, Iterator

import gevent
from gevent.event import Event

MAX_WATCHERS = 1000
LATE_SECONDS = 2.0  # A watcher that is this late for its next look has left.
TICK_SECONDS = 10.0  # A held request gets a sign of life this often, or a proxy would drop it.
HOLD_SECONDS = 6 * 3600.0
# A browser opens six connections to a server. If its tabs held them all, none of them could ask for data.
MAX_HELD_PER_BROWSER = 4
POLL_SECONDS = 0.02


class Watchers:
    """Those who follow a run. Each is known by the name that it sends in the watching header."""

    def __init__(self) -> None:
        self._due: dict[str, float] = {}  # When each will have looked again, if it is still there.
        self._held: defaultdict[Hashable, list[Event]] = defaultdict(list)
        self._ended = False

    def looked(self, name: str, pause: float) -> None:
        self._due.pop(name, None)
        self._due[name] = time.monotonic() + pause + LATE_SECONDS
        if len(self._due) > MAX_WATCHERS:
            del self._due[next(iter(self._due))]

    def told(self, name: str) -> None:
        self._due.pop(name, None)

    def hold(self, browser: Hashable, name: str) -> Iterator[None]:
        """Yields at once and at every tick, until the run ends or newer tabs of this browser need the connection."""
        if sum(map(len, self._held.values())) >= MAX_WATCHERS:  # The other connections are for the workers.
            return
        release, held = Event(), self._held[browser]
        held.append(release)
        for older in held[:-MAX_HELD_PER_BROWSER]:
            older.set()
        deadline = time.monotonic() + HOLD_SECONDS
        try:
            while not (self._ended or release.is_set()) and time.monotonic() < deadline:
                yield
                release.wait(TICK_SECONDS)
            self.looked(name, 0.0)  # The reply has yet to be sent.
        finally:
            held.remove(release)
            if not held:
                del self._held[browser]

    def end(self) -> None:
        self._ended = True
        for held in self._held.values():
            for release in held:
                release.set()

    def present(self) -> bool:
        """Whether anybody is watching who has not heard the ending."""
        now = time.monotonic()
        return bool(self._held) or any(now < due for due in self._due.values())

    def wait_until_told(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.present() and time.monotonic() < deadline:
            gevent.sleep(POLL_SECONDS)
