"""The weight server as a child process of the driver."""

from __future__ import annotations

import contextlib
import errno
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import sparktrain
from sparktrain.advice import marked
from sparktrain.certificates import view_token
from sparktrain.errors import ServerError
from sparktrain.protocol.client import Address, Client, UnreachableError
from sparktrain.protocol.sliced_client import connect
from sparktrain.protocol.slicing import Slicing
from sparktrain.server import start as start_message
from sparktrain.settings import Listen
from sparktrain.state import snapshot_slices
from sparktrain.state.plan import Plan
from sparktrain.state.snapshot import Snapshot

START_SECONDS = 120.0
STOP_SECONDS = 3.0
BACKLOG = 2048
SLOWEST_LOAD = 10 << 20  # Bytes of the tables' vectors a second.
# Variables that would steer gunicorn or Flask, and the one that holds a token.
_NOT_INHERITED = (
    "GUNICORN_",
    "FLASK_",
    "WEB_CONCURRENCY",
    "SCRIPT_NAME",
    "LISTEN_",
    "NOTIFY_SOCKET",
    "SPARKTRAIN_",
)

Started = TypeVar("Started")


class ServerLostError(Exception):
    """The server has died, or has stopped answering."""


class WeightServer:
    """A server's process. `address` is for workers; `local` is how this process reaches it.

    It is still starting, and requests wait for it. Call `wait_until_up` to learn whether it does start.
    """

    def __init__(self, listen: Listen, config: dict[str, Any], state: tuple[Plan, Snapshot] | None) -> None:
        assert listen.host
        assert listen.token
        self._table_bytes = sum(one.nbytes for one in state[1].tables.values()) if state else 0
        self._is_up = False
        assert not listen.lacks_certificate
        credentials = listen.credentials
        # The socket is bound here and inherited, so a taken port fails in the caller, and cannot be raced.
        with _bind(listen.bind_host or listen.host, listen.ports) as listener:
            bound, port = listener.getsockname()[:2]
            self.address = Address(listen.host, port, listen.token, credentials.certificate if credentials else None)
            self.local = replace(self.address, host={"0.0.0.0": "127.0.0.1", "::": "::1"}.get(bound, bound))
            self._log = tempfile.TemporaryFile()  # noqa: SIM115
            self._process = subprocess.Popen(
                [sys.executable, "-m", "sparktrain.server", str(listener.fileno())],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                env=_environment(listen.token),
                pass_fds=[listener.fileno()],
                start_new_session=True,  # Ctrl-C is for the driver, which still needs the weights.
            )
        config = config | {"address": self.address, "tls": credentials}
        self._feeder = threading.Thread(target=self._feed, args=(config, state), daemon=True)
        self._feeder.start()

    @staticmethod
    def once_port_is_free(start: Callable[[], Started], patience: float) -> Started:
        deadline = time.monotonic() + patience
        while True:
            try:
                return start()
            except ServerError:
                if time.monotonic() >= deadline:
                    raise
            time.sleep(0.2)

    @property
    def pid(self) -> int:
        return self._process.pid

    def client(self, patience: float) -> Client:
        """One that gives up at once if this process has died."""
        return Client(self.local, patience, self.alive)

    def alive(self) -> bool:
        return self._process.poll() is None

    def last_words(self) -> str:
        """The end of the server's log, or else how its process ended."""
        size = os.fstat(self._log.fileno()).st_size
        tail = os.pread(self._log.fileno(), 4096, max(0, size - 4096)).decode(errors="replace")
        telling = [line for line in tail.splitlines() if "Error:" in line or "SIG" in line]
        code = self._process.poll()
        return telling[-1].strip() if telling else "it stopped answering" if code is None else f"exit code {code}"

    def stop(self) -> None:
        if self._log.closed:
            return
        assert self._process.stdin
        try:
            if not self._feeder.is_alive():
                with contextlib.suppress(OSError):
                    self._process.stdin.close()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(STOP_SECONDS)
        finally:
            # The whole group, since gunicorn's worker can outlive its arbiter.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(STOP_SECONDS)
            with contextlib.suppress(OSError):
                self._process.stdin.close()
            self._log.close()

    def abandon(self) -> None:
        """Leave the process to end by itself, as it would if this one died."""
        assert self._process.stdin
        self._process.stdin.close()
        self._log.close()

    def _feed(self, config: dict[str, Any], state: tuple[Plan, Snapshot] | None) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError, ValueError):  # A server that died early is noticed by the caller.
            self._process.stdin.writelines(start_message.message(config, state).pieces)
            self._process.stdin.flush()

    def wait_until_up(self) -> None:
        if self._is_up:
            return
        deadline = time.monotonic() + START_SECONDS + self._table_bytes / SLOWEST_LOAD
        while self.alive() and time.monotonic() < deadline:
            with contextlib.suppress(UnreachableError):
                self.client(1.0).health()
                self._feeder.join(STOP_SECONDS)
                self._is_up = True
                return
        raise ServerError(f"The weight server did not start: {self.last_words()}")


