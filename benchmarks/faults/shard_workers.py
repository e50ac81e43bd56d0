"""Workers that claim their rows. Some are slow, some come late, and one that is killed may never be replaced."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from benchmarks.faults.workers import Job
from benchmarks.faults.world import STALLS
from sparktrain.protocol.messages import Join, Pull, Push, Refusal
from sparktrain.protocol.shards import Claim, ShardsReady

SHARDS = [3, 0, 1, 4]  # The rows of each.
SPEEDS = (None, 0.1, 1.0, 10.0)  # What a worker may say of itself, in rows per second.


class ShardJob(Job):
    def wait(self, seconds: float) -> bool:
        if self._state.ledger.closed_epoch() >= self._server.plan.epochs:
            self._attempts.clear()  # The dispatcher does not wait for those that are stalled.
        return super().wait(seconds)

    def strike(self, fault: str) -> None:
        if fault == "worker killed" and len(self._attempts) > 1 and self._world.rng.random() < 0.5:
            self._attempts.remove(self._world.rng.choice(self._attempts))
        else:
            super().strike(fault)

    def _first_attempts(self) -> list[Any]:
        rng, attempts = self._world.rng, super()._first_attempts()
        slots = rng.randint(1, len(attempts))
        self._state.set_shards(ShardsReady(digest="same", slots=slots, everywhere=rng.random() < 0.3), SHARDS)
        for late in attempts[slots:]:
            late.stalled_until = self._world.now + rng.choice(STALLS)
        return attempts

    def _work(self, index: int, number: int) -> Iterator[None]:
        """A worker whose rows were taken over joins again. One that must fetch goes on as its next task."""
        state, caller = self._state, {"worker": str(index), "run": self._server.plan.run}
        held = state.shard_ledger.place(str(index))
        while True:
            joined = False
            try:
                position = yield from self._call(lambda: state.join(Join(**caller, attempt=number)).resume_position())
                joined = True
                if (yield from self._train(caller | {"generation": position.generation}, position.seq, held)):
                    return
                self._world.met["fetch"] += 1
                return (yield from self._work(index, next(self._numbers)))
            except Refusal as refusal:
                if refusal.code not in ("superseded", "run_closed"):
                    raise AssertionError(f"a worker was refused: {refusal}") from None
                self._world.met["fenced" if joined and refusal.code == "superseded" else refusal.code] += 1
                if refusal.code == "run_closed" or not joined:
                    return

    def _train(self, caller: dict[str, Any], seq: int, held: list[int]) -> Any:
        """Returns whether it has nothing more to do, as opposed to shards to fetch."""
        state, rng, rows = self._state, self._world.rng, []
        while True:
            if len(rows) < 2:  # It looks ahead, so that it can tell its last push of an epoch.
                claim = Claim(**caller, have=len(rows), rows=rng.randint(1, 3), rows_per_second=rng.choice(SPEEDS))
                grant = yield from self._call(functools.partial(state.claim, claim))
                rows += [(shard, grant.epoch, row) for shard, *span in grant.spans for row in range(*span)]
                if not rows:
                    if grant.state == "wait":
                        continue
                    return grant.state == "finished"
                if any(shard not in held for shard, _, _ in rows):  # A later attempt has been placed. This one fails.
                    return (yield from self._work(int(caller["worker"]), next(self._numbers))) or True
                if grant.spans and len(rows) < 2:
                    continue
            while (base := (yield from self._call(lambda: state.pull(Pull(**caller))))) is None:
                pass
            self._marks.rounds.append(row := rows.pop(0))
            push = Push(**caller, seq=seq, base=base.number, rows=1, epoch=row[1], offset=min(len(rows), 1))
            yield from self._call(functools.partial(self._push, push, len(self._marks.rounds) - 1))
            seq += 1
