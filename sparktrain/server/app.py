"""The server's app, and the routes of training. They decode, enqueue and encode; `RunState` decides."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from flask import Flask, Response, g, jsonify, make_response, request
from gevent.event import Event

from sparktrain import heap
from sparktrain.embeddings.server import routes as tables
from sparktrain.monitoring.monitor import Monitor
from sparktrain.monitoring.status import describe
from sparktrain.protocol import messages, replies, routes
from sparktrain.protocol import metrics as metric_state
from sparktrain.protocol import tensors as wire
from sparktrain.protocol.followers import Sliced
from sparktrain.protocol.messages import AtEpoch, Pull, Push, Refusal, WeightsOptions
from sparktrain.protocol.slicing import union
from sparktrain.protocol.spool import Spool
from sparktrain.protocol.status import ResumePosition, Status
from sparktrain.server import bodies, gate
from sparktrain.server.access import Access
from sparktrain.server.claims import ClaimRoutes
from sparktrain.server.gate import handles
from sparktrain.server.holds import Holds
from sparktrain.server.leader import Leader
from sparktrain.server.local_state import LocalStateRoutes
from sparktrain.server.nodes import NodeRoutes
from sparktrain.server.updates import Permits, UpdateQueue
from sparktrain.server.views import Views
from sparktrain.state import snapshot_slices
from sparktrain.state.decisions import Parts
from sparktrain.state.merging import guards
from sparktrain.state.merging.weights import Version
from sparktrain.state.run import RunState

LARGE_MODEL_BYTES = 32 << 20
SLOWEST_SNAPSHOT = 200e6  # Bytes a second. Merges wait no longer for one than it would take at this speed.


def create_app(state: RunState, token: str) -> Flask:
    monitor, holds, access = Monitor(state), Holds(state), Access(token)
    queue, leader = UpdateQueue(holds.wake), Leader(monitor, token)
    training, vectors = TrainingRoutes(monitor, queue, holds, leader), tables.TableRoutes(monitor, queue, leader)

    def status() -> Status:
        more = tables.status_fields(state, leader.tables())
        return describe(monitor, queue_depth=queue.depth, servers=leader.statuses(), **more)

    views = Views(monitor, queue, access, leader, status, tables.metric_families)
    local = LocalStateRoutes(state, queue)
    owners = [training, vectors, local, views, leader, ClaimRoutes(state, queue, holds), NodeRoutes(state)]
    return gate.flask_app(owners, access, lambda: any(one.permits.crowded() for one in (training, vectors, local)))


class _Reply(NamedTuple):
    """This server's part of some weights."""

    tensors: wire.Tensors
    headers: dict[str, str]
    offered: dict[str, str]  # Where the followers' parts are.


