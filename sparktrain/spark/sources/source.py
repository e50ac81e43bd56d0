"""The kinds of data that a model takes (a DataFrame, an RDD, arrays or prepared rows), behind one interface."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
from pyspark import TaskContext

from sparktrain.data import shards
from sparktrain.data.fingerprint import Fingerprint
from sparktrain.data.samples import Sample
from sparktrain.data.shards import Pieces
from sparktrain.data.signature import Signature
from sparktrain.errors import DataError, ModelError
from sparktrain.spark import failures
from sparktrain.spark.fitting.store import Cutter

# Takes a partition's number and its rows, and returns something that can be pickled.
Work = Callable[[int, Pieces], Any]
Pack = Callable[[Iterator[Any]], Pieces]  # Checks and packs the items of one partition.


class Source:
    """Rows in partitions. A subclass says how to pack a partition, and how Spark runs a function on each."""

    samples: list[Sample]
    _keep: Callable[[int, Pieces], Pieces] | None = None
    _rows_in: Callable[[Any], int] | None = None  # Counts the rows in an item of a partition, without packing them.

    def partitions(self) -> int | None:
        """The number of partitions, or None for arrays."""
        return None

    def count_rows(self) -> int:
        """Count all rows, also the invalid ones. It may run a Spark job."""
        raise NotImplementedError

    def shuffled(self, signature: Signature, cutter: Cutter, *, skip: bool) -> Callable[[], Any]:
        """A function that gives the cells of the shards, as the cluster's store takes them. It may run a Spark job."""
        raise NotImplementedError

    def kept(self, undo: ExitStack) -> "Source":
        """The same rows in the same partitions, which later jobs read without computing them again."""
        return self

    def where(self, keep: Callable[[int, Pieces], Pieces]) -> "Source":
        """The rows that `keep` leaves of each partition. Arrays are divided by `split` instead."""
        other = copy.copy(self)
        other._keep = keep
        return other

    def pieces(self, signature: Signature, *, skip: bool) -> Iterable[np.ndarray]:
        """The valid rows, on the driver, which holds one partition at a time."""
        read = self._reader(signature, skip=skip)
        return self._map(lambda items: (piece for piece, _ in read(items)), lazily=True)

    def scan(self, signature: Signature, work: Work, *, skip: bool) -> list[Any]:
        """Run `work` on each partition. Invalid rows raise DataError, unless `skip`."""
        read = self._reader(signature, skip=skip)
        results = list(self._map(lambda items: [_result_or_error(work, read(items))]))
        for result in results:
            if isinstance(result, DataError | ModelError):
                raise result
        return results

    def count_by_partition(self, signature: Signature, *, skip: bool) -> dict[int, int]:
        """Count the rows to train on. They are packed for that only if some may be left out."""
        if skip or self._keep or not (rows_in := self._rows_in):
            return dict(self.scan(signature, shards.count, skip=skip))
        return dict(self._map(lambda items: [(TaskContext.get().partitionId(), sum(map(rows_in, items)))]))

    def _reader(self, signature: Signature, *, skip: bool) -> Pack:
        pack, keep = self._packer(signature, skip=skip), self._keep
        return lambda items: keep(TaskContext.get().partitionId(), pack(items)) if keep else pack(items)

    def _packer(self, signature: Signature, *, skip: bool) -> Pack:
        raise NotImplementedError

    def _map(self, function: Callable[[Iterator[Any]], Iterable[Any]], *, lazily: bool = False) -> Iterable[Any]:
        """Bring to the driver what `function` yields for each partition; if `lazily`, one partition at a time."""
        raise NotImplementedError


def _result_or_error(work: Work, pieces: Pieces) -> Any:
    """Run `work` on this task's partition. A fault of the rows or the model is returned, as Spark would retry it.

    An error that was caused by other code, such as a transform, fails the task: it may be this executor's alone.
    """
    with failures.reported():
        try:
            return work(TaskContext.get().partitionId(), pieces)
        except (DataError, ModelError) as error:
            if error.__cause__:
                raise
            return error


def fingerprint_of(source: Source, signature: Signature, *, skip: bool) -> Fingerprint:
    """The fingerprint of the valid rows. It takes a pass over them."""
    return sum(source.scan(signature, Fingerprint.of_pieces, skip=skip), Fingerprint())
