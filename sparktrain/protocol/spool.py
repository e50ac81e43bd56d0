"""Copies of a large model that are seldom read wait on the local disk, and are read back one tensor at a time."""

from __future__ import annotations

import contextlib
import math
import os
import tempfile
import weakref
from typing import IO, Any

import numpy as np

from sparktrain.protocol import tensors as wire

SMALLEST_BYTES = 16 << 10
IN_MEMORY_BYTES = 32 << 20  # The first tensors up to this size stay, and with them all of a small model.
MAPPED_BYTES = 128 << 20


def on_disk(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Like `np.empty`, but a large array is a file on the local disk, so it can be larger than the memory."""
    if (size := math.prod(shape) * dtype.itemsize) > MAPPED_BYTES:
        with contextlib.suppress(OSError), tempfile.TemporaryFile() as file:
            os.posix_fallocate(file.fileno(), 0, size)  # Or a full disk would kill the process at some later write.
            return np.asarray(np.memmap(file, dtype, "r+", shape=shape))
    return np.empty(shape, dtype)


class Spool:
    """A file with no name, which goes when the last of its tensors does."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._in_memory = self._end = 0

    def keep(self, _name: str, tensor: np.ndarray) -> Any:
        """What stands in for the tensor: a `Streamed`, or itself if it is small or the disk is full."""
        if isinstance(tensor, wire.Streamed) or tensor.nbytes < SMALLEST_BYTES:
            return tensor
        if self._in_memory + tensor.nbytes <= IN_MEMORY_BYTES:
            self._in_memory += tensor.nbytes
            return tensor
        start, dtype, shape = self._end, tensor.dtype, tensor.shape
        try:
            self._append(wire.raw(tensor))
        except OSError:
            return tensor
        return wire.Streamed(dtype, shape, lambda rows: self._read(start, dtype, shape, rows))

    def _append(self, data: memoryview) -> None:
        if self._file is None:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        end = self._end
        try:
            while data:
                count = os.pwrite(self._file.fileno(), data, end)
                data, end = data[count:], end + count
        except OSError:
            self._file.truncate(self._end)
            raise
        self._end = end

    def _read(self, start: int, dtype: np.dtype, shape: tuple[int, ...], rows: slice) -> np.ndarray:
        assert self._file
        tensor = np.empty((rows.stop - rows.start, *shape[1:]), dtype)
        buffer, start = wire.raw(tensor), start + rows.start * tensor[:1].nbytes
        while buffer:
            count = os.preadv(self._file.fileno(), [buffer], start)
            buffer, start = buffer[count:], start + count
        return tensor
