"""The shards under Spark Connect, which has no RDDs: the cells of one cached DataFrame, and a query for each task.

A query cannot choose partitions, so each passes over all cells to find its own.
"""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import pyarrow as pa
from pyspark import StorageLevel
from pyspark.errors import PySparkException
from pyspark.sql import functions as sql

from sparktrain.data.shards import Census
from sparktrain.spark import failures, sessions
from sparktrain.spark.fitting.store import Cells, Store, Task, total

CELL_BYTES = 8 << 10  # Spark hands cells to Python 10,000 at a time, so they must be small.
BATCH_BYTES = 4 << 20
SCHEMA = "key int, cell binary"
KILL_IDLE = "spark.sql.execution.pyspark.udf.killOnIdleTimeout"


@contextlib.contextmanager
def silence_allowed(session: Any) -> Iterator[None]:
    """A worker or a server sends Spark nothing until it ends, and is not to be killed for that."""
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(PySparkException):  # An older Spark lacks the setting.
            if session.conf.get(KILL_IDLE) == "true":
                session.conf.set(KILL_IDLE, "false")
                undo.callback(failures.harmless(lambda: session.conf.set(KILL_IDLE, "true")))
        yield


def as_batches(cells: Cells) -> Iterator[pa.RecordBatch]:
    keys: list[int] = []
    values: list[bytes] = []
    size = 0
    for key, cell in itertools.chain(cells, [(0, b"")]):  # No cell is empty, so that one marks the end.
        if values and (size >= BATCH_BYTES or not cell):
            yield pa.record_batch([pa.array(keys, pa.int32()), pa.array(values, pa.binary())], ["key", "cell"])
            keys, values, size = [], [], 0
        keys.append(key)
        values.append(cell)
        size += len(cell)


class FrameStore(Store):
    cell_bytes = CELL_BYTES

    def serving(self, workers: int) -> contextlib.AbstractContextManager[None]:
        return silence_allowed(self._cells.sparkSession)

    def run(self, worker: int, held: Collection[int], task: Task) -> Any:
        # With no row at all, Spark would not call the function.
        blank = self._cells.sparkSession.range(1, numPartitions=1).select(sql.lit(None).cast("binary").alias("cell"))
        own = self._cells.where(sql.col("key").isin(sorted(self._parts_of(held)))).select("cell")
        return next(sessions.map_partitions(blank.union(own).coalesce(1), lambda batches: [task(_cells_in(batches))]))

    def _hold(self, cells: Any) -> Census:
        self._cells = cells
        with contextlib.suppress(PySparkException):  # Where nothing may be cached, each task reads the source.
            cells.persist(StorageLevel.DISK_ONLY_2)
        return total(row.cell for row in cells.where(sql.col("key") == self._parts).collect())

    def _recut(self, cut: Callable[[Iterable[bytes]], Cells]) -> Any:
        together = self._cells.where(sql.col("key") < self._parts).repartition(self._parts, "key")
        return sessions.map_in_arrow(together, lambda batches: as_batches(cut(_cells_in(batches))), SCHEMA)

    def _free(self, cells: Any) -> None:
        failures.harmless(cells.unpersist)()


def _cells_in(batches: Iterable[pa.RecordBatch]) -> Iterator[bytes]:
    return (cell for batch in batches for cell in batch.column("cell").to_pylist() if cell is not None)
