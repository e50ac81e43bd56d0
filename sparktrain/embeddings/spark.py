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
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from sparktrain.embeddings.contents import Contents, Table
from sparktrain.errors import StorageError
from sparktrain.protocol.tensors import raw
from sparktrain.spark import failures
from sparktrain.spark.broadcasts import INLINE_BYTES, SentFile

if TYPE_CHECKING:
    from sparktrain.spark.cluster import Cluster
    from sparktrain.spark.connect import ConnectCluster

PIECE_BYTES = 16 << 20

# The same rows are sent once in a session.
_sent: weakref.WeakKeyDictionary[Contents, weakref.WeakKeyDictionary[Any, Sent]] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


@dataclass(frozen=True)
class Sent:
    name: str  # It differs whenever the rows do.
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


def send(contents: Contents, cluster: Cluster | ConnectCluster) -> Sent:
    if contents.nbytes <= INLINE_BYTES:
        digest = hashlib.sha256(b"".join([str(contents.seed).encode(), raw(contents.ids), raw(contents.vectors)]))
        return Sent(digest.hexdigest(), contents.seed, contents.vectors.shape, contents)
    with _lock:
        by_session = _sent.setdefault(contents, weakref.WeakKeyDictionary())
        if cluster.session not in by_session:
            name = f"sparktrain-table-{secrets.token_hex(8)}"
            file = cluster.send_file(name, functools.partial(_write, contents))
            by_session[cluster.session] = Sent(name, contents.seed, contents.vectors.shape, file)
        return by_session[cluster.session]


def as_frame(session: Any, cluster: Cluster | ConnectCluster, table: Table, contents: Contents) -> Any:
    """Every id of a table of fixed size, and otherwise those that are held."""
    cluster.prepare()
    sent = send(contents, cluster)

    def rows(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        opened = sent.open()
        for batch in batches:
            numbers = batch.column(0).to_numpy()
            ids = numbers if table.input_dim else np.asarray(opened.ids[numbers])
            starts = np.arange(len(ids) + 1, dtype=np.int32) * table.output_dim
            vectors = pa.ListArray.from_arrays(starts, opened.look_up(table, ids).reshape(-1))
            yield pa.RecordBatch.from_arrays([pa.array(ids), vectors], ["id", "vector"])

    with failures.quietly():
        return session.range(table.input_dim or len(contents.ids)).mapInArrow(rows, "id long, vector array<float>")


def _write(contents: Contents, path: Path) -> None:
    """The ids in rising order, and then their vectors."""
    count, order = max(1, PIECE_BYTES // contents.vectors[0].nbytes), contents.order
    try:
        with path.open("wb") as stream:
            for values in (contents.ids, contents.vectors):
                for first in range(0, len(values), count):
                    rows = slice(first, first + count)
                    stream.write(raw(values[rows if order is None else order[rows]]))
    except OSError as error:
        path.unlink(missing_ok=True)
        raise StorageError(f"Cannot stage a table for the executors in {path.parent}: {error.strerror}.") from None
