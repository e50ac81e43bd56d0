"""What stands in for the server's process, the network, the store, threads and time."""

from __future__ import annotations

import contextlib
import io
import itertools
import posixpath
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
from werkzeug.routing import Rule

from benchmarks.faults.requests import answer
from benchmarks.faults.world import Killed, World
from sparktrain.driver import followers, run, watchdog
from sparktrain.driver.checkpointing import checkpointer, claim
from sparktrain.driver.finishing import export
from sparktrain.driver.server_process import ServerProcess
from sparktrain.model import files
from sparktrain.monitoring import status_monitor
from sparktrain.protocol import client, sliced_client, slicing
from sparktrain.protocol.tensors import Encoded
from sparktrain.server import leader
from sparktrain.server.app import create_app
from sparktrain.settings import Listen
from sparktrain.state import snapshot_slices
from sparktrain.state.plan import Plan
from sparktrain.state.run import RunState
from sparktrain.state.snapshot import Snapshot
from sparktrain.storage import location
from sparktrain.storage.deadline import Watch
from sparktrain.storage.faults import StoreFault
from sparktrain.storage.store import FileStatus


class Server:
    dashboard_url = ""

    world: Any = None
    once_port_is_free = staticmethod(lambda start, _patience: start())

    def __init__(self, listen: Listen, plan: Plan, start: Snapshot, **_: Any) -> None:
        world = self.world
        world.step(1.0)
        self._layout, start = start.layout, snapshot_slices.cut(start, slicing.Slicing(start.layout, plan.servers), 0)
        data = bytes(start.encode(checksum=False))
        start = Snapshot.decode(io.BytesIO(data), len(data), checksum=False)
        self.plan, self.state = plan, RunState(plan, start, lambda: world.now)
        self.address = self.local = client.Address("server", 1, listen.token or "")
        self.stalled_until, self._alive = 0.0, True
        self.app = create_app(self.state, self.address.token)
        world.servers.append(self)

    def client(self, patience: float) -> client.Client:
        return sliced_client.connect(self.local, self._layout, patience, self.alive)

    lead = ServerProcess.lead

    def alive(self) -> bool:
        return self._alive

    def wait_until_up(self) -> None:
        pass

    def stop(self) -> None:
        self._alive = False

    def last_words(self) -> str:
        return "a simulated fault"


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
        first = world.servers[-1]
        server = first if caller.address.host == "server" else world.followers.at(caller.address)
        if not (server and first.alive()):
            raise ConnectionRefusedError
        if world.now < server.stalled_until:
            world.step(min(caller.patience, server.stalled_until - world.now))
            raise TimeoutError
        if world.loses("request lost"):
            raise ConnectionResetError
        reply = answer(server.app, caller.address.token, method, target, bytes(body) if body else b"")
        if not first.alive() or world.loses("reply lost"):
            raise ConnectionResetError
        if reply.status >= 300:
            raise client._StatusError(reply)
        return read(reply)

    def write(model: Any, path: Path, **_options: Any) -> None:
        world.step()
        path.write_bytes(model.get_weights()[0].tobytes())

    def wait(signal: leader.Signal, condition: Callable[[], object], seconds: float) -> bool:
        """The leader holds no request. A follower catches up meanwhile."""
        return world.followers.until(condition) if seconds > leader.HOLD_SECONDS else bool(condition())

    def at_once(work: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)
        return future

    clock = SimpleNamespace(monotonic=lambda: world.now, sleep=world.step, time=time.time)
    serial = itertools.count()  # Names decide the order of a listing, and so of the steps that follow it.
    tokens = SimpleNamespace(token_hex=lambda size: f"{next(serial):0{2 * size}x}")
    patches = [
        *((module, "secrets", tokens) for module in (claim, location)),
        *(
            (module, "time", clock)
            for module in (claim, client, export, checkpointer, followers, run, watchdog, status_monitor)
        ),
        *((module, "random", SimpleNamespace(SystemRandom=lambda: world.rng)) for module in (claim, client)),
        (claim, "BEAT_SECONDS", 1e6),  # Its thread is a real one.
        (client.Client, "_attempt", attempt),
        (run, "ServerProcess", Server),
        (Server, "world", world),
        (leader.Signal, "wait", wait),
        (leader, "end_process", lambda _: world.servers[-1].stop()),
        (sliced_client, "spawn", at_once),
        (slicing, "SMALLEST_CUT", 0),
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