class ServerProcess(WeightServer):
    """The driver's server. It leads any others."""

    def __init__(self, listen: Listen, plan: Plan, start: Snapshot, *, wait: bool = True) -> None:
        self.plan, self._layout = plan, start.layout
        self.is_lost = False  # It runs, but is given up on, so its clients stop at their first failure.
        super().__init__(listen, {}, (plan, snapshot_slices.cut(start, Slicing(start.layout, plan.servers), 0)))
        try:
            if wait:
                self.wait_until_up()
        except BaseException:
            self.stop()
            raise

    @property
    def dashboard_url(self) -> str:
        """It holds the view token, and so may be printed and logged."""
        host = socket.gethostname() if self.address.host in ("0.0.0.0", "::") else self.address.host
        return f"{replace(self.address, host=host).url}/?token={view_token(self.address.token)}"

    def client(self, patience: float) -> Client:
        return connect(self.local, self._layout, patience, lambda: self.alive() and not self.is_lost)

    def lead(self, followers: tuple[Address, ...]) -> None:
        self.address, self.local = (replace(one, followers=followers) for one in (self.address, self.local))


def _bind(host: str, ports: range) -> socket.socket:
    hint = marked("Set `bind_host` to an address of this machine; `host` is only the address that workers are given.")
    try:
        found = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ServerError(f"The weight server cannot listen on {host}: {error}.\n", *hint) from None
    # Like the JVM, prefer IPv4 where a name has both.
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    for port in ports:
        try:
            return socket.create_server((address[0], port, *address[2:]), family=family, backlog=BACKLOG)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                cause = os.strerror(error.errno or 0)
                hint = ("Choose a port above 1023.",) if error.errno == errno.EACCES else hint
                raise ServerError(
                    f"The weight server cannot listen on {host}, port {port}: {cause}.\n", *hint
                ) from None
    taken = f"port {ports[0]} is" if len(ports) == 1 else f"ports {ports[0]} to {ports[-1]} are all"
    remedy = "Give another port, or end what is using this one." if len(ports) == 1 else "Give a wider range."
    raise ServerError(f"The weight server cannot listen on {host}: {taken} in use.\n{remedy}")


def _environment(token: str) -> dict[str, str]:
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED) and value != token
    }
    # The driver's path may have grown since it started, as with --py-files. Where sparktrain comes from an
    # import hook, as in an editable install, its folder is on no path yet.
    paths = [*filter(None, sys.path), str(Path(sparktrain.__file__).parent.parent)]
    return environment | {
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTHONSAFEPATH": "1",  # Or `-m` would let a flask.py in the working folder stand in for Flask.
        "OPENBLAS_NUM_THREADS": "1",
        "OMP_NUM_THREADS": "1",
        # Every push frees and allocates several copies of the model. With these, glibc reuses that memory
        # instead of having the kernel unmap it and clear it again.
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
    }
