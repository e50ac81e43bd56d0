"""The server's routes as methods. Every request has a deadline, and is safe to repeat."""

from __future__ import annotations

import contextlib
import email.utils
import functools
import http.client
import json
import random
import secrets
import socket
import ssl
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar
from urllib.parse import urlencode

import numpy as np

from sparktrain.embeddings.protocol import TableCalls
from sparktrain.errors import ServerError
from sparktrain.protocol import claims, connections, messages, nodes, replies, routes
from sparktrain.protocol import tensors as wire
from sparktrain.protocol.connections import UntrustedError, full_packets
from sparktrain.protocol.endings import Ending
from sparktrain.protocol.messages import Guidance, Refusal
from sparktrain.protocol.status import ResumePosition, Status, WorkerStatus

CONNECT_SECONDS = 10.0
SILENCE_SECONDS = 60.0  # Longer than any wait that the server imposes.
HOLD_SHARE = 0.65  # Of that, for a request that is held. It may wait for a permit afterwards.
BUSY_PATIENCE = 10  # A server that says it is busy is alive, and gets this many times longer.
PASSING_STATUSES = (408, 429, 500, 502, 503, 504)  # As gateways give them. No other status is worth a retry.
NO_FIXED = messages.WeightsOptions(fixed=False)

Result = TypeVar("Result")
Read = Callable[[http.client.HTTPResponse], Any]


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    token: str = field(repr=False)
    certificate: str | None = field(default=None, repr=False)  # As PEM, under TLS. No other is trusted.
    by_token: bool = False  # Under TLS with no `certificate`: one that was made with the token is trusted.
    followers: tuple[Address, ...] = ()  # The run's other servers, which hold the other slices of the weights.

    @property
    def url(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'https' if self.certificate or self.by_token else 'http'}://{host}:{self.port}"

    def connection(self, seconds: float) -> http.client.HTTPConnection:
        """It is not open yet."""
        if self.certificate:
            return connections.pinned(self.host, self.port, self.certificate, seconds)
        if self.by_token:
            return connections.proved_by(self.host, self.port, self.token, seconds)
        return http.client.HTTPConnection(self.host, self.port, timeout=seconds)


@dataclass(frozen=True)
class Pulled:
    version: int
    tensors: wire.Tensors  # Empty if the caller already holds this version.
    guidance: Guidance
    keyframe: int | None = None  # If some tensors are in few bits, the keyframe that they count from.
    seconds: float = 0.0  # That the tensors took to arrive.


class UnreachableError(ServerError):
    """The server gave no usable answer. `cause` is what the last attempt met."""

    def __init__(self, message: str, cause: str = "") -> None:
        super().__init__(message)
        self.cause = cause


class WrongServerError(UnreachableError):
    """What answers at the address is not the weight server, so waiting would not help.

    Where that shows in TLS's handshake, its `__cause__` is an `UntrustedError`.
    """


class _StatusError(Exception):
    """A reply that is no success. `refusal` is set if the weight server itself has said no."""

    def __init__(self, reply: http.client.HTTPResponse) -> None:
        text = reply.read(4096)
        self.status, self.refusal = reply.status, _refusal(text)
        self.retry_after = _seconds(reply.headers.get("Retry-After", ""))
        gist = str(self.refusal or " ".join(text.decode(errors="replace").split())[:200])
        super().__init__(f"HTTP {reply.status} {reply.reason}: {gist}".rstrip(": "))


