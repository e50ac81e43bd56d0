"""One call of fit, from the Keras model's side: where it starts from, and what it leaves in the model."""

from __future__ import annotations

import contextlib
import logging
import math
import secrets
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from sparktrain.data.fingerprint import Fingerprint
from sparktrain.driver import export, resuming
from sparktrain.driver.callback_state import CallbackState
from sparktrain.driver.callbacks import has_schedule
from sparktrain.driver.checkpoints import Checkpoints
from sparktrain.driver.ending import Result, add_note
from sparktrain.driver.epoch_hooks import EpochHooks
from sparktrain.driver.epochs import history_of
from sparktrain.driver.server_process import ServerProcess
from sparktrain.driver.supervisor import Job, Supervisor
from sparktrain.driver.workload import workload_of
from sparktrain.embeddings import model as tables
from sparktrain.embeddings.driver import plan_for
from sparktrain.errors import ClusterError, DataError, DivergenceError, SettingError
from sparktrain.model import weights
from sparktrain.model.metric_state import Results
from sparktrain.model.serialized import unwrapped
from sparktrain.monitoring.monitor import Background
from sparktrain.monitoring.notebook import round_lengths
from sparktrain.monitoring.progress import Progress
from sparktrain.monitoring.report import Report, report_from
from sparktrain.settings import Deadlines, Listen, Schedule, Training
from sparktrain.state.plan import Plan
from sparktrain.state.snapshot import Snapshot
from sparktrain.storage import Location
from sparktrain.worker.config import WorkerConfig
from sparktrain.worker.rate import most_boost

logger = logging.getLogger(__name__)


def starting_snapshot(
    model: keras.Model, training: Training, folder: Location | None, undo: ExitStack, *, resume: bool
) -> tuple[Snapshot, Checkpoints | None]:
    """The newest checkpoint in `folder`, or else the model as it is. The folder is claimed until `undo` is closed."""
    layout, tensors = weights.starting_point(model)
    checkpoints = undo.enter_context(Checkpoints(folder, layout).claimed()) if folder else None
    if checkpoints and resume and (found := checkpoints.resume()):
        if found.optimizer != type(training.optimizer).__name__:
            logger.warning("The checkpoint's optimizer was %s, so this one's state starts afresh.", found.optimizer)
        return replace(found, counters={}), checkpoints
    seed = secrets.randbits(32) if training.seed is None else training.seed
    return Snapshot(layout, tensors, seed=seed, tables=tables.read(model)), checkpoints


