"""Whether the driver's machine has room for the server. Otherwise the kernel would kill one of them in mid-run."""

from __future__ import annotations

import contextlib
import gc
from pathlib import Path

import psutil

from sparktrain import heap
from sparktrain.errors import ModelError
from sparktrain.optimizers import Optimizer
from sparktrain.protocol.layout import Layout
from sparktrain.protocol.tensors import dtype_named
from sparktrain.state.merging.rules import rule_for

# Of the weights that train, beside the Keras model and the server's moments. docs/performance.md accounts for each.
COPIES = 6
STATE_COPIES = 6  # For the workers' optimizer, if it is like Adam: on the server, in the model, and on its way.
LARGE_BYTES = 16 << 20
# A container's limit, its use, its file cache, which can be given back, and the part of that which cannot.
_CGROUPS = [
    ("/sys/fs/cgroup", "memory.max", "memory.current", "file", "shmem"),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache", "total_shmem"),
]


def needed(layout: Layout, optimizer: Optimizer) -> int:
    merged = sum(weight.size * dtype_named(weight.dtype).itemsize for weight in layout.merged)
    return (COPIES + STATE_COPIES + len(rule_for(optimizer).moments)) * merged + 2 * (layout.nbytes - merged)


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


def require_room(layout: Layout, optimizer: Optimizer) -> None:
    give_back(layout)
    if (need := needed(layout, optimizer)) > (room := available()):
        raise ModelError(
            f"The model has {layout.nbytes / 2**20:,.0f} MiB of weights, for which the weight server needs "
            f"{need / 2**20:,.0f} MiB. The driver's machine has {room / 2**20:,.0f} MiB free.\n"
            "Give the driver more memory outside the JVM (spark.driver.memoryOverhead), or freeze some layers."
        )