class Client(TableCalls):
    """Raises Refusal when the server says no, and UnreachableError after `patience` seconds of trying.

    `alive` is asked after each attempt that fails. Once it is false, there is no more trying.

    It is built on http.client, which can send from and receive into arrays with no copy, and which ignores
    HTTP_PROXY: weights and token go nowhere but to the server.
    """

    def __init__(self, address: Address, patience: float, alive: Callable[[], bool] | None = None) -> None:
        self.address, self.patience, self.alive = address, patience, alive
        self.seconds = 0.0  # Spent in requests that were answered.
        self.held = False  # It waits for the reply to a request that the server holds, which takes that for a beat.
        self._may_be_held = False

    # A worker's calls. Executors have no msgspec, so these read their JSON replies without it.

    def join(self, join: messages.Join) -> ResumePosition:
        return ResumePosition(**self.call(routes.JOIN, join, read=json.load))

    def beat(self, beat: messages.Beat) -> None:
        self.call(routes.BEAT, beat)

    def fail(self, failure: messages.Failure) -> None:
        self.call(routes.FAIL, replace(failure, once=failure.once or secrets.token_hex(8)))

    def claim(self, claim: claims.Claim) -> claims.Grant:
        with self._waiting(claim.have == 0) as seconds:
            return claims.Grant(**self.call(routes.CLAIM, replace(claim, hold_seconds=seconds), read=json.load))

    def pull(self, pull: messages.Pull) -> Pulled | None:
        """The weights that are merged, or None if the worker must go on waiting for the others."""
        with self._waiting(pull.base is None) as seconds:
            return self.call(routes.PULL, replace(pull, hold_seconds=seconds), NO_FIXED)

    def push(self, push: messages.Push, tensors: wire.Tensors, metrics: Mapping[str, float]) -> Pulled | None:
        """Returns as `pull` does, once the push is applied."""
        return self.call(routes.PUSH, push, NO_FIXED, body=wire.encode(tensors, {"metrics": json.dumps(metrics)}))

    def local_state(self, keep: wire.Keep | None = None) -> wire.Tensors:
        return self.call(routes.LOCAL_STATE, read=lambda reply: wire.decode(reply, reply.length or 0, keep=keep)[0])

    def send_state(self, sent: messages.LocalState, tensors: wire.Tensors) -> None:
        self.call(routes.SEND_STATE, sent, body=wire.encode(tensors))

    def worker(self, name: str) -> WorkerStatus | None:
        workers = self.call(routes.STATUS, read=json.load)["workers"]
        return next((WorkerStatus(**one) for one in workers if one["worker"] == name), None)

    # The driver's calls.

    def health(self) -> None:
        self.call(routes.HEALTH)

    def status(self) -> Status:
        return self.call(routes.STATUS)

    def followers(self) -> list[tuple[Address | None, bool]]:
        """For each of the run's other servers: its address once it has come, and whether it holds its slice."""
        found, token = self.call(routes.FOLLOWERS, read=json.load)["followers"], self.address.token
        return [(fields and Address(**fields, token=token), follows) for fields, follows in found]

    def set_shards(self, ready: claims.ShardsReady, sizes: Sequence[int]) -> None:
        self.call(routes.SHARDS, ready, body=wire.encode({claims.SIZES: np.array(sizes, np.int64)}))

    def place(self, caller: messages.Caller) -> claims.Placement:
        return self.call(routes.PLACE, caller)

    def history(self, after: int) -> list[replies.EpochMetrics]:
        return self.call(routes.HISTORY, messages.AfterEpoch(after)).epochs

    def dashboard(self) -> dict[str, Any]:
        return self.call(routes.DASHBOARD_DATA)

    def checkpointed(self, checkpoint: messages.Checkpoint) -> None:
        self.call(routes.CHECKPOINTED, checkpoint)

    def weights(self, *, fixed: bool = True) -> Pulled:
        return self.call(routes.PULL, messages.WeightsOptions(fixed=fixed))

    def epoch_weights(self, epoch: int) -> Pulled:
        return self.call(routes.EPOCH_WEIGHTS, messages.AtEpoch(epoch), NO_FIXED)

    def release_epoch(
        self,
        epoch: int,
        decision: messages.EpochDecision,
        metrics: Mapping[str, float],
        assigned: wire.Tensors | None = None,
    ) -> None:
        body = wire.encode(assigned or {}, {"metrics": json.dumps(metrics)})
        self.call(routes.RELEASE_EPOCH, messages.AtEpoch(epoch), decision, body=body)

    def metric_state(self, epoch: int) -> wire.Tensors:
        """Empty if the epoch has none, or already has its results."""
        return self.call(routes.METRIC_STATE, messages.AtEpoch(epoch))

    def set_metrics(self, epoch: int, results: wire.Tensors) -> None:
        self.call(routes.SET_METRICS, messages.AtEpoch(epoch), body=wire.encode(results))

    def snapshot(
        self, decode: Callable[[wire.Readable, int], Result], *, slots: bool = True, fixed: bool = True
    ) -> Result:
        wanted = messages.Slots(slots), messages.WeightsOptions(fixed=fixed)
        return self.call(routes.SNAPSHOT, *wanted, read=lambda reply: decode(reply, reply.length or 0))

    def flush(self, *, final: bool, failure: str | None = None) -> int:
        return self.call(routes.FLUSH, messages.Flush(final, _first_line(failure))).version

    def outcome(self, ending: Ending, *, wait: bool = False) -> None:
        """With `wait`, it returns once those who watch the run have heard."""
        body = wire.Encoded([memoryview((ending.reason or "").encode())])
        self.call(routes.OUTCOME, messages.Outcome(ending.outcome, wait), body=body)

    # The calls of nodes.

    def handshake(self) -> nodes.HandshakeReply:
        return self.call(routes.HANDSHAKE)

    def session(self, request: nodes.SessionRequest) -> nodes.SessionReply:
        return self.call(routes.SESSION, request)

    def lease(self, request: nodes.LeaseRequest) -> nodes.LeaseReply:
        return self.call(routes.LEASE, request)

    def end_sessions(self, outcome: nodes.NodeOutcome, failure: str | None) -> None:
        self.call(routes.END_SESSIONS, nodes.NodeEnding(outcome=outcome, failure=_first_line(failure)))

    def call(self, route: routes.Route, *sent: Any, body: wire.Encoded | None = None, read: Read | None = None) -> Any:
        """`sent` are messages that the route takes. Without `read`, the reply has the type that the route declares."""
        target, read = target_of(route, *sent), read or functools.partial(read_reply, route)
        return self._repeated(lambda: self._attempt(route.method, target, read, body), route.method, target)

    def _repeated(self, attempt: Callable[[], Result], method: str, target: str) -> Result:
        started, pause, path = time.monotonic(), 0.05, target.partition("?")[0]
        server = f"The weight server at {self.address.url}"
        while True:
            allowed, asked = self.patience, 0.0
            try:
                result = attempt()
                self.seconds += time.monotonic() - started
                return result
            except _StatusError as error:
                self._raise_if_final(error, f"{method} {path}")
                fault, cause, asked = "gave only errors", str(error), error.retry_after
                if error.refusal and error.refusal.code == "busy":
                    allowed *= BUSY_PATIENCE
            except UntrustedError as error:
                raise WrongServerError(
                    f"The server at {self.address.url} {error}.\nCheck the host and the port, and that both sides have "
                    "the same tls. A proxy in between must pass TLS through."
                ) from error
            except (OSError, http.client.HTTPException, ValueError) as error:
                fault, cause = "gave no answer", str(error) or type(error).__name__
            if self.alive and not self.alive():
                raise UnreachableError(f"{server} has died ({cause}).", cause)
            waited = time.monotonic() - started
            if asked > allowed:
                raise UnreachableError(f"{server} asks for a wait of {asked:.0f} s, too long ({cause}).", cause)
            if waited + asked + pause > allowed:
                raise UnreachableError(f"{server} {fault} in {waited:.0f} s ({cause}).", cause)
            time.sleep(asked + pause * random.SystemRandom().uniform(0.5, 1))
            pause = min(2 * pause, 2.0)

    @contextlib.contextmanager
    def _waiting(self, may_be_held: bool) -> Iterator[float]:
        """Gives the time for which the server may hold a request."""
        self._may_be_held = may_be_held
        try:
            yield HOLD_SHARE * min(SILENCE_SECONDS, self.patience)
        finally:
            self._may_be_held = False

    def _raise_if_final(self, error: _StatusError, request: str) -> None:
        if error.refusal:
            if error.refusal.code not in ("busy", "too_slow", "truncated"):
                raise error.refusal from None
        elif error.status == messages.NEEDS_TLS_STATUS:
            raise WrongServerError(f"The server at {self.address.url} takes only TLS. Give both sides the same tls.")
        elif error.status not in PASSING_STATUSES:
            raise WrongServerError(
                f"The server at {self.address.url} answered {request} with {error}\n"
                "It is not the weight server, or it runs another version of sparktrain. Check the host and the port."
            ) from None

    def _attempt(self, method: str, target: str, read: Read, body: wire.Encoded | None) -> Any:
        with contextlib.closing(self.address.connection(min(CONNECT_SECONDS, self.patience))) as connection:
            connection.connect()
            connection.sock.settimeout(min(SILENCE_SECONDS, self.patience))
            connection.putrequest(method, target, skip_accept_encoding=True)
            connection.putheader("Authorization", f"Bearer {self.address.token}")
            connection.putheader("Content-Length", str(body.size if body else 0))
            connection.endheaders()
            if body:
                _send(connection.sock, body)
            self.held = self._may_be_held
            try:
                reply = connection.getresponse()
            finally:
                self.held = False
            with reply:
                if reply.status < 300:
                    return read(reply)
                raise _StatusError(reply)


