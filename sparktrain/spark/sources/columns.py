"""Find a DataFrame's columns, and pack Arrow batches of them."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from pyspark.sql import functions as sql
from pyspark.sql import types

from sparktrain import checks, spark_private
from sparktrain.advice import Argument
from sparktrain.data import records
from sparktrain.data.samples import SAMPLE_ROWS, SMALL_BYTES, Sample, as_array, is_numeric, keyed, within_budget
from sparktrain.data.shards import Pieces
from sparktrain.data.signature import TEXT, Field, Key, Signature
from sparktrain.errors import DataError
from sparktrain.settings import Columns
from sparktrain.spark import sessions
from sparktrain.spark.sources import arrow

_ARGUMENTS = {"features": "features_col", "label": "label_col", "weight": "sample_weight_col", "adapted": "column"}
TEMPORAL = (types.DateType, types.TimestampType, types.TimestampNTZType)
NUMPY_TYPES = {"tinyint": "int8", "smallint": "int16", "int": "int32", "bigint": "int64", "float": "float32"}


@dataclass(frozen=True)
class FrameColumn:
    kind: str
    key: Key
    name: str
    type: str  # As Spark shows it.
    item: str  # The type of the innermost values.

    @property
    def scalar(self) -> bool:
        return self.type == self.item

    @property
    def text(self) -> bool:
        return self.item in ("string", "binary")


@dataclass(frozen=True)
class Located:
    """A column, or a field of a struct, as the DataFrame has it."""

    kind: str
    name: str  # As the user gave it.
    path: Sequence[str]
    type: Any

    @property
    def sql(self) -> str:
        return ".".join(map(quoted, self.path))

    @property
    def typed(self) -> str:
        """As a user would write it for `F.col`."""
        return ".".join(part if part.isidentifier() else quoted(part) for part in self.path)


class Selection:
    """The columns behind each of a model's tensors. They go by position: mapInArrow cannot take every name."""

    def __init__(self, frame: Any, names: Columns) -> None:
        self.columns: list[FrameColumn] = []
        self.expressions: list[Any] = []
        self._sizes: dict[int, Any] = {}  # For the columns whose values may be large, by position.
        self._frame, schema = frame, frame.schema
        for (kind, key), group in names.items():
            for name in group:
                found = locate(schema, name, kind, key)
                expression, type_ = sql.col(found.sql), found.type
                if _is_vector(type_):
                    if kind == "label" and _is_lone_flag(schema[found.path[0]]):
                        raise DataError(
                            f"Column {name!r} is OneHotEncoder's code for two classes, in which 1 means class 0.\n"
                            "Give the class index as the label, or encode with dropLast=False."
                        )
                    column = FrameColumn(kind, key, name, "vector", "double")
                else:
                    plain = _plain(type_, name)
                    expression = expression.cast(plain)
                    column = FrameColumn(kind, key, name, plain.simpleString(), _item(plain))
                if len(group) > 1 and (not column.scalar or column.item == "binary"):
                    raise DataError(f"Column {name!r} holds {column.type}. A list of columns takes single values.")
                if len(group) == 1 and (column.text or not column.scalar):
                    self._sizes[len(self.columns)] = _nbytes(expression, type_)
                self.expressions.append(expression.alias(f"c{len(self.columns)}"))
                self.columns.append(column)
        self.samples = [self._sample(kind, key) for kind, key in names]

    @functools.cached_property
    def scan(self) -> spark_private.Scan | None:
        """If the rows come straight from files."""
        is_hidden = self._frame.isStreaming or sessions.is_connect(self._frame)
        return None if is_hidden else spark_private.file_scan(self._frame, self.expressions)

    def _sample(self, kind: Any, key: Key) -> Sample:
        indices = _indices(self.columns, kind, key)
        first, items = self.columns[indices[0]], {self.columns[n].item for n in indices}

        @functools.cache
        def head() -> list[Any]:
            values = self._values(indices)
            if first.type == "vector":  # As they are, since sparse ones may be huge once they are dense.
                return values
            # A null among numbers says nothing against their shape, and may be wanted.
            rows = [as_array(value if first.text else _filled(value)) for value in values]
            dtype = NUMPY_TYPES.get(first.item) if len(items) == 1 else None  # Python has forgotten the width.
            return [row.astype(dtype) if dtype and row is not None and is_numeric(row) else row for row in rows]

        name = named(first.name) if len(indices) == 1 else "".join(_argument(kind, key))
        scalar = len(indices) == 1 and first.scalar
        return Sample(kind, key, name, head, scalar=scalar, vector=first.type == "vector", typed=True)

    def _values(self, indices: list[int]) -> list[Any]:
        def take(count: int, least: int, most: int) -> list[Any]:
            rows = self._frame.where(self._sizes[n].between(least, most)).select(self.expressions[n]).take(count)
            return [row[0] for row in rows]

        if (n := indices[0]) in self._sizes:
            return within_budget([tuple(row[n]) for row in self._head], take)
        return [[row[at] for at in indices] if len(indices) > 1 else row[n] for row in self._head]

    @functools.cached_property
    def _head(self) -> list[Any]:
        """The first rows. A column that has a size comes as that size and, if it is small, its value."""
        if self._frame.isStreaming:
            raise DataError(
                "The model does not say all about its inputs and outputs, and a stream has no rows to look at."
            )
        selected = list(self.expressions)
        for n, size in self._sizes.items():
            selected[n] = sql.struct(size, sql.when(size <= SMALL_BYTES, selected[n]))
        return self._frame.select(selected).take(SAMPLE_ROWS)


