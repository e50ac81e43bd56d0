"""A client that talks to all of a run's servers at once. It takes and gives pieces: see `Slicing`.

The leader gets the request itself. Each follower gets its part of the body as an upload, and gives its part of the
reply as a download. If any of these fails, all are tried again, which is safe because every request is.
"""

import functools
import http.client
import json
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sparktrain.embeddings.protocol import PREFETCH, PUSH_VECTORS
from sparktrain.protocol import messages, routes
from sparktrain.protocol import tensors as wire
from sparktrain.protocol.client import NO_FIXED, Address, Client, Pulled, Read, read_reply, target_of
from sparktrain.protocol.followers import DECISIONS_HEADER, OFFER_HEADER, After, Sliced, Upload
from sparktrain.protocol.layout import Layout
from sparktrain.protocol.slicing import Slicing, union
from sparktrain.protocol.tensors import Tensors
from sparktrain.threads import spawn


@dataclass(frozen=True)
class Following:
    """What a follower's process is started with."""

    leader: Address
    server: int
    servers: int
    attempt: int  # Higher for a process that replaces another.
    patience: float  # For a leader that does not answer.


class SlicedClient(Client):
    slicing: Slicing  # A worker sets it once it has built its model.

    def __init__(self, address: Address, patience: float, alive: Callable[[], bool] | None = None) -> None:
        super().__init__(address, patience, alive)
        self._followers = [Client(one, patience, alive) for one in address.followers]
        self._after = After()  # Its last push of vectors, which a prefetch must see.

    def health(self) -> None:
        super().health()
        for follower in self._followers:
            follower.health()

    def pull(self, pull: messages.Pull) -> Pulled | None:
        with self._waiting(pull.base is None) as seconds:
            return self._weights(routes.PULL, replace(pull, hold_seconds=seconds), NO_FIXED)

    def push(self, push: messages.Push, tensors: Tensors, metrics: Mapping[str, float]) -> Pulled | None:
        return self._weights(routes.PUSH, push, NO_FIXED, bodies=self._bodies(tensors, metrics))

    def weights(self, *, fixed: bool = True) -> Pulled:
        return self._whole(self._weights(routes.PULL, messages.WeightsOptions(fixed=fixed)))

    def epoch_weights(self, epoch: int) -> Pulled:
        return self._whole(self._weights(routes.EPOCH_WEIGHTS, messages.AtEpoch(epoch), NO_FIXED))

    def release_epoch(
        self,
        epoch: int,
        decision: messages.EpochDecision,
        metrics: Mapping[str, float],
        assigned: Tensors | None = None,
    ) -> None:
        bodies = self._bodies(self.slicing.cut(assigned or {}), metrics)[: None if assigned else 1]
        self.exchange(routes.RELEASE_EPOCH, messages.AtEpoch(epoch), decision, bodies=bodies, read=json.load)

    def prefetch(self, ids: Tensors, *, slots: bool) -> Tensors:
        rows, parts = self._by_id(ids)
        sent = messages.Slots(slots), Sliced(True), self._after
        calls = [
            spawn(functools.partial(follower.call, PREFETCH, *sent, body=wire.encode(part)))
            for follower, part in zip(self._followers, parts[1:], strict=True)
        ]
        found, whole = [self.call(PREFETCH, *sent, body=wire.encode(parts[0])), *(one.result() for one in calls)], {}
        for name, first in found[0].items():
            key = name.partition("/")[0]
            whole[name] = np.empty((len(ids[f"{key}/ids"]), *first.shape[1:]), first.dtype)
            for positions, part in zip(rows[key], found, strict=True):
                whole[name][positions] = part[name]
        return whole

    def push_rows(self, push: messages.RowPush, tensors: Tensors) -> None:
        bodies = [wire.encode(part) for part in self._by_id(tensors)[1]]
        [header] = self.exchange(PUSH_VECTORS, push, bodies=bodies, read=lambda reply: reply.headers[DECISIONS_HEADER])
        self._after = After.parse(header)

    def exchange(self, route: routes.Route, *sent: Any, bodies: Sequence[wire.Encoded] = (), read: Read) -> list[Any]:
        """Returns the leader's reply, and then any parts that the followers have of it. `read` reads each."""

        def read_all(reply: http.client.HTTPResponse) -> list[Any]:
            parts = downloads(self._followers, offer, read) if (offer := reply.headers.get(OFFER_HEADER)) else []
            return [read(reply), *(part.result() for part in parts)]

        def attempt() -> list[Any]:
            upload = Upload(secrets.token_hex(8))
            for follower, body in zip(self._followers, bodies[1:], strict=False):
                _ask(follower, routes.UPLOAD, upload, json.load, body)  # The leader hears if it fails.
            target = target_of(route, *sent, Sliced(True, upload.upload if bodies[1:] else None))
            return self._attempt(route.method, target, read_all, bodies[0] if bodies else None)

        return self._repeated(attempt, route.method, target_of(route, *sent))

    def _weights(self, route: routes.Route, *sent: Any, bodies: Sequence[wire.Encoded] = ()) -> Pulled | None:
        began: list[float] = []

        def read(reply: http.client.HTTPResponse) -> Any:
            if messages.VERSION_HEADER not in reply.headers:  # A follower's part, or the word to wait.
                return None if reply.status == 202 else read_reply(routes.DOWNLOAD, reply)
            began.append(time.monotonic())
            return read_reply(route, reply)

        pulled, *parts = self.exchange(route, *sent, bodies=bodies, read=read)
        return pulled and replace(pulled, tensors=union([pulled.tensors, *parts]), seconds=time.monotonic() - began[-1])

    def _whole(self, pulled: Pulled | None) -> Pulled:
        assert pulled
        return replace(pulled, tensors=self.slicing.joined(pulled.tensors))

    def _bodies(self, pieces: Tensors, metrics: Mapping[str, float]) -> list[wire.Encoded]:
        own, *others = self.slicing.dealt(pieces)
        return [wire.encode(own, {"metrics": json.dumps(metrics)}), *map(wire.encode, others)]

    def _by_id(self, tensors: Tensors) -> tuple[dict[str, list[np.ndarray]], list[Tensors]]:
        """By table, each server's positions among its ids; and for each server, those rows of every tensor."""
        tables = {name: name.partition("/")[0] for name in tensors}
        rows = {key: self.slicing.rows_of(tensors[f"{key}/ids"]) for key in set(tables.values())}
        servers = range(self.slicing.servers)
        return rows, [{name: tensors[name][rows[key][server]] for name, key in tables.items()} for server in servers]


def connect(address: Address, layout: Layout, patience: float, alive: Callable[[], bool] | None = None) -> Client:
    """A client for a run with any number of servers."""
    if not address.followers:
        return Client(address, patience, alive)
    client = SlicedClient(address, patience, alive)
    client.slicing = Slicing(layout, 1 + len(address.followers))
    return client


def downloads(followers: Sequence[Client], offer: str, read: Read) -> list[Future[Any]]:
    """`offer` is the header of the leader's reply."""
    return [_ask(one, routes.DOWNLOAD, After.parse(offer), read) for one in followers]


def _ask(follower: Client, route: routes.Route, sent: Any, read: Read, body: wire.Encoded | None = None) -> Future[Any]:
    """One try. Any failure is a ConnectionError, since only the leader's word is final."""

    def ask() -> Any:
        try:
            return follower._attempt(route.method, target_of(route, sent), read, body)
        except Exception as error:
            raise ConnectionError(f"the server at {follower.address.url} failed: {error}") from None

    return spawn(ask)
