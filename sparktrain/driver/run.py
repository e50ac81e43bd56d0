"""One run, from top to bottom: resume, start, watch, flush, save. Its launcher supplies the workers."""

from __future__ import annotations

import contextlib
import functools
import math
import secrets
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from sparktrain import certificates
from sparktrain.data.fingerprint import Fingerprint
from sparktrain.driver import followers, memory, resuming
from sparktrain.driver.checkpointing import checkpointer, snapshots
from sparktrain.driver.checkpointing.checkpointer import Checkpointer
from sparktrain.driver.checkpoints import Checkpoints
from sparktrain.driver.finishing import export
from sparktrain.driver.finishing.ending import Steps, add_note, ending_of, is_pruning
from sparktrain.driver.finishing.result import Result, carry_on
from sparktrain.driver.finishing.signals import Signals, runs
from sparktrain.driver.following import tracking
from sparktrain.driver.following.choices import Choices
from sparktrain.driver.following.epoch_hooks import EpochHooks
from sparktrain.driver.following.epochs import Epochs, history_of
from sparktrain.driver.job import Job
from sparktrain.driver.launcher import Launcher, Setup
from sparktrain.driver.recovery import Recovery
from sparktrain.driver.server_process import ServerLostError, ServerProcess
from sparktrain.driver.watchdog import Watchdog
from sparktrain.errors import ServerError, SparkTrainError
from sparktrain.framework.callbacks import Callbacks
from sparktrain.framework.handle import ModelHandle
from sparktrain.monitoring.monitor import Background
from sparktrain.monitoring.progress import Progress
from sparktrain.monitoring.report import Report, report_from
from sparktrain.monitoring.status_monitor import StatusMonitor
from sparktrain.protocol.client import Client, UnreachableError
from sparktrain.protocol.messages import Refusal
from sparktrain.protocol.status import Status
from sparktrain.settings import Listen, Schedule, Training
from sparktrain.storage import Location, hadoop, vanishing
from sparktrain.worker.config import WorkerConfig

POLL_SECONDS = 0.2
BARRIER_POLL_SECONDS = 0.05  # Workers may be waiting for the driver to notice that an epoch has closed.
WORKER_POLL_SECONDS = 0.003  # At least, for each worker, since the status takes the server that much longer.
PROBE_SECONDS = 5.0
LEAVE_SECONDS = 3.0  # For workers to find that a callback has stopped the run. One in mid-round would train it out.
RELEASE_SECONDS = 30.0  # A killed server holds its port until the kernel has freed its memory.


def poll_seconds(status: Status | None, *, at_barrier: bool) -> float:
    workers = len(status.workers) if status else 0
    return max(BARRIER_POLL_SECONDS if at_barrier else POLL_SECONDS, workers * WORKER_POLL_SECONDS)


