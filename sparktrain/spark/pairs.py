"""Rows that are Python objects to begin with: an RDD of (x, y), or arrays on the driver."""

from __future__ import annotations

import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from pyspark import RDD, SparkContext, StorageLevel

from sparktrain.data import objects, records
from sparktrain.data.arrays import NAMES, RAGGED_BATCH_ROWS, Arrays, Several
from sparktrain.data.samples import SAMPLE_ROWS, Sample, by_key, keyed
from sparktrain.data.signature import Field, Key, Kind, Signature
from sparktrain.errors import DataError
from sparktrain.spark import failures, tasks
from sparktrain.spark.partitioning import FINGERPRINT, Partitioner, Pieces, Shard
from sparktrain.spark.sources import Work
from sparktrain.spark.tasks import Task

BATCH_ROWS = 4096
SLICE_BYTES = 48 << 20  # Driver data travels inside tasks, which spark.rpc.message.maxSize limits to 128 MiB.


class RddSource:
    def __init__(self, rdd: RDD, several: Several) -> None:
        self._rdd = rdd
        head = functools.cache(lambda: list(map(_pair, rdd.take(SAMPLE_ROWS))))
        self.samples = [
            *rdd_samples("features", lambda: [x for x, _ in head()], several["features"]),
            *rdd_samples("label", lambda: [y for _, y in head()], several["label"]),
        ]

    def partitions(self) -> int:
        return self._rdd.getNumPartitions()

    def split(self, share: float, seed: int, undo: ExitStack) -> tuple[RddSource, RddSource]:
        first, second = copy.copy(self), copy.copy(self)
        kept = self._rdd.mapPartitions(iter).persist(StorageLevel.DISK_ONLY)
        undo.callback(failures.harmless(kept.unpersist))
        first._rdd, second._rdd = kept.randomSplit([1 - share, share], seed)
        return first, second

    def action(self, task: Task, partitioner: Partitioner, *, skip: bool) -> Callable[[], Any]:
        partition, pack = task.partitioning(partitioner), functools.partial(_packed_pairs, task.signature, skip)

        def to_shards(pairs: Iterator[Any]) -> Iterator[tuple[int, Shard]]:
            for worker, source, rows, skipped in partition(pack(pairs)):
                yield worker, Shard.of(source, skipped, rows)

        return _training(task, self._rdd.mapPartitions(to_shards).partitionBy(partitioner.workers, int))

    def scan(self, signature: Signature, work: Work, *, skip: bool) -> list[Any]:
        results = self._rdd.mapPartitions(lambda pairs: [tasks.scan(work, _packed_pairs(signature, skip, pairs))])
        return tasks.unless_invalid(results.collect())


class ArraySource(Arrays):
    accepted = "a Spark DataFrame, an RDD of (x, y), or arrays"

    def partitions(self) -> None:
        """Arrays have none."""

    def split(self, share: float, seed: int, undo: ExitStack) -> tuple[ArraySource, ArraySource]:
        """As in Keras, the last rows are the ones to validate on."""
        first, second, edge = copy.copy(self), copy.copy(self), math.floor(self.count * (1 - share))
        for half, span in ((first, slice(edge)), (second, slice(edge, None))):
            half._arrays = {key: array[span] for key, array in self._arrays.items()}
            half.count = len(range(self.count)[span])
        return first, second

    def action(self, task: Task, partitioner: Partitioner, *, skip: bool) -> Callable[[], Any]:
        shards: list[list[tuple[int, Shard]]] = [[] for _ in range(partitioner.workers)]
        task.signature.require_whole_batches(self.count, "the data")
        # With repartition=False, each worker gets one stretch of the rows.
        stretches, unit = partitioner.workers if partitioner.keep_partitions else 1, task.signature.batch_size or 1
        edges = np.linspace(0, self.count // unit, stretches + 1).astype(int) * unit
        for source, (start, end) in enumerate(itertools.pairwise(edges)):
            pieces = self.packed(task.signature, start, end, skip=skip)
            for worker, origin, rows, skipped in partitioner.shards(source, pieces):
                shards[worker].append((worker, Shard.of(origin, skipped, rows)))

        context, size = SparkContext.getOrCreate(), sum(len(shard.packed) for _, shard in itertools.chain(*shards))
        if size <= SLICE_BYTES * partitioner.workers:
            return _training(task, context.parallelize(shards, partitioner.workers).flatMap(iter))
        # Numbered, because the shuffle does not keep the order of a worker's shards.
        flat = [
            (worker, shard if shard.source == FINGERPRINT else shard._replace(source=n))
            for n, (worker, shard) in enumerate(itertools.chain(*shards))
        ]
        slices = math.ceil(size / (SLICE_BYTES - records.PIECE_BYTES))
        return _training(task, context.parallelize(flat, slices).partitionBy(partitioner.workers, int))

    def scan(self, signature: Signature, work: Work, *, skip: bool) -> list[Any]:
        """On the driver, which has the rows."""
        return [work(0, self.packed(signature, skip=skip))]


def rdd_name(kind: Kind, key: Key) -> str:
    return keyed(f"The RDD's {NAMES[kind]}", key)


def in_batches(signature: Signature, items: Iterator[Any]) -> Iterator[list[Any]]:
    size, items = min(RAGGED_BATCH_ROWS if signature.ragged else BATCH_ROWS, records.piece_rows(signature)), iter(items)
    return iter(lambda: list(itertools.islice(items, size)), [])


def rdd_part(field: Field, values: Sequence[Any]) -> list[records.Part]:
    """`values` are the x or the y of each row."""
    return [objects.to_part(_column(values, field.key), rdd_name(field.kind, field.key), field)]


def rdd_samples(kind: Kind, head: Callable[[], Sequence[Any]], several: bool | None) -> list[Sample]:
    """`head` starts a Spark job, so it is not called for a model that is known to take one tensor."""

    def sample(key: Key) -> Sample:
        return Sample(kind, key, rdd_name(kind, key), lambda: _column(head(), key))

    keys = [None] if several is False else list(by_key(next((x for x in head() if x is not None), None), several))
    return list(map(sample, keys))


def _column(values: Sequence[Any], key: Key) -> Sequence[Any]:
    def pick(value: Any) -> Any:
        try:
            return value[key]
        except (LookupError, TypeError, ValueError):
            return None

    return values if key is None else list(map(pick, values))


def _training(task: Task, shards: RDD) -> Callable[[], Any]:
    def train(keyed_shards: Iterator[tuple[int, Shard]]) -> list[None]:
        task.train(shard for _, shard in keyed_shards)
        return []

    return shards.mapPartitions(train).collect


def _pair(item: Any) -> Any:
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise DataError(f"An RDD must hold (x, y) pairs, and this one holds a {type(item).__name__}: {repr(item)[:80]}")
    return item


def _packed_pairs(signature: Signature, skip: bool, pairs: Iterator[Any]) -> Pieces:
    for batch in in_batches(signature, pairs):
        x, y = zip(*map(_pair, batch), strict=True)
        parts = [rdd_part(field, x if field.kind == "features" else y) for field in signature.fields]
        yield records.pack(signature, parts, skip=skip)
