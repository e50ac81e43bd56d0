"""Ctrl-C and SIGTERM during a run: either one ends the training, and neither cuts short the saving that follows."""

from __future__ import annotations

import logging
import signal
import threading
from types import FrameType
from typing import Any

from sparktrain.driver.finishing import sigterm

logger = logging.getLogger(__name__)


class Signals:
    """The handlers that were there before still run: at once for Ctrl-C in training, otherwise when the block ends.

    After a SIGTERM the block ends in SystemExit. Python lets only the main thread handle signals. On any other, it
    only watches for the SIGTERM that `sigterm` has deferred.
    """

    def __init__(self) -> None:
        self._before: dict[int, Any] = {}
        self._deferred: dict[int, FrameType | None] = {}
        self._deferring = self._interrupted = False
        self._raised: KeyboardInterrupt | None = None

    def __enter__(self) -> Signals:
        if threading.current_thread() is threading.main_thread():
            for number, handler in ((signal.SIGINT, self._on_interrupt), (signal.SIGTERM, self._on_terminate)):
                before = signal.getsignal(number)
                if before not in (None, signal.SIG_IGN):  # None is a handler that Python could not put back.
                    self._before[number] = before
                    signal.signal(number, handler)
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        for number, before in self._before.items():
            signal.signal(number, before)
        if self._deferred and isinstance(error, Exception):
            # The signal takes its place, and it may be all that says where the model is.
            logger.error("%s: %s", type(error).__name__, error)
        if signal.SIGTERM in self._deferred:
            if callable(before := self._before[signal.SIGTERM]):
                before(signal.SIGTERM, self._deferred[signal.SIGTERM])
            raise SystemExit(128 + signal.SIGTERM) from None
        if signal.SIGINT in self._deferred:
            self._pass_on_interrupt(self._deferred[signal.SIGINT])

    def raise_if_swallowed(self) -> None:
        """A handler raises wherever the main thread happens to be, and Python drops what is raised in a finalizer."""
        if self._raised:
            raise self._raised
        if sigterm.runs.has_come():
            raise sigterm.Terminated

    def defer(self) -> None:
        """From here on, only a second Ctrl-C raises."""
        self._deferring = True

    def _on_terminate(self, number: int, frame: FrameType | None) -> None:
        self._deferred[number] = frame
        sigterm.runs.tell_threads()
        if not self._deferring:
            self._raised = sigterm.Terminated()
            raise self._raised

    def _on_interrupt(self, number: int, frame: FrameType | None) -> None:
        again, self._interrupted = self._interrupted, True
        if not self._deferring:
            try:
                self._pass_on_interrupt(frame)
            except KeyboardInterrupt as interrupt:
                self._raised = interrupt
                raise
        elif again:
            raise KeyboardInterrupt
        else:
            self._deferred[number] = frame
            logger.warning("The run is being saved. Interrupt it again to skip the step that is under way.")

    def _pass_on_interrupt(self, frame: FrameType | None) -> None:
        before = self._before[signal.SIGINT]
        (before if callable(before) else signal.default_int_handler)(signal.SIGINT, frame)
