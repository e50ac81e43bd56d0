"""Pushes a second and memory, by the number of weight servers. It needs root, and iproute2.

Each server is a host of its own: a network namespace, with a link of the given speed in each direction. The workers
are threads on one more host, whose own link has no limit. They train nothing, so that the servers are the limit.
"""

import argparse
import contextlib
import itertools
import json
import math
import os
import pickle
import secrets
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

os.environ.update(OPENBLAS_NUM_THREADS="1")

from benchmarks.clients import peak_megabytes
from benchmarks.serving import LAYERS, PATIENCE, dense_tensors, processes, verdict
from sparktrain import certificates, optimizers
from sparktrain.driver import followers
from sparktrain.driver.job import Job
from sparktrain.driver.server_process import ServerProcess, WeightServer
from sparktrain.protocol.layout import Layout, Weight
from sparktrain.protocol.messages import Join, Pull, Push
from sparktrain.protocol.sliced_client import Following, connect
from sparktrain.protocol.slicing import Slicing
from sparktrain.settings import Listen
from sparktrain.state.plan import Plan
from sparktrain.state.snapshot import Snapshot

LEAST_SPEED_UP, MOST_MEMORY = 3.2, 0.4  # Of four servers, against one.
TOKEN = "of-this-benchmark"


def host(server: int) -> str:
    return f"10.99.2.{server + 2}"


def model(megabytes: float, scale: float) -> Snapshot:
    tensors = dense_tensors(round(math.sqrt(megabytes * 1e6 / 4 / LAYERS)), scale, 0)
    weights = tuple(Weight(key, key, tensor.shape, "float32", "trainable") for key, tensor in tensors.items())
    return Snapshot(Layout("dense", ("Dense",) * LAYERS, weights), tensors)


def serve(server: int, servers: int, workers: int, megabytes: float, tls: bool, folder: str) -> None:
    """Until its standard input closes. It then prints its peak memory."""
    listen = Listen(host=host(server), token=TOKEN, tls=tls and certificates.make([], TOKEN))
    if server:
        process = WeightServer(listen, {"following": Following(read(folder, "leader"), server, servers, 0, 60)}, None)
    else:
        start = model(megabytes, 0.03)
        process = ServerProcess(listen, Plan("run", workers, optimizers.Adam(), servers=servers), start)
        write(folder, "leader", process.address)
        followers.load_slices(process, start, Job(), 600)
        write(folder, "all", process.address)
        del start
    sys.stdin.read()
    print(sum(peak_megabytes(one.pid) for one in processes(process)))
    process.stop()


def work(workers: int, megabytes: float, rounds: int, folder: str) -> None:
    """Prints the pushes a second after the first round, and the CPU seconds of the busiest server for each."""
    address, update = read(folder, "all"), model(megabytes, 1e-4)
    delta = Slicing(update.layout, 1 + len(address.followers)).cut(update.weights)
    marks, pushes, started = [], itertools.count(1), threading.Barrier(workers)

    def one(worker: int) -> None:
        client = connect(address, update.layout, 10 * PATIENCE)
        caller = {"worker": str(worker), "generation": client.join(Join(worker=str(worker))).generation}
        base = client.pull(Pull(**caller)).version
        started.wait()
        for seq in range(1, rounds + 2):
            pulled = client.push(Push(**caller, seq=seq, base=base, rows=1000, train_seconds=1.0), delta, {})
            while pulled is None:
                pulled = client.pull(Pull(**caller))
            base, pulled = pulled.version, None
            if next(pushes) in (workers, (rounds + 1) * workers):
                marks.append((time.perf_counter(), client.status().servers[0].cpu_seconds))

    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(one, range(workers)))
    if (applied := connect(address, update.layout, PATIENCE).status().pushes.applied) != (rounds + 1) * workers:
        raise SystemExit(f"{applied} pushes were applied, of {(rounds + 1) * workers}")
    (began, used), (ended, total) = marks
    print(rounds * workers / (ended - began), (total - used) / (rounds * workers))


def write(folder: str, name: str, value: object) -> None:
    (staged := Path(folder, "staged")).write_bytes(pickle.dumps(value))
    staged.rename(Path(folder, name))


def read(folder: str, name: str):
    deadline = time.monotonic() + 600
    while not (path := Path(folder, name)).exists() and time.monotonic() < deadline:
        time.sleep(0.1)
    return pickle.loads(path.read_bytes())


@contextlib.contextmanager
def hosts(servers: int, rate: str):
    """Gives the names of the namespaces: that of the workers, which has the switch, and then the servers'."""

    def run(command: str) -> None:
        subprocess.run(command.split(), check=True)

    switch, *others = names = [f"sparktrain-{secrets.token_hex(4)}" for _ in range(1 + servers)]
    with contextlib.ExitStack() as undo:
        for name in names:
            run(f"ip netns add {name}")
            undo.callback(run, f"ip netns delete {name}")
            run(f"ip -n {name} link set lo up")
        run(f"ip -n {switch} link add bridge0 up type bridge")
        run(f"ip -n {switch} address add 10.99.2.1/24 dev bridge0")
        for server, name in enumerate(others):
            run(f"ip -n {switch} link add port{server} up master bridge0 type veth peer name link0 netns {name}")
            run(f"ip -n {name} address add {host(server)}/24 dev link0")
            run(f"ip -n {name} link set link0 up")
            for where, device in ((switch, f"port{server}"), (name, "link0")) if rate != "unshaped" else ():
                run(f"tc -n {where} qdisc add dev {device} root tbf rate {rate} burst 512kb latency 20ms")
        yield names


def measure(servers: int, options: argparse.Namespace) -> tuple[float, float, float]:
    """Pushes a second, the CPU seconds of the driver's server for each, and the largest server's peak in MB."""

    def start(namespace: str, *role: object) -> subprocess.Popen:
        command = ["ip", "netns", "exec", namespace, sys.executable, "-m", __spec__.name, "--role", json.dumps(role)]
        return undo.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))

    workers, size = options.workers, options.megabytes
    with contextlib.ExitStack() as undo:
        folder = undo.enter_context(tempfile.TemporaryDirectory())
        switch, *others = undo.enter_context(hosts(servers, options.rate))
        serving = [
            start(one, "serve", at, servers, workers, size, options.tls, folder) for at, one in enumerate(others)
        ]
        rate, cpu = map(float, start(switch, "work", workers, size, options.rounds, folder).communicate()[0].split())
        return rate, cpu, max(float(one.communicate()[0]) for one in serving)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--servers", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--megabytes", type=float, default=100, help="of the model")
    parser.add_argument("--rate", default="1gbit", help="as tc takes it, or unshaped")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--tls", action="store_true")
    parser.add_argument("--role", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.role:
        return {"serve": serve, "work": work}[options.role[0]](*options.role[1:])
    found = {}
    for servers in options.servers:
        rate, cpu, peak = found[servers] = measure(servers, options)
        print(
            f"{servers} servers: {rate:.2f} pushes/s, {1000 * cpu:.1f} ms of the first one's CPU for each, "
            f"peak {peak:.0f} MB on the largest",
            flush=True,
        )
    if found.keys() >= {1, 4}:
        speed, _, memory = (four / one for four, one in zip(found[4], found[1], strict=True))
        print(f"4 servers: {speed:.2f}x the pushes (target {LEAST_SPEED_UP}x: {verdict(speed >= LEAST_SPEED_UP)})")
        print(f"and {memory:.0%} of the memory (target under {MOST_MEMORY:.0%}: {verdict(memory < MOST_MEMORY)})")


if __name__ == "__main__":
    main()
