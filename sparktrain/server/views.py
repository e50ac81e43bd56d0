"""The routes that only look. They share the one thread with pushes, so what is polled is rationed by its cost."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from flask import Response, g, request

import sparktrain
from sparktrain.server import page
from sparktrain.server.access import Access
from sparktrain.server.updates import UpdateQueue
from sparktrain.state import status
from sparktrain.state.run import RunState
from sparktrain.state.survey import Survey
from sparktrain.wire.messages import WATCHING_HEADER, parse_field

# The shares of the server's time that go into the dashboard's data, however many are watching,
DATA_SHARE = 0.005
# and into reading the weights for their statistics.
SURVEY_SHARE = 0.0025
MIN_REFRESH_SECONDS, MAX_REFRESH_SECONDS = 1.0, 10.0
WATCHED_SECONDS = 2.0  # A viewer that is this late for its next look has left.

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
        self._survey = Survey(state.layout)
        self._tensors: Rationed[dict[str, Any]] = Rationed(SURVEY_SHARE)
        self._data: Rationed[str] = Rationed(DATA_SHARE, MAX_REFRESH_SECONDS)
        self._watched = -math.inf

    def status(self) -> dict[str, Any]:
        self._note_watcher()
        return {**status.describe(self._state), "queue_depth": self._queue.depth}

    def history(self) -> dict[str, Any]:
        after = parse_field("after", int, request.args.get("after", "0"))
        return {"epochs": self._state.history.between(after, self._state.ledger.closed_epoch())}

    def tensors(self) -> dict[str, Any]:
        return self._tensors.get(self._surveyed, fresh=g.trusted)

    def _surveyed(self) -> dict[str, Any]:
        return self._survey.of(self._state.weights.current)

    def metrics(self) -> Response:
        from sparktrain.server import metrics  # Only now: most runs are never scraped, and all wait for the start.

        text = metrics.exposition(self._state, self.status(), self._tensors.get(self._surveyed))
        return Response(text, content_type=metrics.CONTENT_TYPE)

    def openapi(self) -> dict[str, Any]:
        from sparktrain.server import openapi

        return openapi.document()

    def dashboard(self) -> Response:
        response = Response(page.render(self._dashboard_json()), mimetype="text/html")
        self._access.remember(request, response)
        return response

    def dashboard_data(self) -> Response:
        self._note_watcher()
        return Response(self._dashboard_json(), mimetype="application/json")

    def _dashboard_json(self) -> str:
        # A run that has closed has no pushes to slow down, and its last state is the one that people keep.
        closed = self._state.closed
        tensors = self._tensors.get(self._surveyed, fresh=closed)
        return self._data.get(lambda: page.to_json(self._gather(tensors)), fresh=closed or g.trusted)

    def _gather(self, tensors: dict[str, Any]) -> dict[str, Any]:
        state, plan, now = self._state, self._state.plan, self.status()
        means, refresh = state.history.means, min(max(self._data.rest, MIN_REFRESH_SECONDS), MAX_REFRESH_SECONDS)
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
            "history": page.curves(
                (epoch for epoch in means if epoch <= now["epoch"]),
                lambda epoch: {name: mean for name, (mean, _) in means[epoch].items()},
            ),
            "timeline": state.monitor.timeline.columns(),
            "curve": state.monitor.curve(),
            "tensors": tensors,
            "watched": time.monotonic() - self._watched < refresh + WATCHED_SECONDS,
            "refresh_seconds": refresh,
        }

    def _note_watcher(self) -> None:
        if WATCHING_HEADER in request.headers:
            self._watched = time.monotonic()
