"""The server's CPU time for a push of 25 MB and the fresh weights, among 32 workers, against a bare socket's."""

import argparse
import itertools
import statistics
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil

from benchmarks.push import bare_socket
from benchmarks.serving import PATIENCE, WIDTH_OF_MB, dense_tensors, megabytes, processes, serving, verdict
from sparktrain.protocol.client import Client
from sparktrain.protocol.messages import Join, Pull, Push

WARM_UP, TARGET = 2, 2.0


def cpu_seconds(some: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in some)


def weight_server(workers: int, rounds: int, *, timed: bool) -> tuple[float, float]:
    """CPU seconds for each push, and the pushes in each group."""
    weights, delta = dense_tensors(WIDTH_OF_MB[25], 0.03, 0), dense_tensors(WIDTH_OF_MB[25], 1e-4, 1)
    with serving(weights, workers) as server, ThreadPoolExecutor(workers) as pool:
        marks, pushes, started = [], itertools.count(1), threading.Barrier(workers)

        def work(worker: int) -> None:
            client = Client(server.local, PATIENCE)
            caller = {"worker": str(worker), "generation": client.join(Join(worker=str(worker))).generation}
            started.wait()
            base = client.pull(Pull(**caller)).version
            for seq in range(1, WARM_UP + rounds + 1):
                pulled = client.push(
                    Push(**caller, seq=seq, base=base, rows=1000, train_seconds=timed * 1.0), delta, {}
                )
                while pulled is None:
                    pulled = client.pull(Pull(**caller))
                base, pulled = pulled.version, None
                if next(pushes) in (WARM_UP * workers, (WARM_UP + rounds) * workers):
                    marks.append((cpu_seconds(processes(server)), base))

        list(pool.map(work, range(workers)))
    (began, first), (ended, last) = marks
    return (ended - began) / (rounds * workers), rounds * workers / (last - first)


def floor(size: int, exchanges: int) -> float:
    before = set(psutil.Process().children())
    with bare_socket(size) as exchange:
        exchange()
        echo = list(set(psutil.Process().children()) - before)
        began = cpu_seconds(echo)
        for _ in range(exchanges):
            exchange()
        return (cpu_seconds(echo) - began) / exchanges


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument(
        "--untimed", action="store_true", help="as clients that send no train_seconds, and get no groups"
    )
    options, ratios = parser.parse_args(), []
    size = int(1e6 * megabytes(dense_tensors(WIDTH_OF_MB[25], 0, 0)))
    for _ in range(options.runs):
        ours, group = weight_server(options.workers, options.rounds, timed=not options.untimed)
        ratios.append(ours / (bare := floor(size, 100)))
        print(f"{1000 * ours:.1f} ms in groups of {group:.1f}, bare socket {1000 * bare:.1f} ms: {ratios[-1]:.2f}x")
    print(f"Median {(ratio := statistics.median(ratios)):.2f}x (target {TARGET:g}x: {verdict(ratio <= TARGET)})")


if __name__ == "__main__":
    main()
