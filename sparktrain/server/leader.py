"""The driver's server as the leader of the others. It never waits for them to apply a decision."""

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any

import gevent
import msgspec
from flask import g
from gevent.event import Event

from sparktrain.monitoring.monitor import Monitor
from sparktrain.protocol import routes, sliced_client
from sparktrain.protocol.client import Address, Client, Read, UnreachableError
from sparktrain.protocol.followers import OFFER_HEADER, After, Decided, Kind, Report, Sliced, Sync
from sparktrain.protocol.messages import Refusal
from sparktrain.protocol.replies import TensorStatus
from sparktrain.protocol.status import ServerStatus, TableStatus
from sparktrain.server import bodies
from sparktrain.server.gate import handles
from sparktrain.server.load import METER
from sparktrain.state.decisions import NO_PARTS, Parts

HOLD_SECONDS, SHORT_HOLD_SECONDS = 1.0, 0.05  # The second for a follower that waits for its slice.
ASK_SECONDS, DOWNLOAD_SECONDS = 1.0, 30.0


class Signal:
    """Wakes whoever waits for a condition that may have come true."""

    def __init__(self) -> None:
        self._event = Event()

    def send(self) -> None:
        event, self._event = self._event, Event()
        event.set()

    def wait(self, condition: Callable[[], object], seconds: float) -> bool:
        with gevent.Timeout(seconds, False):
            while not condition():
                self._event.wait()
        return bool(condition())


def end_process(why: str) -> None:
    """The driver, or a follower's parent, reads the cause from the log, and starts another."""
    print(f"ServerError: {why}", file=sys.stderr, flush=True)
    os._exit(70)


class Leader:
    def __init__(self, monitor: Monitor, token: str) -> None:
        self._monitor, self._state, self._token = monitor, monitor.state, token
        self._count = monitor.state.plan.servers - 1
        self._known: dict[int, Sync] = {}  # The last word of each follower.
        self._heard: dict[int, float] = {}  # When, of those that hold their slices.
        self._reports: dict[str, dict[int, Report]] = {}  # By upload.
        self._tensors: dict[int, list[TensorStatus]] = {}
        self._final: list[ServerStatus] = []  # Like the rest of the status, they stand still once the run has ended.
        self._decided, self._reported = Signal(), Signal()
        self._state.decisions.on_add = self._decided.send

    @handles(routes.SYNC)
    def sync(self) -> Decided:
        sync, state = msgspec.json.decode(bodies.read_bytes(bodies.MOST_JSON_BYTES), type=Sync), self._state
        server, follows = sync.status.server, sync.run == state.plan.run
        if sync.servers != state.plan.servers:
            raise Refusal("bad_field", f"the run has {state.plan.servers} servers, and not {sync.servers}")
        known = self._known.setdefault(server, sync)
        if sync.attempt < known.attempt:
            raise Refusal("superseded", f"a later process has become server {server}")
        if sync.attempt > known.attempt and server in self._heard:
            self._lose(server, "was replaced")
        self._known[server] = sync
        if follows:
            self._heard[server] = state.clock()
            for upload in sync.reports.keys() & self._reports.keys():
                self._reports[upload][server] = sync.reports[upload]
            for version, step in sync.steps.items():
                self._monitor.moved(version, server, step)
        self._reported.send()

        def outcome() -> str | None:
            return ending.outcome if (ending := self._monitor.ending) else None

        def has_news() -> bool:
            return (follows and state.decisions.count > sync.applied) or outcome() != sync.outcome

        if sync.wait:
            self._decided.wait(has_news, HOLD_SECONDS if follows else SHORT_HOLD_SECONDS)
        decisions = state.decisions.after(server, sync.applied) if follows and sync.wait else []
        return Decided(decisions, state.closed, outcome())

    @handles(routes.FOLLOWERS)
    def followers(self) -> dict[str, Any]:
        fields = ("host", "port", "certificate")
        found = {one: {name: getattr(self._address(one), name) for name in fields} for one in self._known}
        return {"followers": [(found.get(one), one in self._heard) for one in range(1, self._count + 1)]}

    def admit(self, sliced: Sliced, kind: Kind, *, verified: bool = False) -> None:
        """Let the followers read their parts of the request at hand. They keep them until it ends, at the latest."""
        if upload := sliced.upload:
            self._reports[upload] = {}
            self._state.decisions.add("admit", upload=upload, kind=kind, verified=verified)
            g.held.callback(self._reports.pop, upload, None)
            g.held.callback(self._state.decisions.add, "discard", upload=upload)

    def parts(self, sliced: Sliced) -> Parts:
        """Once every follower has read and checked its part."""
        if not sliced.upload:
            return NO_PARTS
        reports = self._reports[sliced.upload]
        while not self._reported.wait(lambda: len(reports) == self._count, HOLD_SECONDS):
            if g.connection.is_gone():
                raise Refusal("truncated", "the caller has gone")
        return Parts(sliced.upload, [reports[server] for server in sorted(reports)])

    def require(self, sliced: Sliced | None = None) -> None:
        """That all slices are there; and of a caller that sends tensors, that it sends them to all servers."""
        if len(self._heard) < self._count:
            raise Refusal("busy", "the other servers are starting; try again")
        if sliced and self._count and not sliced.sliced:
            raise Refusal("bad_field", "this run has several servers, so only its own workers can call this route")

    @property
    def position(self) -> After:
        return After(self._state.decisions.count, self._state.plan.run)

    def tell_ending(self) -> None:
        """The driver is about to stop this server, and a follower that had not heard why would wait for the next."""
        self._final = self.statuses()
        self._decided.send()
        self._reported.wait(lambda: all(one.outcome for one in self._known.values()), HOLD_SECONDS)

    def offered(self) -> dict[str, str]:
        """The header that leads a caller to the followers' parts of the last decision."""
        return {OFFER_HEADER: str(self.position)} if self._count else {}

    def download(self, offered: dict[str, str], read: Read) -> list[Any]:
        """Those parts, for a caller that speaks only to this server."""
        clients = [Client(self._address(server), DOWNLOAD_SECONDS) for server in sorted(self._heard)]
        try:
            return [one.result() for one in sliced_client.downloads(clients, offered[OFFER_HEADER], read)]
        except ConnectionError as error:
            raise Refusal("busy", str(error)) from None

    def statuses(self) -> list[ServerStatus]:
        """The driver keeps asking for these, so it is here that a silent follower is noticed."""
        if self._final:
            return self._final
        state = self._state
        for server, heard in self._heard.items():
            if state.clock() - heard > state.plan.follower_seconds:
                self._lose(server, "stopped answering")
        return [METER.status(0, state.slice.layout.nbytes), *(self._known[one].status for one in sorted(self._known))]

    def tables(self) -> list[list[TableStatus]]:
        return [self._known[server].tables for server in self._heard]

    def tensors(self) -> list[TensorStatus]:
        """The statistics of the followers' pieces. Of one that does not answer, they are its last."""
        for server in list(self._heard):
            with contextlib.suppress(UnreachableError, Refusal):
                self._tensors[server] = Client(self._address(server), ASK_SECONDS).call(routes.TENSORS).tensors
        return [one for some in self._tensors.values() for one in some]

    def _address(self, server: int) -> Address:
        known = self._known[server]
        return Address(str(known.status.host), known.status.port or 0, self._token, known.certificate)

    def _lose(self, server: int, how: str) -> None:
        """Its slice is gone, so the other slices are of no use: all start again from the driver's last snapshot."""
        if not self._monitor.ending:
            end_process(f"server {server} on {self._known[server].status.host} {how}")
