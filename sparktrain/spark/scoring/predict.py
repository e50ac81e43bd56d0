"""Prediction: lazy and on the executors for a DataFrame or an RDD, and on the driver for arrays."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import functions as sql
from pyspark.sql import types

from sparktrain.data import ragged, records
from sparktrain.data.signature import Signature, fill
from sparktrain.errors import DataError, ModelError
from sparktrain.framework.inference import Group, Inference
from sparktrain.spark import failures, sessions
from sparktrain.spark.scoring.model_cache import CachedModel
from sparktrain.spark.sources import pairs
from sparktrain.spark.sources.columns import Packer, Selection, quoted
from sparktrain.spark.sources.parquet import DirectColumns

_SPARK = {
    "float32": types.FloatType(),
    "float64": types.DoubleType(),
    "int64": types.LongType(),
    "bool": types.BooleanType(),
    "string": types.StringType(),
}


@dataclass(frozen=True)
class OutputType:
    rank: int
    dtype: str  # A key of _SPARK.

    @classmethod
    def of(cls, shape: Sequence[int | None], dtype: str) -> OutputType:
        if dtype not in _SPARK:
            dtype = "int64" if "int" in dtype else "float32"
        return cls(max(1, len(shape)), dtype)

    @property
    def spark(self) -> Any:
        return functools.reduce(lambda inner, _: types.ArrayType(inner), range(self.rank), _SPARK[self.dtype])

    def to_arrow(self, values: np.ndarray) -> pa.Array:
        shape = values.shape[1:] or (1,)
        flat = values.reshape(-1)
        array = pa.array(flat, pa.string()) if self.dtype == "string" else pa.array(flat.astype(self.dtype, copy=False))
        for depth in reversed(range(self.rank)):
            count = len(values) * int(np.prod(shape[:depth]))
            array = pa.ListArray.from_arrays(np.arange(count + 1, dtype=np.int32) * shape[depth], array)
        return array


@dataclass(frozen=True)
class Predictor:
    signature: Signature
    outputs: tuple[OutputType, ...]
    nest: Any
    batch_size: int | None
    skip: bool
    # Of stateful layers, after the rows so far. Each task unpickles its own, while tasks share the opened model.
    states: list[np.ndarray]
    draws: list[int] | None = None  # Seeds the model's random layers, with the partition and the batches so far.

    def groups(self, model: Inference, pieces: Iterable[Sequence[Sequence[records.Part]]]) -> list[Group]:
        """The outputs of the valid rows, with those rows' positions, counted through all pieces."""
        groups, start = [], 0
        if self.draws:
            self.draws[0] += 2**32
            model.reseed(np.random.default_rng([TaskContext.get().partitionId(), *self.draws]))
        for parts in pieces:
            if self.states:
                model.write_states(self.states)
            packed, bad = records.pack_and_flag(self.signature, parts, skip=self.skip, may_share=not model.transform)
            positions = start + np.flatnonzero(~bad)
            for rows, outputs in model.predict(self.signature, packed, self.batch_size):
                if any(output.shape[:1] != rows.shape for output in outputs):
                    shapes = [output.shape for output in outputs]
                    raise ModelError(f"For {len(rows)} rows the model gave shapes {shapes}, not one result per row.")
                groups.append((positions[rows], outputs))
            if self.states:
                self.states[:] = model.read_states()
            start += len(bad)
        return groups

    def to_arrow(self, model: Inference, pack: Packer, batch: pa.RecordBatch) -> list[pa.Array]:
        """One array per output, with a null for each invalid row."""
        groups = self.groups(model, map(pack.parts, records.in_pieces([batch], self.signature)))
        found = np.full(len(batch), -1)
        done = np.concatenate([rows for rows, _ in groups] or [np.zeros(0, int)])
        found[done] = np.arange(len(done))
        arrays = []
        for position, output in enumerate(self.outputs):
            some = [outputs[position] for _, outputs in groups] or [np.zeros((0, *[1] * output.rank), object)]
            array = pa.concat_arrays([output.to_arrow(values) for values in some])
            arrays.append(array.take(pa.array(found, mask=found < 0)))
        return arrays

    def to_rows(self, groups: Iterable[Group], count: int) -> list[Any]:
        results: list[Any] = [None] * count
        for rows, outputs in groups:
            for index, row in enumerate(rows.tolist()):
                results[row] = fill(self.nest, [output[index] for output in outputs])
        return results


