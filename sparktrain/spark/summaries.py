"""The executors' side of `adapt`: one pass that checks the rows, counts their tokens and takes their moments."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark import TaskContext

from sparktrain.data import records
from sparktrain.data.signature import Field
from sparktrain.errors import DataError, ModelError
from sparktrain.spark import devices, failures
from sparktrain.spark.fitting import tasks
from sparktrain.spark.sources import arrow

# A row is a token of one layer with its counts; or with PARTITION for `layer`, one partition's pickled `Totals`.
SCHEMA = "layer int, text binary, number long, count long, rows long"
PARTITION = -1
VOCABULARY_LIMIT = 1_000_000  # Of a layer with no max_tokens.
PIECE_VALUES = 1 << 20


@dataclass(frozen=True)
class Moments:
    count: int = 0
    mean: Any = 0.0
    squares: Any = 0.0  # Of the differences from the mean. Sums of plain squares would cancel for large values.

    def __add__(self, other: Moments) -> Moments:
        count, step = self.count + other.count, other.mean - self.mean
        share = other.count / max(count, 1)
        return Moments(count, self.mean + step * share, self.squares + other.squares + step**2 * self.count * share)


@dataclass(frozen=True)
class Totals:
    rows: int
    moments: dict[int, Moments]  # By layer.
    error: DataError | ModelError | None = None


@dataclass(frozen=True)
class Numbers:
    """The columns of a layer that takes numbers. With `reduced` axes it wants their moments, and else only a check."""

    columns: dict[int, str]  # Their positions, and their names in messages.
    shape: tuple[Any, ...]  # Of a row.
    reduced: tuple[int, ...] | None

    def moments(self, batch: pa.RecordBatch) -> Moments:
        field, total = Field("features", self.shape, "float64"), Moments()
        step = max(1, PIECE_VALUES // field.size)
        for start in range(0, len(batch), step):
            parts = [
                arrow.to_part(batch.column(at).slice(start, step), name, field) for at, name in self.columns.items()
            ]
            for part in parts:
                causes = [fault.cause for fault in part.faults if fault.rows.any()]
                causes += [records.NAN] * bool(np.isnan(part.values).any())
                causes += ["holds infinity"] * bool(np.isinf(part.values).any())
                if causes:
                    message = f"{part.column} {causes[0]}.\nFix those rows, or filter them out."
                    raise DataError(message, column=part.column, fault=causes[0])
            values = np.concatenate([part.values for part in parts], axis=-1, dtype=np.float64)
            # Rows that differ in length are one long row.
            values = values.reshape((1, -1, *self.shape[1:]) if field.varies else (-1, *self.shape))
            if self.reduced is not None and values.size:
                mean = values.mean(self.reduced)
                count = values.size // mean.size
                total += Moments(count, mean, values.var(self.reduced) * count)
        return total


@dataclass(frozen=True)
class Tokens:
    """The columns of a lookup layer."""

    columns: dict[int, str]
    layer: str  # As a message names it.
    text: bool
    limit: int | None  # None if the layer has max_tokens.
    splitter: bytes | None = None  # Of a TextVectorization: a pickled function that makes its `Split`.
    backend: str = ""

    def too_many(self, count: int | None = None) -> DataError:
        found = f"{count:,} tokens, over the limit of" if count else "more tokens than the limit of"
        return DataError(
            f"{self.layer} would have {found} {self.limit:,} for a layer with no max_tokens.\n"
            "Set max_tokens, to keep the most frequent. For ids, use Hashing or a ServerEmbedding."
        )

    def of(self, batch: pa.RecordBatch, split: Split | None) -> pa.Table:
        """Each token, with the number of its row."""
        tokens, rows = [], []
        for at, name in self.columns.items():
            values, owners = batch.column(at), np.arange(len(batch))
            while not values.null_count and arrow.is_list(values.type):
                values, owners = values.flatten(), owners.repeat(values.value_lengths().to_numpy())
            if values.null_count or (pa.types.is_floating(values.type) and pc.any(pc.is_nan(values)).as_py()):
                fault = records.NULL if values.null_count else records.NAN
                raise DataError(f"{name} {fault}.", column=name, fault=fault)
            try:
                values = values.cast(pa.large_binary() if self.text else pa.int64())
            except pa.ArrowInvalid:
                raise DataError(f"{name} holds fractions, where {self.layer} needs whole numbers.") from None
            if split and len(values):
                found, counts = split(values.to_numpy(zero_copy_only=False))
                values, owners = pa.array(found, pa.large_binary()), owners.repeat(counts)
            tokens.append(values)
            rows.append(owners)
        return pa.table({"token": pa.concat_arrays(tokens), "row": np.concatenate(rows)})

    def split(self) -> Split | None:
        if not self.splitter:
            return None
        tasks.prepare_process(self.backend)
        devices.claim(TaskContext.get(), "auto", self.backend)  # For later tasks. Text needs no GPU that works.
        return pickle.loads(self.splitter)()


# Takes texts, and gives all their tokens, and how many each has.
Split = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


def summarize(layers: Sequence[Numbers | Tokens], batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """A fault of the rows is sent as a result, since Spark would retry the task in vain."""
    with failures.reported():
        rows, error = 0, None
        moments = {at: Moments() for at, one in enumerate(layers) if isinstance(one, Numbers)}
        counters = {at: _Counter(one) for at, one in enumerate(layers) if isinstance(one, Tokens)}
        try:
            for batch in batches:
                rows += len(batch)
                for at, one in enumerate(layers):
                    if isinstance(one, Numbers):
                        moments[at] += one.moments(batch)
                    else:
                        yield _rows(at, *counters[at].count(batch))
        except (DataError, ModelError) as fault:
            error = fault
        totals = pa.array([pickle.dumps(Totals(rows, moments, error))], pa.large_binary())
        yield _rows(PARTITION, totals, pa.array([1]), pa.array([0]))


class _Counter:
    """Spark adds the counts up. This only watches for a vocabulary that is too large already, to stop early."""

    def __init__(self, tokens: Tokens) -> None:
        self._tokens, self._split = tokens, tokens.split()
        self._seen: list[pa.Array] = []
        self._unmerged = 0

    def count(self, batch: pa.RecordBatch) -> tuple[pa.Array, pa.Array, pa.Array]:
        table = self._tokens.of(batch, self._split)
        counted = table.group_by("token").aggregate([("row", "count"), ("row", "count_distinct")])
        tokens, counts, rows = (counted[name].combine_chunks() for name in ("token", "row_count", "row_count_distinct"))
        if limit := self._tokens.limit:
            self._seen.append(tokens)
            self._unmerged += len(tokens)
        if limit and self._unmerged > limit:
            self._seen, self._unmerged = [pa.concat_arrays(self._seen).unique()], 0
            if len(self._seen[0]) > limit:
                raise self._tokens.too_many()
        return tokens, counts, rows


def _rows(layer: int, tokens: pa.Array, counts: pa.Array, rows: pa.Array) -> pa.RecordBatch:
    size, is_text = len(tokens), pa.types.is_large_binary(tokens.type)
    text = tokens.cast(pa.binary()) if is_text else pa.nulls(size, pa.binary())
    columns = [pa.array(np.full(size, layer, np.int32)), text, pa.nulls(size, pa.int64()) if is_text else tokens]
    return pa.RecordBatch.from_arrays([*columns, counts, rows], ["layer", "text", "number", "count", "rows"])
