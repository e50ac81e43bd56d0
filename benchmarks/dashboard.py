"""What an open dashboard costs in push throughput.

Clients push without a pause, while a viewer makes the page's requests at the page's pace in every other window of
time. Each watched window is compared with the mean of its two neighbours, which cancels drift. Since a cost below 1%
drowns in the noise, the time for which those requests hold the server's one thread is measured too.
"""

import argparse
import http.client
import json
import math
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.serving import PATIENCE, WIDTH_OF_MB, dense_tensors, megabytes, serving, verdict
from sparktrain.certificates import view_token
from sparktrain.protocol.client import Address, Client
from sparktrain.protocol.messages import WATCHING_HEADER, Beat, Join, Push
from sparktrain.protocol.tensors import Tensors

WIDTHS = {"small": 64, "large": WIDTH_OF_MB[25]}
CLIENTS = 4
WINDOW_SECONDS = 1.0
QUIET_LOOKS = 10
MOST_COST = 0.02


class Viewer:
    def __init__(self, address: Address) -> None:
        self._address = address
        self._headers = {"Cookie": f"sparktrain-{address.port}={view_token(address.token)}", WATCHING_HEADER: "1"}

    def look(self) -> bytes:
        connection = http.client.HTTPConnection(self._address.host, self._address.port, timeout=PATIENCE)
        connection.request("GET", "/dashboard.json", headers=self._headers)
        with connection.getresponse() as reply:
            if reply.status != 200:
                raise SystemExit(f"the dashboard answered {reply.status}")
            return reply.read()


class Pusher:
    """Pushes as each of its workers in turn, so that the page has a row with a pace for every one."""

    def __init__(self, address: Address, names: range, delta: Tensors) -> None:
        self._client, self._names, self._delta, self._base = Client(address, PATIENCE), names, delta, 0
        self.times: list[float] = []
        for name in map(str, names):
            self._client.join(Join(worker=name, rows=1000, host=f"executor-{name}.cluster.example"))
            self._client.beat(Beat(worker=name, generation=1, device="gpu:0 (a model's name)", loss=1 / 3))

    def push(self) -> None:
        done, turn = divmod(len(self.times), len(self._names))
        seq = done + 1
        push = Push(worker=str(self._names[turn]), generation=1, seq=seq, base=self._base, rows=1000, epoch=seq)
        self._base = self._client.push(push, self._delta, {"loss": 1 / seq, "accuracy": 1 - 1 / seq}).version
        self.times.append(time.perf_counter())

    def push_until(self, stop: threading.Event) -> None:
        while not stop.is_set():
            self.push()


def measure(width: int, workers: int, pairs: int) -> None:
    weights, delta = dense_tensors(width, 0.03, 0), dense_tensors(width, 1e-6, 1)
    with serving(weights, workers) as server, ThreadPoolExecutor(CLIENTS) as pool:
        viewer, stop = Viewer(server.local), threading.Event()
        pushers = [Pusher(server.local, range(index, workers, CLIENTS), delta) for index in range(CLIENTS)]
        pushing = [pool.submit(pusher.push_until, stop) for pusher in pushers]
        edges = []
        try:
            time.sleep(2 * WINDOW_SECONDS)
            for window in range(2 * pairs + 2):
                edges.append(time.perf_counter())
                if window % 2:
                    viewer.look()  # One a window: the page never asks more often than once a second.
                time.sleep(max(0.0, edges[-1] + WINDOW_SECONDS - time.perf_counter()))
        finally:
            stop.set()
        for future in pushing:
            future.result()

        held = 0.0
        for _ in range(QUIET_LOOKS):
            pushers[0].push()
            started = time.perf_counter()
            body = viewer.look()
            held += time.perf_counter() - started
            time.sleep(refresh := json.loads(body)["refresh_seconds"])

    # Pushes that straddle an edge count in part, or a window of 20 pushes would be off by 5%.
    done = sum(np.interp(edges, pusher.times, range(len(pusher.times))) for pusher in pushers)
    rates = np.diff(done) / np.diff(edges)
    costs = 1 - 2 * rates[1::2] / (rates[:-1:2] + rates[2::2])
    cost, margin = statistics.mean(costs), 2 * statistics.stdev(costs) / math.sqrt(pairs)
    share = held / QUIET_LOOKS / refresh
    print(f"{megabytes(weights):.1f} MB, {workers} workers: {rates[::2].mean():.1f} pushes/s unwatched")
    found = verdict(cost < MOST_COST) if abs(cost - MOST_COST) > margin else "too noisy to tell; raise --pairs"
    print(f"  throughput lost {cost:.1%} ± {margin:.1%} (target under {MOST_COST:.0%}: {found})")
    print(f"  the page gets {len(body) / 1e3:.0f} kB every {refresh:.1f} s")
    print(f"  and holds the server for {share:.2%} of the time ({verdict(share < MOST_COST)})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=WIDTHS, help="default: both")
    parser.add_argument("--workers", type=int, default=200)
    parser.add_argument("--pairs", type=int, default=45, help="of windows")
    options = parser.parse_args()
    for name in [options.model] if options.model else WIDTHS:
        measure(WIDTHS[name], max(options.workers, CLIENTS), options.pairs)


if __name__ == "__main__":
    main()
