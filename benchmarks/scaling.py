"""Steady rows a second on 1 to 8 separate hosts with shaped links, beside TorchDistributor with DDP on gloo.

It needs root, and the environment that scripts/test makes: .local/torch/bin/python -m benchmarks.scaling

Spark, the bytes and the links are real. A sleep stands for the accelerator's step, and the gradients are noise.
"""

import argparse
import contextlib
import itertools
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch

HOSTS = str(Path(__file__).parents[1] / "scripts" / "hosts")
PARTS, PART = 16, (610, 640)  # 25 MB in all.
BATCH, STEP_SECONDS, ROUND_STEPS = 32, 0.1, 16
LABELS = {"sparktrain": "sparktrain", "ddp": "TorchDistributor, DDP on gloo"}
SETTLE_SECONDS, TIMED_SECONDS = 12, 10  # From when the last host has begun to train.


class Sleeper(torch.nn.Module):
    """A step takes its time, whatever the CPU does meanwhile, and leaves a line in its host's log.

    DDP needs a gradient for every part. Otherwise the parts take turns, which spares the shared cores.
    """

    def __init__(self, folder: str, slow_host: str | None, *, in_turns: bool) -> None:
        super().__init__()
        self.parts = torch.nn.ParameterList(torch.randn(PART) for _ in range(PARTS))
        self.folder, self.slow_host, self.in_turns, self.steps = folder, slow_host, in_turns, 0

    def forward(self, x):
        started, host = time.monotonic(), socket.gethostname()
        if not self.steps:
            self.noise = torch.randn(PART).reshape(-1)
        parts = [self.parts[self.steps % PARTS]] if self.in_turns else self.parts
        moved, self.steps = sum(part.reshape(-1) @ self.noise for part in parts), self.steps + 1
        if self.training and host != "driver":
            time.sleep(max(0, started + STEP_SECONDS * (3 if host == self.slow_host else 1) - time.monotonic()))
            with open(f"{self.folder}/{host}", "a") as log:
                print(time.time(), file=log)
        return x + moved - moved.detach()


def with_sparktrain(folder: str, hosts: int, slow_host: str | None) -> None:
    from sparktrain import SparkModel, TorchModel

    module = Sleeper(folder, slow_host, in_turns=True)
    model = TorchModel(
        module, loss=lambda out, _: out.mean(), optimizer=lambda m: torch.optim.SGD(m.parameters(), 1e-3)
    )
    x = np.random.default_rng(0).random((BATCH * hosts * 5000, 1), np.float32)
    SparkModel(model, num_workers=hosts, frequency=ROUND_STEPS).fit(x, x, batch_size=BATCH, verbose=2)


def with_ddp(folder: str, hosts: int, slow_host: str | None) -> None:
    from pyspark.ml.torch.distributor import TorchDistributor

    def train():
        os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
        torch.distributed.init_process_group("gloo")
        module = torch.nn.parallel.DistributedDataParallel(Sleeper(folder, slow_host, in_turns=False))
        optimizer = torch.optim.SGD(module.parameters(), 1e-3)
        while True:
            optimizer.zero_grad()
            module(torch.zeros(BATCH, 1)).mean().backward()
            optimizer.step()

    TorchDistributor(num_processes=hosts, local_mode=False, use_gpu=False).run(train)


def drive(contender: str, folder: str, hosts: int, slow_host: str | None) -> None:
    from pyspark.sql import SparkSession

    small = "-XX:+UseSerialGC -XX:TieredStopAtLevel=1"
    settings = {
        "executor.memory": "512m",
        "executor.extraJavaOptions": small,
        "ui.enabled": "false",
        "cores.max": hosts,
    }
    settings |= {"scheduler.minRegisteredResourcesRatio": 1, "scheduler.maxRegisteredResourcesWaitingTime": "120s"}
    builder = SparkSession.builder.master("spark://driver:7077")
    builder.config(map={f"spark.{name}": str(value) for name, value in settings.items()}).getOrCreate()
    {"sparktrain": with_sparktrain, "ddp": with_ddp}[contender](folder, hosts, slow_host)


def measure(contender: str, hosts: int, slow_host: str | None) -> tuple[float, float]:
    """Rows a second, and the share of all cores that was busy. Neither contender is left to end."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        role = json.dumps([contender, folder, hosts, slow_host])
        command = [
            HOSTS,
            "on",
            "driver",
            "env",
            f"PYSPARK_PYTHON={sys.executable}",
            sys.executable,
            __file__,
            "--role",
            role,
        ]
        driver = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 300
            while len(os.listdir(folder)) < hosts:
                if driver.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(f"{contender} has not begun to train:\n{log.read()[-4000:]}")
                time.sleep(0.2)
            time.sleep(SETTLE_SECONDS if contender == "sparktrain" else 2)  # Ours times the link before it compresses.
            started, load = time.time(), psutil.cpu_percent(TIMED_SECONDS)
            logs = [np.loadtxt(path, ndmin=1) for path in Path(folder).iterdir()]
            return BATCH * sum((one >= started).sum() for one in logs) / (time.time() - started), load
        finally:
            for process in psutil.Process(driver.pid).children(recursive=True) if driver.poll() is None else ():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            driver.wait()


def plot(speeds: dict[str, dict[int, float]], rate: str, path: str) -> None:
    from matplotlib.figure import Figure

    axes = (figure := Figure((5.2, 3.1), layout="tight")).subplots()
    hosts = sorted(next(iter(speeds.values())))
    axes.plot(hosts, [count * BATCH / STEP_SECONDS for count in hosts], ":", color="gray", label="Linear")
    for (contender, found), marker in zip(speeds.items(), "os", strict=False):
        axes.plot(hosts, [found[count] for count in hosts], marker=marker, label=LABELS[contender])
    title = f"25 MB, {1000 * STEP_SECONDS:.0f} ms a step, links of {rate}"
    axes.set(title=title, xlabel="Hosts", ylabel="Rows a second", xticks=hosts, ylim=0)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--hosts", nargs="+", type=int, default=[1, 2, 4, 8])
    parser.add_argument("--contenders", nargs="+", choices=LABELS, default=list(LABELS))
    parser.add_argument("--slow", action="store_true", help="make one host three times slower")
    parser.add_argument("--rate", default="1gbit", help="of each link, as tc takes it")
    parser.add_argument("--plot", metavar="PNG", help="draw the speeds into this file")
    parser.add_argument("--role", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.role:
        return drive(*options.role)
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    speeds = {contender: {} for contender in options.contenders}
    for hosts, contender in itertools.product(options.hosts, options.contenders):
        subprocess.run([HOSTS, "start", str(hosts)], check=True, stdout=subprocess.DEVNULL)
        try:  # A new cluster each time, since DDP's processes outlive their driver.
            subprocess.run([HOSTS, "shape", options.rate], check=True)
            speed, load = measure(contender, hosts, "host1" if options.slow else None)
        finally:
            subprocess.run([HOSTS, "stop"], check=True)
        speeds[contender][hosts] = speed
        share = speed * STEP_SECONDS / BATCH / (hosts - 2 / 3 * options.slow)
        print(
            f"{hosts} hosts, {contender:10} {speed:6.0f} rows/s, {share:.0%} of their speeds; CPU {load:.0f}%",
            flush=True,
        )
    if options.plot:
        plot(speeds, options.rate, options.plot)


if __name__ == "__main__":
    main()
