"""64 clients pushing 25 MB at once, against 4: the server's throughput and its peak memory. Needs Linux."""

import argparse
import re
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.serving import PATIENCE, WIDTH_OF_MB, dense_tensors, megabytes, processes, serving, verdict
from sparktrain.protocol.client import Client
from sparktrain.protocol.messages import Push
from sparktrain.protocol.tensors import Tensors

FEW, MANY = 4, 64
LEAST_THROUGHPUT, MOST_MODELS = 0.8, 15


def peak_megabytes(pid: int) -> float:
    return int(re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())[1]) * 1024 / 1e6


def measure(clients: int, pushes: int, weights: Tensors, delta: Tensors) -> tuple[float, float]:
    """Pushes a second, and the peak resident memory of both server processes, interpreters included."""
    each = pushes // clients
    with serving(weights, clients) as server, ThreadPoolExecutor(clients) as pool:

        def work(worker: int) -> None:
            client, base = Client(server.local, PATIENCE), 0
            for seq in range(1, each + 1):
                base = client.push(Push(worker=str(worker), seq=seq, base=base, rows=1000), delta, {}).version

        started = time.perf_counter()
        list(pool.map(work, range(clients)))
        seconds = time.perf_counter() - started
        applied = Client(server.local, PATIENCE).status().pushes.applied
        if applied != each * clients:
            raise SystemExit(f"{applied} pushes were applied, of {each * clients}")
        return applied / seconds, sum(peak_megabytes(process.pid) for process in processes(server))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pushes", type=int, default=3 * MANY, help="in each measurement")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    weights, delta = dense_tensors(WIDTH_OF_MB[25], 0.03, 0), dense_tensors(WIDTH_OF_MB[25], 1e-4, 1)
    size = megabytes(weights)

    results = {FEW: [], MANY: []}
    for _ in range(options.rounds):
        for clients, found in results.items():
            found.append(measure(clients, options.pushes, weights, delta))
    rates = {clients: statistics.median(rate for rate, _ in found) for clients, found in results.items()}
    peaks = {clients: max(peak for _, peak in found) for clients, found in results.items()}
    for clients in results:
        print(f"{clients} clients: {rates[clients]:.1f} pushes/s of {size:.0f} MB, peak {peaks[clients]:.0f} MB")
    ratio, models = rates[MANY] / rates[FEW], peaks[MANY] / size
    print(f"throughput {ratio:.2f}x that of {FEW} (target {LEAST_THROUGHPUT}x: {verdict(ratio >= LEAST_THROUGHPUT)})")
    print(f"peak memory {models:.1f} model sizes (target under {MOST_MODELS}: {verdict(models < MOST_MODELS)})")


if __name__ == "__main__":
    main()
