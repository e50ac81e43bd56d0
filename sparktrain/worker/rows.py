"""The shards that a worker holds: in memory if they fit its budget, and otherwise on local disk."""

import contextlib
import os
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import IO

import numpy as np

from sparktrain.advice import marked
from sparktrain.data import ragged, shards
from sparktrain.data.shards import Keyed, Manifest
from sparktrain.data.signature import Signature
from sparktrain.errors import ClusterError, DataError, StorageError
from sparktrain.framework.training import Feed
from sparktrain.protocol.claims import MAX_SHARDS
from sparktrain.state.scheduling.spans import Span, cut

BUFFER_BYTES = 8 << 20  # Cells are small, so this much is gathered before it is cut into shards.
KEY_BYTES, OBJECT_BYTES = 8, 48  # For each row in memory; the second where sizes vary.
TRANSIT_BYTES = 128 << 20


class Rows:
    def __init__(
        self, signature: Signature, manifest: Manifest, held: Collection[int], budget: int, folder: str | None = None
    ) -> None:
        self._signature, self._manifest, self._folder = signature, manifest, folder
        self._held = sorted(shard for shard in held if manifest.sizes[shard])
        self.count = sum(manifest.sizes[shard] for shard in self._held)
        row_bytes = manifest.nbytes / max(manifest.rows, 1) + KEY_BYTES + OBJECT_BYTES * signature.ragged
        # Some of the budget is for the chunks on their way in from Spark or out to the model, whose size is fixed.
        self.spilled = self.count * row_bytes > budget - max(budget // 4, min(budget // 2, TRANSIT_BYTES))
        self._buffer_bytes = min(BUFFER_BYTES, budget // 8)
        self._parts: dict[int, Keyed] = {}  # In memory.
        self._extents: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)  # On disk, as (start, size).
        self._file: IO[bytes] | None = None
        self._open: tuple[int, np.ndarray] | None = None  # The shard that was last read.
        self._order: tuple[tuple[int | None, int, int], np.ndarray] | None = None

    def receive(self, cells: Iterable[bytes]) -> None:
        """Takes the cells of Spark's partitions, and keeps the rows of its own shards."""
        counts, sums = dict.fromkeys(self._held, 0), dict.fromkeys(self._held, 0)
        for run in Keyed.gathered((Keyed.decode(cell, self._signature) for cell in cells), self._buffer_bytes):
            for shard, part in run.split(len(self._manifest.sizes)):
                if shard in counts:
                    self._store(shard, counts[shard], part)
                    counts[shard], sums[shard] = counts[shard] + len(part.keys), sums[shard] + int(part.keys.sum())
        manifest = self._manifest
        if any((counts[one], sums[one] % 2**64) != (manifest.sizes[one], manifest.sums[one]) for one in self._held):
            raise DataError(
                "Spark has lost some rows with their executors, and reading the data again gave other rows.\n"
                "Write data that changes, or that is drawn at random, to files first."
            )
        for whole in self._parts.values():
            order = np.argsort(whole.keys)
            whole.keys[:], whole.rows[:] = whole.keys[order], whole.rows.take(order)

    def take(self, seed: int | None, epoch: int, spans: Iterable[Span]) -> list[np.ndarray]:
        """The rows of these spans, as one contiguous array per field. Past a shard's end comes its next order."""
        parts = []
        for number, start, stop in spans:
            size = self._manifest.sizes[shard := number % MAX_SHARDS]  # A node's are numbered apart from other nodes'.
            for later in range(start // size, (stop - 1) // size + 1):
                if not self._order or self._order[0] != (seed, epoch + later, number):
                    self._order = (seed, epoch + later, number), shards.order(seed, epoch + later, number, size)
                parts.append(self._gather(shard, self._order[1][max(0, start - later * size) : stop - later * size]))
        return self._joined(parts)

    def sample(self, rng: np.random.Generator | None) -> Feed:
        """Every row that it holds once, for checks of the loss. `rng` picks where to start."""
        seed = None if self._signature.stateful else 0
        first = int(rng.integers(self.count)) if rng and seed is not None else 0
        head, tail = cut([Span(shard, 0, self._manifest.sizes[shard]) for shard in self._held], first)
        left = tail + head

        def feed(count: int) -> list[np.ndarray]:
            spans, left[:] = cut(left, count)
            return self.take(seed, 0, spans)

        return feed

    def close(self) -> None:
        self._parts.clear()
        self._open = None
        if self._file:
            with contextlib.suppress(OSError):
                self._file.close()

    def _store(self, shard: int, start: int, part: Keyed) -> None:
        """`start` counts the rows that the shard has so far."""
        if not self.spilled:
            if shard not in self._parts:  # At its full size, since many small arrays would leave holes in the heap.
                size = self._manifest.sizes[shard]
                self._parts[shard] = Keyed(np.empty(size, part.keys.dtype), np.empty(size, part.rows.dtype))
            if (whole := self._parts[shard]).keys.size >= start + len(part.keys):  # Otherwise `receive` will raise.
                span = slice(start, start + len(part.keys))
                whole.keys[span], whole.rows[span] = part.keys, part.rows
            return
        try:
            self._file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            self._extents[shard].append((self._file.tell(), self._file.write(part.encode())))
            self._file.flush()
        except OSError as error:
            setting = "spark.local.dir" if self._folder else "TMPDIR"  # Only Spark's tasks name a folder.
            raise StorageError(
                f"A worker cannot spill its rows to {self._folder or tempfile.gettempdir()}: {error.strerror}.\n"
                f"Give {setting} more room, ",
                *marked("raise `memory_budget`, or use more workers."),
            ) from None

    def _records(self, shard: int) -> np.ndarray:
        if self._open and self._open[0] == shard:
            return self._open[1]
        if self._file and shard in self._extents:
            cells = (os.pread(self._file.fileno(), size, start) for start, size in self._extents[shard])
            whole = Keyed.sorted([Keyed.decode(cell, self._signature) for cell in cells])
        elif shard in self._parts:
            whole = self._parts[shard]
        else:
            raise ClusterError(f"A worker was given rows of shard {shard}, which its task does not hold.")
        self._open = shard, whole.records(self._signature)
        return self._open[1]

    def _gather(self, shard: int, places: np.ndarray) -> list[np.ndarray]:
        records = self._records(shard)
        if self._signature.ragged:
            return [records[places]]
        return [records[name][places] for name in records.dtype.names or ()]

    def _joined(self, parts: list[list[np.ndarray]]) -> list[np.ndarray]:
        columns = parts[0] if len(parts) == 1 else [np.concatenate(column) for column in zip(*parts, strict=True)]
        return ragged.split(self._signature, columns[0].tolist()) if self._signature.ragged and columns else columns
