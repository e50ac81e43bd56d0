"""A deadline on progress, for calls that have none of their own.

A call into the JVM or a hung network mount cannot be timed out from outside. So the work runs on
its own thread, and the caller stops waiting once it makes no progress.
"""

import contextlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from sparktrain import threads
from sparktrain.storage.faults import StoreFault

STALL_SECONDS = 60.0
CLEAN_UP_SECONDS = 5.0
SLOWEST_BYTES_PER_SECOND = 2**20

T = TypeVar("T")


class Watch:
    """The link between a piece of work and the caller who waits for it."""

    def __init__(self) -> None:
        self.patience = STALL_SECONDS
        self.unblock: Callable[[], None] = lambda: None  # Work that can break out of a blocked call sets this.
        self._abandoned = threading.Event()
        self._due = time.monotonic() + self.patience

    def tick(self, *, unseen_bytes: int = 0) -> None:
        """Report progress, or raise `StoreFault` if the caller has given up. The work may then only clean up.

        `unseen_bytes` buys time for a next step that moves data without reporting, such as an fsync.
        """
        if self._abandoned.is_set():
            raise StoreFault("it was given up", "Try again.")
        self._due = time.monotonic() + self.patience + unseen_bytes / SLOWEST_BYTES_PER_SECOND

    def run(self, work: Callable[[], T]) -> T:
        """Return or raise what `work` does, or raise `StoreFault` if it makes no progress in time."""
        outcome: Future[T] = Future()
        try:
            threads.start(work, outcome, "sparktrain-storage")
            while not outcome.done() and (left := self._due - time.monotonic()) > 0:
                wait([outcome], timeout=min(left, 0.2))
        except BaseException:
            # Ctrl-C. The process may be about to end, so let the work remove its temporary file.
            self._abandoned.set()
            if not wait([outcome], timeout=CLEAN_UP_SECONDS).done:
                self._abandon()
            raise
        if not outcome.done():
            self._abandon()
            remedy = "Check that the file system is responding, and any host and port in the URI."
            raise StoreFault(f"no progress for {self.patience:g} seconds", remedy)
        return outcome.result()

    def _abandon(self) -> None:
        self._abandoned.set()
        # Unblocking can block too, if it is the JVM that hangs.
        threading.Thread(target=self._try_unblock, name="sparktrain-storage", daemon=True).start()

    def _try_unblock(self) -> None:
        with contextlib.suppress(Exception):
            self.unblock()
