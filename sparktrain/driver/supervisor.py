"""The life cycle of a run: start a server and workers, watch them, restore after a crash, flush, save, stop."""

from __future__ import annotations

import contextlib
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol

from sparktrain.driver import checkpointer
from sparktrain.driver.checkpoints import Checkpoints
from sparktrain.driver.ending import Result, Steps
from sparktrain.driver.epochs import Epochs
from sparktrain.driver.recovery import Recovery
from sparktrain.driver.server_process import ServerProcess
from sparktrain.driver.signals import Signals
from sparktrain.errors import ClusterError, DivergenceError, ServerError, SparkTrainError
from sparktrain.monitoring.progress import Progress
from sparktrain.monitoring.status_monitor import StatusMonitor, message_of
from sparktrain.protocol.client import Client, UnreachableError
from sparktrain.protocol.endings import Ending
from sparktrain.protocol.messages import Refusal
from sparktrain.protocol.status import Status
from sparktrain.settings import Deadlines, Listen
from sparktrain.state.plan import Plan
from sparktrain.state.snapshot import Snapshot

if TYPE_CHECKING:
    from sparktrain.driver.epoch_hooks import EpochHooks
    from sparktrain.model.metric_state import Results

POLL_SECONDS = 0.2
REVIEW_POLL_SECONDS = 0.05  # Workers may be waiting for the driver to notice that an epoch has closed.
PROBE_SECONDS = 5.0
LEAVE_SECONDS = 3.0
RELEASE_SECONDS = 30.0


class Job(Protocol):
    """The workers of one server."""

    def wait(self, seconds: float) -> bool:
        """Whether they are all done. Raises SparkTrainError if they have failed."""

    def cancel(self) -> None: ...

    def starting(self) -> int:
        """How many tasks are under way. Those that are not workers yet do work that the server cannot see."""


class _ServerLostError(Exception):
    pass


