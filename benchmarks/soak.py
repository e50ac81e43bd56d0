"""100,000 pushes from 8 clients, with 1% more poisoned and 1% repeated: all finite, exact counts, flat memory.

The clients pull the weights towards a target, with noise. It exits with 1 if a target is missed.
"""

import argparse
import concurrent.futures
import multiprocessing
import random
import time
from collections import Counter

import numpy as np

from benchmarks.serving import PATIENCE, dense_tensors, processes, serving, verdict
from sparktrain.driver.checkpointing.snapshots import fetch
from sparktrain.protocol.client import Address, Client
from sparktrain.protocol.messages import Join, Push, Refusal

CLIENTS, WIDTH = 8, 32
TENSORS = 2  # One layer: the soak is about the number of requests, not their size.
POISONS = [np.nan, np.inf, -np.inf, 1e30]
WARM_UP, MOST_GROWTH = 0.1, 0.05


def tensors(seed: int) -> dict[str, np.ndarray]:
    return dict(list(dense_tensors(WIDTH, 0.1, seed).items())[:TENSORS])


def work(address: Address, worker: int, pushes: int) -> Counter:
    client, target, seen = Client(address, PATIENCE), tensors(1), Counter()
    chance, noise = random.Random(worker), np.random.default_rng(worker)
    caller = {"worker": str(worker), "generation": client.join(Join(worker=str(worker), rows=100)).generation}
    pulled = client.weights()
    for seq in range(1, pushes + 1):
        push = Push(**caller, seq=seq, base=pulled.version, rows=100)
        delta = {
            key: 0.05 * (target[key] - now) + 1e-3 * noise.standard_normal(now.shape, np.float32)
            for key, now in pulled.tensors.items()
        }
        if chance.random() < 0.01:
            poisoned = {key: tensor.copy() for key, tensor in delta.items()}
            poisoned[chance.choice(list(delta))].flat[chance.randrange(WIDTH)] = chance.choice(POISONS)
            try:
                client.push(push, poisoned, {})
                seen["poison taken"] += 1
            except Refusal:
                seen["rejected"] += 1
        pulled = client.push(push, delta, {"loss": 1.0})
        seen["applied"] += 1
        if chance.random() < 0.01:
            pulled = client.push(push, delta, {"loss": 1.0})
            seen["duplicate"] += 1
        seen["not finite"] += not all(np.isfinite(tensor).all() for tensor in pulled.tensors.values())
    return seen


def distance(weights: dict[str, np.ndarray]) -> float:
    return float(np.sqrt(sum(np.sum((weights[key] - target) ** 2) for key, target in tensors(1).items())))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pushes", type=int, default=100_000)
    each = parser.parse_args().pushes // CLIENTS
    start, memory, started = tensors(0), [], time.perf_counter()
    with (
        serving(start, CLIENTS) as server,
        concurrent.futures.ProcessPoolExecutor(CLIENTS, multiprocessing.get_context("spawn")) as pool,
    ):
        client, (_, gunicorn_worker) = Client(server.local, PATIENCE), processes(server)
        clients = [pool.submit(work, server.local, worker, each) for worker in range(CLIENTS)]
        while concurrent.futures.wait(clients, timeout=0.25).not_done:
            if client.status().version >= WARM_UP * each * CLIENTS:
                memory.append(gunicorn_worker.memory_info().rss / 1e6)
        seen = sum((one.result() for one in clients), Counter())
        status, final = client.status(), fetch(client)
    seconds = time.perf_counter() - started

    arrays = [*final.weights.values(), *final.slots.values()]
    finite = not seen["not finite"] and not seen["poison taken"] and all(np.isfinite(one).all() for one in arrays)
    kinds = ("applied", "duplicate", "rejected")
    exact = all(getattr(status.pushes, kind) == seen[kind] for kind in kinds) and status.version == each * CLIENTS
    growth = max(memory) / memory[0] - 1
    print(f"{seen['applied']} pushes from {CLIENTS} clients in {seconds:.0f} s ({seen['applied'] / seconds:.0f}/s)")
    print(f"distance to the target: {distance(start):.3f} at the start, {distance(final.weights):.3f} at the end")
    print(f"every reply, the final weights and the moments finite: {verdict(finite)}")
    counts = ", ".join(f"{kind} {status['pushes'][kind]}/{seen[kind]}" for kind in kinds)
    print(f"counts, server/clients: {counts} (target equal: {verdict(exact)})")
    print(
        f"memory after warm-up: {memory[0]:.1f} MB, then at most {max(memory):.1f} MB, {growth:+.1%} "
        f"(target {MOST_GROWTH:.0%}: {verdict(growth <= MOST_GROWTH)})"
    )
    raise SystemExit(not (finite and exact and growth <= MOST_GROWTH))


if __name__ == "__main__":
    main()
