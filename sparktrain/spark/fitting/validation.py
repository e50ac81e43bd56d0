"""What a fit validates on, and where: few rows on the driver, and many on the executors."""

from __future__ import annotations

import functools
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sparktrain.data.signature import Signature
from sparktrain.data.splitting import Split
from sparktrain.errors import SettingError, StorageError
from sparktrain.framework.callbacks import Validate
from sparktrain.spark.bundle import ModelBundle, is_distributed
from sparktrain.spark.cluster import Cluster
from sparktrain.spark.connect import ConnectCluster
from sparktrain.spark.scoring import evaluate, inference
from sparktrain.spark.scoring.evaluate import Measure
from sparktrain.spark.sources.pairs import ArraySource
from sparktrain.spark.sources.source import Source

DRIVER_ROWS, DRIVER_BYTES = 100_000, 256 << 20  # Beyond either, a Spark job is quicker than the driver.
SALTS = 8


class Validating(NamedTuple):
    rows: Source  # Those that are left to train on.
    held: Source | None = None  # Those that a split took from them.
    validate: Validate | None = None
    needs_slots: bool = False  # It runs a Spark job, so workers must give up their task slots meanwhile.


@dataclass(frozen=True)
class Validation:
    data: Source | None
    share: float
    batch_size: int | None  # None is that of training.

    @classmethod
    def checked(cls, bundle: ModelBundle, data: Any, share: float, batch_size: int | None) -> Validation:
        """As in Keras, `data` wins over a `share` of the training rows."""
        if data is None:
            return cls(None, share, batch_size)
        if is_distributed(data):
            return cls(bundle.source(data), 0.0, batch_size)
        if isinstance(data, tuple | list) and 1 <= len(data) <= 3:
            return cls(bundle.source(*data), 0.0, batch_size)
        raise SettingError(
            "validation_data must be a DataFrame, an RDD of (x, y), or a tuple (x, y) or (x, y, sample_weight), "
            f"not a {type(data).__name__}."
        )

    def prepare(
        self,
        bundle: ModelBundle,
        source: Source,
        batch_size: int,
        undo: ExitStack,
        cluster: Cluster | ConnectCluster | None,
    ) -> Validating:
        """`cluster` is given if its workers can give up their slots between epochs."""
        if not (self.data or self.share):
            return Validating(source)
        signature = bundle.signature((self.data or source).samples)
        source, held, found = self._divided(source, signature, undo, skip=bundle.skip)
        evaluate.check_counts(bool(found.rows), found.skipped, "The validation data")
        signature.require_whole_batches(found.rows, "the validation data")
        batch_size, split = self.batch_size or batch_size, held if self.share else None
        if cluster and not isinstance(held, ArraySource) and (found.rows > DRIVER_ROWS or found.nbytes > DRIVER_BYTES):
            kept = split or (held.kept(undo) if isinstance(cluster, Cluster) else held)  # Connect may allow no caching.
            return Validating(
                source, split, lambda: inference.on_executors(bundle, cluster, kept, signature, batch_size)[0], True
            )
        pieces = found.pieces or held.pieces(signature, skip=bundle.skip)
        return Validating(source, split, bundle.handle.scorer(signature, batch_size).validator(_spooled(pieces, undo)))

    def _divided(
        self, source: Source, signature: Signature, undo: ExitStack, *, skip: bool
    ) -> tuple[Source, Source, Measure]:
        measure = functools.partial(evaluate.measure, signature=signature, most_bytes=DRIVER_BYTES // 4, skip=skip)
        if self.data:
            return source, self.data, measure(self.data)
        if isinstance(source, ArraySource):
            first, last = source.split(self.share)
            return first, last, measure(last)
        # The halves are read by different jobs, and a sort or a join may put the rows in other partitions for each.
        whole = source.kept(undo)
        for split in (Split(self.share, salt) for salt in range(SALTS)):
            found = measure(whole, split=split)
            if split.is_fair(found.rows, found.rows + found.others):
                break
        return (
            whole.where(functools.partial(split.side, False)),
            whole.where(functools.partial(split.side, True)),
            found,
        )


def _spooled(pieces: Iterable[np.ndarray], undo: ExitStack) -> Callable[[], Iterator[np.ndarray]]:
    """What reads them again, from the driver's disk if they are many."""
    file, count = undo.enter_context(tempfile.SpooledTemporaryFile(DRIVER_BYTES)), 0  # noqa: SIM115
    for piece in pieces:
        try:
            pickle.dump(piece, file)
        except OSError as error:
            raise StorageError(
                f"Cannot keep the validation rows in {tempfile.gettempdir()}: {error.strerror}."
            ) from None
        count += 1

    def read() -> Iterator[np.ndarray]:
        file.seek(0)
        return (pickle.load(file) for _ in range(count))

    return read
