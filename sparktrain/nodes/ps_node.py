"""The ps: an ordinary fit, whose workers somebody else starts."""

from __future__ import annotations

import contextlib
import time
from dataclasses import replace
from typing import Any

import numpy as np

from sparktrain import certificates, settings, tokens
from sparktrain.data.arrays import Arrays
from sparktrain.driver import resuming
from sparktrain.driver.finishing import export
from sparktrain.driver.job import Job
from sparktrain.driver.launcher import Launcher, Setup
from sparktrain.driver.run import Run
from sparktrain.driver.server_process import ServerProcess
from sparktrain.errors import CheckpointError, ClusterError, DataError, DivergenceError, SettingError, StorageError
from sparktrain.framework.callbacks import Callbacks, Validate
from sparktrain.framework.handle import ModelHandle
from sparktrain.monitoring.status_monitor import message_of
from sparktrain.nodes.config import PROBE_SECONDS, NodeConfig
from sparktrain.protocol.client import UnreachableError
from sparktrain.protocol.messages import Refusal
from sparktrain.protocol.nodes import NodeOutcome
from sparktrain.protocol.status import Status
from sparktrain.settings import Deadlines
from sparktrain.state.ledger import ABSENT_SECONDS
from sparktrain.state.snapshot import Snapshot
from sparktrain.storage import locate
from sparktrain.worker.config import WorkerConfig

POLL_SECONDS = 0.2
FAREWELL_SECONDS = 30.0  # For workers that are there to hear how the run has ended.


def serve(config: NodeConfig, hooks: Callbacks, validate: Validate | None, bind_host: Any) -> Any:
    model, folder, output = config.model, config.folder, locate(config.folder.model)
    folder.require_same_run(config.handshake)
    output.check_writable()
    model.warn_if_unloadable()
    token = tokens.from_environment() or tokens.kept_private(folder.token)
    listen = settings.listen(host=config.host, bind_host=bind_host, port=config.port, token=token, tls=config.tls)
    if listen.lacks_certificate:
        listen = replace(listen, tls=certificates.kept(folder.certificate, folder.key, listen.hosts, token))
    launcher = NodeLauncher(config, validate)
    run = Run(
        model,
        launcher,
        config.training,
        config.schedule,
        listen,
        callbacks=hooks,
        output=output,
        verbose=config.verbose,
    )
    try:
        return run.fit(locate(folder.checkpoints))
    except CheckpointError as error:
        if run.status:
            raise
        raise CheckpointError(error.parts[0], "\nGive this run a save_dir of its own.") from None


class NodeLauncher(Launcher):
    how_to_start_afresh = ("give another save_dir",)

    def __init__(self, config: NodeConfig, validate: Validate | None) -> None:
        self._config, self._validate = config, validate

    def deadlines(self) -> Deadlines:
        """Nothing moves while a worker is awaited, and that wait has a deadline of its own."""
        usual = super().deadlines()
        return replace(usual, idle=max(usual.idle, 2 * usual.retry))

    def prepare(self, start: Snapshot, undo: contextlib.ExitStack) -> Setup:
        config = self._config
        if resuming.has_epochs_left(start, config.schedule.epochs):
            config.folder.note_unfinished(config.handshake)
        return Setup(config.workers, self._validate, handshake=config.handshake | {"seed": start.seed})

    def launch(self, config: WorkerConfig, server: ServerProcess) -> Job:
        return _Workers(config.deadlines.retry)

    def fence_output(self) -> None:
        """No worker has a part in the last save, so it does not matter what becomes of the lease's holder."""
        self._config.folder.fence()

    def keep(self, model: ModelHandle, error: BaseException) -> tuple[str, ...]:
        """After an error, the file that workers last saved may be the better one, so that is left alone."""
        if isinstance(error, Exception):
            return export.keep(model)
        self.fence_output()
        try:
            model.publish(locate(self._config.folder.model))
        except StorageError as failure:
            return (f"{failure}\n", *export.keep(model))
        return (f"It is saved at {self._config.folder.model}",)

    def note_success(self) -> None:
        self._config.folder.note_finished(self._config.handshake)

    def tell_workers(self, server: ServerProcess, error: BaseException | None) -> None:
        with contextlib.suppress(UnreachableError, Refusal):
            client, began = server.client(PROBE_SECONDS), time.monotonic()
            client.end_sessions(*_outcome(error))
            while (waited := time.monotonic() - began) < FAREWELL_SECONDS:
                # A worker that is starting again has a moment to find that it is not needed.
                expected = error is None and waited < ABSENT_SECONDS
                sessions = {one and one.session for one in client.status().planned().values()}
                if sessions <= ({"left"} if expected else {"left", "expired", None}):
                    break
                time.sleep(POLL_SECONDS)


class _Workers(Job):
    """The job of a run whose workers come and go by themselves."""

    def __init__(self, patience: float) -> None:
        self._patience, self._began, self._done = patience, time.monotonic(), False

    def wait(self, seconds: float) -> bool:
        if not self._done:
            time.sleep(seconds)
        return self._done

    def observe(self, status: Status) -> None:
        workers, waited = status.planned(), time.monotonic() - self._began
        for name, one in workers.items():
            if one and (one.epoch >= (status.epochs or 0) or one.session in ("open", "done")):
                continue
            silence = one.silent_seconds if one and one.session else None
            if (waited if silence is None else silence) > self._patience:
                what = "has not come in" if silence is None else "has been gone for"
                raise ClusterError(
                    f"Worker {name} {what} {self._patience:g} s.\n"
                    "Start all nodes again, and the run goes on. To wait longer, raise SPARKTRAIN_RETRY_SECONDS."
                )
        # After its last push a worker still checks the merged weights, and may have them rolled back.
        self._done = all(one and one.state == "finished" and one.session != "open" for one in workers.values())


def validation(config: NodeConfig, data: Any, batch_size: int | None) -> Validate | None:
    if data is None:
        return None
    if not (isinstance(data, tuple | list) and 1 <= len(data) <= 3):
        raise SettingError(f"validation_data must be (x, y) or (x, y, sample_weight), not a {type(data).__name__}.")
    arrays = Arrays(data, config.model.several())
    signature = config.model.signature(arrays.samples)
    pieces = [piece for piece, _ in arrays.packed(signature, skip=config.skip)]
    if not len(rows := np.concatenate(pieces, dtype=pieces[0].dtype)):
        raise DataError(f"The validation data has no valid rows: all {arrays.count} were skipped.")
    return config.model.scorer(signature, batch_size or config.schedule.batch_size).validator(lambda: [rows])


def _outcome(error: BaseException | None) -> tuple[NodeOutcome, str | None]:
    if error is None:
        return "finished", None
    if not isinstance(error, Exception):
        return "interrupted", None
    return "diverged" if isinstance(error, DivergenceError) else "failed", message_of(error)