class Supervisor:
    """However `run` ends, the server is gone, and `latest` has the newest good weights and rows to be had."""

    def __init__(
        self,
        plan: Plan,
        start: Snapshot,
        listen: Listen,
        deadlines: Deadlines,
        checkpoints: Checkpoints | None,
        progress: Progress,
        review: EpochHooks | None = None,
        results: Results | None = None,
    ) -> None:
        self._plan, self._deadlines, self._recovery = plan, deadlines, Recovery(checkpoints, start)
        token = listen.token or secrets.token_urlsafe(32)
        self._listen = replace(listen, token=token)
        self._checkpoints, self._progress, self._review = checkpoints, progress, review
        self._checkpointer = checkpointer.Checkpointer(checkpoints, start, review.saved_state if review else dict)
        self._job: Job | None = None
        self._flushed = False
        self._final: Snapshot | None = None  # After the flush. It has the optimizers' state until that is written.
        self.server: ServerProcess | None = None
        folder = str(checkpoints.folder) if checkpoints else None
        self.status_monitor = StatusMonitor(replace(plan.background, checkpoint_dir=folder), progress, token)
        self.epochs = Epochs(start, plan.epochs, progress, review, results)

    @property
    def restores(self) -> int:
        return self._recovery.restores

    @property
    def _start(self) -> Snapshot:
        return self._recovery.start

    @property
    def latest(self) -> Snapshot:
        return checkpointer.model_in(self._final) if self._final else self._checkpointer.latest

    @property
    def status(self) -> Status | None:
        return self.status_monitor.status

    @property
    def trained(self) -> bool:
        """Whether nothing is left to train: a callback has said so, or `latest` holds every epoch."""
        if self.epochs.stopped:
            return True
        if not (self.status and self._plan.epochs) or self.status.failure_code:
            return False
        return self.status.epoch >= self._plan.epochs and self.latest.changes == self.status.changes

    def run(self, launch: Callable[[ServerProcess], Job], result: Result | None = None) -> None:
        """Train, and then end in the one way that there is. Raises the first error that came up."""
        result, steps = result or Result(), Steps()
        with Signals() as signals:
            with steps.step():
                try:
                    self._train(launch)
                    result.conclude()
                finally:
                    signals.defer()
            with steps.step():
                self._cancel_job()
            with steps.step():
                self._salvage(steps.error)
            with steps.step():
                self._write_checkpoint(result)
            with steps.step():
                result.save(steps.error)
            with steps.step():
                self._tell_ending(result, steps.error)
            with steps.step():
                self._stop_server()
            steps.raise_first()

    def _train(self, launch: Callable[[ServerProcess], Job]) -> None:
        """Returns with the server flushed, or else with the run stopped by a callback."""
        while True:
            try:
                return self._train_on_one_server(launch)
            except (_ServerLostError, SparkTrainError) as error:
                self._cancel_job()
                if not self._rolls_back(error):
                    if not self.server or (self.server.alive() and not isinstance(error, _ServerLostError)):
                        raise
                    cause = self.server.last_words()
                    self._stop_server()
                    if self.epochs.stopped:  # The model holds the weights that the callback stopped at.
                        return
                    self._checkpointer.settle()
                    self._restore(cause)
            self._stop_server()
            self._final = None
            self._checkpointer.rewind(self._start, stored=self._recovery.stored)
            self.epochs.rewind(self._start)

    def _restore(self, cause: str) -> None:
        try:
            self._recovery.after_death(cause, self._final or self._checkpointer.latest)
        except ServerError as error:
            raise error from None

    def _train_on_one_server(self, launch: Callable[[ServerProcess], Job]) -> None:
        self.server = server = self._start_server()
        self._listen = replace(self._listen, ports=range(server.address.port, server.address.port + 1))
        self._job = job = launch(server)
        if not self.restores and self._start.epoch < (self._plan.epochs or float("inf")):
            self._progress.link("Dashboard", server.dashboard_url)
        self._watch(server, job)
        if self.epochs.stopped:
            _see_off(job)
        self._job = None
        self._flush(server, self._deadlines.retry)

    def _cancel_job(self) -> None:
        job, self._job = self._job, None
        self._progress.close()
        if job:
            job.cancel()

    def _salvage(self, error: BaseException | None) -> None:
        if self.server and not self._flushed:
            with contextlib.suppress(_ServerLostError, SparkTrainError, Refusal):  # Then the keeper's copy must do.
                self._flush(self.server, PROBE_SECONDS, error)

    def _write_checkpoint(self, result: Result) -> None:
        if self._checkpoints:
            self._checkpointer.settle()
            snapshot, self._final = self._final, self._final and checkpointer.model_in(self._final)
            self._checkpointer.write(result.for_checkpoint(snapshot or self._checkpointer.latest), self.server)

    def _tell_ending(self, result: Result, error: BaseException | None) -> None:
        if error is not None:
            ending = Ending("failed", message_of(error)) if isinstance(error, Exception) else Ending("interrupted")
        elif self._review and self.epochs.stopped:
            callback = self._review.stopped_by or "A callback"
            ending = Ending("stopped", f"{callback} stopped the run after epoch {self._review.done}.")
        else:
            ending = Ending("finished")
        server = self.server if self.server and self.server.alive() else None
        self.status_monitor.end(ending, server.local if server else None)
        if server:
            result.farewell(server, error)

    def _stop_server(self) -> None:
        server, self.server = self.server, None
        if server:
            server.stop()

    def _start_server(self) -> ServerProcess:
        # Each start has its own id, so workers of a server that died cannot disturb its successor.
        plan = replace(self._plan, run=secrets.token_hex(8), barrier_plan=self.epochs.barrier_plan())
        plan = replace(plan, background=self.status_monitor.background(self.restores), back_off=self._recovery.back_off)
        # A killed process holds its port until the kernel has freed its memory.
        deadline = time.monotonic() + (RELEASE_SECONDS if self.restores else 0)
        while True:
            try:
                return ServerProcess(self._listen, plan, self._start)
            except ServerError:
                if time.monotonic() >= deadline:
                    raise
            time.sleep(POLL_SECONDS)

    def _watch(self, server: ServerProcess, job: Job) -> None:
        client = server.client(min(PROBE_SECONDS, self._deadlines.retry))
        patient = server.client(min(checkpointer.PATIENCE_SECONDS, self._deadlines.retry))
        answered = changed = moved = asked = time.monotonic()
        position, done = None, False
        while not (done or self.epochs.stopped):
            done = job.wait(
                REVIEW_POLL_SECONDS
                if self.epochs.reviewed and self.status and self.status.count("waiting")
                else POLL_SECONDS
            )
            if not server.alive():
                raise _ServerLostError
            try:
                status = self.status_monitor.look(client)
                answered = time.monotonic()
                if not status.failure and self._catch_up(patient, status.epoch, job):
                    position = None  # However long the callbacks took, the run was not idle.
            except UnreachableError:
                if time.monotonic() - answered > self._deadlines.retry:
                    raise _ServerLostError from None
                done = False
                continue
            answered = time.monotonic()
            if status.failure:
                raise status.error()
            self._checkpointer.consider(server, status)
            self._progress.update(status)

            before, position = position, (status.version, [one.steps for one in status.workers])
            if position != before:
                changed = moved = asked = answered
            elif answered - asked > self._deadlines.idle / 10:
                # Seldom: PySpark's handler for Ctrl-C fails if it interrupts a call to the JVM.
                asked = answered
                moved = answered if is_preparing(status, job.starting()) else moved
            if (
                answered - changed > self._deadlines.retry
                and self._plan.epochs
                and status.count("finished") >= self._plan.workers
            ):
                job.cancel()  # A task hangs after its last push. The work is done all the same.
                return
            if answered - moved > self._deadlines.idle:
                raise ClusterError(idle_message(status, self._plan.workers, self._deadlines.idle))

    def _catch_up(self, client: Client, closed: int, job: Job) -> bool:
        if not self.epochs.has_review_due(closed):
            return self.epochs.catch_up(client, closed)
        # A callback that starts a Spark job waits for a slot, which a worker holds while it waits for the callback.
        late = threading.Event()

        def give_up() -> None:
            late.set()
            job.cancel()

        timer = threading.Timer(self._deadlines.idle, give_up)
        timer.daemon = True
        timer.start()
        try:
            found = self.epochs.catch_up(client, closed)
        finally:
            timer.cancel()
        if late.is_set():
            raise ClusterError(
                f"Validation and callbacks took over {self._deadlines.idle:g} s. A Spark job in a callback gets no "
                "slot while the workers run.\nIf this much is normal, raise SPARKTRAIN_IDLE_SECONDS."
            )
        return found

    def _flush(self, server: ServerProcess, patience: float, error: BaseException | None = None) -> None:
        """Stop admitting, drain the queue, and take the weights that result."""
        client, deadline = server.client(min(PROBE_SECONDS, patience)), time.monotonic() + patience
        layout = self._start.layout
        self._progress.close()
        if layout.tables:
            self._checkpointer.settle()  # Two copies at once could take more memory than the driver has.
        while not self._flushed:
            try:
                client.health()  # Quick to fail, where a flush may rightly take long.
                patient = server.client(max(patience, 60.0))
                patient.flush(final=True, failure=self.status_monitor.shown(error))
                status = self.status_monitor.look(patient)
                if not (error and status.may_be_spoiled):  # Otherwise the keeper's copy is the better one.
                    self._final = (
                        checkpointer.fetch(patient) if self._checkpoints else checkpointer.fetch_model(patient, layout)
                    )
                if not self.epochs.reviewed:  # Callbacks do not run for a fit that is failing.
                    self.epochs.catch_up(patient, status.epoch)
                self._flushed = True
            except UnreachableError:
                if not server.alive() or time.monotonic() > deadline:
                    raise _ServerLostError from None

    def _rolls_back(self, error: BaseException) -> bool:
        if not (isinstance(error, DivergenceError) and self._start.layout.trains_tables and self.status):
            return False
        self._checkpointer.settle()
        return self._recovery.after_divergence(self.status)


def _see_off(job: Job) -> None:
    """Workers that are waiting learn at once that the run is closed. Those in mid-round would train it out."""
    with contextlib.suppress(SparkTrainError):
        job.wait(LEAVE_SECONDS)
    job.cancel()


def is_preparing(status: Status, tasks: int) -> bool:
    """Whether rows are on their way to workers. The task of a worker that has gone silent is no sign of that."""
    return not status.count("running", "waiting") and tasks > status.count("silent")


def idle_message(status: Status, workers: int, seconds: float) -> str:
    stuck = [f"{one.worker} on {one.host}" for one in status.workers if one.state in ("running", "silent")]
    joined = sum(one.state != "not_joined" for one in status.workers)
    if stuck:
        cause = f"no step was trained by worker {', '.join(stuck[:5])}. Look at its executor's log"
    else:
        cause = f"{joined} of {workers} workers have started. Check that the cluster has room for the rest"
    return f"Nothing has moved for {seconds:g} s: {cause}.\nIf this much is normal, raise SPARKTRAIN_IDLE_SECONDS."
