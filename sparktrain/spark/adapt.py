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
from typing import TYPE_CHECKING, Any

from pyspark import StorageLevel
from pyspark.sql import functions as sql

from sparktrain import settings
from sparktrain.data import records
from sparktrain.data.samples import Sample
from sparktrain.data.signature import Field
from sparktrain.errors import DataError
from sparktrain.model import adapting
from sparktrain.spark import failures, sessions, shipping, summaries
from sparktrain.spark.bundle import cluster_of, is_frame
from sparktrain.spark.sources import mending
from sparktrain.spark.sources.columns import Selection
from sparktrain.spark.summaries import PARTITION, Moments, Numbers, Tokens, Totals

if TYPE_CHECKING:
    import keras

ColumnNames = str | Sequence[str]
RESERVED_TOKENS = 2  # Keras drops the mask and OOV tokens before it cuts a vocabulary at max_tokens.
QUANTILE_MARGIN = 10  # Bins are found this many times closer than the layer's epsilon asks.


def adapt(layer: keras.Layer, data: Any, column: ColumnNames | Mapping[str, str] | None = None) -> None:
    """Do what Keras's `layer.adapt` would do on all rows of a DataFrame. The driver collects only the summary.

    It takes one pass over the rows, and a second for bins. After an error, the layer is unchanged. A layer with no
    `max_tokens` may have 1,000,000 tokens; more, a null or NaN are a `DataError`.

    Args:
        layer: a Normalization, Discretization, StringLookup, IntegerLookup, TextVectorization or FeatureSpace
        data: a Spark DataFrame
        column: a name, or a list of names that make one tensor. A `FeatureSpace` reads the columns that are named like
            its features, and takes a dict from a feature to another column
    """
    if not is_frame(data) or data.isStreaming:
        raise DataError("adapt takes a Spark DataFrame that is no stream. For arrays, call the layer's own adapt.")
    sessions.require_running(data)
    with adapting.learning(layer, column) as learners:
        if not learners:
            return
        names: settings.Columns = {("adapted", at): one.columns for at, one in enumerate(learners)}
        try:
            with failures.translated(), sessions.quietly(), ExitStack() as undo:
                cluster_of(data).prepare()
                _Adaptation(learners, data, Selection(data, names), undo).run()
        except DataError as error:
            mending.explain(error, data, names)
            raise


@dataclass
class _Adaptation:
    learners: Sequence[adapting.Learner]
    data: Any
    selection: Selection
    undo: ExitStack

    def run(self) -> None:
        self._frame = self.data.select(self.selection.expressions)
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
        for at, learner in enumerate(self.learners):
            if at not in learnt:
                raise DataError(f"{learner.name} finds nothing to learn: its column is empty in all rows.")
        for at, (learner, plan) in enumerate(zip(self.learners, plans, strict=True)):
            if isinstance(plan, Tokens):
                learner.learn_tokens(vocabularies[at], rows)
            elif learner.bins:
                learner.learn_boundaries(boundaries[at])
            else:
                learner.learn_moments(plan.shape, moments[at].mean, moments[at].squares / moments[at].count)

    def _plan(self, at: int, sample: Sample) -> Numbers | Tokens:
        learner = self.learners[at]
        name, text, axes = learner.name, learner.takes_text, learner.axes
        columns = {n: one for n, one in enumerate(self.selection.columns) if one.key == at}
        names = {n: f"Column {one.name!r}" for n, one in columns.items()}
        for n, one in columns.items():
            if one.text != text:
                field = Field("features", (), "string" if text else "float32")
                raise DataError(f"{names[n]} {records.wrong_type(field, one.type)}.")
            if one.type == "vector" and learner.counts_tokens:
                raise DataError(
                    f"{names[n]} holds ML vectors, which have no ids. Give the columns that they came from."
                )
        if learner.counts_tokens:
            splitter = shipping.with_code(maker, name) if (maker := learner.splitter()) else None
            limit = None if learner.max_tokens else summaries.VOCABULARY_LIMIT
            return Tokens(names, name, text, limit, splitter, learner.backend)
        scalars = all(one.scalar for one in columns.values())
        shape: tuple[Any, ...] = (len(columns),) if scalars else sample.shape()
        if not scalars and sample.varies():
            shape = (None, *shape[1:])
        if learner.bins:
            return Numbers(names, shape if scalars else (None, *shape[1:]), None)
        if learner.shape is not None:
            found, shape = shape, learner.shape
            if None in shape[1:] and len(found) == len(shape):
                shape = (shape[0], *(want or got for want, got in zip(shape[1:], found[1:], strict=True)))
            if scalars and (None in shape or math.prod(shape) != len(columns)):
                raise DataError(f"{name} was built for rows of shape {shape}, and column gives {len(columns)} values.")
        elif scalars and len(columns) == 1 and not axes:
            shape = ()  # It then fits inputs with and without a last axis of 1.
        rank = 1 + len(shape)
        if any(not -rank <= axis < rank or (None, *shape)[axis] is None for axis in axes):
            raise DataError(f"{name} has axis={axes}, and batches of these rows have shape {(None, *shape)}.")
        kept = {axis % rank for axis in axes}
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
            if size <= (most := (self.learners[at].max_tokens or size) + RESERVED_TOKENS):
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
        for at, learner in enumerate(self.learners):
            if not learner.bins:
                continue
            bins, epsilon = learner.bins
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
            elif len(self.learners) == 1:
                frame, value = frame.select(sql.explode(value).alias("value")), sql.col("value").cast("double")
            else:
                raise DataError(f"Column {first.name!r} holds {first.type}, and a feature takes single values.")
            shares = [edge / bins for edge in range(1, bins)]
            accuracy = min(1_000_000, math.ceil(QUANTILE_MARGIN * max(1 / epsilon, bins)))
            aggregates[at] = sql.percentile_approx(value, shares, accuracy) if shares else sql.array()
        return dict(zip(aggregates, frame.select(*aggregates.values()).first(), strict=True)) if aggregates else {}
