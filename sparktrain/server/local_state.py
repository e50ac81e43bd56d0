"""The routes by which workers get and send the state of their own optimizers."""

from __future__ import annotations

from functools import partial

from flask import Response, g

from sparktrain.protocol import routes
from sparktrain.protocol import tensors as wire
from sparktrain.protocol.messages import LocalState, Refusal
from sparktrain.protocol.spool import Spool
from sparktrain.server import bodies
from sparktrain.server.gate import handles
from sparktrain.server.updates import Permits, UpdateQueue
from sparktrain.state.run import RunState

MOST_SLOTS = 16  # For each weight. Keras's own optimizers have up to four.


class LocalStateRoutes:
    def __init__(self, state: RunState, queue: UpdateQueue) -> None:
        self._state, self._queue = state, queue
        self.permits = Permits(capacity=1)  # A state is several times the model's size.
        state.local_state.keep_by(lambda: Spool().keep)

    @handles(routes.LOCAL_STATE)
    def get(self) -> Response:
        return bodies.stream(wire.encode(self._state.local_state.tensors))

    @handles(routes.SEND_STATE)
    def put(self, sent: LocalState) -> None:
        def admit(entries: list[wire.TensorInfo]) -> None:
            if not all("float" in entry.dtype.name for entry in entries):
                raise Refusal("wrong_tensors", "an optimizer's state must be floats")
            g.held.enter_context(self.permits.take())

        layout = self._state.layout
        header = bodies.most_header_bytes(MOST_SLOTS * len(layout.weights))
        with self._queue.arriving():
            tensors, _ = bodies.read(2 * header + MOST_SLOTS * layout.nbytes, header, admit, Spool().keep)
            self._queue.submit(partial(self._state.take_local_state, sent, tensors))
