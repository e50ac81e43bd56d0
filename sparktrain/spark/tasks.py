"""What runs on the executors. Nothing here imports Keras until the task has claimed its device."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from pyspark import TaskContext

from sparktrain.data.fingerprint import Fingerprint
from sparktrain.data.shards import Manifest
from sparktrain.data.signature import Signature
from sparktrain.errors import ClusterError, DataError, ModelError
from sparktrain.spark import failures
from sparktrain.spark.partitioning import ABORTED, FINGERPRINT, Partitioner, Pieces, Portion
from sparktrain.spark.shards import cells_in
from sparktrain.spark.shipping import ShippedModel
from sparktrain.worker import device, handover
from sparktrain.worker.attempt import Attempt, check_reachable
from sparktrain.worker.config import WorkerConfig
from sparktrain.worker.ragged_rows import rows_for
from sparktrain.worker.shard_attempt import ShardAttempt
from sparktrain.worker.shard_rounds import WorkerState
from sparktrain.worker.shard_rows import ShardRows

TRIES = 1024  # An attempt's number also holds which try it is within its stage.


def require_backend(backend: str) -> None:
    for package in (backend, "keras"):
        if package not in sys.modules and importlib.util.find_spec(package) is None:
            raise ClusterError(failures.missing_package(package))


def claim_device(context: TaskContext, wanted: str, backend: str) -> device.Assignment:
    gpus = context.resources().get("gpu")
    return device.claim(wanted, gpus.addresses if gpus else (), context.cpus(), backend)


def scan(work: Callable[[int, Pieces], Any], pieces: Pieces) -> Any:
    """Run `work` on this task's partition. A fault of the rows or the model is returned, as Spark would retry it."""
    with failures.reported():
        try:
            return work(TaskContext.get().partitionId(), pieces)
        except (DataError, ModelError) as error:
            return error


def unless_invalid(results: list[Any]) -> list[Any]:
    """On the driver: raise the first error that `scan` returned."""
    for result in results:
        if isinstance(result, DataError | ModelError):
            raise result
    return results


def check_executor(config: WorkerConfig, *, may_be_starting: bool = False) -> None:
    """Every task first checks the back end and the server, so a bad set-up shows before hours of shuffling."""
    require_backend(config.backend)
    check_reachable(config, may_be_starting=may_be_starting)


@contextlib.contextmanager
def _on_executor(config: WorkerConfig) -> Iterator[TaskContext]:
    with failures.reported():
        check_executor(config)
        yield TaskContext.get()


def _partition(
    config: WorkerConfig, abort: failures.AbortSignal, partitioner: Partitioner, pieces: Pieces
) -> Iterator[tuple[int, int, np.ndarray, int]]:
    with _on_executor(config) as context:
        try:
            yield from partitioner.portions(context.partitionId(), pieces)
        except DataError as error:
            abort.send(error)
            # The driver will cancel the job, but the next stage may start first. No worker of it may train.
            for worker in range(partitioner.workers):
                yield worker, ABORTED, np.zeros(0, np.uint8), 0


@dataclass(frozen=True)
class Task:
    """Of a worker that has rows of its own."""

    config: WorkerConfig
    signature: Signature
    shipped: ShippedModel
    abort: failures.AbortSignal
    held_out: Fingerprint = field(default_factory=Fingerprint)  # Of the rows that validation_split took.

    def partitioning(self, partitioner: Partitioner) -> Callable[[Pieces], Iterator[tuple[int, int, np.ndarray, int]]]:
        """The stage before the shuffle, as `Partitioner.portions`. It is pickled without the model."""
        return functools.partial(_partition, self.config, self.abort, partitioner)

    def train(self, portions: Iterable[Portion]) -> None:
        started, training = time.monotonic(), self.config.training
        with _on_executor(self.config) as context:
            claim = claim_device(context, training.device, self.config.backend)
            index, skipped = context.partitionId(), 0
            received = Fingerprint()
            with contextlib.closing(rows_for(self.signature, training.memory_budget, _scratch(index))) as rows:
                for portion in portions:
                    if portion.source == ABORTED:
                        return
                    if portion.source == FINGERPRINT:
                        received += Fingerprint.unpack(portion.packed)
                        continue
                    rows.add(portion.source, portion.packed, portion.sizes)
                    skipped += portion.skipped
                number = _attempt_number(context)
                fingerprint = str(received + self.held_out) if received.rows else None
                is_rerun = functools.partial(_is_rerun, number)
                attempt = Attempt(index, number, self.config, rows, skipped, is_rerun, fingerprint)
                attempt.run(claim, self.shipped.open, self.signature, started)


@dataclass(frozen=True)
class ShardTask:
    """Of a worker that claims its rows."""

    config: WorkerConfig
    signature: Signature
    shipped: ShippedModel
    manifest: Manifest
    share: int  # A worker's part of an epoch, if all that can run are alike.

    def holding(
        self, held: Sequence[int], carried: WorkerState | None, *, is_new: bool
    ) -> Callable[[Iterable[Any]], list[Any]]:
        """`carried` is from the worker's last task. One that `is_new` has no rows set aside yet."""
        return functools.partial(self._train, held, carried, is_new)

    def _train(self, held: Sequence[int], carried: WorkerState | None, is_new: bool, items: Iterable[Any]) -> list[Any]:
        """Returns the attempt's outcome, or "later" if it has left its slot to another worker; and what to carry on."""
        started, config, cells, outcome = time.monotonic(), self.config, cells_in(items), "later"
        with _on_executor(config) as context:
            index = context.partitionId()
            if not (is_new and handover.slot_is_reserved(config.run)):
                claim = claim_device(context, config.training.device, config.backend)
                rows = ShardRows(self.signature, self.manifest, held, config.training.memory_budget, _scratch(index))
                with contextlib.closing(rows):
                    reused = bool(os.environ.get("SPARK_REUSE_WORKER"))
                    attempt = ShardAttempt(
                        index, _attempt_number(context), config, rows, cells, self.share, carried, keeps_process=reused
                    )
                    attempt.run(claim, self.shipped.open, self.signature, started)
                    outcome, carried = attempt.end()
            for _ in cells:  # Spark does not reuse a process that has left some of its input.
                pass
        return [outcome, carried]


def _attempt_number(context: TaskContext) -> int:
    return context.taskAttemptId() * TRIES + min(context.attemptNumber(), TRIES - 1)


def _is_rerun(number: int, successor: int) -> bool:
    """Whether Spark has submitted the stage again, which starts the count of tries anew.

    It does when a lost executor took shuffled rows with it. Every worker is then started a second time, while the
    first attempts run on. If those kept their slots, the worker that was lost might never get one.
    """
    return successor % TRIES <= number % TRIES


def _scratch(index: int) -> str | None:
    folders = [folder for folder in os.environ.get("SPARK_LOCAL_DIRS", "").split(",") if os.path.isdir(folder)]
    return folders[index % len(folders)] if folders else None