class TrainingRoutes:
    def __init__(self, monitor: Monitor, queue: UpdateQueue, holds: Holds, leader: Leader) -> None:
        self._monitor, self._state, self._queue, self._holds = monitor, monitor.state, queue, holds
        self._leader, self._layout = leader, self._state.slice.layout
        self.permits = Permits(self._state.layout.nbytes)  # A follower reads an upload only under one of these.
        self._snapshot_sent, self._snapshot_due = Event(), 0.0
        self._max_header = bodies.most_header_bytes(len(self._layout.weights))

    @handles(routes.PUSH, parse=False)
    def push(self) -> Response:
        """Read the delta, have the queue's one consumer apply it, and answer with the fresh weights."""
        with gate.admit_push(routes.PUSH, self._monitor, self._queue, RunState.reject) as (push, options, sliced):
            self._leader.require(sliced)
            tensors, metadata = self._receive(push, sliced)
            parts = self._leader.parts(sliced)
            self._snapshot_sent.wait(max(0.0, self._snapshot_due - time.monotonic()))
            reply = self._queue.submit(partial(self._apply, push, tensors, _metrics(metadata), parts, options))
        return self._send(reply, sliced)

    def _receive(self, push: Push, sliced: Sliced) -> tuple[wire.Tensors, dict[str, str]]:
        def admit(entries: list[wire.TensorInfo]) -> None:
            guards.check_entries(self._layout, metric_state.other_entries(entries))
            g.held.enter_context(self.permits.take())  # Only now, so that junk and stalled uploads cost no permit.
            self._leader.admit(sliced, "weights", verified=push.verified)

        size = self._layout.nbytes + (metric_state.MAX_BYTES if self._state.plan.workload else 0)
        return bodies.read(8 + self._max_header + size, self._max_header, admit)

    def _apply(
        self, push: Push, tensors: wire.Tensors, metrics: dict[str, float], parts: Parts, options: WeightsOptions
    ) -> _Reply | None:
        """One job for both steps, so that nothing can come between them and turn an applied push into a refusal."""
        state = self._state
        state.push(push, tensors, metrics, parts)
        if state.closed or state.pull(Pull(worker=push.worker, generation=push.generation)):
            return self._reply(options, push)
        return None

    def _reply(self, options: WeightsOptions, caller: Pull | Push | None = None, epoch: int | None = None) -> _Reply:
        """With the weights of `epoch`, or else the current ones."""
        state = self._state
        version = state.weights.current if epoch is None else state.epoch_barrier.weights(epoch)
        tensors, keyframe = state.tensors_of(version, fixed=options.fixed, caller=caller)
        headers = self._headers(version, caller.worker if caller else None)
        if keyframe is not None:
            headers[messages.KEYFRAME_HEADER] = str(keyframe)
        state.offer(epoch, caller)
        return _Reply(tensors, headers, self._leader.offered())

    def _send(self, reply: _Reply | None, sliced: Sliced) -> Response:
        if reply is None:
            return make_response(jsonify(replies.Waiting()), 202)
        if sliced.sliced or not reply.offered:
            return bodies.stream(wire.encode(reply.tensors), reply.headers | reply.offered)
        parts = self._leader.download(
            reply.offered, lambda part: wire.decode(part, part.length or 0, keep=Spool().keep)[0]
        )
        whole = self._state.slicing.joined(union([reply.tensors, *parts]), Spool().keep)
        return bodies.stream(wire.encode(whole), reply.headers)

    def _headers(self, version: Version, worker: str | None) -> dict[str, str]:
        return {messages.VERSION_HEADER: str(version.number), **self._state.guidance(worker).to_headers()}

    @handles(routes.PULL)
    def pull(self, options: WeightsOptions, pull: Pull | None, sliced: Sliced) -> Response:
        self._leader.require(sliced if pull and pull.keyframe is not None else None)
        if pull is None:
            g.held.enter_context(self.permits.take())
            return self._send(self._reply(options), sliced)
        # A worker that must wait does so without a permit: the pushes that it waits for need them.
        state = self._state

        def ask(again: bool) -> Version | None:
            if state.merger.is_due(state.clock()):
                self._queue.submit(state.close_group_if_due)
            return state.pull(pull, again=again)

        version = self._holds.until(
            ask,
            pull.hold_seconds,
            g.connection.is_gone,
            # Otherwise it waits for the driver.
            pushes=lambda: pull.worker in state.merger.group.members or state.ledger.identify(pull).held > 0,
        )
        if version is None:
            return self._send(None, sliced)
        if version.number == pull.base:
            return Response(status=204, headers=self._headers(version, pull.worker))
        del version
        record = state.ledger.identify(pull)  # Its worker sends no heartbeats until the reply begins.
        g.held.enter_context(self.permits.take(meanwhile=lambda: state.ledger.saw(pull.worker, record, state.clock())))
        return self._send(self._reply(options, pull) if state.pull(pull) else None, sliced)

    @handles(routes.JOIN)
    def join(self, join: messages.Join) -> ResumePosition:
        record = self._queue.submit(partial(self._state.join, join))
        return record.resume_position(self._state.plan.back_off)

    @handles(routes.BEAT)
    def beat(self, beat: messages.Beat) -> None:
        self._state.beat(beat)

    @handles(routes.FAIL)
    def fail(self, failure: messages.Failure) -> None:
        self._queue.submit(partial(self._state.fail, failure))

    @handles(routes.HEALTH)
    def health(self) -> replies.Health:
        return replies.Health()

    @handles(routes.FLUSH)
    def flush(self, flush: messages.Flush) -> replies.Flushed:
        self._state.closed |= flush.final

        def settle() -> replies.Flushed:
            self._state.flush()
            if flush.final:
                self._state.close()
                self._state.failure = self._state.failure or flush.failure
            return replies.Flushed(self._state.weights.current.number)

        try:
            return self._queue.flush(settle)
        finally:
            self._holds.wake()
            if flush.final:  # The driver is about to save the model, and needs the room.
                heap.trim()

    @handles(routes.SNAPSHOT)
    def snapshot(self, wanted: messages.Slots, options: WeightsOptions, sliced: Sliced) -> Response:
        self._leader.require()
        g.held.enter_context(self.permits.take(first=True))  # A crowd of pushes must not keep checkpoints out.
        take = partial(self._state.snapshot, g.held, slots=wanted.slots, fixed=options.fixed)
        snapshot, offered = self._queue.submit(lambda: (take(), self._leader.offered()))
        if offered and not sliced.sliced:
            parts = self._leader.download(offered, snapshot_slices.read_part)
            snapshot, offered = snapshot_slices.joined([snapshot, *parts], self._state.slicing), {}
        encoded = snapshot.encode(checksum=False)
        # A merge that cannot wait must leave the snapshot's tensors as they are, and so makes three more copies.
        if snapshot.slots and self._state.layout.nbytes > LARGE_MODEL_BYTES and not snapshot.tables:
            self._snapshot_sent, self._snapshot_due = Event(), time.monotonic() + encoded.size / SLOWEST_SNAPSHOT
            g.held.callback(self._snapshot_sent.set)
        return bodies.stream(encoded, offered)

    @handles(routes.EPOCH_WEIGHTS)
    def epoch_weights(self, at: AtEpoch, options: WeightsOptions, sliced: Sliced) -> Response:
        self._leader.require()
        g.held.enter_context(self.permits.take(first=True))  # Workers may be waiting at the epoch barrier.
        return self._send(self._reply(options, epoch=at.epoch), sliced)

    @handles(routes.RELEASE_EPOCH)
    def release_epoch(self, at: AtEpoch, decision: messages.EpochDecision, sliced: Sliced) -> None:
        self._leader.admit(sliced, "assigned")
        assigned, metadata = self._read_optional(self._layout.nbytes, partial(guards.check_assigned, self._layout))
        metrics, parts = _metrics(metadata), self._leader.parts(sliced)
        self._queue.submit(partial(self._state.release_epoch, at.epoch, decision, metrics, assigned, parts))

    @handles(routes.METRIC_STATE)
    def metric_state(self, at: AtEpoch) -> Response:
        state = self._state.history.states.get(at.epoch)
        return bodies.stream(wire.encode(state.tensors if state else {}))

    @handles(routes.SET_METRICS)
    def set_metrics(self, at: AtEpoch) -> None:
        results, _ = self._read_optional(metric_state.MAX_BYTES, _check_results)
        named = {_name(name): value for name, value in results.items()}
        self._queue.submit(partial(self._state.history.set_results, at.epoch, named))

    def _read_optional(
        self, size: int, admit: Callable[[list[wire.TensorInfo]], None]
    ) -> tuple[wire.Tensors, dict[str, str]]:
        return bodies.read(8 + self._max_header + size, self._max_header, admit) if request.content_length else ({}, {})


def _check_results(entries: list[wire.TensorInfo]) -> None:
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
