"""Work on a daemon thread. The threads of a pool are joined at exit, and work that waits on a peer may never return."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def spawn(work: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()
    start(work, future)
    return future


def start(work: Callable[[], T], future: Future[T], name: str | None = None) -> None:
    """For a caller that needs the future even if Ctrl-C strikes while the thread starts."""

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
