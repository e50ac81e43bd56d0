"""The routes for people who watch. They share one thread with pushes, so what is polled is rationed by its cost."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from flask import Response, after_this_request, current_app, g, request

import sparktrain
from sparktrain.monitoring import dashboard, summary
from sparktrain.monitoring.monitor import Monitor
from sparktrain.monitoring.tensor_statistics import TensorStatistics, joined
from sparktrain.monitoring.watchers import LATE_SECONDS, Watchers
from sparktrain.protocol import messages, routes
from sparktrain.protocol.endings import MAX_REASON_BYTES, Ending
from sparktrain.protocol.messages import MAX_TEXT, WATCHING_HEADER
from sparktrain.protocol.replies import EpochMetrics, HistoryReply, TensorsReply
from sparktrain.protocol.status import Status
from sparktrain.server import bodies
from sparktrain.server.access import Access
from sparktrain.server.gate import handles
from sparktrain.server.leader import Leader
from sparktrain.server.updates import UpdateQueue

# The shares of the server's time that go into the dashboard's data, however many are watching,
DATA_SHARE = 0.005
# and into reading the weights for their statistics.
STATISTICS_SHARE = 0.0025
MIN_REFRESH_SECONDS, MAX_REFRESH_SECONDS = 1.0, 10.0

Value = TypeVar("Value")


class Rationed(Generic[Value]):
    """A value that is worked out anew only so often that this takes `share` of the time."""

    def __init__(self, share: float, longest: float = math.inf) -> None:
        self._share, self._longest, self._until = share, longest, -math.inf
        self.rest = 0.0  # Seconds from one working out to the next.

    def get(self, work: Callable[[], Value], *, fresh: bool = False) -> Value:
        if fresh or time.monotonic() >= self._until:
            started = time.process_time()  # Not the wall clock, which also runs while other processes do.
            self._value = work()
            self.rest = min((time.process_time() - started) / self._share, self._longest)
            self._until = time.monotonic() + self.rest
        return self._value


@dataclass(frozen=True)
class _PageOptions:
    """The dashboard's own, and so not in the OpenAPI document."""

    hold: bool = False  # Answer only once the run has ended.


