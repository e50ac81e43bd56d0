"""The clock and the faults. Each request, storage call and sleep of the driver is a step at which one can strike."""

from __future__ import annotations

import random
import signal
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from benchmarks.faults.followers import Followers
    from benchmarks.faults.parts import Server
    from benchmarks.faults.workers import Job

MOST_SECONDS, MOST_STEPS = 3000.0, 20_000  # A call that takes longer has hung.
STALLS = (2.0, 20.0, 45.0, 500.0)  # Seconds: some are within the deadlines, and some beyond.
FAULTS = {
    "server killed": 4,
    "server stalled": 2,
    "follower killed": 4,
    "follower stalled": 2,
    "worker killed": 3,
    "worker stalled": 3,
    "job failed": 1,
    "host sick": 4,
    "hosts all sick": 1,
    "driver killed": 2,
    "Ctrl-C": 2,
    "SIGTERM": 2,
    "store down": 3,
    "write unconfirmed": 2,
}
OF_THE_JOB = ("worker", "job", "host")


class Killed(BaseException):
    """The driver is dead. Whatever it goes on to try raises this again, and so has no effect."""


class World:
    def __init__(self, seed: int) -> None:
        self.rng = rng = random.Random(seed)
        self.faults_left, self._odds = rng.randint(1, 8), rng.choice([0.01, 0.03, 0.08])
        self.loss = rng.choice([0.0, 0.05, 0.15])  # The share of requests, and of replies, that is lost.
        self.now = 0.0
        self.log: list[str] = []
        self.met: Counter[str] = Counter()
        self.files: dict[str, bytes] = {}
        self.own_handler = signal.getsignal(signal.SIGTERM)
        self.new_driver()

    def new_driver(self) -> None:
        self.servers: list[Server] = []
        self.job: Job | None = None
        self.followers: Followers | None = None
        self.threads: list[Callable[[], None]] = []
        self.struck: set[str] = set()
        self.store_down_until, self.unconfirmed = 0.0, False
        self.hung = self._on_thread = False
        self._began, self._steps = self.now, 0

    def step(self, seconds: float = 0.01) -> None:
        self.now, self._steps = self.now + seconds, self._steps + 1
        self.hung |= self.now - self._began > MOST_SECONDS or self._steps > MOST_STEPS
        if self.faults_left and self.rng.random() < self._odds:
            self._strike(self.rng.choices(list(FAULTS), list(FAULTS.values()))[0])
        if self.hung or "driver killed" in self.struck:
            raise Killed
        if self.followers:
            self.followers.advance()
        if self.job:
            self.job.advance(seconds)
        if self.threads and not self._on_thread and self.rng.random() < 0.3:
            self.run_threads()

    def run_threads(self) -> None:
        self._on_thread = True
        try:
            while self.threads:
                self.threads.pop(0)()
        finally:
            self._on_thread = False

    def loses(self, what: str) -> bool:
        if lost := self.rng.random() < self.loss:
            self.met[what] += 1
        return lost

    def note(self, what: str) -> None:
        self.met[what] += 1
        self.struck.add(what)
        self.log.append(f"{self.now:8.2f}  {what}")

    def _strike(self, fault: str) -> None:
        server = self.servers[-1] if self.servers and self.servers[-1].alive() else None
        job = self.job if self.job and not self.job.cancelled else None
        signals = fault in ("Ctrl-C", "SIGTERM")
        if (
            (fault.startswith("server") and not server)
            or (fault.startswith("follower") and not (self.followers and server))
            or (fault.startswith(OF_THE_JOB) and not job)
            or (signals and (self._on_thread or self.struck & {"Ctrl-C", "SIGTERM"}))
            or "driver killed" in self.struck
        ):
            return
        if fault == "SIGTERM" and signal.getsignal(signal.SIGTERM) is self.own_handler:
            fault, signals = "driver killed", False  # The run has not begun, or is over: the default action.
        self.faults_left -= 1
        self.note(fault)
        if signals:
            signal.raise_signal(signal.SIGINT if fault == "Ctrl-C" else signal.SIGTERM)
        elif server and fault == "server killed":
            server.stop()
        elif server and fault == "server stalled":
            server.stalled_until = self.now + self.rng.choice(STALLS)
        elif self.followers and fault.startswith("follower"):
            self.followers.strike(fault)
        elif job and fault.startswith(OF_THE_JOB):
            job.strike(fault)
        elif fault == "store down":
            self.store_down_until = self.now + self.rng.choice(STALLS)
        elif fault == "write unconfirmed":
            self.unconfirmed = True
