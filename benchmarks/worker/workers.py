"""What runs in a worker's process. The framework is imported only once `claim` has chosen the device."""

import contextlib
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.worker import cases
from sparktrain import settings
from sparktrain.data import shards
from sparktrain.protocol.claims import ShardsReady
from sparktrain.protocol.client import Address
from sparktrain.protocol.messages import Beat, Join, Refusal
from sparktrain.worker import device
from sparktrain.worker.attempt import BEAT_SECONDS
from sparktrain.worker.config import WorkerConfig
from sparktrain.worker.loop import Loop
from sparktrain.worker.rows import Rows

RUN, TRAINING = "check", settings.training()


@dataclass(frozen=True)
class Job:
    case: str
    model: str
    rows: int
    batch_size: int
    epochs: int
    workers: int = 1
    mixed: bool = False
    shuffle: bool = True

    def open(self) -> cases.Case:
        return cases.load(self.case)(self.model, self.mixed)


@dataclass(frozen=True)
class Trained:
    loss: float  # Of the last round.
    steps: int
    on_gpu: bool
    computes_in: str


def claim(case: str, wanted: str, assigned: list[str]) -> tuple[str, int]:
    """As a Spark task does. Returns the name of the device, and the id of this process."""
    return device.start(device.claim(wanted, assigned, os.cpu_count() or 1, cases.CASES[case][0])), os.getpid()


def start(job: Job) -> Any:
    return job.open().start()


def fit_without_sparktrain(job: Job) -> Any:
    with _in_full_precision(job):
        return job.open().fit(*cases.rows(job.model, job.rows), job.batch_size, job.epochs, job.shuffle, lambda: None)


def train(job: Job, index: int, connect: Callable[[], Any]) -> Trained:
    case = job.open()
    with (
        _in_full_precision(job),
        _worker(job, case, index, connect(), *cases.rows(job.model, job.rows)) as (trainer, rounds),
    ):
        for steps in rounds:
            time.sleep(0 if steps else 0.01)
    return Trained(trainer.steps.latest_loss, trainer.steps.done, *case.placement(trainer))


def _in_full_precision(job: Job) -> contextlib.AbstractContextManager[Any]:
    """On a GPU, JAX would multiply in TensorFloat-32, whose rounding may hide a fault or look like one."""
    if cases.CASES[job.case][0] != "jax":
        return contextlib.nullcontext()
    import jax

    return jax.default_matmul_precision("highest")


def time_epochs(job: Job, connect: Callable[[], Any]) -> tuple[list[float], list[float]]:
    """The seconds of the framework's epochs, and of the worker's. They take turns, so that a noisy moment hits both.

    Each of the worker's starts with the push that ends the one before.
    """
    case, (x, y), marks = job.open(), cases.rows(job.model, job.rows), []
    with _worker(job, case, 0, connect(), x, y) as (_, rounds):
        epoch_ends = (steps for steps in itertools.accumulate(rounds) if steps % -(-job.rows // job.batch_size) == 0)

        def take_turn() -> None:
            marks.append(time.perf_counter())
            next(epoch_ends)
            marks.append(time.perf_counter())

        case.fit(x, y, job.batch_size, job.epochs, True, take_turn)
    seconds = np.diff(marks[1:]).tolist()  # In the first epoch, both compile.
    return seconds[::2], seconds[1::2]


@contextlib.contextmanager
def _worker(job: Job, case: cases.Case, index: int, client: Any, x: np.ndarray, y: np.ndarray) -> Iterator[Any]:
    """The product's trainer, and its loop, which gives the steps of each round. It brings its rows, as a node does."""
    packed, signature = case.pack(x, y)
    trainer, name = packed.trainer(signature, TRAINING, job.batch_size, index), str(index)
    records = np.zeros(len(x), signature.record)
    records["0"], records["1"] = x, y.reshape(records["1"].shape)
    manifest, cells = shards.in_one_stream(lambda: iter([(records[index :: job.workers], 0)]), shuffle=job.shuffle)
    schedule = settings.Schedule(epochs=job.epochs, batch_size=job.batch_size, shuffle=job.shuffle)
    config = WorkerConfig(
        Address("", 0, ""), RUN, 0, cases.CASES[job.case][0], TRAINING, schedule, settings.Deadlines()
    )
    with contextlib.closing(Rows(signature, manifest, range(len(manifest.sizes)), 1 << 40)) as rows:
        rows.receive(cells)
        client.set_shards(ShardsReady(digest="", node=name, shuffle=job.shuffle), manifest.sizes)
        position, over = client.join(Join(worker=name)), threading.Event()

        def keep_beating() -> None:
            while not over.wait(BEAT_SECONDS):
                with contextlib.suppress(Refusal):
                    client.beat(Beat(worker=name, generation=position.generation, steps=trainer.steps.done))

        (beats := threading.Thread(target=keep_beating, daemon=True)).start()
        try:
            yield trainer, Loop(index, config, client, trainer, rows, position).run()
        finally:
            over.set()
            beats.join()
