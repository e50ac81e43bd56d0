"""Rows that are Python objects to begin with: an RDD of (x, y) or the like, or arrays on the driver."""

from __future__ import annotations

import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from pyspark import RDD, SparkContext, StorageLevel, cloudpickle

from sparktrain.data import records
from sparktrain.data.arrays import NAMES, RAGGED_BATCH_ROWS, Arrays, Several, to_part
from sparktrain.data.samples import SAMPLE_ROWS, SMALL_BYTES, Sample, by_key, keyed, within_budget
from sparktrain.data.shards import Pieces
from sparktrain.data.signature import Field, Key, Kind, Signature
from sparktrain.errors import DataError
from sparktrain.spark import failures
from sparktrain.spark.fitting.store import Cutter
from sparktrain.spark.fitting.supervisor import retried
from sparktrain.spark.sources.source import Pack, Source, Work

BATCH_ROWS = 4096
SLICE_BYTES = 48 << 20  # Driver data is sent inside tasks, which spark.rpc.message.maxSize limits to 128 MiB.
UNSHUFFLED_BYTES = 512 << 10  # Shards of arrays this small go whole into each task, and need no shuffle.


class PackedRdd(Source):
    """An RDD whose partitions `_packer` turns into packed rows."""

    _rdd: RDD

    def partitions(self) -> int:
        return self._rdd.getNumPartitions()

    def count_rows(self) -> int:
        return self._rdd.count()

    def shuffled(self, signature: Signature, cutter: Cutter, *, skip: bool) -> Callable[[], RDD]:
        pack = self._reader(signature, skip=skip)
        cells = self._rdd.mapPartitions(lambda items: cutter.on_executor(pack(items)))
        return lambda: cells.partitionBy(cutter.partitions, int)

    def kept(self, undo: ExitStack) -> Source:
        other = copy.copy(self)
        other._rdd = self._rdd.mapPartitions(iter).persist(StorageLevel.DISK_ONLY)
        undo.callback(failures.harmless(other._rdd.unpersist))
        return other

    def _map(self, function: Callable[[Iterator[Any]], Iterable[Any]], *, lazily: bool = False) -> Iterable[Any]:
        results = self._rdd.mapPartitions(function)
        return results.toLocalIterator() if lazily else results.collect()


class RddSource(PackedRdd):
    def __init__(self, rdd: RDD, several: Several) -> None:
        self._rdd, self._rows_in = rdd, lambda _: 1
        head = retried(lambda: head_of(rdd))
        self._width, self.samples = next((len(_parts(item)) for item in head if item is not None), 2), []
        for at, kind in enumerate(list(NAMES)[: self._width]):
            values = [_of_width(self._width, item)[at] for item in head]
            self.samples += rdd_samples(kind, values.copy, several["label" if kind == "weight" else kind])

    def _packer(self, signature: Signature, *, skip: bool) -> Pack:
        return functools.partial(_packed_rows, signature, self._width, skip)


