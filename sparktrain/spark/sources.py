"""The three kinds of data that a model can be given, behind one face."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, Protocol

import numpy as np

from sparktrain.data.fingerprint import Fingerprint
from sparktrain.data.samples import Sample
from sparktrain.data.signature import Signature
from sparktrain.spark.partitioning import Partitioner
from sparktrain.spark.tasks import Task

# Takes a partition's number and its (records, rows skipped), and returns something that can be pickled.
Work = Callable[[int, Iterator[tuple[np.ndarray, int]]], Any]


class Source(Protocol):
    samples: list[Sample]

    def partitions(self) -> int | None:
        """None for arrays, which have none."""

    def split(self, share: float, seed: int, undo: ExitStack) -> tuple[Source, Source]:
        """The rows to train on, and `share` of them to validate on.

        The halves are read by different jobs, and a sort or a join may arrange the rows anew for each. So Spark keeps
        one arrangement on disk, until `undo` is closed.
        """

    def action(self, task: Task, partitioner: Partitioner, *, skip: bool) -> Callable[[], Any]:
        """What deals the rows to the workers and runs those."""

    def scan(self, signature: Signature, work: Work, *, skip: bool) -> list[Any]:
        """Run `work` on each partition. Invalid rows raise DataError, unless `skip`."""


def fingerprint(source: Source, signature: Signature, *, skip: bool) -> Fingerprint:
    """Of the valid rows. It takes a pass over them."""
    return sum(source.scan(signature, Fingerprint.of_pieces, skip=skip), Fingerprint())
