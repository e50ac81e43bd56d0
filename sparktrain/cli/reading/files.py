"""Which files a URI names, and their first bytes, both as Spark's Hadoop client sees them."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar
from urllib.parse import unquote

from pyspark.errors import AnalysisException
from pyspark.sql import SparkSession

from sparktrain import checks, spark_private
from sparktrain.errors import DataError
from sparktrain.storage import Location

T = TypeVar("T")

HEAD_BYTES = 256 << 10
# Such a folder also holds the files of rows that were deleted or replaced.
_VERSIONED = {"_delta_log": "Delta", ".hoodie": "Hudi"}


def find(spark: SparkSession, source: Location) -> tuple[str, list[str]]:
    """The pattern to give Spark for `source`, and the files that it stands for, in order of name."""
    name = f"file:{source.uri}" if source.is_local else source.uri
    store, path = _open(spark, name)
    pattern = literal(name) if store.exists(path) else name  # "sales [2].csv" is a name if there is such a file.
    try:
        found = spark.read.load(pattern, "binaryFile", recursiveFileLookup=True).inputFiles()
    except AnalysisException as error:
        if "PATH_NOT_FOUND" not in str(error):
            raise
        raise DataError(f"There is no {source}.{_hint(store, path, source)}") from None
    if not found:
        raise DataError(f"{source} holds no data. Spark passes over empty files, and names that start with _ or a dot.")
    paths = sorted(map(from_uri, found))
    _refuse_versioned(spark, pattern, paths)
    return pattern, paths


def below(pattern: str, path: str) -> list[str]:
    """The folders between what the user named and a file."""
    return _parts(path)[len(_parts(pattern)) : -1]


def head(spark: SparkSession, name: str, size: int = HEAD_BYTES) -> bytes:
    """Up to `size` bytes, decompressed if the file's name says so."""
    store, path = _open(spark, name)
    hadoop = spark_private.jvm().org.apache.hadoop
    codec = hadoop.io.compress.CompressionCodecFactory(store.getConf()).getCodec(path)
    stream = store.open(path)
    try:
        stream = codec.createInputStream(stream) if codec else stream
        # Not readNBytes, which the Java 8 of some Spark 3.5 clusters lacks.
        io = spark_private.jvm().org.apache.commons.io
        return bytes(io.IOUtils.toByteArray(io.input.BoundedInputStream(stream, size)))
    finally:
        stream.close()


def literal(name: str) -> str:
    """A glob that matches only this name."""
    return re.sub(r"[\\*?\[\]{}]", r"\\\g<0>", name)


def from_uri(uri: str) -> str:
    """One spelling for a file, since Spark has several."""
    return re.sub(r"^(\w+):///", r"\1:/", unquote(uri))


def shown(name: str) -> str:
    return name.removeprefix("file:")


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def _parts(name: str) -> list[str]:
    return re.findall(r"[^/]+", re.sub(r"^[\w+.-]+:(//[^/]*)?", "", name))


def _refuse_versioned(spark: SparkSession, pattern: str, paths: list[str]) -> None:
    """Look in each folder from the last one that `pattern` spells out down to the files, except in partitions."""
    fixed = len(_parts(re.sub(r"/[^/]*(?<!\\)[*?\[{=].*", "", pattern)))
    folders = {path.rsplit("/", up)[0] for path in paths for up in range(1, len(_parts(path)) - fixed + 1)}
    for folder in sorted(one for one in folders if "=" not in one.rpartition("/")[2]):
        store, path = _open(spark, f"{folder}/")
        for marker, kind in _VERSIONED.items():
            if store.exists(path.suffix(f"/{marker}")):
                raise DataError(f"{shown(folder)} is a {kind} table, which keeps old rows. Give it as table:NAME.")


def _open(spark: SparkSession, name: str) -> tuple[Any, Any]:
    path = spark_private.jvm().org.apache.hadoop.fs.Path(name)
    return path.getFileSystem(spark_private.hadoop_configuration(spark)), path


def _hint(store: Any, path: Any, source: Location) -> str:
    parent = path.getParent()
    siblings = store.listStatus(parent)[:1000] if parent and store.exists(parent) else []
    near = checks.nearest(source.name, [one.getPath().getName() for one in siblings])
    if near or not source.is_local:
        return near
    return "\nA path on HDFS starts with hdfs://, and a table is given as table:NAME."
