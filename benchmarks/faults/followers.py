"""The further servers of a run: the product's `Follower`, with a simulated process, and lagging by chance."""

from __future__ import annotations

import itertools
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from benchmarks.faults.requests import answer
from benchmarks.faults.world import STALLS, World
from sparktrain.driver import job
from sparktrain.protocol import client
from sparktrain.protocol.client import Address, UnreachableError
from sparktrain.protocol.sliced_client import Following
from sparktrain.protocol.slicing import union
from sparktrain.server.follower import Follower
from sparktrain.state.decisions import Parts

if TYPE_CHECKING:
    from benchmarks.faults.parts import Server

MOST_LAG = 5.0  # Seconds for which chance alone may keep a follower from asking for decisions.


class NoAnswerError(Exception):
    """A worker's request has failed, and will be made again."""


class Process:
    def __init__(self, world: World, following: Following, starts: float) -> None:
        self._world, self.stalled_until, self._asked = world, starts, -np.inf
        self.address = Address(f"follower-{following.server}-{following.attempt}", 1, following.leader.token)
        self.follower = Follower(following, self.address, lambda: world.now)
        self.follower._leader.call = self._call
        self.app = self.follower.app()

    def follow(self, *, by_chance: bool) -> None:
        world = self._world
        if world.now >= self.stalled_until and (not by_chance or world.rng.random() < 0.5 or self._is_late):
            self.follower.follow()
            assert not self.follower.ended or self.follower.ended.outcome, self.follower.ended

    @property
    def _is_late(self) -> bool:
        return self._world.now - self._asked > MOST_LAG

    def _call(self, route: Any, body: Any) -> Any:
        world, leader, may_lose = self._world, self._world.servers[-1], not self._is_late
        if not leader.alive() or world.now < leader.stalled_until or (may_lose and world.loses("request lost")):
            raise UnreachableError("")
        reply = answer(leader.app, self.address.token, route.method, route.path, bytes(body))
        if not leader.alive() or (may_lose and world.loses("reply lost")):
            raise UnreachableError("")
        self._asked = world.now
        assert reply.status == 200, reply.read()
        return client.read_reply(route, reply)


class Followers(job.Job):
    """One that is killed is replaced, at once or much later."""

    def __init__(self, world: World, leader: Address, servers: int) -> None:
        self._world, self._leader, self._servers, self._attempts = world, leader, servers, itertools.count()
        self.processes = {server: self._new(server, 0.0) for server in range(1, servers)}
        self.cancelled = False
        world.followers = self

    def wait(self, seconds: float) -> bool:
        if seconds:
            self._world.step(10 * seconds)
        return False

    def cancel(self) -> None:
        self.cancelled = True

    def advance(self, *, by_chance: bool = True) -> None:
        for process in self.processes.values() if not self.cancelled else ():
            process.follow(by_chance=by_chance)

    def strike(self, fault: str) -> None:
        rng = self._world.rng
        server, seconds = rng.choice(list(self.processes)), rng.choice(STALLS)
        if fault == "follower killed":
            self.processes[server] = self._new(server, rng.choice([0.0, seconds]))
        else:
            self.processes[server].stalled_until = self._world.now + seconds

    def at(self, address: Address) -> Process | None:
        return next((one for one in self.processes.values() if one.address.host == address.host), None)

    def until(self, condition: Callable[[], object]) -> bool:
        for _ in range(10):
            if not condition():
                self.advance(by_chance=False)
        return bool(condition())

    @contextmanager
    def staged(self, leader: Server, parts: list[dict[str, np.ndarray]]) -> Iterator[Parts]:
        """As the leader's route and the followers' do for a push."""
        decisions, upload = leader.state.decisions, secrets.token_hex(8)
        decisions.add("admit", upload=upload, kind="weights", verified=False)
        try:
            reports = []
            for process, part in zip(self.processes.values(), parts, strict=True):
                replica = process.follower.replica
                if not (replica and self.until(lambda: upload in replica.staged)) or self._world.loses("upload lost"):  # noqa: B023
                    raise NoAnswerError
                reports.append(replica.stage(replica.staged[upload], part))
            if not leader.alive():
                raise NoAnswerError
            yield Parts(upload, reports)
        finally:
            decisions.add("discard", upload=upload)

    def _new(self, server: int, delay: float) -> Process:
        following = Following(self._leader, server, self._servers, next(self._attempts), np.inf)
        return Process(self._world, following, self._world.now + delay)


def merged_weights(world: World) -> np.ndarray | None:
    """Of the last leader, once its followers have applied all its decisions. None if a slice is lost."""
    state = world.servers[-1].state
    parts = [state.weights.current.tensors]
    for server, process in world.followers.processes.items() if state.plan.servers > 1 and world.followers else ():
        if not (replica := process.follower.replica) or replica.run != state.plan.run:
            return None
        replica.apply(state.decisions.after(server, replica.applied))
        parts.append(replica.slice.weights.current.tensors)
    return state.slicing.joined(union(parts))["0"][0] if len(parts) == state.plan.servers else None
