"""Small models, a run's state on a clock that tests move, and a real server spoken to in raw HTTP."""

import contextlib
import http.client
import io
import json
import socket
import ssl
import time
from dataclasses import dataclass
from urllib.parse import urlencode

import ml_dtypes  # noqa: F401  It teaches NumPy the name bfloat16.
import numpy as np
import psutil
import pytest
import safetensors.numpy

from sparktrain import certificates, optimizers
from sparktrain.driver import followers
from sparktrain.driver.job import Job
from sparktrain.driver.server_process import ServerProcess, WeightServer
from sparktrain.embeddings.server.routes import status_fields
from sparktrain.monitoring.monitor import Monitor
from sparktrain.monitoring.status import describe
from sparktrain.protocol.layout import Layout, Weight
from sparktrain.protocol.messages import Failure, Join, Pull, Push, Refusal
from sparktrain.protocol.sliced_client import Following
from sparktrain.settings import Listen
from sparktrain.state.plan import Plan
from sparktrain.state.run import RunState
from sparktrain.state.snapshot import Snapshot

TOKEN = "test-token-5f0c9a"
# Text that would break out of HTML, a script, a template or a Prometheus label.
NASTY = '</script><img src=x onerror=alert(1)><!-- "$data" \\ {a="b"}\n# é &amp;'
AVERAGE = optimizers.Average(learning_rate=1.0)
ADAM = optimizers.Adam(learning_rate=1.0, beta_1=0.5, beta_2=0.9)


def model(*tensors, name="tiny", layers=("Dense",)):
    """A starting snapshot. Each argument is a trainable array, or a (role, array) pair."""
    pairs = [one if isinstance(one, tuple) else ("trainable", one) for one in tensors]
    weights = [
        Weight(str(key), f"{name}/{role}_{key}", array.shape, array.dtype.name, role)
        for key, (role, array) in enumerate(pairs)
    ]
    return Snapshot(Layout(name, layers, tuple(weights)), {str(key): array for key, (_, array) in enumerate(pairs)})


def floats(*values):
    return np.array(values, np.float32)


def ones(size=4):
    return model(np.ones(size, np.float32))


def normalized():
    """A kernel, a moving mean, a moving variance and a frozen counter."""
    return model(
        np.ones((2, 2), np.float32), ("statistic", floats(0, 0)), ("variance", floats(1, 1)), ("fixed", np.array(7))
    )


def through_bytes(snapshot):
    data = bytes(snapshot.encode(checksum=True))
    return Snapshot.decode(io.BytesIO(data), len(data), checksum=True)


@contextlib.contextmanager
def refused(code):
    with pytest.raises(Refusal) as caught:
        yield caught
    assert caught.value.code == code, caught.value


class Run:
    """A RunState, with the book-keeping that a well-behaved worker would do."""

    def __init__(self, start=None, *, workers=1, optimizer=AVERAGE, **plan):
        self.now = 0.0
        self.state = RunState(Plan("run", workers, optimizer, **plan), start or ones(), lambda: self.now)
        self.monitor = Monitor(self.state)

    @property
    def status(self):
        return status_of(self.state)

    @property
    def version(self):
        return self.state.weights.current.number

    @property
    def weights(self):
        return self.state.weights.current.tensors

    def frozen(self):
        """Every byte that a checkpoint would keep."""
        return bytes(self.state.snapshot().encode(checksum=False))

    def caller(self, worker):
        record = self.state.ledger.records.get(worker)
        return {"worker": worker, "generation": record.generation if record else None}

    def join(self, *workers, **fields):
        for worker in workers:
            record = self.state.join(Join(worker=worker, **fields))
        return record.generation

    def pull(self, worker, **fields):
        return self.state.pull(Pull(**self.caller(worker) | fields))

    def push(self, worker, *values, metrics=None, **fields):
        """Pushes the next seq from the current version. A value is broadcast to its tensor's shape."""
        record = self.state.ledger.records.get(worker)
        usual = {"seq": record.progress.seq + 1 if record else 1, "base": self.version, "rows": 10}
        tensors = {
            weight.key: np.array(np.broadcast_to(value, weight.shape), weight.dtype)
            for weight, value in zip(self.state.layout.weights, values, strict=False)
        }
        self.state.push(Push(**self.caller(worker) | usual | fields), tensors, metrics or {})

    def fail(self, worker, **fields):
        usual = {"base": self.version, "epoch": 1, "reason": "the loss turned nan"}
        self.state.fail(Failure(**self.caller(worker) | usual | fields))


