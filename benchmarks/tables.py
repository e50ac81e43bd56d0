"""A table of 10 million rows of width 32, trained with Adam on skewed ids: memory, bytes moved, and prefetch time.

It needs about 10 GB of memory. Server and worker are the product's, each in its own process, on loopback.
"""

import argparse
import contextlib
import multiprocessing
import secrets
import socket
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.serving import PATIENCE, processes, verdict
from sparktrain import optimizers, settings
from sparktrain.driver.server_process import ServerProcess
from sparktrain.embeddings.server.tables import TablePlan
from sparktrain.embeddings.worker.prefetch import WINDOW_STEPS
from sparktrain.protocol.client import Address, Client
from sparktrain.protocol.messages import RowPush
from sparktrain.state.plan import Plan
from sparktrain.state.snapshot import Snapshot
from sparktrain.state.workload import Workload

WIDTH, IDS_PER_EXAMPLE, BATCH, SMALL_TABLE = 32, 8, 512, 100_000
SLOTS = {"momentum": 0.0, "velocity": 0.0}
SKEW = 1.1
SPAWN = multiprocessing.get_context("spawn")


def skewed(rows: int, shape: tuple[int, ...], seed: int) -> np.ndarray:
    """Zipf's law, cut off at `rows`. The popular ids are scattered over the table."""
    fractions = np.random.default_rng(seed).random(shape)
    ranks = (1 + fractions * ((rows + 1) ** (1 - SKEW) - 1)) ** (1 / (1 - SKEW))
    return ranks.astype(np.int64) * 7_919_993 % rows


def peak_bytes(pid: int | str) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))


def classifier(rows: int):
    import keras

    from sparktrain.layers import ServerEmbedding

    layers = [ServerEmbedding(rows, WIDTH), keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(64, "relu")]
    model = keras.Sequential([keras.Input((IDS_PER_EXAMPLE,), dtype="int64"), *layers, keras.layers.Dense(1)])
    model.compile("adam", "mse")
    return model


def starting_point(rows: int) -> Snapshot:
    from sparktrain.driver.checkpointing import snapshots
    from sparktrain.model.frameworks import handle_of

    return snapshots.of_model(handle_of(classifier(rows)), None)


def train(address: Address, rows: int, windows: int) -> tuple[int, int]:
    """One worker's epoch. Returns the peak memory of its process, and the bytes through its sockets."""
    from benchmarks.nodes import add_rows
    from sparktrain.model.packing.serialized import SerializedModel
    from sparktrain.model.signature import inputs
    from sparktrain.worker import device
    from sparktrain.worker.attempt import Attempt
    from sparktrain.worker.config import WorkerConfig

    moved, send, receive = [], socket.socket.sendall, socket.socket.recv_into
    socket.socket.sendall = lambda self, data: moved.append(len(data)) or send(self, data)
    socket.socket.recv_into = lambda self, *where: moved.append(count := receive(self, *where)) or count

    claim = device.claim("cpu", (), 1, "tensorflow")
    model, x = classifier(rows), skewed(rows, (windows * WINDOW_STEPS * BATCH, IDS_PER_EXAMPLE), 0)
    signature = inputs.for_arrays(model, x, y := (x % 2).mean(axis=1))
    held = add_rows(Client(address, 60), 0, signature, x, y)
    schedule = settings.Schedule(batch_size=BATCH)
    config = WorkerConfig(
        address,
        "tables",
        0,
        "tensorflow",
        settings.training(jit_compile=False, frequency="epoch"),
        schedule,
        settings.Deadlines(),
    )
    Attempt(0, 1, config, held).run(claim, lambda: SerializedModel.pack(model), signature, time.monotonic())
    return peak_bytes("self"), sum(moved)


def apart(work: Callable, *arguments: object):
    with ProcessPoolExecutor(1, SPAWN) as pool:
        return pool.submit(work, *arguments).result()


@contextlib.contextmanager
def filled(rows: int) -> Iterator[ServerProcess]:
    """A server on which every row has been pushed, with its optimizer state."""
    plan = Plan("tables", 1, optimizers.Adam(), 1, tables=TablePlan(8 << 30, SLOTS), workload=Workload(BATCH, "epoch"))
    server = ServerProcess(
        settings.Listen(host="127.0.0.1", token=secrets.token_hex()), plan, apart(starting_point, rows)
    )
    try:
        client, values = Client(server.address, PATIENCE), np.full((50_000, WIDTH), 1e-4, np.float32)
        for seq, first in enumerate(range(0, rows, len(values)), 1):
            ids = np.arange(first, min(first + len(values), rows))
            tensors = {f"0/{name}": values[: len(ids)] for name in ("deltas", "slots/momentum", "slots/velocity")}
            client.push_rows(RowPush(worker="filler", seq=seq, rows=1), {"0/ids": ids, **tensors})
        yield server
    finally:
        server.stop()


