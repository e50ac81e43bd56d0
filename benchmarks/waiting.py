"""The share of the server's thread that 1,000 waiting workers take, with their heartbeats and the driver's polls."""

import argparse
import contextlib
import threading
import time

import numpy as np

from benchmarks.serving import processes, serving
from sparktrain import settings
from sparktrain.driver.run import poll_seconds
from sparktrain.protocol.claims import Claim, ShardsReady
from sparktrain.protocol.client import UnreachableError
from sparktrain.protocol.messages import Caller, Join, Pull, Push, Refusal
from sparktrain.state.workload import Workload
from sparktrain.worker.attempt import Attempt
from sparktrain.worker.config import WorkerConfig

TENSORS = {"0": np.ones(4, np.float32)}


def measure(workers: int, seconds: float, *, for_rows: bool) -> float:
    """All wait for worker 0: at the end of a synchronous round, or for the last rows of the run's only epoch."""
    plan = {"epochs": 1, "synchronous": not for_rows, "workload": Workload(1, "auto")}
    with serving(TENSORS, workers + 1, **plan) as server:
        config = WorkerConfig(server.local, "", 0, "", settings.Training(), settings.Schedule(), settings.Deadlines())
        driver, settled, over = server.client(60), threading.Semaphore(0), threading.Event()
        slots = 1 if for_rows else workers + 1
        driver.set_shards(ShardsReady(digest="", slots=slots, everywhere=True), [100 * slots])

        def work(index: int) -> None:
            attempt = Attempt(index, 0, config, None)
            client, name = attempt._client, str(index)
            client.alive = server.alive
            caller = {"worker": name, "generation": client.join(Join(worker=name)).generation}
            driver.place(Caller(worker=name))
            with contextlib.suppress(Refusal, UnreachableError), attempt._beating(caller["generation"]):
                if not (index and for_rows):
                    client.claim(Claim(**caller, rows=100, rows_per_second=0.01))
                if index and not for_rows:
                    client.push(Push(**caller, seq=1, base=0, rows=1, epoch=1, offset=1), TENSORS, {})
                settled.release()
                while index:
                    client.claim(Claim(**caller)) if for_rows else client.pull(Pull(**caller))
                over.wait()

        for name in map(str, range(slots)):  # Or those that come last would count as absent.
            driver.join(Join(worker=name))
        threads = [threading.Thread(target=work, args=(index,), daemon=True) for index in range(workers + 1)]
        for thread in threads:
            thread.start()
            settled.acquire()
        time.sleep(5)
        process, began = processes(server)[-1], time.monotonic()
        before = sum(process.cpu_times()[:2])
        while time.monotonic() - began < seconds:
            time.sleep(poll_seconds(status := driver.status(), at_barrier=True))
        share = (sum(process.cpu_times()[:2]) - before) / (time.monotonic() - began)
        if status.count("waiting") != workers:
            raise SystemExit(f"{status.count('waiting')} workers were waiting, and not {workers}")
        over.set()
        driver.flush(final=True)
        for thread in threads:
            thread.join()
    return share


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=1000)
    parser.add_argument("--seconds", type=float, default=39, help="by default, as long as a request is held")
    options = parser.parse_args()
    for what, for_rows in (("a synchronous round", False), ("rows to claim", True)):
        share = measure(options.workers, options.seconds, for_rows=for_rows)
        print(f"{options.workers} workers that wait for {what}: {share:.1%} (target: 10%)")


if __name__ == "__main__":
    main()
