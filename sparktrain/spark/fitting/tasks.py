"""What runs on the executors. Nothing here imports Keras until the task has claimed its device."""

import contextlib
import importlib.util
import os
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pyspark import TaskContext

from sparktrain.data.shards import Manifest
from sparktrain.data.signature import Signature
from sparktrain.errors import ClusterError
from sparktrain.spark import devices, failures, python_worker
from sparktrain.spark.shipping import ShippedModel
from sparktrain.worker import handover
from sparktrain.worker.attempt import Attempt, check_reachable
from sparktrain.worker.config import WorkerConfig
from sparktrain.worker.rounds import WorkerState
from sparktrain.worker.rows import Rows


def prepare_process(backend: str) -> None:
    require_packages([backend] if backend == "torch" else [backend, "keras"])  # PyTorch may do without Keras.


def require_packages(packages: Sequence[str]) -> None:
    python_worker.forget_zip_files()
    for package in packages:
        if package not in sys.modules and importlib.util.find_spec(package) is None:
            raise ClusterError(failures.missing_package(package))


def check_executor(config: WorkerConfig, *, may_be_starting: bool = False) -> None:
    """Every task first checks the back end and the server, so a bad set-up shows before hours of shuffling."""
    prepare_process(config.backend)
    check_reachable(config, may_be_starting=may_be_starting)


@dataclass(frozen=True)
class WorkerTask:
    """One task of a worker. It ends with the run, or when the worker needs other shards."""

    config: WorkerConfig
    signature: Signature
    shipped: ShippedModel
    manifest: Manifest

    def train(
        self, index: int, held: Sequence[int], state: WorkerState | None, is_new: bool, cells: Iterator[bytes]
    ) -> tuple[str, WorkerState | None]:
        """`state` is from the worker's last task. One that `is_new` has no rows set aside yet.

        Returns the attempt's outcome, or "later" if it has left its slot to another worker; and the next state.
        """
        started, config, context, outcome = time.monotonic(), self.config, TaskContext.get(), "later"
        with failures.reported():
            check_executor(config)
            if not (is_new and handover.slot_is_reserved(config.run)):
                claim = devices.claim(context, config.training.device, config.backend)
                rows = Rows(self.signature, self.manifest, held, config.training.memory_budget, _scratch(index))
                with contextlib.closing(rows):
                    reused = bool(os.environ.get("SPARK_REUSE_WORKER"))
                    attempt = Attempt(index, context.taskAttemptId(), config, rows, cells, state, keeps_process=reused)
                    outcome, state = attempt.run(claim, self.shipped.open, self.signature, started), attempt.state
            for _ in cells:  # Spark does not reuse a process that has left some of its input.
                pass
        return outcome, state


def _scratch(index: int) -> str | None:
    folders = [folder for folder in os.environ.get("SPARK_LOCAL_DIRS", "").split(",") if os.path.isdir(folder)]
    return folders[index % len(folders)] if folders else None
