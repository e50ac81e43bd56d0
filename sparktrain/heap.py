"""The memory of this process: what glibc keeps, and what Python's collector has to walk."""

import contextlib
import ctypes
import gc
import sys
from collections.abc import Iterator

FRAMEWORK_MODULES = 200  # Fewer new modules than this are not worth setting apart.


def trim() -> None:
    """glibc keeps freed memory for later use, and a container's limit counts it."""
    with contextlib.suppress(AttributeError):  # Another C library.
        ctypes.CDLL(None).malloc_trim(0)


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Hides a framework's million objects from the collector, which PySpark runs after every task.

    All else that is alive at the end is hidden too, and is freed only if it is in no cycle. So build no model here.
    """
    before, was_enabled = len(sys.modules), gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) - before > FRAMEWORK_MODULES:
            gc.collect()  # An import's garbage refers to its callers' frames, and so to what they come to hold.
            gc.freeze()
        if was_enabled:
            gc.enable()
