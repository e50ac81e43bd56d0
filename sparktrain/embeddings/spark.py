"""Trained embedding tables on the executors, for prediction and as DataFrames.

A large one travels as a file. Each executor fetches it once, and its Python workers map it and share its pages.
"""

from __future__ import annotations

import functools
import hashlib
import secrets
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from sparktrain.embeddings.contents import Contents, Table
from sparktrain.errors import StorageError
from sparktrain.protocol.tensors import raw

if TYPE_CHECKING:
    from sparktrain.framework.training import PackedModel
    from sparktrain.spark.broadcasts import SentFile
    from sparktrain.spark.cluster import Cluster
    from sparktrain.spark.connect import ConnectCluster
    from sparktrain.spark.shipping import ShippedModel

INLINE_BYTES = 256 << 10  # Up to this size, a table is pickled with the task.
PIECE_BYTES = 16 << 20

# The same contents are sent once in a session.
_sent: weakref.WeakKeyDictionary[Contents, weakref.WeakKeyDictionary[Any, SentTable]] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


@dataclass(frozen=True)
class SentTable:
    name: str  # It differs whenever the vectors do.
    seed: int
    shape: tuple[int, ...]
    source: Contents | SentFile

    def open(self) -> Contents:
        """On an executor."""
        if isinstance(self.source, Contents):
            return self.source
        path = self.source.open()
        ids = np.memmap(path, np.int64, "r", shape=self.shape[:1])
        return Contents(self.seed, ids, np.memmap(path, np.float32, "r", ids.nbytes, self.shape))


@dataclass(frozen=True)
class ModelWithTables:
    model: ShippedModel
    tables: dict[str, SentTable]

    @property
    def digest(self) -> str:
        return " ".join([self.model.digest, *(table.name for table in self.tables.values())])

    def open(self) -> PackedModel:
        return replace(self.model.open(), tables={key: table.open() for key, table in self.tables.items()})


def attach(shipped: ShippedModel, serialized: PackedModel, cluster: Cluster | ConnectCluster) -> ShippedModel:
    """A model is shipped without its tables, which training does not need. Inference does, so this sends them."""
    return ModelWithTables(shipped, {key: _send(contents, cluster) for key, contents in serialized.tables.items()})


def _send(contents: Contents, cluster: Cluster | ConnectCluster) -> SentTable:
    if contents.nbytes <= INLINE_BYTES:
        digest = hashlib.sha256(b"".join([str(contents.seed).encode(), raw(contents.ids), raw(contents.vectors)]))
        return SentTable(digest.hexdigest(), contents.seed, contents.vectors.shape, contents)
    with _lock:
        by_session = _sent.setdefault(contents, weakref.WeakKeyDictionary())
        if cluster.session not in by_session:
            name = f"sparktrain-table-{secrets.token_hex(8)}"
            file = cluster.send_file(name, functools.partial(_write, contents))
            by_session[cluster.session] = SentTable(name, contents.seed, contents.vectors.shape, file)
        return by_session[cluster.session]


def as_frame(session: Any, cluster: Cluster | ConnectCluster, table: Table, contents: Contents) -> Any:
    """Every id of a table of fixed size, and otherwise those that are held."""
    sent = _send(contents, cluster)

    def look_up(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        opened = sent.open()
        for batch in batches:
            numbers = batch.column(0).to_numpy()
            ids = numbers if table.input_dim else np.asarray(opened.ids[numbers])
            starts = np.arange(len(ids) + 1, dtype=np.int32) * table.output_dim
            vectors = pa.ListArray.from_arrays(starts, opened.look_up(table, ids).reshape(-1))
            yield pa.RecordBatch.from_arrays([pa.array(ids), vectors], ["id", "vector"])

    return session.range(table.input_dim or len(contents.ids)).mapInArrow(look_up, "id long, vector array<float>")


def _write(contents: Contents, path: Path) -> None:
    """The ids in rising order, and then their vectors."""
    count, order = max(1, PIECE_BYTES // contents.vectors[0].nbytes), contents.order
    try:
        with path.open("wb") as stream:
            for values in (contents.ids, contents.vectors):
                for first in range(0, len(values), count):
                    span = slice(first, first + count)
                    stream.write(raw(values[span if order is None else order[span]]))
    except OSError as error:
        path.unlink(missing_ok=True)
        raise StorageError(f"Cannot stage a table for the executors in {path.parent}: {error.strerror}.") from None
