"""All that the server's process asks of the embedding tables: their routes and their figures."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from flask import Response, g, jsonify

from sparktrain.embeddings.protocol import PREFETCH, PUSH_VECTORS, VectorsApplied
from sparktrain.embeddings.server import pushes
from sparktrain.embeddings.server.tables import MAX_REQUEST_BYTES
from sparktrain.monitoring.monitor import Monitor
from sparktrain.protocol import tensors as wire
from sparktrain.protocol.followers import DECISIONS_HEADER, After, Sliced
from sparktrain.protocol.messages import Slots
from sparktrain.protocol.status import PushCounts, Status, TableStatus
from sparktrain.server import bodies, gate
from sparktrain.server.leader import Leader
from sparktrain.server.updates import Permits, UpdateQueue
from sparktrain.state.run import RunState

USUAL_BYTES = 12 << 20  # Of a window's vectors with their state. It sets how many are in transit at once.


class TableRoutes:
    def __init__(self, monitor: Monitor, queue: UpdateQueue, leader: Leader) -> None:
        self._leader = leader
        self._monitor, self._state, self._tables, self._queue = monitor, monitor.state, monitor.state.tables, queue
        self.permits = Permits(USUAL_BYTES)  # Not the model's: a small dense part would let in too many.
        self._max_header = bodies.most_header_bytes(sum(4 + len(one.slots) for one in self._tables.stores.values()))

    @gate.handles(PREFETCH)
    def prefetch(self, wanted: Slots, sliced: Sliced, _seen: After) -> Response:
        """It needs no turn in the queue. Nothing else runs while it gathers, and it sends arrays of its own."""
        self._leader.require(sliced)
        ids = self._receive(self._tables.check_prefetch, Sliced())
        return bodies.stream(wire.encode(self._tables.prefetch(ids, slots=wanted.slots)))

    @gate.handles(PUSH_VECTORS, parse=False)
    def push(self) -> Response:
        with gate.admit_push(PUSH_VECTORS, self._monitor, self._queue, pushes.reject) as (push, sliced):
            self._leader.require(sliced)
            tensors = self._receive(self._tables.check_push, sliced)
            self._queue.submit(partial(pushes.apply, self._state, push, tensors, self._leader.parts(sliced)))
        reply = jsonify(VectorsApplied(self._tables.version))
        reply.headers[DECISIONS_HEADER] = str(self._leader.position)
        return reply

    def _receive(self, check: Callable[[list[wire.TensorInfo]], None], sliced: Sliced) -> wire.Tensors:
        def admit(entries: list[wire.TensorInfo]) -> None:
            check(entries)
            g.held.enter_context(self.permits.take())
            self._leader.admit(sliced, "vectors")

        return bodies.read(MAX_REQUEST_BYTES, self._max_header, admit)[0]


def status_fields(state: RunState, others: Sequence[Sequence[TableStatus]] = ()) -> dict[str, Any]:
    """The tables' fields of a `Status`. `others` are the followers' parts of the tables."""
    fields = state.tables.describe()
    for part in (one for some in others for one in some):
        for name in ("rows", "bytes", "rows_prefetched", "rows_pushed"):
            next(one for one in fields["tables"] if one["table"] == part.table)[name] += getattr(part, name)
    tables = [TableStatus(**table) for table in fields["tables"]]
    memory = {
        "table_bytes": sum(one.bytes for one in tables),
        "table_memory": state.plan.tables.memory * state.plan.servers,
    }
    return fields | memory | {"tables": tables, "row_pushes": PushCounts(**fields["row_pushes"])}


def metric_families(status: Status) -> Iterator[Any]:
    """For Prometheus. A model with no tables has none."""
    from sparktrain.monitoring.prometheus import counter, gauge, push_counters

    if not status.tables:
        return
    yield gauge("table_memory_bytes", "The cap on the memory of all tables.", status.table_memory)
    for family, key, help_ in (
        (gauge, "rows", "The vectors that the table stores."),
        (gauge, "bytes", "Their memory, with their optimizer state and their index."),
        (counter, "rows_prefetched", "Vectors sent out."),
        (counter, "rows_pushed", "Vectors in applied pushes."),
    ):
        samples = [({"table": one.table, "name": one.name}, getattr(one, key)) for one in status.tables]
        yield family(f"table_{key}", help_, samples)
    yield from push_counters("row_pushes", "Pushes of vectors", status.row_pushes)
