"""Rows that are read, checked and packed once, for many fits."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
from pyspark import TaskContext

from sparktrain.data.samples import Sample, keyed
from sparktrain.data.shards import Pieces, unpacked
from sparktrain.data.signature import Field, Signature
from sparktrain.errors import DataError
from sparktrain.spark.cluster import Cluster
from sparktrain.spark.connect import ConnectCluster
from sparktrain.spark.fitting.store import Cutter, RddStore, cells_in
from sparktrain.spark.sources.pairs import PackedRdd
from sparktrain.spark.sources.source import Pack, Source, fingerprint_of

POLL_SECONDS = 0.2


class PreparedData:
    """What `SparkModel.prepare` returns. Spark holds the rows until `unpersist`, or the end of a `with` block."""

    def __init__(
        self, source: Source, cluster: Cluster | ConnectCluster, rows: int, undo: ExitStack, *, skip: bool
    ) -> None:
        self._source: Source | None = source
        self._cluster, self._rows, self._undo = cluster, rows, undo
        self._skip = skip  # Rows that are only kept still hold the invalid ones.

    def unpersist(self) -> None:
        """Free the rows. It is safe to call again."""
        self._source = None
        self._undo.close()

    def __enter__(self) -> PreparedData:
        return self

    def __exit__(self, *_: object) -> None:
        self.unpersist()

    def __repr__(self) -> str:
        return f"<PreparedData: {self._rows:,} rows{'' if self._source else ', unpersisted'}>"

    def _open(self) -> Source:
        if self._source is None:
            raise DataError("These prepared rows have been freed by unpersist(), or by the end of their `with` block.")
        return self._source


def prepare(
    source: Source,
    signature: Signature,
    cluster: Cluster | ConnectCluster,
    workers: int | None,
    *,
    shuffle: bool,
    skip: bool,
) -> PreparedData:
    """Without `shuffle`, and under Spark Connect, the rows are only checked and kept, and each fit packs them."""
    samples = [replace(one, head=functools.partial(copy.copy, one.head())) for one in source.samples]
    with ExitStack() as undo:
        if shuffle and isinstance(cluster, Cluster):
            store, abort = RddStore(signature, cluster.context), cluster.abort()
            undo.callback(store.free)
            cutter = Cutter(Cutter.parts_for(workers or cluster.slots_now(), source.partitions()), abort)
            shuffled = source.shuffled(signature, cutter, skip=skip)
            job = cluster.start(lambda: store.fill(shuffled, cutter), abort, None, "sparktrain: prepare")
            try:
                while not job.wait(POLL_SECONDS):
                    pass
            finally:
                job.cancel()
            rows, source = store.manifest.rows, StoredSource(store, samples)
        else:
            source = copy.copy(source.kept(undo))
            rows, source.samples = fingerprint_of(source, signature, skip=skip).rows, samples
        if not rows:
            raise DataError("The data has no valid rows.")
        return PreparedData(source, cluster, rows, undo.pop_all(), skip=skip)


class StoredSource(PackedRdd):
    """Shards as a source, so that any run can read them, also one that cuts them anew."""

    def __init__(self, store: RddStore, samples: Sequence[Sample]) -> None:
        self._rdd, self.samples, self._stored = store.cells, list(samples), store.signature
        self._store, self._manifest = store, store.manifest

    @property
    def store(self) -> RddStore | None:
        """The store, unless this is only a part of its rows."""
        return None if self._keep else self._store

    def count_rows(self) -> int:
        return self._manifest.rows

    def kept(self, undo: ExitStack) -> Source:
        return self

    def require_match(self, signature: Signature) -> None:
        """Rows are checked and packed for the tensors of one model. Another must take the very same."""
        # Rows are filled up only when a batch is made.
        have, need = (
            {(one.kind, one.key): replace(one, shortest=1) for one in some.fields} for some in (self._stored, signature)
        )
        remedy = "Call prepare with this model."
        for kind, key in {**need, **have}:
            if (one := have.get((kind, key))) != (other := need.get((kind, key))):
                raise DataError(
                    f"The model does not match the prepared rows. As {keyed(kind, key)} it takes {_described(other)}, "
                    f"and they have {_described(one)}.\n{remedy}"
                )
        if list(have) != list(need):
            raise DataError(f"The model takes its tensors in another order than the prepared rows have.\n{remedy}")
        if (signature.batch_size or 1) > 1 and not signature.stateful:
            raise DataError(f"The prepared rows are shuffled, and the model takes only whole batches.\n{remedy}")
        if signature.stateful:
            raise DataError(
                f"The prepared rows are shuffled, and the stateful layer {signature.stateful!r} needs them in order."
                f"\n{remedy}"
            )

    def _packer(self, signature: Signature, *, skip: bool) -> Pack:
        self.require_match(signature)
        return functools.partial(_unpacked, self._stored, self._manifest.skipped)


def _unpacked(signature: Signature, skipped: int, items: Iterable[Any]) -> Pieces:
    if TaskContext.get().partitionId() == 0:
        yield np.zeros(0, object if signature.ragged else signature.record), skipped
    yield from unpacked(cells_in(items), signature)


def _described(field: Field | None) -> str:
    if field is None:
        return "nothing"
    traits = {
        f"from 0 to {(field.classes or 0) - 1}": field.classes,
        f"or {field.ignored_class}": field.ignored_class is not None,
        "from 0 to 1": field.unit,
        "one-hot": field.one_hot,
        "as ids": field.exact,
        "sparse": field.sparse,
        "padded": field.padded,
        "unpadded": field.unpadded,
        "with NaN": field.keeps_nan,
    }
    return ", ".join([f"{field.dtype} of shape {field.shape}", *(name for name, has in traits.items() if has)])