def target_of(route: routes.Route, *sent: Any) -> str:
    query = {name: text for message in sent for name, text in messages.to_query(message).items()}
    path = route.path.format_map(query)
    return f"{path}?{urlencode(query)}" if query else path


def _send(sock: socket.socket, body: wire.Encoded) -> None:
    # The server may refuse without reading on. Its reply then says more than the broken pipe.
    with contextlib.suppress(BrokenPipeError, ConnectionResetError, ssl.SSLEOFError), full_packets(sock):
        for piece in body.slices(1 << 20):
            sock.sendall(piece)


def read_reply(route: routes.Route, reply: http.client.HTTPResponse) -> Any:
    if route.reply == routes.SAFETENSORS:
        return _pulled(reply) if route.weights else _tensors(reply)
    fields = json.load(reply)
    if isinstance(route.reply, str) or route.reply is replies.Empty:
        return fields
    return replies.from_json(route.reply, fields)


def _tensors(reply: http.client.HTTPResponse) -> wire.Tensors:
    return wire.decode(reply, reply.length or 0)[0]


def _pulled(reply: http.client.HTTPResponse) -> Pulled | None:
    if reply.status == 202:
        return None
    version, guidance = int(reply.headers.get(messages.VERSION_HEADER, "")), Guidance.from_headers(reply.headers.get)
    keyframe, started = reply.headers.get(messages.KEYFRAME_HEADER), time.monotonic()
    tensors = {} if reply.status == 204 else _tensors(reply)
    return Pulled(version, tensors, guidance, int(keyframe) if keyframe else None, time.monotonic() - started)


def _first_line(text: str | None) -> str | None:
    return text.splitlines()[0] if text else None


def _refusal(text: bytes) -> Refusal | None:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        fields = json.loads(text)
        if fields["code"] in messages.STATUS_OF:
            return Refusal(fields["code"], fields["message"], fields.get("tensor"))
    return None


def _seconds(retry_after: str) -> float:
    """The header holds seconds or a date. One that is missing or unreadable asks for no wait."""
    if retry_after.strip().isdecimal():
        return float(retry_after)
    try:
        return max(0.0, email.utils.parsedate_to_datetime(retry_after).timestamp() - time.time())
    except (ValueError, OverflowError):
        return 0.0
