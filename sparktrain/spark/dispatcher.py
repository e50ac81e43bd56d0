"""Keeps a task going for each worker that claims its rows.

Each task is a Spark job of its own, so nothing that happens to one restarts another. Spark places and retries it.
A worker that needs other shards ends its task, and gets a new one that reads them, on the same executor.
"""

from __future__ import annotations

import contextlib
import queue
import threading
import time

from sparktrain.protocol.client import Client, UnreachableError
from sparktrain.protocol.messages import Caller
from sparktrain.spark import failures
from sparktrain.spark.job import Handle, JobTag
from sparktrain.spark.shards import ShardStore
from sparktrain.spark.tasks import ShardTask
from sparktrain.state.shard_ledger import ABSENT_SECONDS

POLL_SECONDS = 0.1
RETRY_SECONDS = 1.0  # For a worker that has left a slot to another.
LEAVE_SECONDS = 3.0  # After the last push, for the others to end by themselves, which keeps their processes warm.


class Dispatcher:
    def __init__(self, store: ShardStore, task: ShardTask, client: Client, description: str) -> None:
        self._store, self._task, self._client, self._description = store, task, client, description
        self._over = threading.Event()
        self._ended: queue.Queue[str | Exception] = queue.Queue()
        self._started: list[tuple[threading.Thread, Handle]] = []

    def run(self, workers: int, slots: int) -> None:
        """Returns when the run is over, and raises the first error of any worker's job."""
        self._anchors = self._store.context.parallelize(range(workers), workers).cache()
        try:
            for index in range(min(workers, slots)):
                self._start(index)
            if workers > slots:  # These wait in Spark's queue for a slot, which also asks for more executors.
                self._await_joins(slots)
                for index in range(slots, workers):
                    self._start(index)
            self._await_end()
        finally:
            self._cancel()
            failures.harmless(self._anchors.unpersist)()

    def _start(self, index: int) -> None:
        handle = JobTag(self._store.context, f"{self._description}, worker {index}")
        thread = handle.thread(lambda: self._work(index, handle))
        thread.daemon = True
        self._started.append((thread, handle))
        thread.start()

    def _work(self, index: int, handle: Handle) -> None:
        outcome, store = "over", self._store
        try:
            handle.mark()
            while not self._over.is_set():
                held = self._client.place(Caller(worker=str(index), run=self._task.config.run))
                cells = store.for_worker(held, self._anchors)
                (outcome,) = store.context.runJob(cells, self._task.holding(held), [index])
                if outcome in ("over", "last"):
                    break
                self._over.wait(RETRY_SECONDS if outcome == "later" else 0)
        except Exception as error:
            self._ended.put(error)
        else:
            self._ended.put(outcome)

    def _await_joins(self, slots: int) -> None:
        """The first epoch is divided among the first workers, so no other may take their slots."""
        deadline = time.monotonic() + ABSENT_SECONDS
        while self._ended.empty() and time.monotonic() < deadline:
            with contextlib.suppress(UnreachableError):
                if sum(one.generation > 0 for one in self._client.status().workers) >= slots:
                    return
            time.sleep(POLL_SECONDS)

    def _await_end(self) -> None:
        deadline = None
        with contextlib.suppress(queue.Empty):
            for _ in self._started:
                outcome = self._ended.get(timeout=deadline and max(0.0, deadline - time.monotonic()))
                if isinstance(outcome, Exception):
                    raise outcome
                if outcome == "last":
                    deadline = time.monotonic() + LEAVE_SECONDS

    def _cancel(self) -> None:
        self._over.set()
        # More than once, since a thread may be between two jobs.
        while alive := [(thread, handle) for thread, handle in self._started if thread.is_alive()]:
            for _, handle in alive:
                failures.harmless(handle.cancel)()
            alive[0][0].join(POLL_SECONDS)
