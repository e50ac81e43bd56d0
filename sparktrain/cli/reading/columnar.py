"""The wanted columns of Parquet or ORC files.

Arrow reads each file's schema, and Spark is told only of what is wanted. Left to itself, Spark would take one file's
schema for all, and refuse a file for the type of a column that nobody reads.
"""

import functools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from pyarrow import orc, parquet
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import DataFrame, SparkSession, types
from pyspark.sql import functions as sql

from sparktrain.cli.reading import files
from sparktrain.cli.reading.wanted import Wanted, match
from sparktrain.errors import DataError
from sparktrain.spark.sources.columns import find, quoted

_SPARK_SCHEMA = b"org.apache.spark.sql.parquet.row.metadata"
_NULL = types.NullType()
_TYPES = {  # By Arrow's names. Spark has no unsigned types, and takes the next wider ones.
    "null": _NULL,
    "bool": types.BooleanType(),
    "int8": types.ByteType(),
    "int16|uint8": types.ShortType(),
    "int32|uint16": types.IntegerType(),
    "int64|uint32": types.LongType(),
    "uint64": types.DecimalType(20),
    "float": types.FloatType(),
    "double": types.DoubleType(),
    ".*string.*": types.StringType(),
    ".*binary.*": types.BinaryType(),
}
_PARTITION_TYPES = {  # By the value in a folder's name.
    "__HIVE_DEFAULT_PARTITION__": _NULL,
    "(?i)true|false": types.BooleanType(),
    r"-?\d{1,18}": types.LongType(),
    r"-?\d{19,38}": types.DecimalType(38),
    r"-?\d+(\.\d*)?([eE][-+]?\d+)?": types.DoubleType(),
}


@dataclass(frozen=True)
class Part:
    path: str
    format: str
    fields: Sequence[Any]  # Spark's, for the columns that can make a tensor.
    others: dict[str, str]  # The type of each other column.


@dataclass(frozen=True)
class _Source:
    """Where a part has a wanted column."""

    field: Any  # The column, or the struct that holds it.
    sql: str
    type: Any
    partitions: tuple[str, ...] = ()  # If the column is one, the folder above the partitions, and their names.


def examine(spark: SparkSession, path: str, kind: str) -> Part:
    try:
        with files.Seekable(spark, path) as file:
            schema = orc.ORCFile(file).schema if kind == "orc" else parquet.read_schema(file)
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"{files.shown(path)} is damaged or was cut short. Write it again.\n{error}") from None
    about = (schema.metadata or {}).get(_SPARK_SCHEMA, b"{}")
    return Part(path, kind, *_converted(schema.remove_metadata().serialize().to_pybytes(), about))


def read(spark: SparkSession, parts: Sequence[Part], wanted: Wanted) -> DataFrame:
    groups = files.grouped(parts, _layout)
    columns = _columns([group[0] for group in groups], wanted)
    found = [(group, [_source(group[0], column, wanted) for column in columns]) for group in groups]
    common = [_common(name, [(group[0], own[at]) for group, own in found], wanted) for at, name in enumerate(columns)]
    frames, rounded = [], []
    for alike in files.grouped(found, lambda pair: repr(pair[1])):  # They differ only in what is not wanted.
        sources, paths = alike[0][1], [part.path for group, _ in alike for part in group]
        present = [one for one in sources if one and one.type != _NULL]
        schema = types.StructType(list({one.field.name: one.field for one in present}.values()))
        root = next((one.partitions[0] for one in present if one.partitions), "")
        frame, selected = files.load(spark, paths, parts[0].format, schema, root), []
        for column, source, type_ in zip(columns, sources, common, strict=True):
            own = source.type if source else _NULL
            value = sql.col(source.sql) if source and own != _NULL else sql.lit(None)
            selected.append((value if own == type_ else value.cast(type_)).alias(column))
            if type_ == types.DoubleType() and _is_whole(own) and isinstance(own, types.LongType | types.DecimalType):
                lost = frame.where(~value.between(-(2**53), 2**53))
                rounded.append(lost.select(sql.lit(column), value.cast("string"), "_metadata.file_path"))
        frames.append(frame.select(selected))
    if rounded and (row := functools.reduce(DataFrame.union, rounded).first()):
        raise DataError(
            f"{files.shown(files.from_uri(row[2]))}: column {row[0]!r} holds {row[1]}, which would be rounded, because "
            "other files hold it as floats.\nWrite it as integers in all. With nulls, pandas needs its type Int64."
        )
    return functools.reduce(DataFrame.union, frames)


def _layout(part: Part) -> tuple[Any, ...]:
    """What is the same for parts that have the same columns in the same places."""
    root, values = files.partitions(part.path)
    return id(part.fields), root, *((name, _matching(_PARTITION_TYPES, value)) for name, value in values.items())


