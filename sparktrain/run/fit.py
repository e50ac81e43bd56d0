"""One call of fit, from the Keras model's side: where it starts from, and what it leaves in the model."""

from __future__ import annotations

import logging
import math
import secrets
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import keras

from sparktrain.errors import ClusterError, DataError, DivergenceError, SettingError, SparkTrainError
from sparktrain.model import tables, weights
from sparktrain.model.parcel import unwrapped
from sparktrain.run import export, resuming
from sparktrain.run.callbacks import has_schedule
from sparktrain.run.checkpoints import Checkpoints
from sparktrain.run.epochs import history_of
from sparktrain.run.notebook import round_lengths
from sparktrain.run.progress import Progress
from sparktrain.run.report import Report, report_from
from sparktrain.run.review import Review
from sparktrain.run.server import Server
from sparktrain.run.supervisor import Job, Supervisor
from sparktrain.run.tables import plan_for
from sparktrain.run.workload import workload_of
from sparktrain.settings import Deadlines, Listen, Schedule, Training
from sparktrain.state.monitor import Background
from sparktrain.state.plan import Plan
from sparktrain.state.snapshot import Snapshot
from sparktrain.storage import Location
from sparktrain.worker.orders import Orders
from sparktrain.worker.rate import most_boost

logger = logging.getLogger(__name__)


def starting_snapshot(
    model: keras.Model, training: Training, folder: Location | None, *, resume: bool
) -> tuple[Snapshot, Checkpoints | None]:
    """The newest checkpoint in `folder`, or else the model as it is."""
    layout, tensors = weights.starting_point(model)
    checkpoints = Checkpoints(folder, layout) if folder else None
    if checkpoints and resume and (found := checkpoints.resume()):
        if found.optimizer != type(training.optimizer).__name__:
            logger.warning("The checkpoint's optimizer was %s, so this one's state starts afresh.", found.optimizer)
        return replace(found, counters={}), checkpoints
    seed = secrets.randbits(32) if training.seed is None else training.seed
    return Snapshot(layout, tensors, seed=seed, tables=tables.read(model)), checkpoints


