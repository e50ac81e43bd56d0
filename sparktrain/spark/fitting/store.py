"""Cutting rows into shards, and holding those where Spark's tasks can read them."""

import contextlib
import functools
import math
import operator
import pickle
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import IO, Any

from pyspark import RDD, StorageLevel, TaskContext
from pyspark.serializers import write_with_length

from sparktrain import spark_private
from sparktrain.data import shards
from sparktrain.data.shards import POOL, Arrangement, Census, Manifest, Pieces
from sparktrain.data.signature import Signature
from sparktrain.errors import DataError
from sparktrain.spark import failures, sessions

# A worker reads whole partitions, so each has several. With too many, cells get small.
PARTITIONS_PER_WORKER, FEWEST_PARTITIONS, MOST_PARTITIONS = 8, 8, 1024

Cells = Iterator[tuple[int, bytes]]  # Each with the part that it belongs to.
Task = Callable[[Iterator[bytes]], Any]  # Takes cells, and returns something that can be pickled.


@dataclass(frozen=True)
class Cutter:
    """The stage before the shuffle. Each source partition's census goes to one more partition, after the `parts`."""

    parts: int
    abort: failures.AbortSignal
    check: Callable[[], None] = lambda: None  # Of the executor, so that a bad set-up shows before hours of shuffling.
    arrangement: Arrangement = POOL
    cell_bytes: int | None = None
    workers: int | None = None  # That will read the shards, if the number is known.

    @staticmethod
    def parts_for(workers: int, sources: int | None) -> int:
        wanted = min(max(PARTITIONS_PER_WORKER * workers, sources or 1, FEWEST_PARTITIONS), MOST_PARTITIONS)
        return 1 << (wanted - 1).bit_length()

    @property
    def partitions(self) -> int:
        return self.parts + 1

    def cut(self, source: int, pieces: Pieces) -> Cells:
        yield from shards.cells(source, pieces, self.parts, census := Census(), self.arrangement, self.cell_bytes)
        yield self.parts, pickle.dumps(census)

    def on_executor(self, pieces: Pieces) -> Cells:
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


