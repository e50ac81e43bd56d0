"""The weight server for the checks: the real one where its packages are installed, and otherwise its state alone."""

import contextlib
import functools
import importlib.util
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing import current_process
from multiprocessing.connection import Client as connect
from multiprocessing.connection import Listener
from typing import Any

from sparktrain.driver.server_process import ServerProcess
from sparktrain.protocol.client import Client
from sparktrain.protocol.messages import Refusal
from sparktrain.settings import Listen
from sparktrain.state.plan import Plan
from sparktrain.state.run import RunState
from sparktrain.state.snapshot import Snapshot

PACKAGES = ("flask", "gevent", "gunicorn", "msgspec", "packaging", "prometheus_client")
PATIENCE = 120

Served = tuple[Callable[[], Any], Callable[[], Any]]  # What makes a client, and can be pickled; what gives the weights.


def missing() -> list[str]:
    return [name for name in PACKAGES if not importlib.util.find_spec(name)]


@contextlib.contextmanager
def serving(plan: Plan, start: Snapshot) -> Iterator[Served]:
    if missing():
        with _state_alone(plan, start) as served:
            yield served
        return
    server = ServerProcess(Listen(host="127.0.0.1", token=secrets.token_hex(16), tls=False), plan, start)
    try:
        yield functools.partial(Client, server.address, PATIENCE), lambda: server.client(PATIENCE).weights().tensors
    finally:
        server.stop()


@contextlib.contextmanager
def _state_alone(plan: Plan, start: Snapshot) -> Iterator[Served]:
    """Weights still go between processes and are guarded and merged, but as pickles through a Unix socket."""
    from benchmarks.simulation import DirectClient

    state, lock = RunState(plan, start, time.monotonic), threading.Lock()
    direct = DirectClient(state)
    direct.beat, direct.join = state.beat, lambda join: state.join(join).resume_position()

    def answer(connection):
        with connection, contextlib.suppress(EOFError, OSError):
            while True:
                name, arguments = connection.recv()
                with lock:
                    try:
                        reply = getattr(direct, name)(*arguments)
                    except Refusal as refusal:
                        reply = refusal
                    connection.send(reply)

    def accept():
        for _ in range(plan.workers):
            threading.Thread(target=answer, args=[listener.accept()], daemon=True).start()

    with Listener(family="AF_UNIX", authkey=current_process().authkey) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield functools.partial(_Remote, listener.address), lambda: state.weights.current.tensors


class _Remote:
    """Has `_state_alone` run each of a client's methods."""

    def __init__(self, address: str) -> None:
        self._connection, self._lock = connect(address, authkey=current_process().authkey), threading.Lock()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*arguments):
            with self._lock:
                self._connection.send((name, arguments))
                reply = self._connection.recv()
            if isinstance(reply, Refusal):
                raise reply
            return reply

        return call
