"""The routes for workers that come by themselves: the run's terms, their seats, the save election, and the ending."""

from __future__ import annotations

from typing import Any

from flask import Flask, request

from sparktrain.protocol.messages import Refusal, from_query
from sparktrain.protocol.nodes import OUTCOMES, LeaseRequest, SessionRequest
from sparktrain.server import bodies
from sparktrain.state.election import Election
from sparktrain.state.membership import Membership
from sparktrain.state.run import RunState


def install(app: Flask, state: RunState) -> None:
    routes = _Routes(state)
    app.get("/v1/terms")(routes.handshake)
    app.get("/v1/seats")(routes.seats)
    app.post("/v1/workers/<worker>/seat")(routes.seat)
    app.post("/v1/save-lease")(routes.save_lease)
    app.post("/v1/ending")(routes.ending)


class _Routes:
    """None of them waits or touches the weights, so each runs to its end before any other request goes on."""

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._seats, self._election = Membership(state.plan.workers), Election(state.plan.run)
        self._ending: dict[str, str | None] = {"outcome": None, "failure": None}

    def handshake(self) -> dict[str, Any]:
        return {"run": self._state.plan.run, "terms": self._state.plan.handshake}

    def seats(self) -> dict[str, Any]:
        ledger, now = self._state.ledger, self._state.clock()
        return {
            "seats": [
                {
                    "worker": name,
                    "occupied": bool(seat and seat.occupied(now)),
                    "left": bool(seat and seat.left),
                    "done": bool(seat and seat.done),
                    "finished": name in ledger.records and ledger.finished(ledger.records[name]),
                    "silent_seconds": round(now - seat.seen, 3) if seat else None,
                }
                for name, seat in self._seats.by_worker.items()
            ]
        }

    def seat(self, worker: str) -> dict[str, Any]:
        call = from_query(SessionRequest, {**request.args.to_dict(), "worker": worker})
        self._state.ledger.check_run(call)
        if call.leaving and call.trouble:  # First, since the trouble may be that there is no such seat.
            self._note_trouble(call, call.trouble.rstrip("."))
        status = self._seats.attend(call, now := self._state.clock())
        seat = self._seats.by_worker[worker]
        return {
            "status": status,
            "attempt": seat.attempt if seat else 0,
            "host": seat.host if seat else None,
            "silent_seconds": round(now - seat.seen, 3) if seat else None,
            **self._ending,
        }

    def _note_trouble(self, call: SessionRequest, trouble: str) -> None:
        seat, note = self._seats.by_worker.get(call.worker), self._state.monitor.note
        if seat and seat.process == call.process:
            note("left", call.worker, f"its process on {call.host} left: {trouble}")
        else:
            note("refused", call.worker, f"a process on {call.host} was refused this index: {trouble}")

    def save_lease(self) -> dict[str, Any]:
        bid, state, now = from_query(LeaseRequest, request.args), self._state, self._state.clock()
        state.ledger.check_run(bid)
        status = self._election.decide(bid, now, closed=state.closed)
        lease = self._election.current(now)
        return {
            "status": status,
            "lease": lease.id if lease and status in ("granted", "renewed", "approved") else None,
            "holder": lease.worker if lease else None,
            "seconds_left": round(lease.expires - now, 3) if lease else None,
            "version": state.weights.current.number,
            "epoch": state.ledger.closed_epoch(),
        }

    def ending(self) -> dict[str, Any]:
        outcome = request.args.get("outcome", "finished")
        if outcome not in OUTCOMES:
            raise Refusal("bad_field", f"outcome must be {' or '.join(OUTCOMES)}")
        self._ending = {"outcome": outcome, "failure": bodies.option("failure", str, None)}
        return {}