class Fit(Result):
    """It has `checkpoint_dir` to itself until `run` ends, or until `close`."""

    afresh = "pass resume=False"  # How the caller can start again, for messages.

    def __init__(
        self,
        model: keras.Model,
        training: Training,
        schedule: Schedule,
        checkpoint_dir: Location | None,
        *,
        resume: bool,
        verbose: int | str,
        fingerprint: Callable[[], Fingerprint] | None = None,
    ) -> None:
        """`fingerprint` reads all rows, and is called only if a checkpoint has one to compare with."""
        self._model, self._training, self._schedule = model, training, schedule
        self._began = time.monotonic()
        self._progress = Progress(verbose=verbose)
        self._supervisor: Supervisor | None = None
        self._review: EpochHooks | None = None
        self._output: Location | None = None
        self._collected = self._concluded = False
        self.deadlines = Deadlines.from_environment()
        with ExitStack() as undo:
            self.start, self._checkpoints = starting_snapshot(model, training, checkpoint_dir, undo, resume=resume)
            _check_optimizer(model, training)
            self._tables = plan_for(model, training, self.start)
            if checkpoint_dir and fingerprint and self.start.fingerprint:
                resuming.require_same_rows(Fingerprint.parse(self.start.fingerprint), fingerprint(), checkpoint_dir)
            if self.start.changes:  # Before the model is shipped: workers take its frozen weights from their copy.
                weights.restore(model, self.start.weights)
                tables.write(model, self.start.tables)
            self.close = undo.pop_all().close

    @property
    def has_epochs_left(self) -> bool:
        """A run that a callback has stopped has none, unless this fit asks for more epochs than that one did."""
        return self._schedule.epochs > max(self.start.epoch, self.start.finished or 0)

    @property
    def server(self) -> ServerProcess | None:
        return self._supervisor.server if self._supervisor else None

    @property
    def report(self) -> Report | None:
        if not (self._supervisor and self._supervisor.status):
            return None
        data = self._supervisor.status_monitor.page_data(self._supervisor.epochs.history)
        return report_from(data, restores=self._supervisor.restores, seconds=time.monotonic() - self._began)

    @property
    def moved(self) -> bool:
        """Whether training has changed any weight or row."""
        if not self._supervisor:
            return False
        start, latest = self.start, self._supervisor.latest
        moved = any((latest.weights[w.key] != start.weights[w.key]).any() for w in start.layout.trainable)
        return moved or latest.table_version > start.table_version

    def run(
        self,
        workers: int,
        listen: Listen,
        launch: Callable[[WorkerConfig], Job],
        output: Location | None,
        *,
        scaled: bool,
        review: EpochHooks | None = None,
        spark_ui: str | None = None,
        handshake: dict[str, Any] | None = None,
    ) -> keras.callbacks.History:
        with contextlib.closing(self):
            training, epochs = self._training, self._schedule.epochs
            self._output, self._review = output, review
            if not self.has_epochs_left:
                epochs = min(epochs, self.start.epoch)
                self._skip_training()
            start = resuming.assigned_to(self.start, workers, epochs)
            plan = Plan("", workers, training.optimizer, epochs, training.synchronous, training.max_staleness)
            plan = replace(plan, background=Background(spark_ui=spark_ui), tables=self._tables, handshake=handshake)
            plan = replace(plan, workload=workload_of(self._model, training, self._schedule.batch_size))
            if self._review:
                self._review.begin(history_of(start), start.epoch, start.callbacks)
            self._supervisor = supervisor = Supervisor(
                plan,
                start,
                listen,
                self.deadlines,
                self._checkpoints,
                self._progress,
                self._review,
                Results(self._model),
            )
            if start.callbacks and not self._review:  # It has what validation and callbacks added.
                known = CallbackState.from_tensors(start.callbacks).history
                supervisor.epochs.history |= {epoch: dict(known[epoch]) for epoch in known if epoch <= start.epoch}

            def begin(server: ServerProcess) -> Job:
                if not self.has_epochs_left:
                    return _Done()
                if not supervisor.restores:
                    self._announce(server, start, workers, scaled=scaled)
                address, run, backend = server.address, server.plan.run, keras.backend.backend()
                return launch(WorkerConfig(address, run, start.seed, backend, training, self._schedule, self.deadlines))

            supervisor.run(begin, self)
            return self._history(supervisor.epochs.history)

    def conclude(self) -> None:
        assert self._supervisor
        self._collect()
        if self.has_epochs_left:
            self._require_trained(self._supervisor)
            self._tell_choices()
        if self._review:
            self._review.end()
        self._advance_schedule()
        self._concluded = True

    def for_checkpoint(self, snapshot: Snapshot) -> Snapshot:
        """Callbacks may have stopped the run, or put other weights back. The same call again must return those."""
        assert self._supervisor
        if not self._review:
            return snapshot if self.has_epochs_left else self.start
        if not (self._concluded or self._supervisor.epochs.stopped):
            return snapshot
        self._settle_model()
        returned, rows = weights.read(self._model, snapshot.layout.weights), tables.read(self._model)
        same_weights = all(np.array_equal(returned[key], snapshot.weights[key]) for key in returned)
        if not (same_weights and all(rows[key].vectors is snapshot.tables[key].vectors for key in rows)):
            snapshot = replace(snapshot, weights=returned, tables=rows, good={}, slots={})
        if self._supervisor.epochs.stopped:  # The server may have gone further, or have died before any copy.
            snapshot = replace(snapshot, epoch=self._review.done, progress={}, version=max(snapshot.version, 1))
        return replace(snapshot, finished=self._schedule.epochs)

    def save(self, error: BaseException | None) -> None:
        if self._settle_model() and self._output:
            self._publish(self._output)
            if error:
                add_note(error, f"Training did finish, and the model is at {self._output}")
        elif error and self.moved:  # A script that fails exits, and its model goes with it.
            add_note(error, f"The last good weights are in the model. {self._how_to_resume()}{self._keep(error)}")

    def _skip_training(self) -> None:
        """If the last fit broke off after its last push, its callbacks have yet to see the end."""
        start, epochs = self.start, self._schedule.epochs
        if start.finished or not start.callbacks or start.epoch > epochs:
            self._review = None
        if start.epoch < epochs:
            cause = f"A callback stopped the checkpoint's run after epoch {start.epoch}"
            remedy = f"Raise epochs above {start.finished}"
        else:
            cause, remedy = f"The checkpoint already holds {start.epoch} epochs", "Raise epochs"
        warnings.warn(
            f"{cause}, so none of the {epochs} is left to train. {remedy} to go on, or {self.afresh} to start again.",
            stacklevel=4,  # The line that called SparkModel.fit.
        )

    def _settle_model(self) -> bool:
        """Give the model the weights that the fit leaves in it. Returns whether they are fully trained."""
        assert self._supervisor
        self._collect()
        whole = self._concluded or (self._supervisor.trained and not self._rolled_back_to_start())
        if whole and self._review and not self._concluded:
            self._review.restore_best()
        return whole

    def _collect(self) -> None:
        """Put the run's weights in the model, once: callbacks may change them afterwards."""
        assert self._supervisor
        holds_them = self._supervisor.epochs.stopped or not (self.has_epochs_left or self._review)
        if not (self._collected or holds_them):
            latest = self._supervisor.latest
            write = weights.write_merged if self.moved or self.start.changes else weights.write
            write(self._model, latest.weights)
            tables.write(self._model, latest.tables)
        self._collected = True

    def _publish(self, output: Location) -> None:
        export.publish_or_keep(self._model, output, self._checkpoints.folder if self._checkpoints else None)
        self._progress.say(f"Saved the model to {output}")

    def _keep(self, error: BaseException) -> str:
        """Save a model that is not fully trained, and return a sentence that says where."""
        return export.keep(self._model)

    def _how_to_resume(self) -> str:
        if self._checkpoints and self._checkpoints.can_resume:
            return f"The same call resumes from {self._checkpoints.folder}. "
        return ""

    def _announce(self, server: ServerProcess, start: Snapshot, workers: int, *, scaled: bool) -> None:
        resumed = f", going on {resuming.position(start)}" if start.changes else ""
        self._progress.say(f"Training with {workers} worker{'s' * (workers > 1)} through {server.address.url}{resumed}")
        if scaled and workers > 1:
            self._progress.say(
                f"Workers raise the model's learning rate up to {most_boost(workers):.1f} times if a short trial "
                "allows, and return to it by the end (scale_learning_rate=False turns this off)"
            )

    def _tell_choices(self) -> None:
        report = self.report
        if not report or len(report.workers) == 1:
            return
        if self._training.frequency == "auto" and report.longest_round:
            self._progress.say(f"Workers pushed every {round_lengths(report.shortest_round, report.longest_round)}")
        if report.schedule_steps:
            whose = "all workers' steps together" if report.schedule_steps == "run" else "the steps of one worker"
            self._progress.say(f'The learning-rate schedule counted {whose} (schedule_steps="{report.schedule_steps}")')

    def _require_trained(self, supervisor: Supervisor) -> None:
        assert supervisor.status
        workers, count = supervisor.status.workers, supervisor.status.workers_planned
        skipped = sum(one.rows_skipped for one in workers)
        if not any(one.rows for one in workers):
            cause = f"all {skipped} rows were invalid, and skipped" if skipped else "the data has no rows"
            raise DataError(f"Nothing was trained: {cause}.")
        finished = {one.worker for one in workers if one.state == "finished"}
        unfinished = [name for name in map(str, range(count)) if name not in finished]
        if unfinished and not supervisor.epochs.stopped:
            raise ClusterError(f"The job ended before worker {', '.join(unfinished[:5])} had pushed every epoch.")
        if self._rolled_back_to_start():
            raise DivergenceError(
                "Nothing was trained: the merged weights gave a loss that is not finite, and were rolled back to "
                "the starting ones.\nLook for a loss that takes the log of zero or divides by it, or lower the rate."
            )
        if skipped:
            logger.warning("Skipped %d invalid row%s.", skipped, "s" * (skipped > 1))

    def _rolled_back_to_start(self) -> bool:
        status = self._supervisor.status if self._supervisor else None
        return bool(status and status.rollbacks) and not self.moved

    def _advance_schedule(self) -> None:
        """As in Keras, the next fit goes on along a learning-rate schedule. A resume finds its own place on it."""
        if has_schedule(self._model) and not self._checkpoints and (report := self.report):
            steps = [one.epochs * math.ceil(one.rows / self._schedule.batch_size) for one in report.workers]
            taken = sum(steps) if report.schedule_steps == "run" else round(sum(steps) / len(steps))
            unwrapped(self._model.optimizer)._iterations.assign_add(taken)

    def _history(self, epochs: dict[int, dict[str, float]]) -> keras.callbacks.History:
        history = keras.callbacks.History()
        history.set_model(self._model)
        history.set_params({"epochs": self._schedule.epochs, "verbose": 0, "steps": None})
        history.on_train_begin()
        names = list(dict.fromkeys(name for metrics in epochs.values() for name in metrics))
        for epoch, metrics in sorted(epochs.items()):
            history.on_epoch_end(epoch - 1, {name: metrics.get(name, math.nan) for name in names})
        self._model.history = history
        return history


def _check_optimizer(model: keras.Model, training: Training) -> None:
    if training.gradients and (found := weights.constrained(model)):
        name = type(training.optimizer).__name__
        raise SettingError(f"The server cannot apply the constraint of {found[0].path}, so {name} will not do for it.")


class _Done:
    def wait(self, seconds: float) -> bool:
        return True

    def cancel(self) -> None:
        """There are no workers."""

    def starting(self) -> int:
        return 0
