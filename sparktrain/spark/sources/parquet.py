"""Arrays and vectors straight from Parquet files, past Spark's conversion to Arrow, which takes them item by item.

Spark still plans the scan, filters, and reads all other columns. In place of these it sends each row's file and its
index there. So the rows, their order and their partitions are the same either way.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urlsplit

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyspark.sql import functions as sql

from sparktrain.data.records import PIECE_BYTES
from sparktrain.errors import DataError
from sparktrain.spark.sources.columns import NUMPY_TYPES, FrameColumn, Selection

FEWEST_ROW_BYTES = 128  # Shorter values cost Spark less than a file's name does.
_NUMBERS = NUMPY_TYPES | {"double": "float64", "boolean": "bool"}
_VECTOR = pa.struct(
    {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
)


@dataclass
class DirectColumns:
    """The columns of a selection that tasks read for themselves, by their positions. There may be none."""

    fields: Mapping[int, pa.Field] = field(default_factory=dict)
    _cursor: _Cursor | None = None

    @classmethod
    def of(cls, selection: Selection) -> DirectColumns:
        types = {at: type_ for at, column in enumerate(selection.columns) if (type_ := _arrow_type(column))}
        can_check_pages = int(pa.__version__.split(".")[0]) >= 15
        if not (types and can_check_pages and (scan := selection.scan)):
            return cls()
        fields = {at: pa.field(scan.columns[at], type_) for at, type_ in types.items() if at in scan.columns}
        try:  # Spark may have a codec or a key that Arrow lacks.
            first = _Cursor(scan.first_file, list(fields.values())).piece_with(0) if fields else None
        except DataError:
            return cls()
        return cls(fields if first and first.nbytes >= FEWEST_ROW_BYTES * len(first) else {})

    def expressions(self, selected: Iterable[Any]) -> list[Any]:
        """What Spark is to send in place of the `selected` columns."""
        places = [sql.col("_metadata.file_path"), sql.col("_metadata.row_index")] if self.fields else []
        return [one for at, one in enumerate(selected) if at not in self.fields] + places

    def filled(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Batches of `expressions` as batches of the selected columns."""
        if not self.fields:
            yield from batches
            return
        for batch in batches:
            done = 0
            for read in _joined(self._pieces(*batch.columns[-2:])):
                columns = batch.slice(done, len(read)).columns[:-2]
                for at, column in zip(self.fields, read.columns, strict=True):
                    columns.insert(at, column)
                done += len(read)
                yield pa.RecordBatch.from_arrays(columns, list(map(str, range(len(columns)))))

    def whole_partition(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """As `filled`. It then gives its memory back, since this process may go on to train within a budget."""
        yield from self.filled(batches)
        self._cursor = None
        pa.default_memory_pool().release_unused()

    def _pieces(self, files: pa.Array, indices: pa.Array) -> Iterator[pa.RecordBatch]:
        rows = indices.to_numpy()
        anew = pc.not_equal(files[1:], files[:-1]).to_numpy(zero_copy_only=False) | (np.diff(rows) <= 0)
        for start, end in itertools.pairwise([0, *(np.flatnonzero(anew) + 1), len(rows)] if len(rows) else []):
            if not self._cursor or self._cursor.uri != files[start].as_py():
                self._cursor = _Cursor(files[start].as_py(), list(self.fields.values()))
            yield from self._cursor.take(rows[start:end])


class _Cursor:
    """Reads one file forwards, a piece at a time."""

    def __init__(self, uri: str, fields: list[pa.Field]) -> None:
        self.uri, self._fields, self._file = uri, fields, None
        self._start = self._end = self._group_end = 0  # The rows of the piece at hand, and the end of its row group.

    def take(self, rows: np.ndarray) -> Iterator[pa.RecordBatch]:
        """`rows` are rising."""
        while len(rows):
            piece = self.piece_with(int(rows[0]))
            here, rows = np.split(rows, [np.searchsorted(rows, self._end)])
            is_stretch = here[-1] - here[0] < len(here)
            yield piece.slice(here[0] - self._start, len(here)) if is_stretch else piece.take(here - self._start)

    def piece_with(self, row: int) -> pa.RecordBatch:
        try:
            if not self._start <= row < self._group_end:
                self._seek(row)
            while row >= self._end:
                self._piece = self._as_spark_would(next(self._batches))
                self._start, self._end = self._end, self._end + len(self._piece)
        except (pa.ArrowException, OSError, IndexError, StopIteration) as error:
            names = ", ".join(repr(one.name) for one in self._fields)
            raise DataError(f"Cannot read {names} from {unquote(self.uri)}: {error}") from error
        return self._piece

    def _open(self) -> pq.ParquetFile:
        path = unquote(urlsplit(self.uri).path)  # With `pre_buffer`, Arrow would hold a whole row group.
        file = pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
        self._groups = list(map(file.metadata.row_group, range(file.num_row_groups)))
        self._ends = np.cumsum([one.num_rows for one in self._groups])
        # Spark takes a name in any case, if it finds no other.
        stored = file.schema_arrow.names
        spelled = {name.lower(): name for name in stored} | {name: name for name in stored}
        self._names = [spelled.get(one.name, spelled.get(one.name.lower())) for one in self._fields]
        return file

    def _seek(self, row: int) -> None:
        self._file = file = self._file or self._open()
        group = self._groups[number := int(np.searchsorted(self._ends, row, "right"))]
        self._group_end = int(self._ends[number])
        self._start = self._end = self._group_end - group.num_rows
        names = list(dict.fromkeys(filter(None, self._names)))
        chunks = map(group.column, range(group.num_columns))
        values = sum(one.num_values for one in chunks if one.path_in_schema.startswith(tuple(names)))
        size = max(1, group.num_rows * PIECE_BYTES // max(8 * values, PIECE_BYTES))
        self._batches = file.iter_batches(size, [number], names, use_threads=False)

    def _as_spark_would(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """A file may have a narrower type than the table, or lack a column."""
        columns = [
            _cast(batch.column(name), one.type) if name else pa.nulls(len(batch), one.type)
            for name, one in zip(self._names, self._fields, strict=True)
        ]
        return pa.RecordBatch.from_arrays(columns, list(map(str, range(len(columns)))))


def _cast(array: pa.Array, type_: pa.DataType) -> pa.Array:
    if "list_view" not in str(array.type) or not pa.types.is_list(type_):
        return array.cast(type_)
    # Arrow's own cast of a list view leaves out the last offset.
    offsets = np.append(0, pc.list_value_length(array).fill_null(0)).cumsum(dtype=np.int32)
    return pa.ListArray.from_arrays(offsets, _cast(array.flatten(), type_.value_type), type_, mask=array.is_null())


def _joined(pieces: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """So that small files do not make small batches."""
    pending, size = [], 0
    for piece in pieces:
        pending.append(piece)
        if (size := size + piece.nbytes) >= PIECE_BYTES // 4:
            yield from pa.Table.from_batches(pending).combine_chunks().to_batches()
            pending, size = [], 0
    yield from pa.Table.from_batches(pending).combine_chunks().to_batches() if pending else ()


def _arrow_type(column: FrameColumn) -> pa.DataType | None:
    if column.type == "vector":
        return _VECTOR
    if column.scalar or column.item not in _NUMBERS:
        return None
    type_ = pa.type_for_alias(_NUMBERS[column.item])
    for _ in range(column.type.count("array<")):
        type_ = pa.list_(type_)
    return type_
