"""A server with no job of its own: it serves whoever has the token until it is told to stop."""

from __future__ import annotations

import contextlib
import signal
import time
from dataclasses import replace

import keras

from sparktrain.driver.checkpoints import Checkpoints
from sparktrain.driver.fit import starting_snapshot
from sparktrain.driver.server_process import ServerProcess
from sparktrain.driver.supervisor import Supervisor
from sparktrain.embeddings import model as tables
from sparktrain.embeddings.driver import plan_for
from sparktrain.errors import CheckpointError, ModelError, StorageError
from sparktrain.model import files
from sparktrain.monitoring.progress import Progress
from sparktrain.protocol.status import Status
from sparktrain.settings import Deadlines, Listen, Training
from sparktrain.state.plan import Plan
from sparktrain.state.snapshot import Snapshot
from sparktrain.storage import Location


def serve(source: Location, listen: Listen, training: Training, workers: int, checkpoint_dir: Location | None) -> None:
    """Returns after SIGINT or SIGTERM, once the queue is flushed and a last checkpoint is written.

    Raises CheckpointError if that checkpoint is not there, because the pushes since the one before are then lost.
    """
    model = files.load(source, custom_objects=None, safe_mode=True, compile=False)
    if tables.layers_of(model):  # Its optimizer says what state the rows have.
        with contextlib.suppress(ModelError):
            model = files.load(source, custom_objects=None, safe_mode=True)
    with contextlib.ExitStack() as undo:
        start, checkpoints = starting_snapshot(model, training, checkpoint_dir, undo, resume=True)
        _serve(model, listen, training, workers, start, checkpoints)


def _serve(
    model: keras.Model,
    listen: Listen,
    training: Training,
    workers: int,
    start: Snapshot,
    checkpoints: Checkpoints | None,
) -> None:
    progress = Progress(verbose=True)
    deadlines = replace(Deadlines.from_environment(), idle=float("inf"))

    def announce(server: ServerProcess) -> _Outsiders:
        progress.say(f"Serving {model.name!r} for {workers} worker{'s' * (workers > 1)} at {server.address.url}")
        return _Outsiders()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    plan = Plan("", workers, training.optimizer, tables=plan_for(model, training, start))
    supervisor = Supervisor(plan, start, listen, deadlines, checkpoints, progress)
    with contextlib.suppress(KeyboardInterrupt):
        supervisor.run(announce)
    if checkpoints and (status := supervisor.status) and status.changes > start.changes:
        if status.may_be_spoiled:
            raise CheckpointError(
                "A worker was failing, so the tables may be spoiled, and no last checkpoint was written.\n"
                f"The next start goes on from the newest in {checkpoints.folder}, if there is one."
            )
        _require_kept(checkpoints, status)


def _require_kept(checkpoints: Checkpoints, status: Status) -> None:
    lost = f"The server stopped at version {status.version}, and could not write that to {checkpoints.folder}."
    try:
        kept = checkpoints.latest()
    except StorageError as error:
        raise CheckpointError(f"{lost}\n{error}") from None
    if kept is None or kept.changes < status.changes:
        raise CheckpointError(f"{lost}\nThe next start goes on from version {kept.version if kept else 0}.")


class _Outsiders:
    def wait(self, seconds: float) -> bool:
        time.sleep(seconds)
        return False

    def cancel(self) -> None:
        """They are not this process's to end."""

    def starting(self) -> int:
        return 0