@contextlib.contextmanager
def snapshots_meanwhile(server: ServerProcess) -> Iterator[list[int]]:
    """What checkpoints ask of the server, back to back. The bytes are thrown away."""
    stop, taken, client = threading.Event(), [], Client(server.address, PATIENCE)

    def drain(source, size: int) -> int:
        spare = memoryview(bytearray(1 << 20))
        while source.readinto(spare):
            pass
        return size

    def keep_taking() -> None:
        while not stop.is_set():
            taken.append(client.snapshot(drain))

    (thread := threading.Thread(target=keep_taking)).start()
    try:
        yield taken
    finally:
        stop.set()
        thread.join()


def gather(listener: socket.socket, rows: int) -> None:
    tables = [np.full((rows, WIDTH), 0.5, np.float32) for _ in range(1 + len(SLOTS))]
    connection = listener.accept()[0]
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    while head := connection.recv(16, socket.MSG_WAITALL):
        count, arrays = np.frombuffer(head, np.int64)
        connection.recv_into(ids := np.empty(count, np.int64), 8 * count, socket.MSG_WAITALL)
        for table in tables[:arrays]:
            connection.sendall(table.take(ids, axis=0))


@contextlib.contextmanager
def bare(rows: int) -> Iterator[Callable[[np.ndarray, int], None]]:
    """The floor: ids that are positions, NumPy's take, and a connection that is already open."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (process := SPAWN.Process(target=gather, args=(listener, rows), daemon=True)).start()
        with socket.create_connection(listener.getsockname()) as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

            def fetch(ids: np.ndarray, arrays: int) -> None:
                connection.sendall(np.concatenate([[len(ids), arrays], ids]))
                found = np.empty((arrays, len(ids), WIDTH), np.float32)
                connection.recv_into(found, found.nbytes, socket.MSG_WAITALL)

            yield fetch
        process.join()


def time_prefetch(server: ServerProcess, rows: int, repeats: int) -> None:
    client = Client(server.address, PATIENCE)
    with bare(rows) as fetch:
        ways = {
            "rows": lambda ids: client.prefetch({"0/ids": ids}, slots=False),
            "bare rows": lambda ids: fetch(ids, 1),
            "state": lambda ids: client.prefetch({"0/ids": ids}, slots=True),
            "bare state": lambda ids: fetch(ids, 1 + len(SLOTS)),
        }
        for per_example in (IDS_PER_EXAMPLE, 1):
            seconds: dict[str, list[float]] = {name: [] for name in ways}
            for turn in range(repeats * len(ways)):  # New ids each time, so that no way finds them in a cache.
                name, ids = (
                    list(ways)[turn % len(ways)],
                    np.unique(skewed(rows, (WINDOW_STEPS * BATCH * per_example,), turn)),
                )
                started = time.perf_counter()
                ways[name](ids)
                seconds[name].append(time.perf_counter() - started)
            ms = {name: 1e3 * statistics.median(some) for name, some in seconds.items()}
            for name, what in (("rows", "rows alone"), ("state", "rows and Adam's state")):
                ratio = ms[name] / ms[f"bare {name}"]
                print(f"Prefetch of {len(ids):,} {what}: {ms[name]:.1f} ms, {ratio:.2f}x bare: {verdict(ratio <= 3)}")
            print(f"  With the state, against bare rows alone: {ms['state'] / ms['bare rows']:.2f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--windows", type=int, default=32, help="in the worker's epoch")
    parser.add_argument("--repeats", type=int, default=40)
    options = parser.parse_args()

    with filled(SMALL_TABLE) as server:
        small, _ = apart(train, server.address, SMALL_TABLE, options.windows)
    with filled(options.rows) as server:
        with snapshots_meanwhile(server) as taken:
            large, moved = apart(train, server.address, options.rows, options.windows)
        ratio = large / small
        print(f"Worker's peak: {large >> 20} MiB, {ratio:.3f}x that with {SMALL_TABLE:,} rows: {verdict(ratio <= 1.1)}")

        whole = 2 * 4 * WIDTH * options.rows  # One push, and the fresh weights.
        fewer = options.windows * whole / moved
        each = moved / options.windows / 1e6
        print(f"Bytes: {each:.1f} MB a window, {fewer:.0f}x fewer than a whole table as often: {verdict(fewer >= 20)}")
        examples = options.windows * WINDOW_STEPS * BATCH
        print(f"  Against one whole table for this epoch of {examples:,} examples: {whole / moved:.1f}x fewer")

        time_prefetch(server, options.rows, options.repeats)
        peak, needed = (
            sum(peak_bytes(one.pid) for one in processes(server)),
            4 * WIDTH * (1 + len(SLOTS)) * options.rows,
        )
        print(
            f"Server's peak, with {len(taken)} snapshots taken during training: {peak / 2**20:.0f} MiB, "
            f"{peak / needed:.2f}x the rows and their state: {verdict(peak < 1.5 * needed)}"
        )


if __name__ == "__main__":
    main()
