"""The bounded queue through which every change of the weights passes, one at a time."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import gevent
from gevent.event import AsyncResult, Event
from gevent.lock import RLock
from gevent.queue import Queue

from sparktrain.protocol.messages import Refusal
from sparktrain.server.load import METER

PERMIT_WAIT_SECONDS, PERMIT_WAIT_STEPS = 20.0, 10
FLUSH_SECONDS = 30.0
PERMITS_BYTES = 100 << 20
FEWEST_PERMITS, MOST_PERMITS = 4, 64

Result = TypeVar("Result")


class Permits:
    """A permit is the right to hold one copy of the model: from before its tensors are read until its reply is sent.

    That is what bounds the server's memory. Permits are granted in order of arrival, unless `first`.
    """

    def __init__(self, model_bytes: int = 0, *, capacity: int | None = None) -> None:
        self.capacity = capacity or min(MOST_PERMITS, max(FEWEST_PERMITS, PERMITS_BYTES // max(model_bytes, 1)))
        self._free = self.capacity
        self._line: deque[Event] = deque()

    def crowded(self) -> bool:
        return bool(self._line)

    @contextlib.contextmanager
    def take(self, *, first: bool = False, meanwhile: Callable[[], object] = lambda: None) -> Iterator[None]:
        """`meanwhile` is called every few seconds of the wait, and must not raise."""
        with METER.transfer():
            if self._free:
                self._free -= 1
            else:
                self._wait_in_line(first, meanwhile)
            try:
                yield
            finally:
                if self._line:
                    self._line.popleft().set()
                else:
                    self._free += 1

    def _wait_in_line(self, first: bool, meanwhile: Callable[[], object]) -> None:
        turn = Event()
        self._line.insert(0 if first else len(self._line), turn)
        for _ in range(PERMIT_WAIT_STEPS):
            if turn.wait(PERMIT_WAIT_SECONDS / PERMIT_WAIT_STEPS):
                return
            meanwhile()
        if not turn.is_set():
            self._line.remove(turn)
            raise Refusal("busy", "the queue is full; try again")


class UpdateQueue:
    def __init__(self, after_each: Callable[[], None] = lambda: None) -> None:
        self._after_each = after_each
        self._lock = RLock()
        self._jobs = Queue()  # Never longer than the permits, plus the joins and failures of the moment.
        self._arriving: set[Event] = set()
        self._consumer = gevent.spawn(self._consume)

    @property
    def depth(self) -> int:
        """Pushes that have begun to arrive and are not yet applied, refused or dropped."""
        return len(self._arriving)

    @contextlib.contextmanager
    def arriving(self) -> Iterator[None]:
        """Wraps a push from its first byte until it is applied or refused. This is what a flush waits for."""
        settled = Event()
        self._arriving.add(settled)
        try:
            yield
        finally:
            self._arriving.remove(settled)
            settled.set()

    def submit(self, job: Callable[[], Result]) -> Result:
        """Run `job` in the consumer, after all earlier ones. Jobs do no I/O, so this wait always ends."""
        outcome = AsyncResult()
        self._jobs.put((job, outcome))
        result, error = outcome.get()
        if error is None:
            return result
        try:
            raise error
        finally:
            del error, outcome  # A cycle through the traceback would keep a whole refused push in memory.

    def flush(self, then: Callable[[], Result]) -> Result:
        """Wait out the pushes that are arriving now, and call `then` under the lock."""
        awaited = list(self._arriving)
        if len(gevent.wait(awaited, timeout=FLUSH_SECONDS)) < len(awaited):
            raise Refusal("busy", "pushes are still arriving; try again")
        with self._lock:
            return then()

    def _consume(self) -> None:
        while True:
            self._run(*self._jobs.get())
            self._after_each()
            gevent.sleep(0)

    def _run(self, job: Callable[[], Any], outcome: AsyncResult) -> None:
        with self._lock:
            try:
                outcome.set((job(), None))
            except Refusal as refusal:
                outcome.set((None, Refusal(*refusal.args)))  # A copy, free of the frames that hold the push.
            except Exception as error:
                outcome.set((None, error))
