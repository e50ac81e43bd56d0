"""Whether the driver's machine has room for the server. Otherwise the kernel would kill one of them in mid-run."""

from __future__ import annotations

import contextlib
import gc
from pathlib import Path

import psutil

from sparktrain import heap
from sparktrain.advice import marked
from sparktrain.errors import ModelError
from sparktrain.optimizers import Optimizer
from sparktrain.protocol.layout import Layout
from sparktrain.protocol.slicing import Slicing
from sparktrain.protocol.tensors import dtype_named
from sparktrain.state.merging.rules import rule_for

# Copies of the weights that train, beside the Keras model and the server's moments.
DRIVER_COPIES = 3  # The trial's copy, and the state of an optimizer like Adam. TensorFlow keeps their memory.
SERVER_COPIES = 2  # The weights, and those that a rollback would return to.
MOST_UNDER_WAY = 6  # One for each worker, up to the server's permits, the open group and the version on trial.
HOOKS_COPIES = 2  # An epoch's weights, on the server and on the driver.
FROZEN_COPIES = 4  # Of the other weights, in the trial: their archive, its reading, the copy, and its saved values.
LARGE_BYTES = 16 << 20
# A container's limit, its use, its file cache, which can be given back, and the part of that which cannot.
_CGROUPS = [
    ("/sys/fs/cgroup", "memory.max", "memory.current", "file", "shmem"),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache", "total_shmem"),
]


def available() -> int:
    rooms = [psutil.virtual_memory().available]
    for folder, limit, used, cache, shared in _CGROUPS:
        with contextlib.suppress(OSError, ValueError, KeyError):  # There is no such limit.
            statistics = dict(map(str.split, Path(folder, "memory.stat").read_text().splitlines()))
            most, now = (int(Path(folder, name).read_text()) for name in (limit, used))
            rooms.append(most - now + int(statistics[cache]) - int(statistics.get(shared, 0)))
    return min(rooms)


def give_back(layout: Layout) -> None:
    """Return spent copies of a large model to the machine. Keras's are cycles of references."""
    if layout.nbytes > LARGE_BYTES:
        gc.collect()
        heap.trim()


class Room:
    """The memory that is free as a run begins."""

    def __init__(self, layout: Layout, optimizer: Optimizer, servers: int = 1) -> None:
        give_back(layout)
        self._slice = Slicing(layout, servers).layouts[0]
        self._layout, self._moments, self._free = layout, len(rule_for(optimizer).moments), available()

    def needed(self, workers: int, *, has_hooks: bool = False) -> int:
        merged, in_slice = (
            sum(weight.size * dtype_named(weight.dtype).itemsize for weight in one.merged)
            for one in (self._layout, self._slice)
        )
        in_server = (SERVER_COPIES + self._moments + min(workers, MOST_UNDER_WAY)) * in_slice
        frozen = FROZEN_COPIES * (self._layout.nbytes - merged)
        return (DRIVER_COPIES + has_hooks * HOOKS_COPIES) * merged + in_server + frozen

    def require(self, workers: int = 1, *, has_hooks: bool = False) -> None:
        if (need := self.needed(workers, has_hooks=has_hooks)) > self._free:
            raise ModelError(
                f"The model has {self._layout.nbytes / 2**20:,.0f} MiB of weights, for which the run needs "
                f"{need / 2**20:,.0f} MiB. The driver's machine has {self._free / 2**20:,.0f} MiB free.\n",
                "Give the driver more memory outside the JVM (spark.driver.memoryOverhead), or freeze some layers.",
                *marked(" On a cluster, `num_servers` moves some of it to executors."),
            )
