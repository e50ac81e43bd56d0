"""`adapt`: what Keras's would learn from all rows, computed by Spark. The driver collects only the summary."""

from __future__ import annotations

import functools
import math
import pickle
import secrets
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from pyspark import StorageLevel
from pyspark.sql import functions as sql

from sparktrain import checks, settings
from sparktrain.data import records
from sparktrain.data.samples import Sample
from sparktrain.data.signature import Field
from sparktrain.errors import DataError, ModelError, SettingError
from sparktrain.model import adapting, keras_private
from sparktrain.spark import failures, mending, shipping, summaries
from sparktrain.spark.bundle import cluster_of, is_frame
from sparktrain.spark.columns import Selection
from sparktrain.spark.sessions import require_running
from sparktrain.spark.summaries import PARTITION, Moments, Numbers, Tokens, Totals

ColumnNames = str | Sequence[str]
RESERVED_TOKENS = 2  # Keras drops the mask and OOV tokens before it cuts a vocabulary at max_tokens.
QUANTILE_MARGIN = 10  # Bins are found this many times closer than the layer's epsilon asks.


def adapt(layer: keras.Layer, data: Any, column: ColumnNames | Mapping[str, str] | None = None) -> None:
    """Keras's `layer.adapt`, on all rows of a DataFrame.

    `column` is a name, or a list of names that make one tensor. A `FeatureSpace` reads the columns that are named
    like its features; `column` may be a dict from a feature to another. After an error, the layer is unchanged.
    """
    if not is_frame(data) or data.isStreaming:
        raise DataError("adapt takes a Spark DataFrame that is no stream. For arrays, call the layer's own adapt.")
    require_running(data)
    if wanted := _wanted(layer, column):
        names: settings.Columns = {("adapted", at): group for at, (_, _, group) in enumerate(wanted)}
        try:
            with failures.translated(), failures.quietly(), ExitStack() as undo:
                cluster_of(data).prepare()
                _Adaptation(wanted, data, Selection(data, names), undo).run()
        except DataError as error:
            mending.explain(error, data, names)
            raise
    if isinstance(layer, keras.utils.FeatureSpace):
        keras_private.finish_adapting(layer)


def _wanted(layer: Any, column: Any) -> list[tuple[keras.Layer, str, Sequence[str]]]:
    """Each layer to adapt, with its name in messages and its columns."""
    found: list[tuple[keras.Layer, str, Any]]
    if isinstance(layer, keras.utils.FeatureSpace):
        column = {} if column is None else column
        if not (isinstance(column, Mapping) and all(isinstance(name, str) for name in column.values())):
            raise checks.refuse("For a FeatureSpace, column", column, "None, or a dict from features to columns")
        for name in column:
            checks.one_of("A key of column", name, list(layer.features))
        found = [
            (one, f"The feature {name!r}", [column.get(name, name)])
            for name, one in layer.preprocessors.items()
            if hasattr(one, "adapt") and not adapting.fixed_by(one)
        ]
    else:
        group = [column] if isinstance(column, str) else column
        found = [(layer, f"The {type(layer).__name__} {getattr(layer, 'name', '')!r}", group)]
    for one, name, group in found:
        if not isinstance(one, adapting.ADAPTABLE):
            kinds = ", ".join(kind.__name__ for kind in adapting.ADAPTABLE)
            raise ModelError(f"adapt takes a FeatureSpace or one of {kinds}, not a {type(one).__name__}.")
        if argument := adapting.fixed_by(one):
            raise SettingError(f"{name} was given its {argument}, so it has nothing to adapt.")
        if not (isinstance(group, list | tuple) and group and all(isinstance(name, str) for name in group)):
            raise checks.refuse("column", column, "a column's name, or a list of names")
    return found