class Views:
    def __init__(
        self,
        monitor: Monitor,
        queue: UpdateQueue,
        access: Access,
        leader: Leader,
        status: Callable[[], Status],
        more_families: Callable[[Status], Iterable[Any]],
    ) -> None:
        """`more_families` gives what other parts of the server have for Prometheus."""
        self._monitor, self._state, self._queue, self._access = monitor, monitor.state, queue, access
        self._leader, self._status, self._more_families = leader, status, more_families
        self._statistics = TensorStatistics(self._state.slice.layout)
        self._tensors: Rationed[TensorsReply] = Rationed(STATISTICS_SHARE)
        self._data: Rationed[str] = Rationed(DATA_SHARE, MAX_REFRESH_SECONDS)
        self._watchers = Watchers()

    @handles(routes.STATUS)
    def status(self) -> Status:
        self._note_watcher()
        return self._status()

    @handles(routes.HISTORY)
    def history(self, wanted: messages.AfterEpoch) -> HistoryReply:
        epochs = self._state.history.between(wanted.after, self._state.ledger.closed_epoch())
        return HistoryReply([EpochMetrics(**epoch) for epoch in epochs])

    @handles(routes.TENSORS)
    def tensors(self) -> TensorsReply:
        return self._tensor_statistics(fresh=g.trusted)

    @handles(routes.PROMETHEUS)
    def prometheus(self) -> Response:
        from sparktrain.monitoring import prometheus

        status, tensors = self._status(), self._tensor_statistics(fresh=False)
        text = prometheus.exposition(self._monitor, status, tensors, self._more_families(status))
        return Response(text, content_type=prometheus.CONTENT_TYPE)

    @handles(routes.OPENAPI)
    def openapi(self) -> dict[str, Any]:
        from sparktrain.server import openapi

        return openapi.document(list(current_app.config["ROUTES"].values()))

    @handles(routes.DASHBOARD)
    def dashboard(self) -> Response:
        response = Response(dashboard.render(self._dashboard_json(fresh=g.trusted)), mimetype=routes.HTML)
        self._access.remember(request, response)
        return response

    @handles(routes.DASHBOARD_DATA)
    def dashboard_data(self) -> Response:
        if messages.from_query(_PageOptions, request.args).hold:
            browser = request.remote_addr, request.user_agent.string
            return Response(self._held_json(browser, _watcher() or ""), mimetype=routes.JSON)
        self._note_watcher()
        return Response(self._dashboard_json(fresh=g.trusted), mimetype=routes.JSON)

    @handles(routes.CHECKPOINTED)
    def checkpointed(self, checkpoint: messages.Checkpoint) -> None:
        self._monitor.checkpointed(checkpoint)

    @handles(routes.OUTCOME)
    def outcome(self, told: messages.Outcome) -> None:
        ending = Ending(told.outcome, bodies.read_bytes(MAX_REASON_BYTES).decode(errors="replace") or None)
        self._queue.submit(self._state.close)
        self._monitor.end(ending, time.time())
        self._watchers.end()
        self._leader.tell_ending()
        if told.wait:
            self._watchers.wait_until_told(self._refresh_seconds + LATE_SECONDS)

    def _tensor_statistics(self, *, fresh: bool) -> TensorsReply:
        def of_all_slices() -> TensorsReply:
            others, own = self._leader.tensors(), self._statistics.of(self._state.weights.current)
            return replace(own, tensors=joined(self._state.layout, own.tensors + others)) if others else own

        return self._tensors.get(of_all_slices, fresh=fresh)

    def _held_json(self, browser: tuple[str | None, str], watcher: str) -> Iterator[str]:
        """The data once the run has ended. A browser slows a hidden tab's timers, but not the reply to its request."""
        for _ in self._watchers.hold(browser, watcher):
            yield " "  # JSON may begin with any number of these.
        ended = self._monitor.ending
        yield self._dashboard_json(fresh=False)
        if ended:
            self._watchers.told(watcher)

    def _dashboard_json(self, *, fresh: bool) -> str:
        # A run that has closed has no pushes to slow down, and its last state is the one that people keep.
        closed = self._state.closed
        tensors = self._tensor_statistics(fresh=closed)
        return self._data.get(lambda: dashboard.to_json(self._gather(tensors)), fresh=closed or fresh)

    def _gather(self, tensors: TensorsReply) -> dict[str, Any]:
        history, plan, status = self._state.history, self._state.plan, self._status()
        return {
            "about": {
                "release": sparktrain.__version__,
                "mode": "synchronous" if plan.synchronous else "asynchronous",
                "optimizer": type(plan.optimizer).__name__,
                "spark_ui": plan.background.spark_ui,
                "checkpoint_dir": plan.background.checkpoint_dir,
                "restores": plan.background.restores,
            },
            "status": status,
            "summary": summary.for_page(status),
            "ending": status.ending,
            "history": dashboard.curves((epoch for epoch in history.means if epoch <= status.epoch), history.metrics),
            "timeline": self._monitor.timeline.columns(),
            "curve": self._monitor.curve(),
            "tensors": tensors,
            "watched": self._watchers.present(),
            "refresh_seconds": self._refresh_seconds,
        }

    @property
    def _refresh_seconds(self) -> float:
        return min(max(self._data.rest, MIN_REFRESH_SECONDS), MAX_REFRESH_SECONDS)

    def _note_watcher(self) -> None:
        if (name := _watcher()) is None:
            return
        self._watchers.looked(name, self._refresh_seconds)

        def told_once_sent(response: Response) -> Response:
            response.call_on_close(lambda: self._watchers.told(name))
            return response

        if self._monitor.ending:
            after_this_request(told_once_sent)


def _watcher() -> str | None:
    name = request.headers.get(WATCHING_HEADER)
    return name and name[:MAX_TEXT]
