"""Errors for what real tables hold and no tensor can. Each counts the rows, and gives a line of Spark that fixes them.

Counting takes a pass over the columns, so it is done only once the fault has shown.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from pyspark.sql import functions as sql
from pyspark.sql import types

from sparktrain import advice
from sparktrain.data import records
from sparktrain.errors import DataError
from sparktrain.settings import Columns
from sparktrain.spark import sessions
from sparktrain.spark.bundle import ModelBundle, is_frame
from sparktrain.spark.sources.columns import TEMPORAL, Located, locate, named, quoted

MOST_CLASSES = 20  # To spell out in a line.
MOST_NAMED = 5
_IMPORT = "from pyspark.sql import functions as F"
_SAME_NUMBERS = "\nThe numbers depend on which classes are there, so give all rows those of the training rows."
_SKIP = ("\nOr pass ", records.SKIP, " to leave those rows out.")


@contextlib.contextmanager
def explained(bundle: ModelBundle, data: Any, validation_data: Any = None, *, labels: bool = True) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        for frame, whose in ((data, "rows"), (validation_data, "validation rows")):
            if is_frame(frame):
                names = {
                    key: group for key, group in bundle.columns_of(frame).items() if labels or key[0] == "features"
                }
                if bundle.keeps_nan:  # Those of other columns may be meant.
                    names = {key: [one for one in group if named(one) == error.column] for key, group in names.items()}
                may_keep = any(named(one) == error.column for key in names if key[0] != "weight" for one in names[key])
                if explain(error, frame, names, whose, _SKIP + records.KEEP * (may_keep and not bundle.keeps_nan)):
                    break
        raise


def explain(error: DataError, frame: Any, names: Columns, whose: str = "rows", other_way: Sequence[str] = ()) -> bool:
    """Give the error a better message, if `frame` has its `fault`. `other_way` is a further remedy for nulls."""
    better: Sequence[str] = ()
    # The error must not be lost to a job that fails, and a stopped Spark fails in any way at all.
    with contextlib.suppress(Exception), sessions.quietly():
        columns = [locate(frame.schema, name, kind) for (kind, _), group in names.items() for name in group]
        if not (column := next((one for one in columns if named(one.name) == error.column), None)):
            return False
        if error.fault in (records.NULL, records.NAN) and (counted := _for_nulls(frame, columns, whose)):
            better = [counted, *other_way]
        elif error.fault == records.NO_TENSOR and isinstance(column.type, TEMPORAL):
            better = [_for_times(frame, [one for one in columns if isinstance(one.type, TEMPORAL)], whose)]
        elif error.fault == records.TEXT_LABEL and isinstance(column.type, types.StringType):
            better = [_for_labels(frame, column, whose)]
    if better:
        advice.replace_message(error, *better)
    return bool(better)


def _for_nulls(frame: Any, columns: Sequence[Located], whose: str) -> str | None:
    columns = list({one.sql: one for one in columns}.values())
    tests = [(one, cause, _holds(one.sql, one.type, cause)) for one in columns for cause in (records.NULL, records.NAN)]
    tests = [(one, cause, test) for one, cause, test in tests if test]
    total, *counts = frame.selectExpr("count(*)", *(f"count_if({test})" for _, _, test in tests)).first()
    if not (found := [(*test, count) for test, count in zip(tests, counts, strict=True) if count]):
        return None
    fills, drops, filters = {}, [], []
    for one, _, test, _ in found:
        if len(one.path) > 1 or (filler := _filler(one.type)) is None:
            filters.append(f"NOT ({test})")
        elif one.kind in ("features", "adapted"):
            fills[one.typed] = filler
        elif one.typed not in drops:  # A label cannot be made up.
            drops.append(one.typed)
    line = f".fillna({fills!r})" * bool(fills) + f".dropna(subset={drops!r})" * bool(drops)
    line += f".where({' AND '.join(filters)!r})" * bool(filters)
    (first, cause, _, count), *others = found
    also = [f"{one.name!r} {cause}, in {count:,}" for one, cause, _, count in others[:MOST_NAMED]]
    also += [f"and so do {len(others) - MOST_NAMED} more"] * (len(others) > MOST_NAMED)
    head = "; ".join([f"Column {first.name!r} {cause}, in {count:,} of the {total:,} {whose}", *also])
    return f"{head}.\nTo fix them:\n  df = df{line}"


def _holds(value: str, type_: Any, cause: str, depth: int = 0) -> str | None:
    """SQL that is true or false, and never null. None if no value of the type can have that fault."""
    if isinstance(type_, types.ArrayType):
        inner = _holds(f"item{depth}", type_.elementType, cause, depth + 1)
        return inner and f"coalesce(exists({value}, item{depth} -> {inner}), {str(cause == records.NULL).lower()})"
    if cause == records.NULL:
        return f"{value} IS NULL"
    return f"isnan({value})" if isinstance(type_, types.FloatType | types.DoubleType) else None


def _filler(type_: Any) -> Any:
    fillers = {types.StringType: "missing", types.BooleanType: False, types.NumericType: 0}
    return next((value for kind, value in fillers.items() if isinstance(type_, kind)), None)


def _for_times(frame: Any, columns: Sequence[Located], whose: str) -> str:
    first = columns[0]
    total, count = frame.selectExpr("count(*)", f"count({first.sql})").first()
    line = "df"
    for one in {one.sql: one for one in columns}.values():
        function = "unix_date" if isinstance(one.type, types.DateType) else "unix_timestamp"
        line += _replacing(one, f"F.{function}({one.typed!r})")
    return (
        f"Column {first.name!r} holds a {first.type.simpleString()}, which makes no tensor, in {count:,} of the "
        f"{total:,} {whose}.\nThis turns dates into days and timestamps into seconds, since 1970:\n"
        f"  {_IMPORT}; df = {line}\nF.month, F.dayofweek and F.hour may tell the model more."
    )


def _for_labels(frame: Any, label: Located, whose: str) -> str:
    total, count, numbers = frame.selectExpr(
        "count(*)", f"count({label.sql})", f"count(try_cast({label.sql} AS double))"
    ).first()
    values = frame.select(sql.expr(label.sql).alias("value")).dropna().distinct()
    classes = sorted(row.value for row in values.limit(MOST_CLASSES + 1).collect())
    what, column = "Replace each class's name by a number, counting from 0, as this does", f"F.col({label.typed!r})"
    if numbers == count:
        what, line = "This casts them", f"{_IMPORT}; df = df" + _replacing(label, f"{column}.cast('double')")
    elif len(classes) <= MOST_CLASSES:
        pairs = [item for number, name in enumerate(classes) for item in (name, number)]
        line = f"{_IMPORT}; df = df" + _replacing(label, f"F.create_map(*map(F.lit, {pairs!r}))[{column}]")
    else:
        indexer = "StringIndexer(inputCol='_class', outputCol='_index', stringOrderType='alphabetAsc')"
        line = (
            f"{_IMPORT}; from pyspark.ml.feature import StringIndexer; df = df.withColumn('_class', {column}); "
            f"df = {indexer}.fit(df).transform(df){_replacing(label, 'F.col(' + repr('_index') + ')')}"
            ".drop('_class', '_index')"
        )
    return (
        f"Column {label.name!r} holds string, where the loss needs numbers, in {count:,} of the {total:,} {whose}.\n"
        f"{what}:\n  {line}" + _SAME_NUMBERS * (numbers != count)
    )


def _replacing(column: Located, value: str) -> str:
    top, *inner = column.path
    if inner:
        value = f"F.col({quoted(top)!r}).withField({'.'.join(map(quoted, inner))!r}, {value})"
    return f".withColumn({top!r}, {value})"
