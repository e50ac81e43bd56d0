"""Workers that keep to the protocol and train nothing. Each push moves a weight of its own, so the weights tell all.

Some are slow, some come late, and one that is killed may never be replaced.
On a sick host they keep failing, at any point of the protocol.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from benchmarks.faults.followers import NoAnswerError, merged_weights
from benchmarks.faults.hosts import TRIES, Hosts
from benchmarks.faults.world import STALLS, World
from sparktrain.driver import job
from sparktrain.errors import ClusterError
from sparktrain.protocol.claims import Claim, ShardsReady
from sparktrain.protocol.messages import Join, Pull, Push, Refusal
from sparktrain.state.decisions import NO_PARTS

MARKS, STRIDE = 512, 171  # By the stride, one push after another moves a weight in another server's slice.
SHARDS = [3, 0, 1, 4]  # The rows of each. A round has one.
SPEEDS = (None, 0.1, 1.0, 10.0)  # What a worker may say of itself, in rows per second.

Round = tuple[int, int, int]  # Shard, epoch, row.


@dataclass
class Marks:
    rounds: dict[int, Round] = field(default_factory=dict)  # By weight.
    moved: dict[int, float] = field(default_factory=dict)  # How far its push moved a weight when it was first taken.


@dataclass
class _Attempt:
    index: int
    steps: Iterator[None]
    executor: str
    tries: int = 1
    stalled_until: float = 0.0


class Job(job.Job):
    def __init__(self, world: World, marks: Marks, streams: int) -> None:
        self._world, self._marks, self._server = world, marks, world.servers[-1]
        self._state, self._numbers = self._server.state, itertools.count()
        self._in_transit: list[Callable[[], Any]] = []
        self.hosts = Hosts(world)
        self._attempts: list[_Attempt] = []
        self._queued: list[int] = []  # Workers that wait for a slot.
        self._start_all(streams)
        self._failed = self.cancelled = False
        world.job = self

    def wait(self, seconds: float) -> bool:
        if self._state.ledger.closed_epoch() >= self._server.plan.epochs:
            self._attempts, self._queued = [], []  # The dispatcher does not wait for those that are stalled.
        self._world.step(seconds + self._world.rng.uniform(0, 4))
        if self._failed or self.hosts.error:
            raise self.hosts.error or ClusterError("The job has failed.")
        return not (self._attempts or self._queued)

    def cancel(self) -> None:
        self.cancelled, self._attempts, self._queued = True, [], []

    def running_tasks(self) -> int:
        return len(self._attempts)

    def advance(self, seconds: float) -> None:
        world, rng = self._world, self._world.rng
        if not self._server.alive() or world.now < self._server.stalled_until:
            return
        if self._in_transit and rng.random() < 0.2:
            world.met["late repeat"] += 1
            with contextlib.suppress(Refusal, NoAnswerError):
                self._in_transit.pop(rng.randrange(len(self._in_transit)))()
        for free in sorted(self.hosts.usable() - {one.executor for one in self._attempts})[: len(self._queued)]:
            self._start(self._queued.pop(0), free)
        for _ in range(6 if seconds > 0.1 else 1):
            if awake := [one for one in self._attempts if one.stalled_until <= world.now]:
                attempt = rng.choice(awake)
                if attempt.executor in self.hosts.sick and rng.random() < 0.5:
                    self._fail(attempt)
                elif next(attempt.steps, True):
                    self._attempts.remove(attempt)

    def strike(self, fault: str) -> None:
        rng = self._world.rng
        if fault == "job failed":
            self._failed = True
        elif fault == "hosts all sick":  # As with a bug in the user's code.
            self.hosts.sick |= self.hosts.arrivals.keys()
        elif fault == "host sick":
            self.hosts.sick.add(rng.choice(list(self.hosts.arrivals)))
        elif fault == "worker killed" and len(self._attempts) > 1 and rng.random() < 0.5:
            self._attempts.remove(lost := rng.choice(self._attempts))
            self.hosts.arrivals[lost.executor] = math.inf
        elif self._attempts:
            victim = rng.choice(self._attempts)
            if fault == "worker killed":
                self._attempts.remove(victim)
            else:
                victim.stalled_until = self._world.now + rng.choice(STALLS)
            if fault == "worker killed" or rng.random() < 0.5:  # A retry, or a speculative twin.
                self._start(victim.index, victim.executor)

    def _start_all(self, streams: int) -> None:
        rng, workers, now = self._world.rng, self._server.plan.workers, self._world.now
        slots = rng.randint(1, workers)
        ready = ShardsReady(digest="same", slots=slots, everywhere=rng.random() < 0.3, streams=streams)
        self._state.set_shards(ready, SHARDS)
        for number in range(workers + rng.randint(0, 1)):
            self.hosts.arrivals[str(number)] = now if number < slots or number == workers else now + rng.choice(STALLS)
        for index in range(workers):
            self._start(index, str(index))

    def _start(self, index: int, executor: str, tries: int = 1) -> None:
        if executor in self.hosts.usable():
            self._attempts.append(_Attempt(index, self._work(index, next(self._numbers)), executor, tries))
        else:
            self._queued.append(index)

    def _fail(self, attempt: _Attempt) -> None:
        self._attempts.remove(attempt)
        if attempt.tries == TRIES:
            self.hosts.fail_job_on(attempt.executor)
        if not self.hosts.error:
            self._start(attempt.index, attempt.executor, attempt.tries + 1)

    def _work(self, index: int, number: int) -> Iterator[None]:
        """A worker whose rows were taken over joins again. One that must fetch goes on as its next task."""
        state, caller = self._state, {"worker": str(index), "run": self._server.plan.run}
        held = state.scheduler.place(str(index))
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
                state.close_group_if_due()  # As the route does for a pull that it holds.
            self._marks.rounds[mark := len(self._marks.rounds) * STRIDE % MARKS] = row = rows.pop(0)
            push = Push(**caller, seq=seq, base=base.number, rows=1, epoch=row[1], offset=min(len(rows), 1))
            yield from self._call(functools.partial(self._push, push, mark))
            seq += 1

    def _call(self, request: Callable[[], Any]) -> Generator[None, None, Any]:
        """Until it is answered. A request that seems lost may yet arrive, at any later time."""
        while True:
            yield
            if self._world.loses("request lost"):
                self._in_transit.append(request)
                continue
            try:
                reply = request()
            except NoAnswerError:
                continue
            if not self._world.loses("reply lost"):
                return reply

    def _push(self, push: Push, mark: int) -> None:
        delta = np.zeros((1, MARKS), np.float32)
        delta[0, mark] = 1
        self._state.check_open()
        own, *others = self._state.slicing.dealt(self._state.slicing.cut({"0": delta}))
        with (
            self._world.followers.staged(self._server, others) if others else contextlib.nullcontext(NO_PARTS) as parts
        ):
            self._state.push(push, own, {"loss": 1 / push.epoch}, parts)
        account = self._state.scheduler.account
        assert all(one.epoch > account.closed for one in account.claims.values()), "an epoch closed with rows missing"
        looks = not others or self._world.rng.random() < 0.3  # A look makes the followers catch up.
        if looks and not self._server.plan.synchronous and (weights := merged_weights(self._world)) is not None:
            self._marks.moved.setdefault(mark, weights[mark])
