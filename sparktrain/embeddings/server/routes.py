"""The routes of the embedding tables."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from flask import Response, g, request

from sparktrain.embeddings.server.tables import MAX_REQUEST_BYTES
from sparktrain.protocol import tensors as wire
from sparktrain.protocol.messages import Refusal, RowPush, from_query
from sparktrain.server import bodies
from sparktrain.server.updates import Permits, UpdateQueue
from sparktrain.state.run import RunState

USUAL_BYTES = 12 << 20  # Of a window's rows with their state. It sets how many are in transit at once.


class RowRoutes:
    def __init__(self, state: RunState, queue: UpdateQueue) -> None:
        self._state, self._queue = state, queue
        self.places = Permits(USUAL_BYTES)  # Not the model's: a small dense part would let in too many.
        columns = sum(4 + len(store.slots) for store in state.tables.stores.values())
        self._max_header = bodies.most_header_bytes(columns)

    def prefetch(self) -> Response:
        """It needs no turn in the queue. Nothing else runs while it gathers, and it sends arrays of its own."""
        slots, tables = bodies.option("slots", bool, True), self._state.tables
        return bodies.stream(wire.encode(tables.prefetch(self._receive(tables.check_prefetch), slots=slots)), {})

    def push_rows(self) -> dict[str, Any]:
        push = None
        try:
            self._state.check_open()
            push = from_query(RowPush, request.args)
            with self._queue.arriving():
                self._state.monitor.queued(self._queue.depth)
                self._queue.submit(partial(self._state.push_rows, push, self._receive(self._state.tables.check_push)))
        except Refusal as refusal:
            if refusal.code != "busy":
                self._state.reject(push.worker if push else None, refusal, rows=True)
            raise
        return {"table_version": self._state.tables.version}

    def _receive(self, check: Callable[[list[wire.Entry]], None]) -> wire.Tensors:
        def admit(entries: list[wire.Entry]) -> None:
            check(entries)
            g.held.enter_context(self.places.take())

        return bodies.read(MAX_REQUEST_BYTES, self._max_header, admit)[0]
