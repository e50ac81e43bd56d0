"""A push and the fresh weights, on loopback: sparktrain with Adam and its guards, Elephas, and a bare socket."""

import argparse
import contextlib
import functools
import http.client
import itertools
import math
import multiprocessing
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.elephas_env import python
from benchmarks.serving import LAYERS, PATIENCE, WIDTH_OF_MB, dense_tensors, megabytes, serving, verdict
from sparktrain.protocol import tensors as wire
from sparktrain.protocol.client import Address, Client
from sparktrain.protocol.messages import Push

WARM_UP = 4
TARGET = 2.0

Exchange = Callable[[], float]  # Does one exchange, and returns its seconds.


def timed(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


@contextlib.contextmanager
def elephas(width: int) -> Iterator[Exchange]:
    command = [python(), Path(__file__).with_name("elephas_push.py"), str(width), str(LAYERS)]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):

        def exchange() -> float:
            print(file=process.stdin, flush=True)
            if line := process.stdout.readline():
                return float(line)
            log.seek(0)
            raise SystemExit(f"Elephas failed:\n{log.read()}")

        yield exchange


def echo(listener: socket.socket, size: int) -> None:
    connection, buffer = listener.accept()[0], bytearray(size)
    while connection.recv_into(buffer, size, socket.MSG_WAITALL):
        connection.sendall(buffer)


@contextlib.contextmanager
def bare_socket(size: int) -> Iterator[Exchange]:
    """The floor: the same bytes there and back, on an open connection, between buffers that are reused."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = multiprocessing.get_context("spawn").Process(target=echo, args=(listener, size), daemon=True)
        process.start()
        with socket.create_connection(listener.getsockname()) as connection:
            buffer = bytearray(b"x" * size)

            def exchange() -> None:
                connection.sendall(buffer)
                connection.recv_into(buffer, size, socket.MSG_WAITALL)

            yield functools.partial(timed, exchange)
        process.join()


def phases(address: Address, push: Push, delta: wire.Tensors) -> list[float]:
    """Seconds until the last byte is out, until the reply begins, and until it is all in."""
    body, headers = wire.encode(delta), {"Authorization": f"Bearer {address.token}"}
    target = f"/v1/updates?worker={push.worker}&seq={push.seq}&base={push.base}&rows={push.rows}"
    with contextlib.closing(http.client.HTTPConnection(address.host, address.port, timeout=PATIENCE)) as connection:
        marks = [time.perf_counter()]
        connection.request("POST", target, body.pieces, headers | {"Content-Length": str(body.size)})
        marks.append(time.perf_counter())
        reply = connection.getresponse()
        marks.append(time.perf_counter())
        wire.decode(reply, reply.length)
        marks.append(time.perf_counter())
    return [after - before for before, after in itertools.pairwise(marks)]


def measure(width: int, rounds: int, workers: int, *, with_elephas: bool) -> None:
    weights, delta = dense_tensors(width, 0.03, 0), dense_tensors(width, 1e-4, 1)
    size = megabytes(weights)
    pushes = (Push(worker="0", seq=seq, base=seq - 1, rows=1000) for seq in itertools.count(1))
    rival = elephas(width) if with_elephas else contextlib.nullcontext(lambda: math.nan)
    with serving(weights, workers) as server, rival as theirs, bare_socket(int(size * 1e6)) as floor:
        client = Client(server.local, PATIENCE)
        ours = functools.partial(timed, lambda: client.push(next(pushes), delta, {"loss": 1.0}))
        # They take turns, so that a busy moment on the machine costs all three alike.
        turns = [[exchange() for exchange in (ours, theirs, floor)] for _ in range(WARM_UP + rounds)][WARM_UP:]
        splits = [phases(server.local, next(pushes), delta) for _ in range(rounds)]

    sparktrain, peer, bare = (1000 * statistics.median(column) for column in zip(*turns, strict=True))
    receive, apply, send = (1000 * statistics.median(column) / size for column in zip(*splits, strict=True))
    print(f"{size:.0f} MB, median of {rounds}")
    print(f"  sparktrain {sparktrain:.0f} ms, Elephas {peer:.0f} ms, bare socket {bare:.0f} ms")
    if with_elephas:
        print(f"  {peer / sparktrain:.2f}x as fast as Elephas ({TARGET:g}x: {verdict(peer / sparktrain >= TARGET)})")
    print(f"  {sparktrain / bare:.2f}x the time of a bare socket (target 1.4x: {verdict(sparktrain / bare <= 1.4)})")
    print(f"  ms per MB: receive {receive:.2f}, apply {apply:.2f}, send {send:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--workers", type=int, default=8, help="that the server merges for; 1 has no gain (default: 8)")
    parser.add_argument("--elephas", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    for width in WIDTH_OF_MB.values():
        measure(width, options.rounds, options.workers, with_elephas=options.elephas)


if __name__ == "__main__":
    main()
