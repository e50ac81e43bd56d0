"""Ctrl-C and SIGTERM during a run: either one ends the training, and neither cuts short the saving that follows."""

import contextlib
import faulthandler
import logging
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from sparktrain.errors import SparkTrainError

logger = logging.getLogger(__name__)


class Terminated(KeyboardInterrupt):
    """SIGTERM. As a KeyboardInterrupt it passes `except Exception`, and Py4J drops a call that it breaks into."""


class Signals:
    """The handlers that were there before still run: at once for Ctrl-C in training, otherwise when the block ends.

    After a SIGTERM the block ends in SystemExit. Python lets only the main thread handle signals. On any other, it
    only watches for the SIGTERM that `runs` has deferred.
    """

    def __init__(self) -> None:
        self._before: dict[int, Any] = {}
        self._deferred: dict[int, FrameType | None] = {}
        self._deferring = self._interrupted = False
        self._raised: KeyboardInterrupt | None = None

    def __enter__(self) -> "Signals":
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
        if runs.has_come():
            raise Terminated

    def defer(self) -> None:
        """From here on, only a second Ctrl-C raises."""
        self._deferring = True

    def _on_terminate(self, number: int, frame: FrameType | None) -> None:
        self._deferred[number] = frame
        runs.tell_threads()
        if not self._deferring:
            self._raised = Terminated()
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


class _Runs:
    """The runs of this process. It catches SIGTERM for those on other threads, as under `CrossValidator`.

    Python lets only the main thread set a handler. But any thread may have `faulthandler` catch a signal, and what that
    writes to a pipe shows that one has come. Once every run has saved its work, the signal is sent again.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._threads: list[threading.Thread] = []
        self._pipe: tuple[int, int] | None = None
        self._displaced: object = None  # Python's handler, while faulthandler's stands in its place.
        self._has_come = self._is_handled = False

    def has_come(self) -> bool:
        if self._pipe:
            with contextlib.suppress(BlockingIOError):
                while os.read(self._pipe[0], 1 << 16):
                    self._has_come = True
        return self._has_come

    def tell_threads(self) -> None:
        """A run on the main thread has caught the signal, and passes it on by itself."""
        self._has_come = self._is_handled = True

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Wraps a run. After a SIGTERM it ends only when all have, since the first to end may end the process."""
        thread = threading.current_thread()
        with self._changed:
            self._threads.append(thread)
            self._listen()
        try:
            yield
        except Terminated:
            # The process's handler has let it live. A pool of threads would hang on anything but an Exception.
            raise SparkTrainError("SIGTERM has ended the fit. A warning has said where any model is kept.") from None
        finally:
            with self._changed:
                self._threads.remove(thread)
                self._listen()
                if self.has_come() and not self._threads:
                    self._pass_on()
                self._changed.wait_for(lambda: not self._has_come or thread in self._threads)

    def stop_listening(self) -> None:
        # If the main thread has set another handler meanwhile, faulthandler would put the old one back.
        if self._displaced is not None and signal.getsignal(signal.SIGTERM) is self._displaced:
            faulthandler.unregister(signal.SIGTERM)
        self._displaced = None

    def _listen(self) -> None:
        handler = signal.getsignal(signal.SIGTERM)
        if not self._threads or threading.main_thread() in self._threads:
            self.stop_listening()
        elif self._displaced is None and handler not in (None, signal.SIG_IGN):
            self._pipe = self._pipe or os.pipe()
            for end in self._pipe:
                os.set_blocking(end, False)
            faulthandler.register(signal.SIGTERM, self._pipe[1], all_threads=False)
            self._displaced = handler

    def _pass_on(self) -> None:
        is_handled, self._has_come, self._is_handled = self._is_handled, False, False
        self._changed.notify_all()
        if not is_handled:
            os.kill(os.getpid(), signal.SIGTERM)


runs = _Runs()
os.register_at_fork(after_in_child=runs.stop_listening)  # Or the end of a callback's child would end the run.
