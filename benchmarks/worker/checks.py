"""The checks. Each returns whether it passed, and what it saw. This process only serves the weights."""

import contextlib
import math
import statistics
import subprocess
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks.worker import cases, servers, workers
from benchmarks.worker.workers import RUN, TRAINING, Job
from sparktrain.protocol.tensors import Tensors
from sparktrain.state.plan import Plan
from sparktrain.state.workload import Workload
from sparktrain.worker import device, gpus

# As shares of the way that training moves the weights. A GPU adds numbers up in another order each time.
TOLERANCE, MIXED_TOLERANCE = 0.01, 0.05
LEAST_THROUGHPUT = 0.98  # Of the framework's own, on a GPU.
FEW_BATCHES = 8
SECONDS = 900  # The most that any one step of a check may take.

Verdict = tuple[bool | None, str]  # None where nothing is required of this device.


class Checks:
    def __init__(self, processes: Sequence[Executor], job: Job, wanted: str) -> None:
        """Both processes are assigned the host's last GPU, since a framework left to itself takes the first."""
        self._processes = processes
        self._gpus = [] if wanted == "cpu" else device.visible_gpus()
        assigned = [str(len(self._gpus) - 1)] if self._gpus else []
        claims = [one.submit(workers.claim, job.case, wanted, assigned) for one in processes]
        self._claims = [one.result(SECONDS) for one in claims]
        self.device = self._claims[0][0]
        self.job = job = replace(job, model=job.model or ("mlp" if self.device == "cpu" else "cnn"))
        # The last batch is short. Of a few rows only, it would make batch normalization blow up any rounding.
        self._small = replace(job, rows=FEW_BATCHES * job.batch_size + job.batch_size // 2, epochs=2, shuffle=False)

    def right_device(self) -> Verdict:
        _, (trained,), _ = self._train(replace(self._small, rows=self.job.batch_size, epochs=1))
        if trained.on_gpu != (self.device != "cpu"):
            return False, f"the worker says {self.device}, and its weights are elsewhere"
        if not self._gpus:
            return True, f"the weights are on {self.device}"
        uuid = gpus.on_host().get(self._gpus[-1], self._gpus[-1])
        listed = _gpus_of(self._claims[0][1])
        if not listed or not uuid.startswith("GPU-"):
            return True, f"the weights are on {self.device}; nvidia-smi cannot confirm which, as in most containers"
        return all(one.startswith(uuid) for one in listed), f"it was assigned {uuid}, and is on {', '.join(listed)}"

    def same_result(self) -> Verdict:
        return self._compare(self._small, "float32", TOLERANCE)

    def mixed_precision(self) -> Verdict:
        return self._compare(replace(self._small, mixed=True), "float16", MIXED_TOLERANCE)

    def two_workers(self) -> Verdict:
        job = replace(self.job, rows=8 * FEW_BATCHES * self.job.batch_size, epochs=4, workers=2)
        _, trained, _ = self._train(job)
        steps, loss = [one.steps for one in trained], max(one.loss for one in trained)
        passed = sum(steps) == job.epochs * job.rows // job.batch_size and loss < math.log(cases.CLASSES) / 2
        passed &= {name for name, _ in self._claims} == {self.device}
        return passed, f"{steps[0]} and {steps[1]} steps; the loss fell from about 2.3 to {loss:.3f}"

    def throughput(self) -> Verdict:
        job = replace(self.job, epochs=self.job.epochs + 1)
        with self._serving(job) as (_, connect, _):
            theirs, ours = self._processes[0].submit(workers.time_epochs, job, connect).result(SECONDS)
        shares = sorted(plain / own for plain, own in zip(theirs, ours, strict=True))
        share, rates = statistics.median(shares), [job.rows / statistics.median(one) for one in (ours, theirs)]
        return (
            None if self.device == "cpu" else share >= LEAST_THROUGHPUT,
            f"{share:.1%} of fit's ({shares[0]:.0%} to {shares[-1]:.0%} by epoch), exchanges included: "
            f"{rates[0]:.0f} rows/s against {rates[1]:.0f}",
        )

    def _compare(self, job: Job, dtype: str, tolerance: float) -> Verdict:
        expected = self._processes[1].submit(workers.fit_without_sparktrain, job)
        start, (trained,), merged = self._train(job)
        gap = _distance(merged, expected.result(SECONDS)) / _distance(start, expected.result())
        passed = gap <= tolerance and trained.computes_in.endswith(dtype)
        return passed, f"in {trained.computes_in}, the weights differ from fit's by {gap:.3%} of how far they moved"

    def _train(self, job: Job) -> tuple[Tensors, list[workers.Trained], Tensors]:
        """The weights before, what each worker reports, and the server's weights after."""
        with self._serving(job) as (start, connect, merged):
            running = [self._processes[at].submit(workers.train, job, at, connect) for at in range(job.workers)]
            return start, [one.result(SECONDS) for one in running], merged()

    @contextlib.contextmanager
    def _serving(self, job: Job) -> Iterator[tuple[Any, ...]]:
        start = self._processes[0].submit(workers.start, job).result(SECONDS)
        before = {key: tensor.copy() for key, tensor in start.weights.items()}
        workload = Workload(job.batch_size, TRAINING.frequency)
        with servers.serving(
            Plan(RUN, job.workers, TRAINING.optimizer, job.epochs, workload=workload), start
        ) as served:
            yield before, *served


def _distance(first: Tensors, second: Tensors) -> float:
    return math.sqrt(sum(np.sum(np.square(first[key] - second[key], dtype=np.float64)) for key in second))


def _gpus_of(pid: int) -> list[str]:
    """The UUIDs of those on which the driver has this process."""
    command = ["nvidia-smi", "--query-compute-apps=pid,gpu_uuid", "--format=csv,noheader"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        lines = subprocess.run(command, capture_output=True, text=True, timeout=60).stdout.splitlines()
        return [line.split(",")[1].strip() for line in lines if line.startswith(f"{pid},")]
    return []
