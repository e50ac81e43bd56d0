"""What stands in for the server's process, the network, the store, threads and time."""

from __future__ import annotations

import contextlib
import io
import itertools
import posixpath
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
from werkzeug.datastructures import Headers
from werkzeug.routing import Rule

from benchmarks.faults.world import Killed, World
from sparktrain.driver import run, watchdog
from sparktrain.driver.checkpointing import checkpointer, claim
from sparktrain.driver.finishing import export
from sparktrain.model import files
from sparktrain.monitoring import status_monitor
from sparktrain.protocol import client
from sparktrain.protocol.tensors import Encoded
from sparktrain.server.app import create_app
from sparktrain.settings import Listen
from sparktrain.state.plan import Plan
from sparktrain.state.run import RunState
from sparktrain.state.snapshot import Snapshot
from sparktrain.storage import location
from sparktrain.storage.deadline import Watch
from sparktrain.storage.faults import StoreFault
from sparktrain.storage.store import FileStatus


class Server:
    dashboard_url = ""

    def __init__(self, world: World, listen: Listen, plan: Plan, start: Snapshot) -> None:
        world.step(1.0)
        data = bytes(start.encode(checksum=False))
        start = Snapshot.decode(io.BytesIO(data), len(data), checksum=False)
        self.plan, self.state = plan, RunState(plan, start, lambda: world.now)
        self.address = self.local = client.Address("server", 1, listen.token or "")
        self.stalled_until, self._alive = 0.0, True
        self._app = create_app(self.state, self.address.token)
        world.servers.append(self)

    def client(self, patience: float) -> client.Client:
        return client.Client(self.local, patience, self.alive)

    def alive(self) -> bool:
        return self._alive

    def wait_until_up(self) -> None:
        pass

    def stop(self) -> None:
        self._alive = False

    def last_words(self) -> str:
        return "a simulated fault"

    def answer(self, method: str, target: str, body: bytes) -> _Reply:
        reply, (path, _, query) = _Reply(), target.partition("?")
        environ = {
            "REQUEST_METHOD": method,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_LENGTH": str(len(body)),
            "HTTP_HOST": self.address.host,
            "HTTP_AUTHORIZATION": f"Bearer {self.address.token}",
            "wsgi.url_scheme": "http",
            "wsgi.input": io.BytesIO(body),
            "gunicorn.socket": SimpleNamespace(settimeout=lambda _: None, send=reply.write, recv_into=lambda _: 0),
        }
        with contextlib.closing(self._app(environ, reply.start)) as pieces:
            reply.writelines(pieces)
        reply.length = reply.tell()
        reply.seek(0)
        return reply


class _Reply(io.BytesIO):
    length = 0

    def start(self, status: str, headers: list[tuple[str, str]]) -> None:
        self.status, self.reason, self.headers = int(status[:3]), status[4:], Headers(headers)


class _Store:
    """It has no folders, which every operation of the product's allows for."""

    def __init__(self, world: World) -> None:
        self._world, self._files = world, world.files

    def stat(self, path: str) -> FileStatus | None:
        if path in self._files:
            return FileStatus(False, len(self._files[path]))
        return FileStatus(True, 0) if any(name.startswith(f"{path}/") for name in self._files) else None

    def names(self, folder: str) -> list[str]:
        self._step()
        return [posixpath.basename(name) for name in self._files if posixpath.dirname(name) == folder]

    def make_folders(self, folder: str) -> None:
        pass

    def upload(self, source: Path, path: str, mode: int | None = None) -> None:
        data = source.read_bytes()
        if "driver killed" not in self._world.struck:
            self._files[path] = data[: len(data) // 2]
        self._step()
        self._files[path] = data

    def put(self, source: Path, path: str) -> bool:
        return False  # As HDFS: an upload and a rename have more steps to fail between.

    def download(self, path: str, target: Path) -> None:
        self._step()
        target.write_bytes(self._files[path])

    def replace(self, source: str, target: str) -> bool:
        self._step()
        self._files[target] = self._files.pop(source)
        if self._world.unconfirmed:
            self._world.unconfirmed = False
            raise StoreFault("the reply to a rename was lost", "")
        return True

    def delete(self, path: str) -> None:
        self._step()
        self._files.pop(path, None)

    def _step(self) -> None:
        self._world.step()
        if self._world.now < self._world.store_down_until:
            raise StoreFault("the store is down", "")


class _Thread:
    """It runs at some later step of the driver's, or when it is joined."""

    def __init__(self, world: World, target: Callable[..., None], args: tuple[Any, ...], daemon: bool) -> None:
        self._world, self._target, self._args, self._alive = world, target, args, True

    def start(self) -> None:
        self._world.threads.append(self._run)

    def is_alive(self) -> bool:
        return self._alive

    def join(self, _seconds: float) -> None:
        self._world.run_threads()

    def _run(self) -> None:
        with contextlib.suppress(Killed):
            self._target(*self._args)
        self._alive = False


def weights_in(data: bytes) -> np.ndarray:
    """Of a model's file. Saving it as Keras does would take most of a seed's time."""
    return np.frombuffer(data, np.float32)


@contextlib.contextmanager
def installed(world: World) -> Iterator[None]:
    def attempt(caller: client.Client, method: str, target: str, read: Callable[..., Any], body: Encoded | None) -> Any:
        world.step()
        server = world.servers[-1]
        if not server.alive():
            raise ConnectionRefusedError
        if world.now < server.stalled_until:
            world.step(min(caller.patience, server.stalled_until - world.now))
            raise TimeoutError
        if world.loses("request lost"):
            raise ConnectionResetError
        reply = server.answer(method, target, bytes(body) if body else b"")
        if world.loses("reply lost"):
            raise ConnectionResetError
        if reply.status >= 300:
            raise client._StatusError(reply)
        return read(reply)

    def write(model: Any, path: Path, **_options: Any) -> None:
        world.step()
        path.write_bytes(model.get_weights()[0].tobytes())

    clock = SimpleNamespace(monotonic=lambda: world.now, sleep=world.step, time=time.time)
    serial = itertools.count()  # Names decide the order of a listing, and so of the steps that follow it.
    tokens = SimpleNamespace(token_hex=lambda size: f"{next(serial):0{2 * size}x}")
    patches = [
        *((module, "secrets", tokens) for module in (claim, location)),
        *((module, "time", clock) for module in (claim, client, export, checkpointer, run, watchdog, status_monitor)),
        *((module, "random", SimpleNamespace(SystemRandom=lambda: world.rng)) for module in (claim, client)),
        (claim, "BEAT_SECONDS", 1e6),  # Its thread is a real one.
        (client.Client, "_attempt", attempt),
        (run.ServerProcess, "once_port_is_free", lambda *arguments: Server(world, *arguments[:3])),
        (checkpointer, "threading", SimpleNamespace(Thread=lambda **given: _Thread(world, **given))),
        (location, "_open_store", lambda *_: _Store(world)),
        (Watch, "run", lambda _, work: work()),
        (files, "write", write),
        (Rule, "_compile_builder", lambda *_: lambda *_: None),  # Half of a seed's time, for url_for, which is unused.
    ]
    with contextlib.ExitStack() as undo:
        for owner, name, value in patches:
            undo.enter_context(mock.patch.object(owner, name, value))
        yield