@dataclass(frozen=True)
class Packer:
    signature: Signature
    columns: Sequence[FrameColumn]
    skip: bool

    def __post_init__(self) -> None:
        """What the schema shows to be wrong is refused on the driver."""
        for field in self.signature.fields:
            columns = [self.columns[n] for n in _indices(self.columns, field.kind, field.key)]
            for column in columns:
                if column.text != (field.dtype in TEXT):
                    fault = records.TEXT_LABEL if column.type == "string" and field.kind != "features" else None
                    name = named(column.name)
                    raise DataError(f"{name} {records.wrong_type(field, column.type)}.", column=name, fault=fault)
            shape = (len(columns),) if len(columns) > 1 else ()
            if columns[0].scalar and (len(columns) != field.size or (field.varies and field.dtype not in TEXT)):
                subject = _argument(field.kind, field.key) if shape else [named(columns[0].name)]
                raise DataError(*subject, f" {records.misfit(field, shape)}.")

    def __call__(self, batches: Iterable[pa.RecordBatch]) -> Pieces:
        for piece in records.in_pieces(batches, self.signature):
            yield records.pack(self.signature, self.parts(piece), skip=self.skip)

    def parts(self, batch: pa.RecordBatch) -> list[list[records.Part]]:
        def part(n: int, field: Field) -> records.Part:
            return arrow.to_part(batch.column(n), named(self.columns[n].name), field)

        return [[part(n, one) for n in _indices(self.columns, one.kind, one.key)] for one in self.signature.fields]


def _nbytes(value: Any, type_: Any) -> Any:
    """About what a value takes on the driver, where an array is a list of Python objects."""
    if _is_vector(type_):
        size = 8 * sql.size(sql.unwrap_udt(value)["values"]).cast("long")
    elif isinstance(type_, types.ArrayType):
        size = sql.aggregate(
            value, sql.lit(0).cast("long"), lambda total, item: total + _nbytes(item, type_.elementType)
        )
    elif isinstance(type_, types.StringType | types.BinaryType):
        size = sql.octet_length(value)
    else:
        return sql.lit(32)
    return sql.coalesce(size, sql.lit(0))


def _filled(value: Any) -> Any:
    return [0 if item is None else _filled(item) for item in value] if isinstance(value, list) else value


def named(column: str) -> str:
    """A column as messages, and the `column` of an error, name it."""
    return f"Column {column!r}"


def _argument(kind: str, key: Key) -> list[str]:
    """The argument that names a tensor's columns, as parts of a message."""
    return [Argument(_ARGUMENTS.get(kind, kind)), keyed("", None if kind == "adapted" else key)]


def _indices(columns: Sequence[FrameColumn], kind: str, key: Key) -> list[int]:
    return [n for n, column in enumerate(columns) if (column.kind, column.key) == (kind, key)]


def quoted(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def locate(schema: Any, name: str, kind: str, key: Key = None) -> Located:
    """Find a column. A dot enters a struct, unless a column has that very name.

    `kind` is that of a tensor, or the argument that names the column.
    """
    if found := find(schema.fields, name):
        return Located(kind, name, *found)
    names = schema.names
    listed = ", ".join(names if len(names) <= 20 else [*names[:20], "..."])
    what = f"The DataFrame has no column {name!r}; it has {listed}."
    raise DataError(what, "\nSet ", *_argument(kind, key), f".{checks.nearest(name, names)}")


def find(fields: Sequence[Any], name: str) -> tuple[list[str], Any] | None:
    alike = [field for field in fields if field.name.lower() == name.lower()]
    if len(alike) > 1:
        alike = [field for field in alike if field.name == name] or alike
    if len(alike) > 1:
        raise DataError(f"The DataFrame has {len(alike)} columns named {name!r}. Drop or rename all but one.")
    if alike:
        return [alike[0].name], alike[0].dataType
    if name.startswith("`") and name.endswith("`") and len(name) > 2:
        return find(fields, name[1:-1])
    for field in fields:
        inside = name.lower().startswith(f"{field.name.lower()}.") and isinstance(field.dataType, types.StructType)
        if inside and (found := find(field.dataType.fields, name[len(field.name) + 1 :])):
            return [field.name, *found[0]], found[1]
    return None


def _is_lone_flag(field: Any) -> bool:
    about = field.metadata.get("ml_attr", {})
    return about.get("num_attrs") == 1 and "binary" in about.get("attrs", {})


def _is_vector(type_: Any) -> bool:
    return type(type_).__name__ == "VectorUDT"


def _item(type_: Any) -> str:
    return _item(type_.elementType) if isinstance(type_, types.ArrayType) else type_.simpleString()


def _plain(type_: Any, name: str, *, inner: bool = False) -> Any:
    """The type with most decimals as doubles or longs, which NumPy can read without Python per value."""
    if isinstance(type_, types.ArrayType):
        return types.ArrayType(_plain(type_.elementType, name, inner=True))
    if isinstance(type_, types.DecimalType):
        # Databases give ids as wide decimals. A double would round those, and a long may be too short.
        return types.DoubleType() if type_.scale else types.LongType() if type_.precision <= 18 else type_
    if isinstance(type_, types.StringType | types.CharType | types.VarcharType):
        return types.StringType()
    if isinstance(type_, types.NumericType | types.BooleanType) or (isinstance(type_, types.BinaryType) and not inner):
        return type_
    held = f"an array of {type_.simpleString()}" if inner else type_.simpleString()
    raise DataError(
        f"{named(name)} holds {held}, which makes no tensor.\n"
        "Turn it into numbers, strings, arrays of those, or an ML vector.",
        column=named(name),
        fault=records.NO_TENSOR,
    )
