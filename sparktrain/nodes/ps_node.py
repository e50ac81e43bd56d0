"""The ps: an ordinary fit, whose workers somebody else starts."""

from __future__ import annotations

import contextlib
import time
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from sparktrain import settings, tokens
from sparktrain.data.arrays import Arrays
from sparktrain.data.feeding import Feeder
from sparktrain.driver import export
from sparktrain.driver.callbacks import Callbacks
from sparktrain.driver.epoch_hooks import EpochHooks, Validate, validator
from sparktrain.driver.fit import Fit
from sparktrain.driver.server_process import ServerProcess
from sparktrain.errors import CheckpointError, ClusterError, DataError, DivergenceError, SettingError, StorageError
from sparktrain.model import batches, inputs, lambdas, specs
from sparktrain.monitoring.status_monitor import message_of
from sparktrain.nodes.calls import PROBE_SECONDS, NodeClient
from sparktrain.nodes.config import NodeConfig
from sparktrain.protocol.client import UnreachableError
from sparktrain.protocol.messages import Refusal
from sparktrain.state.membership import SESSION_SECONDS
from sparktrain.storage import Location, locate
from sparktrain.worker.config import WorkerConfig

POLL_SECONDS = 0.2
FAREWELL_SECONDS = 30.0  # For workers that are there to hear how the run has ended.


def serve(config: NodeConfig, validation_data: Any, callbacks: Any, bind_host: Any) -> keras.callbacks.History:
    model, folder, training, epochs = config.model, config.folder, config.training, config.schedule.epochs
    watching, validate = Callbacks.checked(callbacks, model, training), _validation(config, validation_data)
    batches.check_callbacks(model, watching.items)
    folder.require_same_run(config.handshake)
    locate(folder.model).check_writable()
    lambdas.warn_if_unloadable(model)
    token = tokens.from_environment() or tokens.kept_private(folder.token)
    listen = settings.listen(host=config.host, bind_host=bind_host, port=config.port, token=token)
    with contextlib.closing(_Ps(config)) as fit:
        if fit.has_epochs_left:
            folder.note_unfinished(config.handshake)
        review = None
        if watching.items or validate:
            review = EpochHooks(model, watching, validate, epochs, lockstep=watching.may_steer)
        scaled = training.scales_rate(set_by_callback=watching.sets_rate)
        handshake = config.handshake | {"seed": fit.start.seed}

        def launch(_: WorkerConfig) -> _Workers:
            assert fit.server
            return _Workers(NodeClient(fit.server.local, PROBE_SECONDS, fit.server.alive), fit.deadlines.retry)

        return fit.run(
            config.workers, listen, launch, locate(folder.model), scaled=scaled, review=review, handshake=handshake
        )


class _Ps(Fit):
    """Its server stays up until the model is saved, to tell the workers so."""

    afresh = "give another save_dir"

    def __init__(self, config: NodeConfig) -> None:
        self._config, folder = config, locate(config.folder.checkpoints)
        try:
            super().__init__(
                config.model, config.training, config.schedule, folder, resume=True, verbose=config.verbose
            )
        except CheckpointError as error:
            raise CheckpointError(f"{str(error).splitlines()[0]}\nGive this run a save_dir of its own.") from None
        # Nothing moves while a worker is awaited, and that wait has a deadline of its own.
        self.deadlines = replace(self.deadlines, idle=max(self.deadlines.idle, 2 * self.deadlines.retry))

    def save(self, error: BaseException | None) -> None:
        super().save(error)
        if error is None:
            self._config.folder.note_finished(self._config.handshake)

    def farewell(self, server: ServerProcess, error: BaseException | None) -> None:
        with contextlib.suppress(UnreachableError, Refusal):
            client, began = NodeClient(server.local, PROBE_SECONDS, server.alive), time.monotonic()
            client.end(*_outcome(error))
            while (waited := time.monotonic() - began) < FAREWELL_SECONDS:
                # A worker that is starting again has a moment to find that it is not needed.
                expected = error is None and waited < SESSION_SECONDS
                if not any(seat["occupied"] or (expected and not seat["left"]) for seat in client.seats()):
                    break
                time.sleep(POLL_SECONDS)

    def _publish(self, output: Location) -> None:
        """After the flush. No worker has a part in this, so it does not matter what becomes of the lease's holder."""
        self._config.folder.fence()
        super()._publish(output)

    def _keep(self, error: BaseException) -> str:
        """After an error, the file that workers last saved may be the better one, so that is left alone."""
        if isinstance(error, Exception):
            return super()._keep(error)
        self._config.folder.fence()
        try:
            export.publish(self._model, locate(self._config.folder.model))
        except StorageError as failure:
            return f"{failure}\n{super()._keep(error)}"
        return f"It is saved at {self._config.folder.model}"


class _Workers:
    """The job of a run whose workers come and go by themselves."""

    def __init__(self, client: NodeClient, patience: float) -> None:
        self._client, self._patience, self._began = client, patience, time.monotonic()

    def wait(self, seconds: float) -> bool:
        time.sleep(seconds)
        try:
            seats = self._client.seats()
        except UnreachableError:  # The supervisor watches for a dead server.
            return False
        waited = time.monotonic() - self._began
        for seat in seats:
            silence = seat["silent_seconds"]
            if not (seat["finished"] or seat["occupied"]) and (waited if silence is None else silence) > self._patience:
                what = "has not come in" if silence is None else "has been gone for"
                raise ClusterError(
                    f"Worker {seat['worker']} {what} {self._patience:g} s.\n"
                    "Start all nodes again, and the run goes on. To wait longer, raise SPARKTRAIN_RETRY_SECONDS."
                )
        # After its last push a worker still checks the merged weights, and may have them rolled back.
        return all(seat["finished"] and (seat["done"] or not seat["occupied"]) for seat in seats)

    def cancel(self) -> None:
        """They stop when they find the run closed."""

    def starting(self) -> int:
        return 0


def _validation(config: NodeConfig, data: Any) -> Validate | None:
    if data is None:
        return None
    if not (isinstance(data, tuple | list) and 1 <= len(data) <= 3):
        raise SettingError(f"validation_data must be (x, y) or (x, y, sample_weight), not a {type(data).__name__}.")
    arrays = Arrays(data, specs.several(config.model))
    signature = inputs.signature_of(config.model, arrays.samples)
    pieces = [piece for piece, _ in arrays.packed(signature, skip=config.skip)]
    if not len(rows := np.concatenate(pieces, dtype=pieces[0].dtype)):
        raise DataError(f"The validation data has no valid rows: all {arrays.count} were skipped.")
    return validator(config.model, Feeder(signature), config.schedule.batch_size, rows)


def _outcome(error: BaseException | None) -> tuple[str, str | None]:
    if error is None:
        return "finished", None
    if not isinstance(error, Exception):
        return "interrupted", None
    return "diverged" if isinstance(error, DivergenceError) else "failed", message_of(error)
