"""The HTTP routes. They decode, enqueue and encode; `state` decides. docs/http.md describes each one."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from flask import Flask, Response, g, request

from sparktrain.embeddings.server.routes import RowRoutes
from sparktrain.protocol import messages
from sparktrain.protocol import metrics as metric_state
from sparktrain.protocol import tensors as wire
from sparktrain.protocol.messages import (
    Beat,
    Checkpoint,
    EpochDecision,
    Failure,
    Join,
    Pull,
    Push,
    Refusal,
    from_query,
)
from sparktrain.server import bodies, gate, nodes
from sparktrain.server.access import Access
from sparktrain.server.updates import Permits, UpdateQueue
from sparktrain.server.views import Views
from sparktrain.state import guards
from sparktrain.state.run import RunState
from sparktrain.state.weights import Version

HOLD_SECONDS = 5.0  # How long a pull waits for the other workers before it answers 202.


def create_app(state: RunState, token: str) -> Flask:
    app = Flask(__name__, static_folder=None)
    app.debug = False  # Whatever FLASK_DEBUG says.
    places, queue, access = Permits(state.layout.nbytes), UpdateQueue(), Access(token)
    routes, rows, views = _Routes(state, queue, places), RowRoutes(state, queue), Views(state, queue, access)
    gate.install(app, access, lambda: places.crowded() or rows.places.crowded())
    app.get("/health")(routes.health)
    app.get("/")(views.dashboard)
    app.get("/dashboard.json")(views.dashboard_data)
    app.get("/metrics")(views.metrics)
    app.get("/openapi.json")(views.openapi)
    app.get("/v1/status")(views.status)
    app.get("/v1/history")(views.history)
    app.get("/v1/tensors")(views.tensors)
    app.get("/v1/weights")(routes.weights)
    app.get("/v1/snapshot")(routes.snapshot)
    app.post("/v1/workers/<worker>/join")(routes.join)
    app.post("/v1/workers/<worker>/beat")(routes.beat)
    app.post("/v1/workers/<worker>/failure")(routes.failure)
    app.get("/v1/epochs/<int:epoch>/weights")(routes.epoch_weights)
    app.post("/v1/epochs/<int:epoch>/review")(routes.review)
    app.post("/v1/lockstep")(routes.lockstep)
    app.get("/v1/epochs/<int:epoch>/metric-state")(routes.epoch_metric_state)
    app.post("/v1/epochs/<int:epoch>/metrics")(routes.epoch_metrics)
    app.post("/v1/updates")(routes.update)
    app.post("/v1/tables/prefetch")(rows.prefetch)
    app.post("/v1/tables/updates")(rows.push_rows)
    app.post("/v1/flush")(routes.flush)
    app.post("/v1/checkpoints")(routes.checkpointed)
    app.post("/v1/outcome")(views.outcome)
    nodes.install(app, state)
    return app


class _Routes:
    def __init__(self, state: RunState, queue: UpdateQueue, places: Permits) -> None:
        self._state = state
        self._queue = queue
        self._places = places
        self._max_header = bodies.most_header_bytes(len(state.layout.weights))

    def health(self) -> dict[str, Any]:
        return {"status": "ok"}

    def weights(self) -> Response:
        fixed = bodies.option("fixed", bool, True)
        if "worker" not in request.args:
            g.held.enter_context(self._places.take())
            return self._send(self._state.weights.current, fixed)
        pull = from_query(Pull, request.args)
        deadline = time.monotonic() + HOLD_SECONDS
        # A worker that must wait does so without a place: the pushes that it waits for need them.
        while (version := self._state.pull(pull)) is None and time.monotonic() < deadline:
            self._queue.wait_for_change(1.0)
        if version is not None and version.number == pull.base:
            return Response(status=204, headers=self._headers(version))
        del version
        g.held.enter_context(self._places.take())
        return self._send(self._state.pull(pull), fixed)

    def snapshot(self) -> Response:
        g.held.enter_context(self._places.take(first=True))  # A crowd of pushes must not keep checkpoints out.
        take = partial(self._state.snapshot, g.held, slots=bodies.option("slots", bool, True))
        return bodies.stream(self._queue.submit(take).encode(checksum=False), {})

    def epoch_weights(self, epoch: int) -> Response:
        g.held.enter_context(self._places.take(first=True))  # Workers may be waiting for this epoch's review.
        return self._send(self._state.epoch_barrier.weights(epoch), bodies.option("fixed", bool, True))

    def review(self, epoch: int) -> dict[str, Any]:
        decision = from_query(EpochDecision, request.args)
        assigned, metadata = self._read_optional(self._state.layout.nbytes, self._check_assigned)
        for weight in self._state.layout.merged:
            if weight.key in assigned and not np.isfinite(assigned[weight.key]).all():
                raise Refusal("not_finite", f"{weight} holds NaN or infinity", str(weight))
        self._queue.submit(partial(self._state.review, epoch, decision, _metrics(metadata), assigned))
        return {}

    def epoch_metric_state(self, epoch: int) -> Response:
        state = self._state.history.states.get(epoch)
        return bodies.stream(wire.encode(state.tensors if state else {}), {})

    def epoch_metrics(self, epoch: int) -> dict[str, Any]:
        results, _ = self._read_optional(metric_state.MAX_BYTES, _check_results)
        named = {_name(name): value for name, value in results.items()}
        self._queue.submit(partial(self._state.history.set_results, epoch, named))
        return {}

    def lockstep(self) -> dict[str, Any]:
        on = bodies.option("on", bool, True)
        self._queue.submit(lambda: self._state.epoch_barrier.set_lockstep(on))
        return {}

    def join(self, worker: str) -> dict[str, Any]:
        join = from_query(Join, {**request.args.to_dict(), "worker": worker})
        record = self._queue.submit(lambda: self._state.join(join))
        return {**record.place(), "back_off": self._state.plan.back_off}

    def beat(self, worker: str) -> dict[str, Any]:
        self._state.beat(from_query(Beat, {**request.args.to_dict(), "worker": worker}))
        return {}

    def failure(self, worker: str) -> dict[str, Any]:
        failure = from_query(Failure, {**request.args.to_dict(), "worker": worker})
        self._queue.submit(lambda: self._state.fail(failure))
        return {}

    def update(self) -> Response:
        push = None
        try:
            self._state.check_open()
            push, fixed = from_query(Push, request.args), bodies.option("fixed", bool, True)
            with self._queue.arriving():
                self._state.monitor.queued(self._queue.depth)
                tensors, metadata = self._receive()
                version = self._queue.submit(partial(self._apply, push, tensors, _metrics(metadata)))
        except Refusal as refusal:
            if refusal.code != "busy":
                self._state.reject(push.worker if push else None, refusal)
            raise
        return self._send(version, fixed)

    def flush(self) -> dict[str, Any]:
        final, failure = bodies.option("final", bool, False), bodies.option("failure", str, None)
        if final:
            self._state.closed = True

        def settle() -> dict[str, Any]:
            if final:
                self._state.close()
                self._state.failure = self._state.failure or failure
            return {"version": self._state.weights.current.number}

        return self._queue.flush(settle)

    def checkpointed(self) -> dict[str, Any]:
        self._state.monitor.checkpointed(from_query(Checkpoint, request.args))
        return {}

    def _apply(self, push: Push, tensors: wire.Tensors, metrics: dict[str, float]) -> Version | None:
        """One job for both steps, so that nothing can come between them and turn an applied push into a refusal."""
        self._state.push(push, tensors, metrics)
        if self._state.closed:
            return self._state.weights.current
        return self._state.pull(Pull(worker=push.worker, generation=push.generation))

    def _receive(self) -> tuple[wire.Tensors, dict[str, str]]:
        def admit(entries: list[wire.Entry]) -> None:
            # Only now, so that junk and uploads that never get going cost no place.
            guards.check_entries(self._state.layout, metric_state.other_entries(entries))
            g.held.enter_context(self._places.take())

        size = self._state.layout.nbytes + (metric_state.MAX_BYTES if self._state.plan.workload else 0)
        return bodies.read(8 + self._max_header + size, self._max_header, admit)

    def _read_optional(
        self, size: int, admit: Callable[[list[wire.Entry]], None]
    ) -> tuple[wire.Tensors, dict[str, str]]:
        return bodies.read(8 + self._max_header + size, self._max_header, admit) if request.content_length else ({}, {})

    def _check_assigned(self, entries: list[wire.Entry]) -> None:
        for entry in entries:
            weight = self._state.layout.by_key.get(entry.name)
            if weight is None or (entry.shape, entry.dtype.name) != (weight.shape, weight.dtype):
                raise Refusal("wrong_tensors", f"the model has no tensor {entry.name[:80]!r} of that type and shape")

    def _send(self, version: Version | None, fixed: bool) -> Response:
        if version is None:
            return Response('{"waiting":true}\n', 202, mimetype="application/json")
        chosen = self._state.layout.weights if fixed else self._state.changing
        encoded = wire.encode({weight.key: version.tensors[weight.key] for weight in chosen})
        return bodies.stream(encoded, self._headers(version))

    def _headers(self, version: Version) -> dict[str, str]:
        guidance = self._state.guidance(request.args.get("worker"))
        return {messages.VERSION_HEADER: str(version.number), **guidance.to_headers()}


def _check_results(entries: list[wire.Entry]) -> None:
    if any(entry.dtype.name != "float64" for entry in entries):
        raise Refusal("wrong_tensors", "the results of metrics must be float64")


def _name(text: str) -> str:
    """JSON can spell half of a surrogate pair, which no terminal, file or page can take."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise Refusal("malformed", f"the name of the metric {text[:80]!a} is not valid Unicode") from None
    return text[: messages.MAX_TEXT]


def _metrics(metadata: dict[str, str]) -> dict[str, float]:
    """A metric may be NaN in a healthy run, such as a ratio over no rows. Those are left out."""
    try:
        metrics = {_name(name): float(v) for name, v in json.loads(metadata.get("metrics", "{}")).items()}
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
        raise Refusal("malformed", "the metadata's metrics must be a JSON object of numbers") from None
    if not math.isfinite(metrics.get("loss", 0.0)):
        raise Refusal("not_finite", "the loss is NaN or infinite")
    return {name: value for name, value in metrics.items() if math.isfinite(value)}
