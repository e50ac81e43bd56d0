"""The routes by which the driver or a node tells of its shards, and workers claim rows of them."""

from __future__ import annotations

from functools import partial

from flask import g

from sparktrain.protocol import routes
from sparktrain.protocol import tensors as wire
from sparktrain.protocol.claims import MAX_SHARDS, SIZES, Claim, Grant, Placement, ShardsReady
from sparktrain.protocol.messages import Caller, Refusal
from sparktrain.server import bodies
from sparktrain.server.gate import handles
from sparktrain.server.holds import Holds
from sparktrain.server.updates import UpdateQueue
from sparktrain.state.run import RunState


class ClaimRoutes:
    def __init__(self, state: RunState, queue: UpdateQueue, holds: Holds) -> None:
        self._state, self._queue, self._holds = state, queue, holds

    @handles(routes.SHARDS)
    def shards(self, ready: ShardsReady) -> None:
        header = bodies.most_header_bytes(1)
        sizes = bodies.read(8 + header + 8 * MAX_SHARDS, header, _check_sizes)[0][SIZES].tolist()
        if min(sizes, default=0) < 0 or not (sum(sizes) or ready.node) or ready.streams > len(sizes):
            raise Refusal("malformed", "the shards must have rows")
        self._queue.submit(partial(self._state.set_shards, ready, sizes))

    @handles(routes.PLACE)
    def place(self, caller: Caller) -> Placement:
        self._state.ledger.check_run(caller)
        if self._state.slots_are_needed:
            return Placement([], wait=True)
        return Placement(self._state.scheduler.place(caller.worker))

    @handles(routes.CLAIM)
    def claim(self, claim: Claim) -> Grant:
        def ask(again: bool) -> Grant | None:
            return None if (grant := self._state.claim(claim, again=again)).state == "wait" else grant

        grant = self._holds.until(
            ask, 0 if claim.have else claim.hold_seconds, g.connection.is_gone, pushes=lambda: False
        )
        return grant or Grant(state="wait")


def _check_sizes(entries: list[wire.TensorInfo]) -> None:
    found = [(entry.name, entry.dtype.name, len(entry.shape)) for entry in entries]
    if found != [(SIZES, "int64", 1)] or entries[0].shape[0] > MAX_SHARDS:
        raise Refusal("wrong_tensors", f"the body must hold only {SIZES!r}: up to {MAX_SHARDS} int64 values")