class ArraySource(Arrays, Source):
    accepted = "a Spark DataFrame, an RDD of (x, y), or arrays"
    _edges: Sequence[int] = ()

    def count_rows(self) -> int:
        return self.count

    def pieces(self, signature: Signature, *, skip: bool) -> Iterator[np.ndarray]:
        return (piece for piece, _ in self.packed(signature, skip=skip))

    def split(self, share: float) -> tuple[ArraySource, ArraySource]:
        """As in Keras, the last rows are the ones to validate on."""
        first, second, edge = copy.copy(self), copy.copy(self), math.floor(self.count * (1 - share))
        for half, span in ((first, slice(edge)), (second, slice(edge, None))):
            half._arrays = {key: array[span] for key, array in self._arrays.items()}
            half.count = len(range(self.count)[span])
        return first, second

    def stretched(self, count: int, signature: Signature) -> ArraySource:
        """As `count` partitions, each a stretch of whole batches."""
        signature.require_whole_batches(self.count, "the data")
        other, unit = copy.copy(self), signature.batch_size or 1
        other._edges = (np.linspace(0, self.count // unit, count + 1).astype(int) * unit).tolist()
        return other

    def shuffled(self, signature: Signature, cutter: Cutter, *, skip: bool) -> Callable[[], RDD]:
        cells = list(itertools.chain.from_iterable(self.scan(signature, cutter.cut, skip=skip)))
        context = SparkContext.getOrCreate()
        if (size := sum(len(cell) for _, cell in cells)) > min(SLICE_BYTES, UNSHUFFLED_BYTES):
            slices = math.ceil(size / (SLICE_BYTES - records.PIECE_BYTES))
            return lambda: context.parallelize(cells, slices).partitionBy(cutter.partitions, int)
        parts: list[list[bytes]] = [[] for _ in range(cutter.partitions)]
        for part, cell in cells:
            parts[part].append(cell)
        return lambda: context.parallelize(parts, len(parts))

    def scan(self, signature: Signature, work: Work, *, skip: bool) -> list[Any]:
        """On the driver, which has the rows."""
        stretches = enumerate(itertools.pairwise(self._edges or [0, self.count]))
        return [work(number, self.packed(signature, *ends, skip=skip)) for number, ends in stretches]


def head_of(rdd: RDD) -> list[Any]:
    """The first items, or fewer if they are large."""

    def take(count: int, least: int, most: int) -> list[Any]:
        return sized.filter(lambda pair: least <= pair[0] <= most).values().take(count)

    sized = rdd.map(lambda item: (len(cloudpickle.dumps(item)), item))
    first = sized.map(lambda pair: pair if pair[0] <= SMALL_BYTES else (pair[0], None))
    return within_budget(first.take(SAMPLE_ROWS), take)


def rdd_name(kind: Kind, key: Key) -> str:
    return keyed(f"The RDD's {NAMES[kind]}", key)


def in_batches(signature: Signature, items: Iterator[Any]) -> Iterator[list[Any]]:
    size, items = min(RAGGED_BATCH_ROWS if signature.ragged else BATCH_ROWS, records.piece_rows(signature)), iter(items)
    return iter(lambda: list(itertools.islice(items, size)), [])


def rdd_part(field: Field, values: Sequence[Any]) -> list[records.Part]:
    """`values` are the x or the y of each row."""
    return [to_part(_column(values, field.key), rdd_name(field.kind, field.key), field)]


def rdd_samples(kind: Kind, head: Callable[[], Sequence[Any]], several: bool | None) -> list[Sample]:
    """`head` may start a Spark job, so it is not called for a model that is known to take one tensor."""

    def sample(key: Key) -> Sample:
        return Sample(kind, key, rdd_name(kind, key), lambda: _column(head(), key))

    first = {None: None} if several is False else by_key(next((x for x in head() if x is not None), None), several)
    # An output need not be weighted.
    return [sample(key) for key, value in first.items() if value is not None or kind != "weight" or key is None]


def _column(values: Sequence[Any], key: Key) -> Sequence[Any]:
    def pick(value: Any) -> Any:
        try:
            return value[key]
        except (LookupError, TypeError, ValueError):
            return None

    return values if key is None else list(map(pick, values))


def _parts(item: Any) -> Sequence[Any]:
    """As Keras takes them from a dataset: (x, y), (x, y, sample_weight), or x alone."""
    if (isinstance(item, tuple) and 1 <= len(item) <= 3) or (isinstance(item, list) and len(item) == 2):
        return item
    if isinstance(item, str | np.ndarray | dict) or hasattr(item, "toArray"):
        return (item,)
    raise _not_a_row(item)


def _of_width(width: int, item: Any) -> Sequence[Any]:
    if len(parts := (item,) if width == 1 and item is None else _parts(item)) != width:
        raise _not_a_row(item)
    return parts


def _not_a_row(item: Any) -> DataError:
    return DataError(
        f"An RDD must hold (x, y) pairs, and this one holds a {type(item).__name__}: {repr(item)[:80]}\n"
        "(x, y, sample_weight) or (x,) will do too, if all rows are alike."
    )


def _packed_rows(signature: Signature, width: int, skip: bool, items: Iterator[Any]) -> Pieces:
    for batch in in_batches(signature, items):
        columns = dict(zip(NAMES, zip(*(_of_width(width, item) for item in batch), strict=True), strict=False))
        yield records.pack(signature, [rdd_part(field, columns[field.kind]) for field in signature.fields], skip=skip)