class Run:
    """With no `schedule`, it serves until it is interrupted, and saves a model only if no checkpoint holds it."""

    def __init__(
        self,
        model: ModelHandle,
        launcher: Launcher,
        training: Training,
        schedule: Schedule | None,
        listen: Listen,
        *,
        callbacks: Callbacks | None = None,
        output: Location | None = None,
        verbose: int | str,
    ) -> None:
        self._model, self._launcher, self._training, self._schedule = model, launcher, training, schedule
        self._listen = replace(listen, token=listen.token or secrets.token_urlsafe(32))
        if listen.lacks_certificate:
            self._listen = replace(self._listen, tls=certificates.make(listen.hosts, str(self._listen.token)))
        self.certificate = own.certificate if (own := self._listen.credentials) else None
        self._callbacks, self._output = callbacks or model.check_callbacks((), training), output
        self._deadlines, self._progress, self._began = launcher.deadlines(), Progress(verbose=verbose), time.monotonic()
        self._monitor = StatusMonitor(Background(), self._progress, str(self._listen.token))
        self._signals, self._tracker = Signals(), tracking.Tracker()
        self._job: Job | None = None
        self._followers: Job | None = None  # The further servers, which outlive a restore.
        self._choices: Choices | None = None
        self._flushed = False
        self._checkpoints: Checkpoints | None = None
        self.server: ServerProcess | None = None

    def fit(
        self, checkpoint_dir: Location | None, *, resume: bool = True, about: Mapping[str, Any] | None = None
    ) -> Any:
        """However it ends, it takes every step below, and then raises the first error that came up.

        `about` has more of the caller's settings, for MLflow.
        """
        with ExitStack() as last, ExitStack() as undo:
            if self._schedule:
                logging = tracking.autologged(self._model, self._callbacks.items, is_saved=bool(self._output))
                self._tracker = undo.enter_context(logging)
                undo.enter_context(self._model.with_averages())
            with self._progress.during("Finding where the run starts"):
                self._resume(checkpoint_dir, resume, undo)
            last.enter_context(hadoop.shutdown_delayed())
            with self._progress.during("Counting task slots and reading rows"):
                setup = self._launcher.prepare(self.start, undo)
            self._prepare(setup)
            if self._schedule:
                self._tracker.begin(tracking.params_of(self._training, self._schedule) | dict(about or {}))
            memory.give_back(self.start.layout)
            last.enter_context(runs.deferred())
            with self._signals, Steps() as steps:
                with steps.step():
                    try:
                        self._train()
                        self._conclude()
                    finally:
                        self._signals.defer()
                with steps.step():
                    self._cancel_job()
                with steps.step():
                    self._salvage(steps.error)
                with steps.step():
                    self._write_checkpoint()
                with steps.step():
                    self._save(steps.error)
                with steps.step():
                    self._tell_ending(steps.error)
                with steps.step():
                    self._stop_server()
                with steps.step():
                    self._stop_followers(steps.error)
            return self._result.history()

    @property
    def status(self) -> Status | None:
        """The latest that a server has given."""
        return self._monitor.status

    @property
    def is_checkpointed(self) -> bool:
        """Whether the run's folder holds all that a server has taken."""
        return not self.status or self.status.changes <= self._checkpointer.written

    @property
    def report(self) -> Report | None:
        if not self.status:
            return None
        data = self._monitor.page_data(self._epochs.history)
        return report_from(data, restores=self._recovery.restores, seconds=time.monotonic() - self._began)

    # Resume

    def _resume(self, folder: Location | None, resume: bool, undo: ExitStack) -> None:
        """Start from the newest checkpoint, or else from the model as it is. The folder is this run's until it ends."""
        start = snapshots.of_model(self._model, self._training.seed)
        if self._schedule:
            start = replace(start, initial_epoch=self._schedule.initial_epoch)
            start = resuming.with_origin(self._model, start, self._training, self._schedule)
        machines = 1 if all(map(certificates.is_loopback, self._listen.hosts)) else self._training.num_servers
        self._room = memory.Room(start.layout, self._training.optimizer, machines)
        self._room.require()
        self._disk_vanishes = vanishing.disk_vanishes()  # The JVM may not be there to ask at the end.
        if folder:
            self._checkpoints = undo.enter_context(Checkpoints(folder, start.layout, start.weights).claimed())
            if resume and (found := self._checkpoints.resume()):
                if self._schedule:
                    found = resuming.resumed(found, start, self._launcher.how_to_start_afresh)
                    resuming.require_not_rejected(found, self._schedule, self._launcher.how_to_start_afresh)
                start = resuming.continued(found, self._training)
        self.start = start
        if self._schedule:
            self._schedule = resuming.counted_from(start, self._schedule)
            self._progress.initial_epoch = start.initial_epoch
        if folder and start.fingerprint and (rows := self._launcher.fingerprint(Fingerprint.parse(start.fingerprint))):
            resuming.require_same_rows(start.fingerprint, rows, folder)
        if start.changes and self._schedule:  # Workers take the frozen weights from their copy of the model.
            assert start.origin
            snapshots.restore(self._model, start)
            self._model.write_optimizers({}, start.origin.first_steps)  # The run's steps count on from there.
        self._plan = resuming.plan_of(self._model, self._training, self._schedule, start)

    def _prepare(self, setup: Setup) -> None:
        start, epochs, callbacks, hooks = self.start, self._plan.epochs, self._callbacks, None
        self._has_work = resuming.has_epochs_left(start, epochs)
        if self._schedule and epochs is not None:
            self._schedule.require_steps_for(setup.workers)
            if (callbacks.items or setup.validate) and (self._has_work or resuming.has_hooks_left(start, epochs)):
                hooks = EpochHooks(
                    self._model,
                    callbacks,
                    setup.validate,
                    self._schedule,
                    lockstep=callbacks.may_steer,
                    needs_slots=setup.needs_slots,
                )
            if not self._has_work:
                resuming.warn_of_no_epochs(start, epochs, self._launcher.how_to_start_afresh)
                epochs = min(epochs, start.epoch)
            start = resuming.assigned_to(start, setup.workers)
        self._room.require(setup.workers, has_hooks=bool(hooks))
        if hooks:
            hooks.begin(history_of(start), start.epoch, start.callbacks)
        needs_room = start.tables and not setup.handshake  # Further nodes do not come to a run that has finished.
        self._plan = replace(
            self._plan,
            workers=setup.workers,
            epochs=epochs,
            handshake=setup.handshake,
            servers=self._training.num_servers if self._has_work or needs_room else 1,
            follower_seconds=self._deadlines.retry / 2,  # Before the workers give up.
        )
        self._recovery = Recovery(self._checkpoints, start)
        self._checkpointer = Checkpointer(self._checkpoints, start, hooks.saved_state if hooks else dict)
        results = self._model.metric_results() if self._schedule else None
        self._epochs = Epochs(start, epochs, self._progress, hooks, results, self._tracker, self._update_optimizers)
        if self._schedule and self._has_work:
            several = len(self._model.optimizer_steps()) > 1
            scales = self._training.scales_rate(set_by_callback=callbacks.sets_rate, several_optimizers=several)
            self._choices = Choices(setup, self._training, self._schedule, self._progress, self._tracker, scales=scales)
        folder = str(self._checkpoints.folder) if self._checkpoints else None
        self._proxy_path, self._starts_early = setup.proxy_path, setup.starts_early
        self._about: dict[str, Any] = {"spark_ui": setup.spark_ui, "checkpoint_dir": folder}

    # Start

    def _train(self) -> None:
        """Returns with the server flushed, or else with the run stopped by a callback."""
        while True:
            try:
                server = self._start_server()
                if server.plan.servers > 1 or not self._starts_early:
                    self._await_server(server)
                if self._has_work:
                    self._launch(server)
                self._await_server(server)
                self._watch(server, self._job)
                self._job = None
                return self._flush(server, self._deadlines.retry)
            except (ServerLostError, SparkTrainError) as error:
                self._cancel_job()
                if self._recovery.may_roll_back(error) and self.status:
                    self._checkpointer.settle()
                    if self._recovery.after_divergence(self.status):
                        self._rewind()
                        continue
                if not self.server or (self.server.alive() and not isinstance(error, ServerLostError)):
                    raise
                cause = self.server.last_words()
            self._stop_server()
            if self._epochs.stopped:  # The model holds the weights that the callback stopped at.
                return
            self._checkpointer.settle()
            self._recovery.after_death(cause, self._checkpointer.newest)
            self._rewind()

    def _start_server(self) -> ServerProcess:
        recovery = self._recovery
        plan = replace(
            self._plan,
            run=secrets.token_hex(8),  # New with each start, so workers of a dead server cannot disturb the next.
            barrier_plan=self._epochs.barrier_plan(),
            background=replace(self._monitor.background(recovery.restores), **self._about),
            back_off=recovery.back_off,
        )
        patience = RELEASE_SECONDS if recovery.restores else 0
        self.server = server = ServerProcess.once_port_is_free(
            lambda: ServerProcess(self._listen, plan, recovery.start, wait=False), patience
        )
        self._listen = replace(self._listen, ports=range(server.address.port, server.address.port + 1))
        return server

    def _await_server(self, server: ServerProcess) -> None:
        try:
            server.wait_until_up()
            if len(server.address.followers) < server.plan.servers - 1:
                self._followers = self._followers or self._launcher.launch_servers(self._config(server))
                followers.load_slices(server, self._recovery.start, self._followers, self._deadlines.retry)
        except BaseException as error:  # It has not died in mid-run, so there is nothing to restore, or to flush.
            if isinstance(error, ServerError) or (server.plan.servers > 1 and server.alive()):
                self._stop_server()
            raise

    def _config(self, server: ServerProcess) -> WorkerConfig:
        backend, schedule, run = self._model.backend, self._schedule or Schedule(), server.plan.run
        return WorkerConfig(server.address, run, self.start.seed, backend, self._training, schedule, self._deadlines)

    def _launch(self, server: ServerProcess) -> None:
        first = not self._recovery.restores
        if first and self._choices:
            start = replace(self._recovery.start, initial_epoch=self.start.initial_epoch)
            resumed = f", going on {resuming.position(start)}" if start.changes else ""
            self._choices.tell_start(f"{server.address.url}{resumed}")
        self._job = self._launcher.launch(self._config(server), server)
        if first:
            link = server.dashboard_url
            if self._proxy_path and not self.certificate:  # The proxy speaks plain HTTP to the driver.
                link = f"{self._proxy_path}/{server.address.port}/?{link.partition('?')[2]}"
            self._progress.link("Dashboard", link)
            if self.certificate:
                self._progress.say(
                    f"Its certificate's SHA-256: {certificates.fingerprint(certificates.der(self.certificate))}"
                )

    def _rewind(self) -> None:
        self._stop_server()
        self._checkpointer.rewind(self._recovery.start)
        self._epochs.rewind(self._recovery.start)

    # Watch

    def _watch(self, server: ServerProcess, job: Job | None) -> None:
        """Until the job is done or a callback stops the run. With no job, it only catches up with the closed epochs."""
        epochs, watchdog = self._epochs, Watchdog(self._deadlines, job or Job())
        client = server.client(min(PROBE_SECONDS, self._deadlines.retry))
        patient = server.client(min(checkpointer.PATIENCE_SECONDS, self._deadlines.retry))
        done = False
        while not (done or epochs.stopped):
            at_barrier = bool(epochs.hooks and self.status and self.status.count("waiting"))
            done = job is None or job.wait(poll_seconds(self.status, at_barrier=at_barrier))
            self._signals.raise_if_swallowed()
            if not server.alive():
                raise ServerLostError
            if self._followers:
                self._followers.wait(0)  # It raises if they cannot be replaced.
            try:
                status = self._monitor.look(client)
                watchdog.note_answer()
                if status.failure:
                    raise status.error()
                if self._choices:
                    self._choices.tell_workers(status)
                    self._choices.warn_of_load(status)
                if job:
                    job.observe(status)
                with watchdog.timing_hooks(
                    epochs.has_hooks_due(status.epoch), client, lambda: epochs.hooks.validated if epochs.hooks else 0.0
                ):
                    caught_up = epochs.catch_up(patient, status.epoch)
            except UnreachableError:
                if watchdog.server_is_lost():
                    raise ServerLostError from None
                done = False
                continue
            self._checkpointer.consider(server, status)
            self._progress.update(status)
            if watchdog.job_outlasts_its_work(status, caught_up):
                return self._cancel_job()
        if job and epochs.stopped:
            with contextlib.suppress(SparkTrainError):
                job.wait(LEAVE_SECONDS)
            with contextlib.suppress(SparkTrainError, Refusal):  # It waits for optimizers' states that are arriving.
                patient.flush(final=False)
            job.cancel()

    def _update_optimizers(self, client: Client, epochs: int) -> None:
        """Callbacks may read the optimizer's step and its schedule's rate, or save its state with the model."""
        assert self.status and self._schedule and self.start.origin  # noqa: PT018
        steps = epochs * math.ceil(sum(one.rows or 0 for one in self.status.workers) / self._schedule.batch_size)
        state, workers = client.local_state() if self._callbacks.saves_model else {}, self.status.workers_planned
        carry_on(self._model, self.start.origin, state, steps, workers, per_worker=self._per_worker)

    @property
    def _per_worker(self) -> bool:
        return bool(self._plan.workload and self._plan.workload.schedule_steps == "worker")

    def _cancel_job(self) -> None:
        job, self._job = self._job, None
        self._progress.close()
        if job:
            job.cancel()

    # Flush

    def _flush(self, server: ServerProcess, patience: float, error: BaseException | None = None) -> None:
        """Stop admitting pushes, drain the queue, and take the weights that result."""
        probe, client = server.client(min(PROBE_SECONDS, patience)), server.client(max(patience, 60.0))
        deadline = time.monotonic() + patience
        self._progress.close()
        self._checkpointer.make_room()
        while not self._flushed:
            try:
                probe.health()  # Quick to fail, where a flush may rightly take long.
                client.flush(final=True, failure=self._monitor.shown(error))
                status = self._monitor.look(client)
                if not (error and status.may_be_spoiled):  # Otherwise the last copy is the better one.
                    self._checkpointer.take_final(client)
                if not self._epochs.hooks:  # Callbacks do not run for a fit that is failing.
                    self._epochs.catch_up(client, status.epoch)
                self._flushed = True
            except UnreachableError:
                if not server.alive() or time.monotonic() > deadline:
                    raise ServerLostError from None

    def _salvage(self, error: BaseException | None) -> None:
        if self.server and not self._flushed:
            with contextlib.suppress(ServerLostError, SparkTrainError, Refusal):  # Then the last copy must do.
                self._flush(self.server, PROBE_SECONDS, error)
            self.server.is_lost = not self._flushed

    # Save

    @functools.cached_property
    def _result(self) -> Result:
        """Not before training is over."""
        assert self._schedule
        latest = self._checkpointer.newest
        return Result(
            self._model, self._schedule, self.start, latest, self.status, self._epochs, per_worker=self._per_worker
        )

    def _conclude(self) -> None:
        self._result.conclude()
        if self._choices and (report := self.report):
            self._choices.tell_end(report)
        self._result.end_training()

    def _write_checkpoint(self) -> None:
        if self._checkpoints:
            self._checkpointer.settle()
            snapshot = self._checkpointer.newest
            self._checkpointer.write(
                self._result.for_checkpoint(snapshot) if self._schedule else snapshot, self.server, last=self._has_work
            )

    def _save(self, error: BaseException | None) -> None:
        if not self._schedule:
            return self._keep_served(error)
        folder = self._checkpoints.folder if self._checkpoints else None
        beside_output = self._output.parent if self._output and self._disk_vanishes else None
        if self._result.settle_model() and self._output:
            memory.give_back(self.start.layout)
            self._launcher.fence_output()
            export.publish_or_keep(self._model, self._output, filter(None, [folder, beside_output]))
            self._progress.say(f"Saved the model to {self._output}")
            if error:
                add_note(error, f"Training did finish, and the model is at {self._output}")
        elif error and self._result.moved and not is_pruning(error):  # A script that fails exits, with its model.
            can_resume = self._checkpoints and self._checkpoints.can_resume and not self._result.rejected
            resumes = f"The same call resumes from {folder}. " if can_resume else ""
            lasting = filter(None, [beside_output, folder] if self._disk_vanishes else [])
            kept = export.keep_in(self._model, lasting, "unfinished") or self._launcher.keep(self._model, error)
            add_note(error, f"The last good weights are in the model. {resumes}", *kept)
        if error is None:
            self._launcher.note_success()

    def _keep_served(self, error: BaseException | None) -> None:
        if error and (newest := self._checkpointer.newest).changes > self._checkpointer.written:
            snapshots.write(self._model, newest)
            add_note(error, *export.keep(self._model))

    def _tell_ending(self, error: BaseException | None) -> None:
        server = self.server if self.server and self.server.alive() else None
        self._monitor.end(ending_of(error, self._epochs), server.local if server else None)
        if server:
            self._launcher.tell_workers(server, error)

    def _stop_followers(self, error: BaseException | None) -> None:
        """Those that have heard the ending leave with the driver's server."""
        if self._followers:
            with contextlib.suppress(SparkTrainError):
                self._followers.wait(0 if error or self._plan.handshake else LEAVE_SECONDS)
            self._followers.cancel()

    def _stop_server(self) -> None:
        server, self.server = self.server, None
        if server:
            server.stop()
