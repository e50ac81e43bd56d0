"""The routes for people who watch. They share one thread with pushes, so what is polled is rationed by its cost."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from flask import Response, after_this_request, g, request

import sparktrain
from sparktrain.monitoring import dashboard, status
from sparktrain.monitoring.tensor_statistics import TensorStatistics
from sparktrain.monitoring.watchers import LATE_SECONDS, Watchers
from sparktrain.protocol.endings import MAX_REASON_BYTES, Ending
from sparktrain.protocol.messages import MAX_TEXT, WATCHING_HEADER, Refusal, parse_field
from sparktrain.protocol.tensors import TruncatedError, read_exactly
from sparktrain.server import bodies
from sparktrain.server.access import Access
from sparktrain.server.updates import UpdateQueue
from sparktrain.state.run import RunState

# The shares of the server's time that go into the dashboard's data, however many are watching,
DATA_SHARE = 0.005
# and into reading the weights for their statistics.
SURVEY_SHARE = 0.0025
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


class Views:
    def __init__(self, state: RunState, queue: UpdateQueue, access: Access) -> None:
        self._state, self._queue, self._access = state, queue, access
        self._survey = TensorStatistics(state.layout)
        self._tensors: Rationed[dict[str, Any]] = Rationed(SURVEY_SHARE)
        self._data: Rationed[str] = Rationed(DATA_SHARE, MAX_REFRESH_SECONDS)
        self._watchers = Watchers()

    def status(self) -> dict[str, Any]:
        self._note_watcher()
        return self._status()

    def _status(self) -> dict[str, Any]:
        return {**status.describe(self._state), "queue_depth": self._queue.depth}

    def history(self) -> dict[str, Any]:
        after = parse_field("after", int, request.args.get("after", "0"))
        return {"epochs": self._state.history.between(after, self._state.ledger.closed_epoch())}

    def tensors(self) -> dict[str, Any]:
        return self._tensors.get(self._surveyed, fresh=g.trusted)

    def _surveyed(self) -> dict[str, Any]:
        return self._survey.of(self._state.weights.current)

    def metrics(self) -> Response:
        from sparktrain.monitoring import prometheus

        text = prometheus.exposition(self._state, self._status(), self._tensors.get(self._surveyed))
        return Response(text, content_type=prometheus.CONTENT_TYPE)

    def openapi(self) -> dict[str, Any]:
        from sparktrain.server import openapi

        return openapi.document()

    def dashboard(self) -> Response:
        response = Response(dashboard.render(self._dashboard_json(fresh=g.trusted)), mimetype="text/html")
        self._access.remember(request, response)
        return response

    def dashboard_data(self) -> Response:
        if bodies.option("hold", bool, False):
            browser = request.remote_addr, request.user_agent.string
            return Response(self._held_json(browser, _watcher() or ""), mimetype="application/json")
        self._note_watcher()
        return Response(self._dashboard_json(fresh=g.trusted), mimetype="application/json")

    def outcome(self) -> dict[str, Any]:
        outcome, wait = bodies.option("outcome", str, "finished"), bodies.option("wait", bool, False)
        ending = Ending(outcome, _reason())
        self._queue.submit(self._state.close)
        self._state.monitor.end(ending, time.time())
        self._watchers.end()
        if wait:
            self._watchers.wait_until_told(self._refresh_seconds + LATE_SECONDS)
        return {}

    def _held_json(self, browser: tuple[str | None, str], watcher: str) -> Iterator[str]:
        """The data once the run has ended. A browser slows a hidden tab's timers, but not the reply to its request."""
        for _ in self._watchers.hold(browser, watcher):
            yield " "  # JSON may begin with any number of these.
        ended = self._state.monitor.ending
        yield self._dashboard_json(fresh=False)
        if ended:
            self._watchers.told(watcher)

    def _dashboard_json(self, *, fresh: bool) -> str:
        # A run that has closed has no pushes to slow down, and its last state is the one that people keep.
        closed = self._state.closed
        tensors = self._tensors.get(self._surveyed, fresh=closed)
        return self._data.get(lambda: dashboard.to_json(self._gather(tensors)), fresh=closed or fresh)

    def _gather(self, tensors: dict[str, Any]) -> dict[str, Any]:
        state, plan, now = self._state, self._state.plan, self._status()
        means = state.history.means
        return {
            "about": {
                "release": sparktrain.__version__,
                "mode": "synchronous" if plan.synchronous else "asynchronous",
                "optimizer": type(plan.optimizer).__name__,
                "spark_ui": plan.background.spark_ui,
                "checkpoint_dir": plan.background.checkpoint_dir,
                "restores": plan.background.restores,
            },
            "status": now,
            "ending": now["ending"],
            "history": dashboard.curves(
                (epoch for epoch in means if epoch <= now["epoch"]),
                lambda epoch: {name: mean for name, (mean, _) in means[epoch].items()},
            ),
            "timeline": state.monitor.timeline.columns(),
            "curve": state.monitor.curve(),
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

        if self._state.monitor.ending:
            after_this_request(told_once_sent)


def _watcher() -> str | None:
    name = request.headers.get(WATCHING_HEADER)
    return name and name[:MAX_TEXT]


def _reason() -> str | None:
    """The body of the request at hand."""
    if (size := request.content_length or 0) > MAX_REASON_BYTES:
        raise Refusal("too_large", f"a reason takes at most {MAX_REASON_BYTES} bytes, not {size}")
    try:
        return read_exactly(g.connection, size).decode(errors="replace") or None
    except TruncatedError:
        raise Refusal("truncated", "the body ends before its declared length") from None
