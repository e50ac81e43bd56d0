"""The standalone server: a run with no workers of its own, which serves whoever has the token until it is stopped."""

from __future__ import annotations

import contextlib
import signal
from dataclasses import replace

from sparktrain.driver.job import Job
from sparktrain.driver.launcher import Launcher, Setup
from sparktrain.driver.run import Run
from sparktrain.driver.server_process import ServerProcess
from sparktrain.errors import CheckpointError
from sparktrain.model.handle import load_to_serve
from sparktrain.monitoring.progress import Progress
from sparktrain.settings import Deadlines, Listen, Training
from sparktrain.state.snapshot import Snapshot
from sparktrain.storage import Location
from sparktrain.worker.config import WorkerConfig


def serve(source: Location, listen: Listen, training: Training, workers: int, checkpoint_dir: Location | None) -> None:
    """Returns after SIGINT or SIGTERM, once the queue is flushed and the weights are in a file.

    Raises CheckpointError if that is not a checkpoint in `checkpoint_dir`, since the next start would lack pushes.
    """
    model = load_to_serve(source)
    run = Run(model, _Launcher(model.name, workers), training, None, listen, verbose=True)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        run.fit(checkpoint_dir)
    if checkpoint_dir and run.status and not run.is_checkpointed:
        cause = "A worker was failing, so the model may be spoiled, and no last checkpoint was written."
        if not run.status.may_be_spoiled:
            cause = f"The server stopped at version {run.status.version}, and could not write that as a checkpoint."
        raise CheckpointError(f"{cause}\nThe next start goes on from the newest in {checkpoint_dir}, if there is one.")


class _Launcher(Launcher):
    def __init__(self, name: str, workers: int) -> None:
        self._name, self._workers = name, workers

    def deadlines(self) -> Deadlines:
        return replace(super().deadlines(), idle=float("inf"))

    def prepare(self, start: Snapshot, undo: contextlib.ExitStack) -> Setup:
        return Setup(self._workers)

    def launch(self, config: WorkerConfig, server: ServerProcess) -> Job:
        whom = "1 worker" if self._workers == 1 else f"{self._workers} workers"
        if server.address.certificate:  # Its clients need it.
            Progress(verbose=True).say(server.address.certificate.strip())
        Progress(verbose=True).say(f"Serving {self._name!r} for {whom} at {server.address.url}")
        return Job()