def status_of(state):
    monitor = state.observer if isinstance(state.observer, Monitor) else Monitor(state)
    return describe(monitor, queue_depth=0, **status_fields(state))


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def error(self):
        return self.status, self.json["code"]

    @property
    def tensors(self):
        return safetensors.numpy.load(self.body)

    @property
    def version(self):
        return int(self.headers["Weights-Version"])


class Http:
    """What an outside script would do: sockets and `safetensors`, and none of sparktrain's client."""

    def __init__(self, port, server=None):
        self.port, self.server = port, server

    def open(self, method, path, length=0, *, token=TOKEN, headers=(), **fields):
        """A connection on which the request's headers have been sent, and nothing of its body."""
        lines = [f"{method} {path}?{urlencode(fields)} HTTP/1.1", "Host: localhost", *headers]
        lines += [f"Authorization: Bearer {token}"] * (token is not None)
        lines += [f"Content-Length: {length}"] * (length is not None)
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=40)
        if certificate := self.server and self.server.address.certificate:
            context = ssl.create_default_context(cadata=certificate)
            connection = context.wrap_socket(connection, server_hostname="localhost")
        connection.sendall("\r\n".join([*lines, "", ""]).encode())
        return connection

    def call(self, method, path, body=b"", **fields):
        connection = self.open(method, path, len(body), **fields)
        connection.sendall(body)
        return reply_on(connection)

    def get(self, path, **fields):
        return self.call("GET", path, **fields)

    def post(self, path, body=b"", **fields):
        return self.call("POST", path, body, **fields)

    def status(self):
        return self.get("/v1/status").json

    def push(self, body, **fields):
        return self.post("/v1/updates", body, **{"worker": "a", "seq": 1, "base": 0, "rows": 10} | fields)

    def begin_push(self, body, sent, **fields):
        fields = {"worker": "a", "seq": 1, "base": 0, "rows": 10} | fields
        connection = self.open("POST", "/v1/updates", len(body), **fields)
        connection.sendall(body[:sent])
        return connection

    def wait_for_depth(self, depth):
        wait_until(lambda: self.status()["queue_depth"] == depth)


def reply_on(connection):
    with connection, http.client.HTTPResponse(connection) as response:
        response.begin()
        return Reply(response.status, response.headers, response.read())


def body_of(*arrays, metadata=None):
    return safetensors.numpy.save({str(key): array for key, array in enumerate(arrays)}, metadata)


def start_server(start=None, *, workers=1, optimizer=AVERAGE, ports=range(1), tls=False, **plan):
    listen = Listen(host="127.0.0.1", ports=ports, token=TOKEN, tls=tls)
    return ServerProcess(listen, Plan("run", workers, optimizer, **plan), start or ones())


@contextlib.contextmanager
def serving(start=None, **options):
    server = start_server(start, **options)
    try:
        yield Http(server.address.port, server)
    finally:
        server.stop()


def start_follower(leader, server, servers, attempt=0):
    listen = Listen(host="127.0.0.1", token=TOKEN, tls=bool(leader.certificate) and certificates.make([], TOKEN))
    return WeightServer(listen, {"following": Following(leader, server, servers, attempt, 60)}, None)


@contextlib.contextmanager
def several(start, servers, **options):
    """A real leader with its followers. Gives the leader, and the followers' processes."""
    with contextlib.ExitStack() as undo:
        undo.callback((leader := start_server(start, servers=servers, **options)).stop)
        processes = [start_follower(leader.address, server, servers) for server in range(1, servers)]
        for process in processes:
            undo.callback(process.stop)
        followers.load_slices(leader, start, Job(), 60)
        yield leader, processes


def wait_until(condition, seconds=15):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


def gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
