"""Rows from a DataFrame: through Arrow on both sides of one shuffle."""

import copy
import math
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark import StorageLevel
from pyspark.sql import functions as sql

from sparktrain import spark_private
from sparktrain.data.signature import Signature
from sparktrain.errors import DataError
from sparktrain.settings import Columns
from sparktrain.spark import failures, sessions
from sparktrain.spark.fitting import frame_store
from sparktrain.spark.fitting.store import Cutter
from sparktrain.spark.sources.columns import Packer, Selection
from sparktrain.spark.sources.parquet import DirectColumns
from sparktrain.spark.sources.source import Pack, Source

TASK_BYTES = 32 << 20  # Of files.


class FrameSource(Source):
    def __init__(self, frame: Any, names: Columns) -> None:
        if frame.isStreaming:
            raise DataError("A streaming DataFrame has no end, so it has no epochs. Write it to a table first.")
        selection = Selection(frame, names)
        self.samples, self._columns = selection.samples, selection.columns
        self._selected, self._direct = frame.select(selection.expressions), DirectColumns.of(selection)
        self._frame = frame.select(self._direct.expressions(selection.expressions))
        self._files, self._rows_in = selection.scan, len

    def partitions(self) -> int:
        return sessions.count_partitions(self._frame)

    def count_rows(self) -> int:
        return self._frame.count()

    def shuffled(self, signature: Signature, cutter: Cutter, *, skip: bool) -> Callable[[], Any]:
        is_connect, pack = sessions.is_connect(self._frame), self._reader(signature, skip=skip)
        keys = range(cutter.partitions) if is_connect else _keys(cutter.partitions)

        def to_cells(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            cells = ((keys[part], cell) for part, cell in cutter.on_executor(pack(batches)))
            return frame_store.as_batches(cells)

        frame = self._frame
        if (files := self._files) and not (cutter.arrangement.streams or self._keep):
            # Spark counts each file as 4 MB more than it is, so small ones would make many tasks with few rows.
            slots = max(frame.sparkSession.sparkContext.defaultParallelism, cutter.workers or 1)
            frame = frame.coalesce(max(2 * slots, math.ceil(files.partitions * min(1, files.first_bytes / TASK_BYTES))))
        cells = sessions.map_in_arrow(frame, to_cells, frame_store.SCHEMA)
        if is_connect:
            # A worker's one task may compute all that follows the shuffle. By cell, it meets its first rows at once.
            return lambda: cells.repartition(cutter.partitions, "cell")
        return lambda: spark_private.binary_column(cells.repartition(cutter.partitions, "key").select("cell"))

    def kept(self, undo: ExitStack) -> Source:
        other = copy.copy(self)
        # Spark keeps one copy for all equal plans, and would free it for all of them.
        marked = self._selected.withColumn("own", sql.lit(secrets.token_hex(8))).persist(StorageLevel.DISK_ONLY)
        undo.callback(failures.harmless(marked.unpersist))
        other._frame = other._selected = marked.drop("own")
        other._direct, other._files = DirectColumns(), None
        return other

    def _packer(self, signature: Signature, *, skip: bool) -> Pack:
        pack, direct = Packer(signature, self._columns, skip), self._direct
        return lambda batches: pack(direct.whole_partition(batches))

    def _map(self, function: Callable[[Iterator[Any]], Iterable[Any]], *, lazily: bool = False) -> Iterable[Any]:
        return sessions.map_partitions(self._frame, function, lazily=lazily)


def _keys(partitions: int) -> list[int]:
    """For each partition, a key that `repartition(partitions, key)` sends there.

    Spark places an int by its Murmur3 hash with seed 42. Bucketed tables depend on that, so it cannot change.
    """

    def rotate(value: np.ndarray, bits: int) -> np.ndarray:
        return (value << np.uint32(bits)) | (value >> np.uint32(32 - bits))

    u = np.uint32
    mixed = rotate(np.arange(partitions * 64, dtype=u) * u(0xCC9E2D51), 15) * u(0x1B873593)
    mixed = (rotate(mixed ^ u(42), 13) * u(5) + u(0xE6546B64)) ^ u(4)
    mixed = (mixed ^ (mixed >> u(16))) * u(0x85EBCA6B)
    mixed = (mixed ^ (mixed >> u(13))) * u(0xC2B2AE35)
    mixed ^= mixed >> u(16)
    return np.unique(mixed.view(np.int32) % partitions, return_index=True)[1].tolist()