def _columns(parts: Sequence[Part], wanted: Wanted) -> list[str]:
    """If no file has a name, the fit gets more columns: it may take those named like the model's parts, or explain."""
    found = [column for column in wanted.columns if any(_source(part, column, wanted) for part in parts)]
    if len(found) == len(wanted.columns):
        return found
    names = [*(field.name for field in parts[0].fields), *files.partitions(parts[0].path)[1]]
    others = [name for name in dict.fromkeys(names) if not wanted.count_in([name])]
    return found + [name for name in others if all(_source(part, name, wanted) for part in parts)]


def _source(part: Part, column: str, wanted: Wanted) -> _Source | None:
    if found := find(part.fields, match(column, [field.name for field in part.fields], part.path) or column):
        path, type_ = found
        return _Source(next(one for one in part.fields if one.name == path[0]), ".".join(map(quoted, path)), type_)
    if name := match(column, list(part.others), part.path):
        raise DataError(
            f"{files.shown(part.path)}: column {column!r} holds {part.others[name]}, which Spark cannot give a model.\n"
            "Write it as numbers of 32 or 64 bits, as strings, or as lists of those."
        )
    root, values = files.partitions(part.path)
    if name := match(column, list(values), part.path):
        type_ = (column not in wanted.text and _matching(_PARTITION_TYPES, values[name])) or types.StringType()
        return _Source(types.StructField(name, type_), quoted(name), type_, (root, *values))
    return None


def _common(column: str, sources: Sequence[tuple[Part, _Source | None]], wanted: Wanted) -> Any:
    """The type that holds a column's values from all parts."""
    common, first = _NULL, ""
    for part, source in sources:
        if source is None and not (wanted.skip or wanted.keep):
            remedy = "Other files have it. Add it, or pass --handle-invalid skip to leave this file's rows out."
            raise wanted.missing(column, [field.name for field in part.fields], part.path, remedy)
        if source and source.type != _NULL:
            if (wider := _wider(common, source.type)) is None:
                raise DataError(
                    f"Column {column!r} holds {source.type.simpleString()} in {files.shown(part.path)}, and "
                    f"{common.simpleString()} in {files.shown(first)}.\nWrite it with one type in all files."
                )
            common, first = wider, first or part.path
    return common


def _wider(first: Any, second: Any) -> Any:
    if first in (_NULL, second):
        return second
    if isinstance(first, types.ArrayType) and isinstance(second, types.ArrayType):
        return (item := _wider(first.elementType, second.elementType)) and types.ArrayType(item)
    if not all(isinstance(one, types.NumericType | types.BooleanType) for one in (first, second)):
        return None
    if not (_is_whole(first) and _is_whole(second)):
        return types.DoubleType()
    return types.DecimalType(38) if types.DecimalType in (type(first), type(second)) else types.LongType()


def _is_whole(type_: Any) -> bool:
    return isinstance(type_, types.IntegralType | types.BooleanType) or getattr(type_, "scale", None) == 0


@functools.lru_cache(maxsize=64)  # The parts of a dataset have few schemas, and share the result.
def _converted(serialized: bytes, about: bytes) -> tuple[list[Any], dict[str, str]]:
    schema = pa.ipc.read_schema(pa.py_buffer(serialized))
    metadata = {one["name"]: one["metadata"] for one in json.loads(about).get("fields", ())}  # As of Spark ML.
    found = [(field, _spark_type(field.type)) for field in schema]
    fields = [types.StructField(one.name, type_, True, metadata.get(one.name)) for one, type_ in found if type_]
    return fields, {field.name: str(field.type) for field, type_ in found if not type_}


def _spark_type(type_: pa.DataType) -> Any:
    """None for a type that makes no tensor."""
    type_ = getattr(type_, "storage_type", type_)
    if pa.types.is_struct(type_):
        if [field.name for field in type_] == ["type", "size", "indices", "values"]:
            return VectorUDT()
        fields = [types.StructField(field.name, own) for field in type_ if (own := _spark_type(field.type))]
        return types.StructType(fields) or None
    if pa.types.is_dictionary(type_):
        return _spark_type(type_.value_type)
    if pa.types.is_decimal(type_):
        return types.DecimalType(type_.precision, type_.scale) if type_.precision <= 38 else None
    if hasattr(type_, "value_type") and not pa.types.is_map(type_):
        return (item := _spark_type(type_.value_type)) and types.ArrayType(item)
    return None if pa.types.is_nested(type_) else _matching(_TYPES, str(type_))


def _matching(table: dict[str, Any], text: str) -> Any:
    return next((type_ for pattern, type_ in table.items() if re.fullmatch(pattern, text)), None)
