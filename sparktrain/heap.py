"""glibc keeps freed memory for later use, and a container's limit counts it."""

import contextlib
import ctypes


def trim() -> None:
    with contextlib.suppress(AttributeError):  # Another C library.
        ctypes.CDLL(None).malloc_trim(0)