class Fit:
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
    ) -> None:
        self._model, self._training, self._schedule = model, training, schedule
        self._began = time.monotonic()
        self._progress = Progress(verbose=verbose)
        self._supervisor: Supervisor | None = None
        self.deadlines = Deadlines.from_environment()
        self.start, self._checkpoints = starting_snapshot(model, training, checkpoint_dir, resume=resume)
        _check_optimizer(model, training)
        self._tables = plan_for(model, training, self.start)
        if self.start.changes:  # Before the model is shipped: workers take its frozen weights from their copy.
            weights.restore(model, self.start.weights)
            tables.write(model, self.start.tables)

    @property
    def server(self) -> Server | None:
        return self._supervisor.server if self._supervisor else None

    @property
    def report(self) -> Report | None:
        if not (self._supervisor and self._supervisor.status):
            return None
        seconds, epochs = time.monotonic() - self._began, self._supervisor.epochs
        data = self._supervisor.witness.page_data(epochs.history, stopped=epochs.stopped)
        return report_from(data, restores=self._supervisor.restores, seconds=seconds)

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
        launch: Callable[[Orders], Job],
        output: Location | None,
        *,
        scaled: bool,
        review: Review | None = None,
        spark_ui: str | None = None,
        terms: dict[str, Any] | None = None,
        linger: Callable[[Server], None] = Server.stop,
    ) -> keras.callbacks.History:
        training, epochs = self._training, self._schedule.epochs
        start = resuming.dealt_to(self.start, workers, epochs)
        plan = Plan("", workers, training.optimizer, epochs, training.synchronous, training.max_staleness)
        plan = replace(plan, background=Background(spark_ui=spark_ui), tables=self._tables, terms=terms)
        plan = replace(plan, workload=workload_of(self._model, training, self._schedule.batch_size))
        if start.epoch >= epochs:
            review = None
            warnings.warn(
                f"The checkpoint already holds {start.epoch} epochs, so none of the {epochs} is left to train. "
                f"Raise epochs to go on, or {self.afresh} to start again.",
                stacklevel=3,  # The line that called SparkModel.fit.
            )

        if review:
            review.begin(history_of(start), start.epoch)
        self._supervisor = supervisor = Supervisor(
            plan, start, listen, self.deadlines, self._checkpoints, self._progress, review
        )

        def begin(server: Server) -> Job:
            if start.epoch >= epochs:
                return _Done()
            if not supervisor.restores:
                self._announce(server, start, workers, scaled=scaled)
            address, run, backend = server.address, server.plan.run, keras.backend.backend()
            return launch(Orders(address, run, start.seed, backend, training, self._schedule, self.deadlines))

        try:
            try:
                supervisor.run(begin, linger)
            finally:
                if not supervisor.epochs.stopped:  # Otherwise it holds those of the epoch that it was stopped at.
                    write = weights.write_merged if self.moved else weights.write
                    write(self._model, supervisor.latest.weights)
                    tables.write(self._model, supervisor.latest.tables)
            if start.epoch < epochs:
                self._require_trained(supervisor, workers)
                self._tell_choices(workers)
        except SparkTrainError as error:
            supervisor.witness.failed(error)
            if self.moved:
                error.args = (f"{error}\nThe last good weights are in the model. {self._where_kept()}",)
            raise
        try:
            if review:
                review.end()
            self._advance_schedule()
            if output:
                export.publish_or_keep(self._model, output)
                self._progress.say(f"Saved the model to {output}")
        except BaseException as error:
            supervisor.witness.failed(error)
            raise
        return self._history(supervisor.epochs.history)

    def _announce(self, server: Server, start: Snapshot, workers: int, *, scaled: bool) -> None:
        resumed = f", going on {resuming.position(start)}" if start.changes else ""
        self._progress.say(f"Training with {workers} worker{'s' * (workers > 1)} through {server.address.url}{resumed}")
        if scaled and workers > 1:
            self._progress.say(
                f"Workers raise the model's learning rate up to {most_boost(workers):.1f} times if a short trial "
                "allows, and return to it by the end (scale_learning_rate=False turns this off)"
            )

    def _tell_choices(self, workers: int) -> None:
        report = self.report
        if not report or workers == 1:
            return
        if self._training.frequency == "auto" and report.longest_round:
            self._progress.say(f"Workers pushed every {round_lengths(report.shortest_round, report.longest_round)}")
        if report.schedule_steps:
            whose = "all workers' steps together" if report.schedule_steps == "run" else "the steps of one worker"
            self._progress.say(f'The learning-rate schedule counted {whose} (schedule_steps="{report.schedule_steps}")')

    def _require_trained(self, supervisor: Supervisor, count: int) -> None:
        assert supervisor.status
        workers = supervisor.status["workers"]
        skipped = sum(one["rows_skipped"] for one in workers)
        if not any(one["rows"] for one in workers):
            cause = f"all {skipped} rows were invalid, and skipped" if skipped else "the data has no rows"
            raise DataError(f"Nothing was trained: {cause}.")
        finished = {one["worker"] for one in workers if one["state"] == "finished"}
        unfinished = [name for name in map(str, range(count)) if name not in finished]
        if unfinished and not supervisor.epochs.stopped:
            raise ClusterError(f"The job ended before worker {', '.join(unfinished[:5])} had pushed every epoch.")
        if supervisor.status["rollbacks"] and not self.moved:
            raise DivergenceError(
                "Nothing was trained: the merged weights gave a loss that is not finite, and were rolled back to "
                "the starting ones.\nLook for a loss that takes the log of zero or divides by it, or lower the rate."
            )
        if skipped:
            logger.warning("Skipped %d invalid row%s.", skipped, "s" * (skipped > 1))

    def _advance_schedule(self) -> None:
        """As in Keras, the next fit goes on along a learning-rate schedule. A resume finds its own place on it."""
        if has_schedule(self._model) and not self._checkpoints and (report := self.report):
            steps = [one.epochs * math.ceil(one.rows / self._schedule.batch_size) for one in report.workers]
            taken = sum(steps) if report.schedule_steps == "run" else round(sum(steps) / len(steps))
            unwrapped(self._model.optimizer)._iterations.assign_add(taken)

    def _where_kept(self) -> str:
        # A script that fails exits, and its model goes with it.
        resumes = f"The same call resumes from {self._checkpoints.folder}. " if self._checkpoints else ""
        return resumes + export.keep(self._model)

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
    optimizer = getattr(model, "optimizer", None)
    if getattr(unwrapped(optimizer), "use_ema", False):
        logger.warning("The trained weights will not be the optimizer's moving average: use_ema stays on the workers.")


class _Done:
    def wait(self, seconds: float) -> bool:
        return True

    def cancel(self) -> None:
        """There are no workers."""

    def starting(self) -> int:
        return 0