class Store:
    """Holds the cells of all shards, in parts that each have a range of keys."""

    manifest: Manifest
    cell_bytes: int | None = None  # The most that a cell should have.

    def __init__(self, signature: Signature) -> None:
        self.signature, self.filled = signature, False
        self._cells: Any = None

    def fill(self, shuffled: Callable[[], Any], cutter: Cutter) -> None:
        """Runs Spark jobs. Raises DataError for an invalid row."""
        self.free()
        self._parts, self._workers = cutter.parts, cutter.workers
        signature, streams = self.signature, cutter.arrangement.streams
        first = census = self._hold(shuffled())
        cutter.abort.check()
        if first.is_clumped and not streams:  # A part holds all copies of a row, so now they can be told apart.
            clumped = self._cells
            try:
                census = self._hold(self._recut(lambda cells: cutter.cut(0, shards.unpacked(cells, signature))))
            finally:
                self._free(clumped)
        self.manifest, self.filled = replace(census.manifest(streams), skipped=first.skipped), True

    def free(self) -> None:
        cells, self._cells, self.filled = self._cells, None, False
        if cells is not None:
            self._free(cells)

    def serving(self, workers: int) -> AbstractContextManager[Any]:
        """For as long as `run` is used."""
        return contextlib.nullcontext()

    def run(self, worker: int, held: Collection[int], task: Task) -> Any:
        """One Spark job of one task, which gets the cells of these shards and of any that are stored with them."""
        raise NotImplementedError

    def move(self, worker: int) -> None:
        """The worker's tasks are no longer to prefer the executor that they had."""

    def _parts_of(self, held: Collection[int]) -> set[int]:
        count, parts = len(self.manifest.sizes), self._parts
        return {part for shard in held for part in range(shard * parts // count, -(-(shard + 1) * parts // count))}

    def _hold(self, cells: Any) -> Census:
        raise NotImplementedError

    def _recut(self, cut: Callable[[Iterable[bytes]], Cells]) -> Any:
        raise NotImplementedError

    def _free(self, cells: Any) -> None:
        raise NotImplementedError


def total(censuses: Iterable[bytes]) -> Census:
    return functools.reduce(operator.add, map(pickle.loads, censuses), Census())


class RddStore(Store):
    """Each part is a partition of one RDD. No Python runs on that after the shuffle, so a task can read any of them."""

    def __init__(self, signature: Signature, context: Any) -> None:
        super().__init__(signature)
        self._context = context

    @property
    def cells(self) -> RDD:
        """Those of all shards."""
        return spark_private.pruned(self._cells, range(self._parts))

    @contextlib.contextmanager
    def serving(self, workers: int) -> Iterator[None]:
        """A worker's tasks prefer the executor that has cached its partition of the anchors."""
        with contextlib.ExitStack() as self._undo:
            self._anchors = [self._new_anchors(workers)] * workers
            yield

    def move(self, worker: int) -> None:
        self._anchors[worker] = self._new_anchors(len(self._anchors))

    def run(self, worker: int, held: Collection[int], task: Task) -> Any:
        cells = spark_private.in_each_partition(self._anchors[worker], self._cells, self._parts_of(held))
        return run_long(cells, [worker], lambda items: map(task, [cells_in(items)]))[0][0]

    def _new_anchors(self, workers: int) -> RDD:
        anchors = self._context.parallelize(range(workers), workers).cache()
        self._undo.callback(failures.harmless(anchors.unpersist))
        return anchors

    def _hold(self, cells: RDD) -> Census:
        self._cells = cells
        census = self._context.runJob(cells, lambda items: [total(cells_in(items))], [self._parts])[0]
        # Shuffle files go with their executor, and to make them again would take the source, and free task slots.
        if not sessions.is_local(self._context):
            self._replicate(cells)
        return census

    def _replicate(self, cells: RDD) -> None:
        """Dynamic allocation never releases an executor that has cached rows, so only those that are needed get any."""
        executors, spare = spark_private.Executors(), []
        if self._workers and sessions.allocates_dynamically(self._context):
            oldest_first = sorted(executors.usable(), key=lambda name: (len(name), name))
            needed = math.ceil(self._workers * len(oldest_first) / max(1, spark_private.task_slots(self._context)))
            spare = oldest_first[max(2, needed) :]  # Two, for the second copy.
        try:
            for executor in spare:
                executors.exclude(executor)
                spark_private.send_no_replicas_to(self._context, executor)
            spark_private.count_in_jvm(cells.persist(StorageLevel.DISK_ONLY_2))
        finally:
            executors.readmit()
        if spare:  # Shuffle files would keep them too.
            spark_private.remove_last_shuffle(cells)

    def _recut(self, cut: Callable[[Iterable[bytes]], Cells]) -> RDD:
        return self.cells.mapPartitions(lambda items: cut(cells_in(items))).partitionBy(self._parts + 1, int)

    def _free(self, cells: RDD) -> None:
        failures.harmless(cells.unpersist)()
        failures.harmless(lambda: spark_private.remove_last_shuffle(cells))()


def run_long(rdd: RDD, partitions: Sequence[int], task: Callable[[Iterator[Any]], Iterator[Any]]) -> list[list[Any]]:
    """What `task` yields on each of these partitions, however long it is silent before that."""
    serializer = _KeepAlive(spark_private.idle_seconds(rdd.context) / 4 or None)
    return [pickle.loads(record) for record in spark_private.last_records(rdd, partitions, task, serializer)]


@dataclass(frozen=True)
class _KeepAlive:
    """A PySpark serializer. It sends an empty record every `seconds`, if given, and last a list of all items.

    With spark.python.worker.killOnIdleTimeout, Spark kills a Python that sends it nothing, as a worker does for days.
    """

    seconds: float | None

    def dump_stream(self, items: Iterable[Any], stream: IO[bytes]) -> None:
        done = threading.Event()

        def send_signs() -> None:
            while not done.wait(self.seconds):
                write_with_length(b"", stream)
                stream.flush()

        (sender := threading.Thread(target=send_signs, daemon=True)).start()
        try:
            result = pickle.dumps(list(items))
        finally:
            done.set()
            sender.join()
        write_with_length(result, stream)
