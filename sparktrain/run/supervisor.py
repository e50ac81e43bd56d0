"""The life cycle of a run: start a server and workers, watch them, restore after a crash, flush, stop."""

from __future__ import annotations

import contextlib
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol

from sparktrain.client import Client, UnreachableError
from sparktrain.errors import ClusterError, DivergenceError, ServerError, SparkTrainError
from sparktrain.run import keeper, symptoms
from sparktrain.run.checkpoints import Checkpoints
from sparktrain.run.epochs import Epochs
from sparktrain.run.progress import Progress
from sparktrain.run.recovery import Recovery
from sparktrain.run.server import Server
from sparktrain.run.witness import Witness
from sparktrain.settings import Deadlines, Listen
from sparktrain.state.plan import Plan
from sparktrain.state.snapshot import Snapshot
from sparktrain.wire.messages import Refusal

if TYPE_CHECKING:
    from sparktrain.run.review import Review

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


class _RolledBackError(Exception):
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
        review: Review | None = None,
    ) -> None:
        self._plan, self._deadlines, self._recovery = plan, deadlines, Recovery(checkpoints, start)
        token = listen.token or secrets.token_urlsafe(32)
        self._listen = replace(listen, token=token)
        self._checkpoints, self._progress = checkpoints, progress
        self._keeper = keeper.Keeper(checkpoints, start)
        self._final: Snapshot | None = None
        self.server: Server | None = None
        folder = str(checkpoints.folder) if checkpoints else None
        self.witness = Witness(replace(plan.background, checkpoint_dir=folder), progress, token)
        self.epochs = Epochs(start, plan.epochs, progress, review)

    @property
    def restores(self) -> int:
        return self._recovery.restores

    @property
    def _start(self) -> Snapshot:
        return self._recovery.start

    @property
    def latest(self) -> Snapshot:
        return self._final or self._keeper.latest

    @property
    def status(self) -> dict[str, Any] | None:
        return self.witness.status

    def run(self, launch: Callable[[Server], Job], linger: Callable[[Server], None] = Server.stop) -> None:
        """`linger` gets the server once that is flushed. It is then the caller's to stop."""
        self._linger = linger
        try:
            self._run_with_restores(launch)
        except BaseException as error:
            self.witness.failed(error)
            raise

    def _run_with_restores(self, launch: Callable[[Server], Job]) -> None:
        while True:
            try:
                return self._run_once(launch)
            except _RolledBackError:
                pass
            except _ServerLostError as lost:
                if self.epochs.stopped:  # The model holds the weights that the callback stopped at.
                    return
                self._keeper.settle()
                try:
                    self._recovery.after_death(str(lost))
                except ServerError as error:
                    raise error from None
            self._final = None
            self._keeper.rewind(self._start)
            self.epochs.rewind(self._start)

    def _run_once(self, launch: Callable[[Server], Job]) -> None:
        server, job = self._start_server(), None
        end: Callable[[Server], None] = Server.stop
        try:
            self.server = server
            self._listen = replace(self._listen, ports=range(server.address.port, server.address.port + 1))
            job = launch(server)
            if not self.restores and self._start.epoch < (self._plan.epochs or float("inf")):
                self._progress.link("Dashboard", server.dashboard_url)
            self._watch(server, job)
            if self.epochs.stopped:
                _see_off(job)
            self._finish(server, self._deadlines.retry)
            end = self._linger
        except BaseException as error:
            if job:
                job.cancel()
            if self._rolls_back(error):
                raise _RolledBackError from None
            if isinstance(error, SparkTrainError) and not server.alive():
                raise _ServerLostError(server.last_words()) from None
            if not isinstance(error, _ServerLostError):
                with contextlib.suppress(_ServerLostError, SparkTrainError, Refusal):
                    self._finish(server, PROBE_SECONDS, error)
                    end = self._linger
            raise
        finally:
            self.server = None
            self._progress.close()
            end(server)

    def _start_server(self) -> Server:
        # Each start has its own id, so workers of a server that died cannot disturb its successor.
        plan = replace(self._plan, run=secrets.token_hex(8), reviewing=self.epochs.reviewing())
        plan = replace(plan, background=self.witness.background(self.restores), back_off=self._recovery.back_off)
        # A killed process holds its port until the kernel has freed its memory.
        deadline = time.monotonic() + (RELEASE_SECONDS if self.restores else 0)
        while True:
            try:
                return Server(self._listen, plan, self._start)
            except ServerError:
                if time.monotonic() >= deadline:
                    raise
            time.sleep(POLL_SECONDS)

    def _watch(self, server: Server, job: Job) -> None:
        client = Client(server.local, min(PROBE_SECONDS, self._deadlines.retry))
        patient = Client(server.local, min(keeper.PATIENCE_SECONDS, self._deadlines.retry))
        answered = changed = moved = asked = time.monotonic()
        position, done = None, False
        while not (done or self.epochs.stopped):
            done = job.wait(
                REVIEW_POLL_SECONDS if self.epochs.reviewed and symptoms.is_waiting(self.status) else POLL_SECONDS
            )
            if not server.alive():
                raise _ServerLostError(server.last_words())
            try:
                status = self.witness.look(client)
                answered = time.monotonic()
                if not status["failure"] and self._catch_up(patient, status["epoch"], job):
                    position = None  # However long the callbacks took, the run was not idle.
            except UnreachableError:
                if time.monotonic() - answered > self._deadlines.retry:
                    raise _ServerLostError(server.last_words()) from None
                done = False
                continue
            answered = time.monotonic()
            if status["failure"]:
                raise symptoms.failure(status)
            self._keeper.consider(server.local, status)
            self._progress.update(status)

            before, position = position, (status["version"], [one.get("steps") for one in status["workers"]])
            if position != before:
                changed = moved = asked = answered
            elif answered - asked > self._deadlines.idle / 10:
                # Seldom: PySpark's handler for Ctrl-C fails if it interrupts a call to the JVM.
                asked = answered
                moved = answered if symptoms.preparing(status, job.starting()) else moved
            if answered - changed > self._deadlines.retry and symptoms.all_finished(status, self._plan):
                job.cancel()  # A task hangs after its last push. The work is done all the same.
                return
            if answered - moved > self._deadlines.idle:
                raise ClusterError(symptoms.idle_message(status, self._plan.workers, self._deadlines.idle))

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

    def _finish(self, server: Server, patience: float, error: BaseException | None = None) -> None:
        """Stop admitting, drain the queue, and take the weights that result."""
        client, deadline = Client(server.local, min(PROBE_SECONDS, patience)), time.monotonic() + patience
        layout, snapshot = self._start.layout, None
        if layout.tables:
            self._keeper.settle()  # Two copies at once could take more memory than the driver has.
        while True:
            try:
                client.health()  # Quick to fail, where a flush may rightly take long.
                patient = Client(server.local, max(patience, 60.0))
                patient.flush(final=True, failure=self.witness.shown(error))
                status = self.witness.look(patient)
                if not (error and symptoms.rows_suspect(status)):  # Otherwise the keeper's copy is the better one.
                    snapshot = keeper.fetch(patient) if self._checkpoints else None
                    self._final = keeper.model_in(snapshot) if snapshot else keeper.fetch_model(patient, layout)
                if not self.epochs.reviewed:  # Callbacks do not run for a fit that is failing.
                    self.epochs.catch_up(patient, status["epoch"])
                break
            except UnreachableError:
                if not server.alive() or time.monotonic() > deadline:
                    raise _ServerLostError(server.last_words()) from None
        if snapshot:
            self._keeper.settle()
            self._keeper.write(snapshot, server.local)
        self.witness.last_look(client, linger=not isinstance(error, KeyboardInterrupt))

    def _rolls_back(self, error: BaseException) -> bool:
        if not (isinstance(error, DivergenceError) and self._start.layout.trains_tables and self.status):
            return False
        self._keeper.settle()
        return self._recovery.after_divergence(self.status)


def _see_off(job: Job) -> None:
    """Workers that are waiting learn at once that the run is closed. Those in mid-round would train it out."""
    with contextlib.suppress(SparkTrainError):
        job.wait(LEAVE_SECONDS)
    job.cancel()
