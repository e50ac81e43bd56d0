"""Keeps a task going for each worker.

Each task is a Spark job of its own, so nothing that happens to one restarts another. Spark places and retries it.
A worker that needs other shards ends its task, and gets a new one that reads them, on the same executor.
A worker whose job fails starts anew on another executor, unless the triage finds that it would fail on any.
"""

import contextlib
import logging
import math
import queue
import threading
import time
from collections.abc import Callable
from functools import partial

from sparktrain.protocol.client import Client, UnreachableError
from sparktrain.protocol.messages import Caller
from sparktrain.spark import failures
from sparktrain.spark.fitting.job import Handle
from sparktrain.spark.fitting.store import Store
from sparktrain.spark.fitting.supervisor import Supervisor
from sparktrain.spark.fitting.tasks import WorkerTask
from sparktrain.spark.fitting.triage import Triage
from sparktrain.state.ledger import ABSENT_SECONDS

logger = logging.getLogger(__name__)

POLL_SECONDS, STATUS_SECONDS = 0.1, 0.5
LEAVE_SECONDS = 3.0  # After the last push, for the others to end by themselves, which keeps their processes warm.
# Workers with no slot wait in Spark's queue, which also asks for more executors. But a worker that fetches shards
# comes back behind them all. So only a few wait, and two more for each that has lately got a slot.
FEWEST_QUEUED, MOST_QUEUED, LATELY_SECONDS = 2, 12, 60.0
# Faults that are further apart are taken for unrelated. An executor that cannot be excluded is left alone for as long.
FAULT_SECONDS = 600.0


class Dispatcher:
    def __init__(
        self,
        store: Store,
        task: WorkerTask,
        client: Client,
        handle_for: Callable[[int], Handle],
        supervisor: Supervisor,
    ) -> None:
        self._store, self._task, self._client, self._handle_for = store, task, client, handle_for
        self._supervisor, self._triage = supervisor, Triage(supervisor.executors, FAULT_SECONDS)
        self._no_starts_until = -math.inf
        self._over = threading.Event()
        self._ended: queue.Queue[tuple[int, str | Exception]] = queue.Queue()
        self._started: dict[int, tuple[threading.Thread, Handle]] = {}
        self._joined: dict[int, float] = {}  # When each was first seen to have.

    def run(self, workers: int, slots: int) -> None:
        """Returns when the run is over, and raises the first error that is not one executor's alone."""
        self._slots, self._began = slots, time.monotonic()
        with self._store.serving(workers):
            try:
                for index in range(slots):
                    self._start(index, has_rows=True)
                self._follow(list(range(slots, workers)))
                for index, (_, handle) in self._started.items():
                    self._warn_of_failures(index, handle)
            finally:
                self._cancel()

    def _follow(self, unstarted: list[int]) -> None:
        deadline, ending = math.inf, False
        while self._started or (unstarted and not ending):
            self._supervisor.cancellation.check()
            if (now := time.monotonic()) >= deadline:
                if self._is_over():
                    return
                deadline = now + LEAVE_SECONDS
            try:
                index, outcome = self._ended.get(timeout=min(STATUS_SECONDS, deadline - now))
            except queue.Empty:
                for _ in range(min(len(unstarted), self._room_in_queue()) if unstarted and not ending else 0):
                    self._start(unstarted.pop(0))
                continue
            _, handle = self._started.pop(index)
            if isinstance(outcome, Exception):
                if not self._start_elsewhere(index, handle, outcome):
                    unstarted.append(index)
                continue
            self._warn_of_failures(index, handle)
            if outcome == "later":
                unstarted.insert(0, index)
            ending |= outcome != "later"
            if outcome == "last":
                deadline = time.monotonic() + LEAVE_SECONDS

    def _start_elsewhere(self, index: int, handle: Handle, error: Exception) -> bool:
        """Returns False if the worker must wait, since its task would go to the same place again."""
        if not (fault := handle.fault(error)):
            raise error
        is_excluded = self._triage.judge(fault, others_work=bool(self._started))
        self._store.move(index)
        if is_excluded:
            self._start(index)
        else:
            self._no_starts_until = time.monotonic() + FAULT_SECONDS
        return is_excluded

    def _warn_of_failures(self, index: int, handle: Handle) -> None:
        """A short run can end before Spark has used up the tries of a task on a sick executor."""
        if (fault := handle.fault()) and fault.executor in self._supervisor.executors.usable():
            logger.warning("Worker %d has failed on %s. %s", index, fault.place, fault.error)

    def _is_over(self) -> bool:
        """It is not if a worker has had the final weights rolled back, and trains their rows again."""
        with contextlib.suppress(UnreachableError):
            status = self._client.status()
            return status.closed or status.epoch >= (status.epochs or 0)
        return True

    def _room_in_queue(self) -> int:
        if (now := time.monotonic()) < self._no_starts_until and self._started:
            return 0
        with contextlib.suppress(UnreachableError):
            for one in self._client.status().planned().values():
                if one and one.generation:
                    self._joined.setdefault(int(one.worker), now)
        queued = [index for index in self._started if index not in self._joined]
        # The first epoch is divided among the first workers, so no other may take their slots.
        if min(queued, default=self._slots) < self._slots and now - self._began < ABSENT_SECONDS:
            return 0
        lately = sum(index >= self._slots and now - at < LATELY_SECONDS for index, at in self._joined.items())
        return min(FEWEST_QUEUED + 2 * lately, MOST_QUEUED) - len(queued)

    def _start(self, index: int, *, has_rows: bool = False) -> None:
        handle = self._handle_for(index)
        thread = handle.thread(lambda: self._work(index, handle, has_rows))
        thread.daemon = True
        self._started[index] = thread, handle
        thread.start()

    def _work(self, index: int, handle: Handle, has_rows: bool) -> None:
        outcome, state = "over", None
        try:
            handle.mark()
            while not self._over.is_set():
                placed = self._client.place(Caller(worker=str(index), run=self._task.config.run))
                if placed.wait:
                    self._over.wait(STATUS_SECONDS)
                    continue
                task = partial(self._task.train, index, placed.shards, state, not has_rows)
                outcome, state = self._store.run(index, placed.shards, task)
                if outcome != "fetch":
                    break
                has_rows = True
        except Exception as error:
            self._ended.put((index, error))
        else:
            self._ended.put((index, outcome))

    def _cancel(self) -> None:
        self._over.set()
        # More than once, since a thread may be between two jobs.
        while alive := [(thread, handle) for thread, handle in self._started.values() if thread.is_alive()]:
            for _, handle in alive:
                failures.harmless(handle.cancel)()
            alive[0][0].join(POLL_SECONDS)