@dataclass
class _Adaptation:
    wanted: Sequence[tuple[keras.Layer, str, Sequence[str]]]
    data: Any
    selection: Selection
    undo: ExitStack

    def run(self) -> None:
        self._frame = self.data.select(self.selection.expressions)
        self._layers = layers = [layer for layer, _, _ in self.wanted]
        self._plans = plans = [self._plan(at, sample) for at, sample in enumerate(self.selection.samples)]
        summarized = self._frame.mapInArrow(functools.partial(summaries.summarize, plans), summaries.SCHEMA)
        counted = summarized.groupBy("layer", "text", "number").agg(
            sql.sum("count").alias("count"), sql.sum("rows").alias("rows"), sql.lit(secrets.token_hex(8))
        )
        self._counted = counted.persist(StorageLevel.DISK_ONLY)
        self.undo.callback(failures.harmless(self._counted.unpersist))

        rows, moments = self._totals()
        vocabularies, boundaries = self._vocabularies(), self._boundaries()
        learnt = {
            *vocabularies,
            *(at for at, edges in boundaries.items() if edges is not None),
            *(at for at, found in moments.items() if found.count),
        }
        for at in range(len(layers)):
            if at not in learnt:
                raise DataError(f"{self.wanted[at][1]} finds nothing to learn: its column is empty in all rows.")
        for at, (layer, plan) in enumerate(zip(layers, plans, strict=True)):
            if isinstance(plan, Tokens):
                tokens, counts, documents = zip(*vocabularies[at], strict=True)
                keras_private.learn_vocabulary(layer, tokens, counts, documents, rows)
            elif isinstance(layer, keras.layers.Discretization):
                layer.bin_boundaries = np.asarray(boundaries[at], "float32").tolist()
            else:
                _normalize(layer, plan, moments[at])

    def _plan(self, at: int, sample: Sample) -> Numbers | Tokens:
        layer, name, _ = self.wanted[at]
        columns = {n: one for n, one in enumerate(self.selection.columns) if one.key == at}
        names = {n: f"Column {one.name!r}" for n, one in columns.items()}
        text = isinstance(layer, keras.layers.StringLookup | keras.layers.TextVectorization)
        for n, one in columns.items():
            if one.text != text:
                field = Field("features", (), "string" if text else "float32")
                raise DataError(f"{names[n]} {records.wrong_type(field, one.type)}.")
            if one.type == "vector" and isinstance(layer, keras.layers.IntegerLookup):
                raise DataError(
                    f"{names[n]} holds ML vectors, which have no ids. Give the columns that they came from."
                )
        if isinstance(layer, adapting.LOOKUPS):
            splitter = None
            if isinstance(layer, keras.layers.TextVectorization):
                config = layer.get_config()
                splitter = shipping.with_code(functools.partial(keras_private.splitter, type(layer), config), name)
            limit = None if keras_private.lookup_of(layer).max_tokens else summaries.VOCABULARY_LIMIT
            return Tokens(names, name, text, limit, splitter, keras.backend.backend())
        scalars = all(one.scalar for one in columns.values())
        shape: tuple[Any, ...] = (len(columns),) if scalars else sample.shape()
        if not scalars and sample.varies():
            shape = (None, *shape[1:])
        if isinstance(layer, keras.layers.Discretization):
            return Numbers(names, shape if scalars else (None, *shape[1:]), None)
        if built := layer.built and layer.get_build_config():
            found, shape = shape, tuple(built["input_shape"])[1:]
            if None in shape[1:] and len(found) == len(shape):
                shape = (shape[0], *(want or got for want, got in zip(shape[1:], found[1:], strict=True)))
            if scalars and (None in shape or math.prod(shape) != len(columns)):
                raise DataError(f"{name} was built for rows of shape {shape}, and column gives {len(columns)} values.")
        elif scalars and len(columns) == 1 and not layer.axis:
            shape = ()  # It then fits inputs with and without a last axis of 1.
        rank = 1 + len(shape)
        if any(not -rank <= axis < rank or (None, *shape)[axis] is None for axis in layer.axis):
            raise DataError(f"{name} has axis={layer.axis}, and batches of these rows have shape {(None, *shape)}.")
        kept = {axis % rank for axis in layer.axis}
        return Numbers(names, shape, tuple(axis for axis in range(rank) if axis not in kept))

    def _totals(self) -> tuple[int, dict[int, Moments]]:
        moments: dict[int, Moments] = defaultdict(Moments)
        rows = 0
        for row in self._counted.where(f"layer = {PARTITION}").orderBy("text").collect():
            totals: Totals = pickle.loads(row.text)
            if totals.error:
                raise totals.error
            for _ in range(row["count"]):  # Partitions with the same totals were grouped.
                rows += totals.rows
                for at, one in totals.moments.items():
                    moments[at] += one
        if not rows:
            raise DataError("The data has no rows.")
        return rows, moments

    def _vocabularies(self) -> dict[int, list[tuple[Any, int, int]]]:
        """Each layer's tokens, with how often and in how many rows each occurs."""
        tokens, whole, parts = self._counted.where(f"layer != {PARTITION}"), [], []
        for at, size in tokens.groupBy("layer").count().collect():
            plan = self._plans[at]
            assert isinstance(plan, Tokens)
            if plan.limit and size > plan.limit:
                raise plan.too_many(size)
            if size <= (most := (keras_private.lookup_of(self._layers[at]).max_tokens or size) + RESERVED_TOKENS):
                whole.append(at)
            else:  # Keras breaks ties by the token, from the last in the order of bytes.
                by = [sql.desc(name) for name in ("count", "text", "number")]
                parts.append(tokens.where(f"layer = {at}").orderBy(*by).limit(most))
        found = defaultdict(list)
        for part in [*parts, tokens.where(sql.col("layer").isin(whole))]:
            for at, text, number, count, rows, _ in part.collect():
                found[at].append((number if text is None else bytes(text), count, rows))
        return found

    def _boundaries(self) -> dict[int, Sequence[float] | None]:
        """Of each Discretization. They take a second pass, for Spark's own sketch of the quantiles."""
        aggregates, frame = {}, self._frame
        for at, layer in enumerate(self._layers):
            if not isinstance(layer, keras.layers.Discretization):
                continue
            columns = [(f"c{n}", self.selection.columns[n]) for n in self._plans[at].columns]
            value = sql.array(*(sql.col(name).cast("double") for name, _ in columns))
            if (first := columns[0][1]).type == "vector":
                from pyspark.ml.functions import vector_to_array

                value = vector_to_array(sql.col(columns[0][0]))
            elif not first.scalar:
                value = functools.reduce(
                    lambda nested, _: sql.flatten(nested), range(first.type.count("<") - 1), sql.col(columns[0][0])
                )
            if first.scalar and len(columns) == 1:
                value = value[0]
            elif len(self._layers) == 1:
                frame, value = frame.select(sql.explode(value).alias("value")), sql.col("value").cast("double")
            else:
                raise DataError(f"Column {first.name!r} holds {first.type}, and a feature takes single values.")
            shares = [edge / layer.num_bins for edge in range(1, layer.num_bins)]
            accuracy = min(1_000_000, math.ceil(QUANTILE_MARGIN * max(1 / layer.epsilon, layer.num_bins)))
            aggregates[at] = sql.percentile_approx(value, shares, accuracy) if shares else sql.array()
        return dict(zip(aggregates, frame.select(*aggregates.values()).first(), strict=True)) if aggregates else {}


def _normalize(layer: keras.layers.Normalization, plan: Numbers, moments: Moments) -> None:
    if not layer.built:
        layer.build((None, *plan.shape))
    layer.adapt_mean.assign(moments.mean)
    layer.adapt_variance.assign(moments.squares / moments.count)
    layer.finalize_state()