def on_frame(frame: Any, selection: Selection, cached: CachedModel, predictor: Predictor, names: Sequence[str]) -> Any:
    taken = {column.lower() for column in frame.columns}
    if clashes := [name for name in names if name.lower() in taken]:
        raise DataError(f"The DataFrame already has a column {clashes[0]!r}. Drop it, or set output_col.")
    pack = Packer(predictor.signature, selection.columns, predictor.skip)
    fields = [types.StructField(f"o{n}", output.spark) for n, output in enumerate(predictor.outputs)]

    def run(batch: pa.RecordBatch) -> list[pa.Array]:
        with failures.readable():
            return predictor.to_arrow(cached.open().model, pack, batch)

    with sessions.quietly():
        attach = _by_function if has_arrow_functions(frame) else _by_mapping
        return attach(frame, selection, run, fields, names)


def has_arrow_functions(frame: Any) -> bool:
    return hasattr(sql, "arrow_udf") and tuple(map(int, frame.sparkSession.version.split(".")[:2])) >= (4, 1)


def _by_function(frame: Any, selection: Selection, run: Any, fields: list[Any], names: Sequence[str]) -> Any:
    """Only the features go through Python, and Spark can still prune the other columns."""
    direct = DirectColumns.of(selection)

    def function(*arrays: pa.Array) -> pa.Array:
        whole = [array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array for array in arrays]
        batch = pa.RecordBatch.from_arrays(whole, [str(n) for n in range(len(whole))])
        names = [field.name for field in fields]
        return pa.concat_arrays([pa.StructArray.from_arrays(run(piece), names) for piece in direct.filled([batch])])

    function.__annotations__ = {}
    function.__name__ = "sparktrain_predict"
    selected = zip(selection.columns, selection.expressions, strict=True)
    arguments = [sql.unwrap_udt(value) if column.type == "vector" else value for column, value in selected]
    # Or Spark would move a filter on the prediction below a join, and run the model on rows that the join drops.
    result = sql.arrow_udf(function, types.StructType(fields)).asNondeterministic()(*direct.expressions(arguments))
    both = "sparktrain_outputs"
    outputs = [sql.col(both)[field.name].alias(name) for field, name in zip(fields, names, strict=True)]
    return frame.select("*", result.alias(both)).select("*", *outputs).drop(both)


def _by_mapping(frame: Any, selection: Selection, run: Any, fields: list[Any], names: Sequence[str]) -> Any:
    """Before Spark 4.1, a function of columns gets them through pandas, which rounds 64-bit ids beside a null."""
    own, count = frame.schema.fields, len(selection.columns)
    kept = [types.StructField(f"k{n}", field.dataType, metadata=field.metadata) for n, field in enumerate(own)]
    wide = frame.select(*selection.expressions, "*").toDF(*(f"c{n}" for n in range(count)), *(one.name for one in kept))

    def function(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            yield pa.RecordBatch.from_arrays([*batch.columns[count:], *run(batch)], [one.name for one in kept + fields])

    mapped = wide.mapInArrow(function, types.StructType(kept + fields))
    renamed = zip(kept + fields, [*(field.name for field in own), *names], strict=True)
    return mapped.select(*(sql.col(quoted(field.name)).alias(name) for field, name in renamed))


def on_rdd(rdd: Any, cached: CachedModel, predictor: Predictor) -> Any:
    def run(items: Iterator[Any]) -> Iterator[Any]:
        for batch in pairs.in_batches(predictor.signature, items):
            with failures.readable():
                parts = [pairs.rdd_part(field, batch) for field in predictor.signature.fields]
                rows = predictor.to_rows(predictor.groups(cached.open().model, [parts]), len(batch))
            yield from rows

    return rdd.mapPartitions(run)


def on_arrays(source: pairs.ArraySource, model: Inference, predictor: Predictor) -> Any:
    groups = predictor.groups(model, source.parts(predictor.signature))
    if not groups:
        raise DataError(f"All {source.count} rows are invalid.")
    return fill(predictor.nest, [_whole(groups, position, source.count) for position in range(len(predictor.outputs))])


def _whole(groups: Sequence[Group], position: int, count: int) -> np.ndarray:
    """One output for all rows. A skipped row gets NaN. Ragged or non-float rows are objects, or None."""
    rows = np.concatenate([rows for rows, _ in groups])
    some = [outputs[position] for _, outputs in groups]
    if len({values.shape[1:] for values in some}) == 1 and (len(rows) == count or some[0].dtype.kind == "f"):
        result = np.empty((count, *some[0].shape[1:]), some[0].dtype)
        if len(rows) < count:
            result[...] = np.nan
        result[rows] = np.concatenate(some)
        return result
    result = np.full(count, None, object)
    result[rows] = ragged.objects([row for values in some for row in values])
    return result
