"""Rows from a DataFrame: through Arrow on both sides of one shuffle."""

from __future__ import annotations

import copy
import functools
import itertools
import pickle
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark import RDD, StorageLevel
from pyspark.sql import functions as sql

from sparktrain.data.signature import Signature
from sparktrain.errors import DataError
from sparktrain.settings import Columns
from sparktrain.spark import failures, sessions, shards, tasks
from sparktrain.spark.columns import Packer, Selection
from sparktrain.spark.partitioning import Partitioner, Pieces, Portion
from sparktrain.spark.shards import Cutter
from sparktrain.spark.sources import Keep, Work, filtered
from sparktrain.spark.tasks import Task

# Records cross the shuffle in cells of about this size. Spark batches cells by count, so they must be small.
# A row whose size varies has a cell to itself.
CELL_BYTES = 4096


class FrameSource:
    _keep: Keep | None = None

    def __init__(self, frame: Any, names: Columns) -> None:
        if frame.isStreaming:
            raise DataError("A streaming DataFrame has no end, so it has no epochs. Write it to a table first.")
        selection = Selection(frame, names)
        self.samples, self._columns = selection.samples, selection.columns
        self._frame = frame.select(selection.expressions)

    def partitions(self) -> int:
        return sessions.count_partitions(self._frame)

    def count_rows(self) -> int:
        return self._frame.count()

    def where(self, keep: Keep) -> FrameSource:
        other = copy.copy(self)
        other._keep = keep
        return other

    def pieces(self, signature: Signature, *, skip: bool) -> Iterator[np.ndarray]:
        pack = self._packer(signature, skip)

        def run(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for piece, _ in pack(batches):
                yield pa.RecordBatch.from_pydict({"piece": pa.array([pickle.dumps(piece)], pa.binary())})

        with failures.quietly():
            pickled = self._frame.mapInArrow(run, "piece binary")
        return (pickle.loads(row.piece) for row in pickled.toLocalIterator())

    def action(self, task: Task, partitioner: Partitioner, *, skip: bool) -> Callable[[], Any]:
        keys, partition = _keys(partitioner.workers), task.partitioning(partitioner)
        pack = self._packer(task.signature, skip)

        def to_cells(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for worker, source, rows, skipped in partition(pack(batches)):
                cells = _cells(rows)
                columns = np.zeros((3, len(cells)), np.int32)
                columns[0], columns[1], columns[2, 0] = keys[worker], source, skipped
                yield pa.RecordBatch.from_arrays([*map(pa.array, columns), cells], ["key", "source", "skipped", "cell"])

        def train(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            task.train(itertools.chain.from_iterable(map(_portions, batches)))
            yield from ()

        with failures.quietly():
            cells = self._frame.mapInArrow(to_cells, "key int, source int, skipped int, cell binary")
            return cells.repartition(partitioner.workers, "key").drop("key").mapInArrow(train, "done int").collect

    def shuffled(self, signature: Signature, cutter: Cutter, *, skip: bool) -> Callable[[], RDD]:
        keys, pack = _keys(cutter.partitions), self._packer(signature, skip)

        def to_cells(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            cut = cutter.on_executor(pack(batches))
            while some := list(itertools.islice(cut, cutter.parts)):
                parts, cells = zip(*some, strict=True)
                columns = [pa.array([keys[part] for part in parts], pa.int32()), pa.array(cells, pa.binary())]
                yield pa.RecordBatch.from_arrays(columns, ["key", "cell"])

        with failures.quietly():
            cells = self._frame.mapInArrow(to_cells, "key int, cell binary").repartition(cutter.partitions, "key")
        return lambda: shards.binary_column(cells.select("cell"))

    def kept(self, undo: ExitStack) -> FrameSource:
        other = copy.copy(self)
        # Spark keeps one copy for all equal plans, and would free it for all of them.
        marked = self._frame.withColumn("own", sql.lit(secrets.token_hex(8))).persist(StorageLevel.DISK_ONLY)
        undo.callback(failures.harmless(marked.unpersist))
        other._frame = marked.drop("own")
        return other

    def scan(self, signature: Signature, work: Work, *, skip: bool) -> list[Any]:
        pack = self._packer(signature, skip)

        def run(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            result = tasks.scan(work, pack(batches))
            yield pa.RecordBatch.from_pydict({"result": pa.array([pickle.dumps(result)], pa.binary())})

        with failures.quietly():
            results = self._frame.mapInArrow(run, "result binary")
        return tasks.unless_invalid([pickle.loads(row.result) for row in results.collect()])

    def _packer(self, signature: Signature, skip: bool) -> Callable[[Iterator[pa.RecordBatch]], Pieces]:
        return functools.partial(filtered, self._keep, Packer(signature, self._columns, skip))


def _cells(rows: np.ndarray) -> pa.Array:
    """The rows as binary cells. There is at least one, to carry the count of skipped rows."""
    if rows.dtype == object:
        return pa.array(rows.tolist() or [b""], pa.binary())
    step = max(1, CELL_BYTES // rows.itemsize) * rows.itemsize
    offsets = np.append(np.arange(0, max(rows.nbytes, 1), step), rows.nbytes).astype(np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(rows.view(np.uint8))]
    return pa.Array.from_buffers(pa.binary(), len(offsets) - 1, buffers)


def _portions(batch: pa.RecordBatch) -> Iterator[Portion]:
    sources, skipped, cells = (batch.column(name) for name in ("source", "skipped", "cell"))
    sources, skipped = sources.to_numpy(), skipped.to_numpy()
    _, offsets, data = cells.buffers()
    offsets = np.frombuffer(offsets, np.int64 if pa.types.is_large_binary(cells.type) else np.int32)[cells.offset :]
    edges = [0, *(np.flatnonzero(np.diff(sources)) + 1), len(sources)] if len(sources) else []
    for start, end in itertools.pairwise(edges):
        packed = memoryview(data or b"").cast("B")[offsets[start] : offsets[end]]
        yield Portion(int(sources[start]), int(skipped[start:end].sum()), packed, np.diff(offsets[start : end + 1]))


def _keys(workers: int) -> list[int]:
    """For each partition, a key that `repartition(workers, key)` sends there.

    Spark places an int by its Murmur3 hash with seed 42. Bucketed tables depend on that, so it cannot change.
    """

    def rotate(value: np.ndarray, bits: int) -> np.ndarray:
        return (value << np.uint32(bits)) | (value >> np.uint32(32 - bits))

    u = np.uint32
    mixed = rotate(np.arange(workers * 64, dtype=u) * u(0xCC9E2D51), 15) * u(0x1B873593)
    mixed = (rotate(mixed ^ u(42), 13) * u(5) + u(0xE6546B64)) ^ u(4)
    mixed = (mixed ^ (mixed >> u(16))) * u(0x85EBCA6B)
    mixed = (mixed ^ (mixed >> u(13))) * u(0xC2B2AE35)
    mixed ^= mixed >> u(16)
    return np.unique(mixed.view(np.int32) % workers, return_index=True)[1].tolist()
