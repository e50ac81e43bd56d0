"""Whether the driver's machine has room for the server. Otherwise the kernel would kill one of them in mid-run."""

from __future__ import annotations

import contextlib
import gc
from pathlib import Path

import psutil

from sparktrain import heap
from sparktrain.errors import ModelError
from sparktrain.protocol.layout import Layout
from sparktrain.protocol.tensors import dtype_named

# Beside the Keras model itself, for the weights that train. docs/performance.md accounts for each.
COPIES = 9
LARGE_BYTES = 16 << 20
# A container's limit, its use, and the statistic of its file cache, which can be given back: in cgroups 2 and 1.
_CGROUPS = [
    ("/sys/fs/cgroup", "memory.max", "memory.current", "file"),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache"),
]


def needed(layout: Layout) -> int:
    merged = sum(weight.size * dtype_named(weight.dtype).itemsize for weight in layout.merged)
    return COPIES * merged + 2 * (layout.nbytes - merged)


def available() -> int:
    rooms = [psutil.virtual_memory().available]
    for folder, limit, used, cache in _CGROUPS:
        with contextlib.suppress(OSError, ValueError, KeyError):  # There is no such limit.
            statistics = dict(map(str.split, Path(folder, "memory.stat").read_text().splitlines()))
            most, now = (int(Path(folder, name).read_text()) for name in (limit, used))
            rooms.append(most - now + int(statistics[cache]))
    return min(rooms)


def give_back(layout: Layout) -> None:
    """Return spent copies of a large model to the machine. Keras's are cycles of references."""
    if layout.nbytes > LARGE_BYTES:
        gc.collect()
        heap.trim()


def require_room(layout: Layout) -> None:
    if (need := needed(layout)) > (room := available()):
        raise ModelError(
            f"The model has {layout.nbytes / 2**20:,.0f} MiB of weights, for which the weight server needs "
            f"{need / 2**20:,.0f} MiB. The driver's machine has {room / 2**20:,.0f} MiB free.\n"
            "Give the driver more memory outside the JVM (spark.driver.memoryOverhead), or freeze some layers."
        )
