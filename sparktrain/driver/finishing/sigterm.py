"""SIGTERM for runs on other threads than the main one, as under `CrossValidator`.

Python lets only the main thread set a handler. But any thread may have `faulthandler` catch a signal, and what that
writes to a pipe shows that one has come. Once every run has saved its work, the signal is sent again.
"""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal
import threading
from collections.abc import Iterator

from sparktrain.errors import SparkTrainError


class Terminated(KeyboardInterrupt):
    """SIGTERM. As a KeyboardInterrupt it passes `except Exception`, and Py4J drops a call that it breaks into."""


class _Runs:
    """The runs of this process."""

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
