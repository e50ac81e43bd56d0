"""What Spark, the nodes and the standalone server each give a run: a way to get workers. `Run` does the rest."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from sparktrain.advice import marked
from sparktrain.data.fingerprint import Fingerprint
from sparktrain.driver.finishing import export
from sparktrain.driver.job import Job
from sparktrain.driver.server_process import ServerProcess
from sparktrain.framework.callbacks import Validate
from sparktrain.framework.handle import ModelHandle
from sparktrain.settings import Deadlines
from sparktrain.state.snapshot import Snapshot
from sparktrain.worker.config import WorkerConfig


@dataclass(frozen=True)
class Setup:
    """What a launcher settles once it knows where the run starts."""

    workers: int
    validate: Validate | None = None
    slots: int | None = None  # That `workers` was chosen from, unless the user gave it.
    may_shrink: bool = False  # The rows are yet to be counted. The server will learn how many workers they can use.
    spark_ui: str | None = None
    handshake: dict[str, Any] | None = None  # What workers that come by themselves must agree to.
    starts_early: bool = False  # `launch` has rows to cut while the server is still starting.
    per_partition: bool = False  # Each of the user's partitions has a worker.
    needs_slots: bool = False  # `validate` runs a Spark job, for which workers must give up their task slots.
    proxy_path: str | None = None  # A browser reaches the driver's port N only at this path, followed by /N.


class Launcher:
    """A run calls the methods in their order here. A subclass needs only `prepare` and `launch`."""

    how_to_start_afresh = marked("pass `resume=False`")

    def deadlines(self) -> Deadlines:
        return Deadlines.from_environment()

    def fingerprint(self, stored: Fingerprint) -> Fingerprint | None:
        """Of all rows, if they can be read from here. It is asked for only to compare it with a checkpoint's."""
        return None

    def prepare(self, start: Snapshot, undo: ExitStack) -> Setup:
        """The model holds the weights of `start` by now. `undo` is closed when the run has ended."""
        raise NotImplementedError

    def launch_servers(self, config: WorkerConfig) -> Job:
        """Once, if the run has several servers: all but the driver's. By default, somebody else starts them."""
        return Job()

    def launch(self, config: WorkerConfig, server: ServerProcess) -> Job:
        """For each server: again after a restore."""
        raise NotImplementedError

    def fence_output(self) -> None:
        """Keep workers from writing to the run's output from now on."""

    def keep(self, model: ModelHandle, error: BaseException) -> tuple[str, ...]:
        """Save a model that is not fully trained, and return the parts of a sentence that says where."""
        return export.keep(model)

    def note_success(self) -> None:
        """The trained model is saved."""

    def tell_workers(self, server: ServerProcess, error: BaseException | None) -> None:
        """How the run has ended, just before a server that is still alive is stopped."""
