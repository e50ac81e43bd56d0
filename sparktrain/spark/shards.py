"""The shards, where Spark holds them: in the partitions of one RDD, each of which has a range of keys.

No Python runs on it after the shuffle, so a task can read any of its partitions from wherever they are.
"""

from __future__ import annotations

import functools
import operator
import pickle
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, cast

from pyspark import RDD, StorageLevel, TaskContext
from pyspark.serializers import NoOpSerializer

from sparktrain.data import shards
from sparktrain.data.shards import Census, Manifest
from sparktrain.data.signature import Signature
from sparktrain.errors import DataError
from sparktrain.spark import failures, sessions
from sparktrain.spark.partitioning import Pieces

# A worker reads whole partitions, so each has several. With too many, cells get small.
PARTITIONS_PER_WORKER, FEWEST_PARTITIONS, MOST_PARTITIONS = 8, 8, 1024


@dataclass(frozen=True)
class Cutter:
    """The stage before the shuffle. Each source partition's census goes to one more partition, after the `parts`."""

    parts: int
    abort: failures.AbortSignal
    check: Callable[[], None]  # Of the executor, so that a bad set-up shows before hours of shuffling.

    @classmethod
    def for_job(cls, workers: int, sources: int, abort: failures.AbortSignal, check: Callable[[], None]) -> Cutter:
        wanted = min(max(PARTITIONS_PER_WORKER * workers, sources, FEWEST_PARTITIONS), MOST_PARTITIONS)
        return cls(1 << (wanted - 1).bit_length(), abort, check)

    @property
    def partitions(self) -> int:
        return self.parts + 1

    def cut(self, source: int, pieces: Pieces) -> Iterator[tuple[int, bytes]]:
        yield from shards.cells(source, pieces, self.parts, census := Census())
        yield self.parts, pickle.dumps(census)

    def on_executor(self, pieces: Pieces) -> Iterator[tuple[int, bytes]]:
        with failures.reported():
            self.check()
            try:
                yield from self.cut(TaskContext.get().partitionId(), pieces)
            except DataError as error:
                self.abort.send(error)


def cells_in(items: Iterable[Any]) -> Iterator[bytes]:
    """An item is a cell; or from an RDD's shuffle, its partition and a cell; or from the driver, a list of cells."""
    for item in items:
        yield from item[1:] if isinstance(item, tuple) else item if isinstance(item, list) else [item]


def binary_column(frame: Any) -> RDD:
    """A DataFrame of one binary column as an RDD of its values, with no pickling. It runs the DataFrame's shuffles."""
    context = frame.sparkSession.sparkContext
    values = getattr(frame._jdf, "as")(context._jvm.org.apache.spark.sql.Encoders.BINARY())
    return RDD(values.javaRDD(), cast(Any, _SqlWorkers(context)), NoOpSerializer())


class _SqlWorkers:
    """A SparkContext whose tasks run in the Python processes that DataFrames' functions have started and warmed up.

    Spark keeps a pool of processes for each set of environment variables, and by default theirs differs in just one.
    """

    def __init__(self, context: Any) -> None:
        self._context, self.environment = context, {**context.environment, "SPARK_SIMPLIFIED_TRACEBACK": "1"}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)


class ShardStore:
    manifest: Manifest

    def __init__(self, signature: Signature, context: Any) -> None:
        self.signature, self.context = signature, context
        self._cells: RDD | None = None
        self.filled = False

    def fill(self, shuffled: Callable[[], RDD], cutter: Cutter) -> None:
        """Runs Spark jobs. Raises DataError for an invalid row."""
        self.free()
        self._parts = cutter.parts
        first = census = self._hold(shuffled(), cutter)
        if first.is_clumped:
            clumped, spread = (
                self._cells,
                self.cells.mapPartitions(functools.partial(_spread, self.signature, cutter.parts)),
            )
            try:
                census = self._hold(spread.partitionBy(cutter.partitions, int), cutter)
            finally:
                _free(clumped)
        self.manifest, self.filled = replace(census.manifest(), skipped=first.skipped), True

    def free(self) -> None:
        cells, self._cells, self.filled = self._cells, None, False
        _free(cells)

    def _hold(self, cells: RDD, cutter: Cutter) -> Census:
        self._cells = cells
        # Shuffle files go with their executor, and to make them again would take the source, and free task slots.
        if not sessions.is_local(self.context):
            cells.persist(StorageLevel.DISK_ONLY_2)._jrdd.count()
        (census,) = self.context.runJob(cells, _total, [cutter.parts])
        cutter.abort.check()
        return census

    @property
    def cells(self) -> RDD:
        """Those of all shards."""
        return self._wrapped(self._pruned(range(self._parts)))

    def for_worker(self, held: Collection[int], anchors: RDD) -> RDD:
        """In each partition, the cells of these shards, and of any that are stored with them.

        A task of it prefers the executor that has cached the same partition of `anchors`.
        """
        count = len(self.manifest.sizes)
        spans = (range(shard * self._parts // count, -(-(shard + 1) * self._parts // count)) for shard in held)
        parts = {part for span in spans for part in span}
        one = self._pruned(parts).coalesce(1) if parts else self.context.parallelize([], 1)._jrdd
        # With ids added and dropped, it has no preferred host of its own, which would come before the anchor's.
        return self._wrapped(anchors._jrdd.cartesian(one.zipWithUniqueId().keys()).values())

    def _pruned(self, parts: Iterable[int]) -> Any:
        assert self._cells is not None
        jvm, whole = self.context._jvm, self._cells._jrdd
        wanted = jvm.PythonUtils.toSeq(sorted(parts)).toSet()
        return whole.wrapRDD(jvm.org.apache.spark.rdd.PartitionPruningRDD.create(whole.rdd(), wanted))

    def _wrapped(self, java: Any) -> RDD:
        assert self._cells is not None
        return RDD(java, self._cells.ctx, self._cells._jrdd_deserializer)


def _spread(signature: Signature, parts: int, items: Iterable[Any]) -> Iterator[tuple[int, bytes]]:
    yield from shards.spread(cells_in(items), signature, parts, census := Census())
    yield parts, pickle.dumps(census)


def _free(cells: RDD | None) -> None:
    if cells is not None:
        failures.harmless(cells.unpersist)()
        failures.harmless(lambda: _remove_shuffle(cells))()


def _remove_shuffle(cells: RDD) -> None:
    """Only the last one. PySpark's `cleanShuffleDependencies` would remove those of the user's data too."""
    rdd = cells._jrdd.rdd()
    while not (dependencies := rdd.dependencies()).isEmpty():
        if (first := dependencies.head()).getClass().getSimpleName() == "ShuffleDependency":
            return rdd.context().cleaner().get().doCleanupShuffle(first.shuffleId(), True)
        rdd = first.rdd()


def _total(items: Iterable[Any]) -> list[Census]:
    return [functools.reduce(operator.add, map(pickle.loads, cells_in(items)), Census())]
