"""The three kinds of data that a model takes (a DataFrame, an RDD or arrays), behind one interface."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Protocol

from pyspark import RDD

from sparktrain.data.fingerprint import Fingerprint
from sparktrain.data.samples import Sample
from sparktrain.data.signature import Signature
from sparktrain.spark.partitioning import Partitioner, Pieces
from sparktrain.spark.shards import Cutter
from sparktrain.spark.tasks import Task

# Takes a partition's number and its rows, and returns something that can be pickled.
Work = Callable[[int, Pieces], Any]


class Source(Protocol):
    samples: list[Sample]

    def partitions(self) -> int | None:
        """None for arrays, which have none."""

    def count_rows(self) -> int:
        """With invalid ones. It may run a Spark job."""

    def split(self, share: float, seed: int, undo: ExitStack) -> tuple[Source, Source]:
        """The rows to train on, and `share` of them to validate on.

        The halves are read by different jobs, and a sort or a join may arrange the rows anew for each. So Spark keeps
        one arrangement on disk, until `undo` is closed.
        """

    def action(self, task: Task, partitioner: Partitioner, *, skip: bool) -> Callable[[], Any]:
        """The Spark action that sends each worker rows of its own, and runs it."""

    def shuffled(self, signature: Signature, cutter: Cutter, *, skip: bool) -> Callable[[], RDD]:
        """What gives the cells of the shards, in the cutter's partitions. It may run a Spark job."""

    def kept(self, undo: ExitStack) -> Source:
        """The same rows in the same partitions, which Spark keeps on disk from their first reading."""

    def scan(self, signature: Signature, work: Work, *, skip: bool) -> list[Any]:
        """Run `work` on each partition. Invalid rows raise DataError, unless `skip`."""


def fingerprint(source: Source, signature: Signature, *, skip: bool) -> Fingerprint:
    """The fingerprint of the valid rows. It takes a pass over them."""
    return sum(source.scan(signature, Fingerprint.of_pieces, skip=skip), Fingerprint())
