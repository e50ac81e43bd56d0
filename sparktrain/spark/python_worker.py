"""What one of Spark's reused Python workers does between two tasks. To free its GPU, it must start afresh.

It may not simply exit: Spark 3.5 fails the next task that it gives to a dead worker, and later releases do if it dies
just then. So it replaces its program with this module, and keeps its process id and its connection to the JVM.
"""

import contextlib
import gc
import io
import os
import pickle
import select
import socket
import sys
import zipimport
from collections.abc import Callable
from typing import Any, NoReturn

from pyspark import Broadcast, cloudpickle


def forget_zip_files() -> None:
    """Before each task, PySpark has every importer read its zip file again, and there is one for each package.

    An import that needs one makes it anew.
    """
    for path, importer in list(sys.path_importer_cache.items()):
        if isinstance(importer, zipimport.zipimporter):
            sys.path_importer_cache.pop(path, None)


def between_tasks(stays: Callable[[Callable[[float], bool]], bool]) -> None:
    """Call `stays` after each task, and start afresh if it returns False. It does nothing outside PySpark's daemon.

    `stays` gets a function that waits up to some seconds for the next task, and says whether that has come.
    """
    daemons: list[Any] = [sys.modules["__main__"], sys.modules.get("pyspark.daemon")]
    for daemon in daemons:
        if hasattr(daemon, "manager") and getattr(getattr(daemon, "worker", None), "__name__", "") == "worker":
            daemon.worker = _after(stays, daemon.worker)


def _after(stays: Callable[[Callable[[float], bool]], bool], worker: Callable[..., int]) -> Callable[..., int]:
    def next_task(connection: socket.socket, *rest: Any) -> int:
        (poller := select.poll()).register(connection, select.POLLIN)
        if not stays(lambda seconds: bool(poller.poll(1000 * seconds))):
            _restart(connection)
        return worker(connection, *rest)

    return next_task


def _broadcasts() -> dict[int, Any]:
    """The JVM sends a worker each broadcast only once."""
    return sys.modules[Broadcast.__module__]._broadcastRegistry


def _restart(connection: socket.socket) -> NoReturn:
    # A broadcast that is encrypted on disk has no path, and goes along in memory.
    kept = {key: getattr(one, "_path", None) or cloudpickle.dumps(one.value) for key, one in _broadcasts().items()}
    with open(os.memfd_create("sparktrain"), "w+b") as state:
        pickle.dump((connection.fileno(), kept), state)
        state.seek(0)
        os.dup2(state.fileno(), 0)
    connection.set_inheritable(True)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    os.execve(sys.executable, [sys.executable, "-m", __name__, *sys.argv[1:]], environment)


def _serve() -> None:
    """As a child of PySpark's daemon does."""
    from pyspark import daemon

    number, kept = pickle.load(sys.stdin.buffer)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for name in os.listdir("/proc/self/fd"):  # Any that the GPU's driver has left open would keep its memory.
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{name}").startswith("/dev/nvidia"):
                os.close(int(name))
    while kept:
        key, one = kept.popitem()
        _broadcasts()[key] = Broadcast(path=one) if isinstance(one, str) else Broadcast(sock_file=io.BytesIO(one))
    connection = socket.socket(fileno=number)
    connection.set_inheritable(False)
    while not daemon.worker(connection, True):
        gc.collect()
    with contextlib.suppress(OSError):  # The JVM must be able to send the rest of a failed task, to read its error.
        while connection.recv(1 << 16):
            pass


if __name__ == "__main__":
    _serve()
    os._exit(0)
