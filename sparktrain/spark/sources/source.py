"""The three kinds of data that a model takes (a DataFrame, an RDD or arrays), behind one interface."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, Protocol

import numpy as np
from pyspark import TaskContext

from sparktrain.data.fingerprint import Fingerprint
from sparktrain.data.samples import Sample
from sparktrain.data.shards import Pieces
from sparktrain.data.signature import Signature
from sparktrain.spark.fitting.store import Cutter

# Takes a partition's number and its rows, and returns something that can be pickled.
Work = Callable[[int, Pieces], Any]
Keep = Callable[[int, Pieces], Pieces]


class Source(Protocol):
    samples: list[Sample]

    def partitions(self) -> int | None:
        """None for arrays, which have none."""

    def count_rows(self) -> int:
        """With invalid ones. It may run a Spark job."""

    def where(self, keep: Keep) -> Source:
        """The rows that `keep` leaves of each partition. Not for arrays."""

    def pieces(self, signature: Signature, *, skip: bool) -> Iterator[np.ndarray]:
        """The valid rows, on the driver. It holds one partition at a time."""

    def shuffled(self, signature: Signature, cutter: Cutter, *, skip: bool) -> Callable[[], Any]:
        """What gives the cells of the shards, as the cluster's store takes them. It may run a Spark job."""

    def kept(self, undo: ExitStack) -> Source:
        """The same rows in the same partitions, which Spark keeps on disk from their first reading."""

    def scan(self, signature: Signature, work: Work, *, skip: bool) -> list[Any]:
        """Run `work` on each partition. Invalid rows raise DataError, unless `skip`."""


def filtered(keep: Keep | None, pack: Callable[[Any], Pieces], items: Any) -> Pieces:
    """On an executor."""
    return keep(TaskContext.get().partitionId(), pack(items)) if keep else pack(items)


def fingerprint_of(source: Source, signature: Signature, *, skip: bool) -> Fingerprint:
    """The fingerprint of the valid rows. It takes a pass over them."""
    return sum(source.scan(signature, Fingerprint.of_pieces, skip=skip), Fingerprint())
