"""Spark ML's output columns, as SQL over the model's raw output, so that the JVM computes them."""

import math
from dataclasses import dataclass, field
from typing import Any

from pyspark.ml.functions import array_to_vector
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql

from sparktrain.errors import SettingError

CLASSIFIER = ("rawPredictionCol", "probabilityCol", "predictionCol")
REGRESSOR = ("predictionCol",)


@dataclass(frozen=True)
class DerivedColumn:
    values: Column
    attributes: dict[str, Any] = field(default_factory=dict)  # What later stages can know without reading a row.

    def named(self, name: str) -> Column:
        return self.values.alias(name, metadata={"ml_attr": self.attributes} if self.attributes else {})


def derive(source: str, meaning: str, shape: tuple[int | None, ...]) -> dict[str, DerivedColumn]:
    """The columns by their Params' names. `source` holds an array of `shape` in each row, or null, which stays null."""
    axes = [length for length in shape if length != 1]
    flat = "flatten(" * (len(shape) - 1) + source + ")" * (len(shape) - 1)
    number = f"double({flat}[0])"
    if meaning == "values":
        return {"predictionCol": DerivedColumn(sql.col(source) if axes else sql.expr(number))}
    if len(axes) > 1 or None in axes:
        raise SettingError(
            f"outputType={meaning!r} needs one score for each class, and the model puts out shape {shape}. "
            "Use outputType='values'."
        )
    units = math.prod(filter(None, axes))
    scores = f"cast({flat} AS array<double>)"
    raw, probability = _two_classes(number, meaning) if units == 1 else _many_classes(scores, meaning)
    classes = max(units, 2)

    def unless_null(values: Column) -> Column:
        """Scores with NaN name no class, so they give null too."""
        return sql.when(sql.expr(f"NOT exists({scores}, score -> isnan(score))"), values)

    # The first of equal scores wins, as in Spark's classifiers.
    prediction = sql.expr(f"double(array_position({raw}, array_max({raw})) - 1)")
    return {
        "rawPredictionCol": DerivedColumn(unless_null(array_to_vector(sql.expr(raw))), {"num_attrs": classes}),
        "probabilityCol": DerivedColumn(unless_null(array_to_vector(sql.expr(probability))), {"num_attrs": classes}),
        "predictionCol": DerivedColumn(unless_null(prediction), {"type": "nominal", "num_vals": classes}),
    }


def without_nulls(frame: DataFrame, source: str) -> DataFrame:
    # Not where(), which Spark pushes below the projection, so that the model would run twice on every row.
    return frame.withColumn(source, sql.expr(f"explode(filter(array({source}), output -> output IS NOT NULL))"))


def _two_classes(score: str, meaning: str) -> tuple[str, str]:
    if meaning == "logits":
        # Each side on its own: 1 - p would round a small probability to zero.
        return f"array(-{score}, {score})", f"array(1 / (1 + exp({score})), 1 / (1 + exp(-{score})))"
    both = f"array(1 - {score}, {score})"
    return both, both


def _many_classes(scores: str, meaning: str) -> tuple[str, str]:
    weights = scores
    if meaning == "logits":
        weights = _let("logits", scores, _let("top", "array_max(logits)", "transform(logits, z -> exp(z - top))"))
    # Probabilities are divided by their sum too, as Keras's losses do: sigmoid units do not add up to 1.
    total = "greatest(aggregate(weights, 0D, (so_far, weight) -> so_far + weight), 1E-300D)"
    return scores, _let("weights", weights, _let("total", total, "transform(weights, weight -> weight / total)"))


def _let(name: str, value: str, body: str) -> str:
    """`body`, with `value` worked out once. Written inside a lambda, it would be worked out for every class."""
    return f"transform(array({value}), {name} -> {body})[0]"
