"""Which process is each worker, where no cluster manager says so."""

from __future__ import annotations

from dataclasses import dataclass

from sparktrain.protocol.messages import Refusal
from sparktrain.protocol.nodes import SessionRequest

SESSION_SECONDS = 10.0  # A process attends every few seconds. After this long without a word, its seat is free.


@dataclass(frozen=True)
class Session:
    process: str
    host: str | None
    attempt: int  # To join with. It rises with each process that takes the seat, so nobody's clock matters.
    seen: float
    done: bool
    left: bool

    def occupied(self, now: float) -> bool:
        return not self.left and now - self.seen <= SESSION_SECONDS


class Membership:
    def __init__(self, workers: int) -> None:
        self.by_worker: dict[str, Session | None] = dict.fromkeys(map(str, range(workers)))

    def attend(self, call: SessionRequest, now: float) -> str:
        """Returns "seated", "taken" or "left". A live process is never put out of its seat."""
        if call.worker not in self.by_worker:
            raise Refusal("bad_field", f"worker must be from 0 to {len(self.by_worker) - 1}")
        seat = self.by_worker[call.worker]
        own = seat is not None and seat.process == call.process
        if seat and own and seat.left:  # A request that was overtaken by the goodbye.
            return "left"
        if not own and call.leaving:
            return "left"
        if seat and not own and seat.occupied(now):
            return "taken"
        attempt = (seat.attempt if seat else 0) + (not own)
        self.by_worker[call.worker] = Session(call.process, call.host, attempt, now, call.done, call.leaving)
        return "left" if call.leaving else "seated"
