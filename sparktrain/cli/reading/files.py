"""Which files a URI names, and their bytes, both as Spark's Hadoop client sees them."""

import codecs
import io
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar
from urllib.parse import unquote

from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, SparkSession

from sparktrain import checks, spark_private
from sparktrain.errors import DataError
from sparktrain.storage import Location

T = TypeVar("T")

HEAD_BYTES = 256 << 10
# Such a folder also holds the files of rows that were deleted or replaced.
_VERSIONED = {"_delta_log": "Delta", ".hoodie": "Hudi"}
# Java has no such names as Python's, or means other code pages by them.
_JAVA_NAMES = {"utf-8-sig": "utf-8", "utf-16-le": "utf-16le", "utf-16-be": "utf-16be", "utf-32-le": "utf-32le"}
_JAVA_NAMES |= {"mac-roman": "x-MacRoman", "cp874": "ms874", "cp932": "ms932", "cp949": "ms949", "cp950": "ms950"}


def find(spark: SparkSession, source: Location) -> list[str]:
    """The files that `source` stands for, in order of name."""
    name = f"file:{source.uri}" if source.is_local else source.uri
    store, path = _open(spark, name)
    pattern = _literal(name) if store.exists(path) else name  # "sales [2].csv" is a name if there is such a file.
    try:
        found = spark.read.load(pattern, "binaryFile", recursiveFileLookup=True).inputFiles()
    except AnalysisException as error:
        if "PATH_NOT_FOUND" not in str(error):
            raise
        raise DataError(f"There is no {source}.{_hint(store, path, source)}") from None
    if not found:
        raise DataError(f"{source} holds no data. Spark passes over empty files, and names that start with _ or a dot.")
    paths = sorted(set(map(from_uri, found)))
    _refuse_versioned(spark, pattern, paths)
    return paths


def partitions(path: str) -> tuple[str, dict[str, str]]:
    """The folder above a file's folders of the form column=value, and their values by column."""
    found = re.fullmatch(r"(.*?)((?:/[^/=]+=[^/]+)+)(?:/[^/=]+)*/[^/]+", path)
    pairs = [folder.split("=", 1) for folder in found[2].split("/")[1:]] if found else []
    return found[1] if found else "", {unquote(column): unquote(value) for column, value in pairs}


def load(spark: SparkSession, paths: Sequence[str], kind: str, schema: Any, root: str, **options: Any) -> DataFrame:
    """Exactly these files. With a `root`, they have the same partition columns below it, which `schema` may name."""
    options |= {"basePath": root} if root else {"recursiveFileLookup": True}
    if name := options.get("encoding") and codecs.lookup(options["encoding"]).name:
        options["encoding"] = _JAVA_NAMES.get(name, name)
        spark.conf.set("spark.sql.legacy.javaCharsets", "true")  # Spark 4 refuses most encodings without it.
    # A site's defaults may tell Spark to drop such files in silence.
    reader = spark.read.options(ignoreCorruptFiles=False, ignoreMissingFiles=False, **options)
    frame = reader.load(list(map(_literal, paths)), kind, schema)
    if lost := sorted(set(paths) - set(map(from_uri, frame.inputFiles()))):
        raise DataError(f"Spark would leave out {len(lost)} of {len(paths)} files, such as {shown(lost[0])}.")
    return frame


def start(spark: SparkSession, name: str, size: int) -> bytes:
    """Up to `size` bytes, decompressed if the file's name says so."""
    store, path = _open(spark, name)
    codec = _java("hadoop.io.compress.CompressionCodecFactory")(store.getConf()).getCodec(path)
    stream = store.open(path)
    try:
        stream = codec.createInputStream(stream) if codec else stream
        return _read(stream, size)
    finally:
        stream.close()


def head(spark: SparkSession, name: str) -> bytes:
    """The first bytes of a text, up to the end of a character."""
    if len(content := start(spark, name, HEAD_BYTES)) < HEAD_BYTES:
        return content
    # In UTF-8, UTF-16 and the older encodings alike, such a byte at such a place ends a character.
    return content[: next((end for end in range(HEAD_BYTES, 0, -4) if content[end - 1] < ord("0")), HEAD_BYTES)]


class Seekable(io.RawIOBase):
    """A file of any of Hadoop's stores, for Arrow to read its footer."""

    def __init__(self, spark: SparkSession, name: str) -> None:
        store, path = _open(spark, name)
        self._size, self._at = store.getFileStatus(path).getLen(), 0
        self._stream = store.open(path)

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        self._stream.seek(self._at)
        content = _read(self._stream, size)
        self._at += len(content)
        return content

    def __exit__(self, *_: object) -> None:
        self._stream.close()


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


def _read(stream: Any, size: int) -> bytes:
    # Not readNBytes, which the Java 8 of some Spark 3.5 clusters lacks.
    return bytes(_java("commons.io.IOUtils").toByteArray(_java("commons.io.input.BoundedInputStream")(stream, size)))


def _java(name: str) -> Any:
    """A class of Apache's, in one call to the JVM and not one for each dot."""
    return getattr(spark_private.jvm(), f"org.apache.{name}")


def _literal(name: str) -> str:
    """A glob that matches only this name."""
    return re.sub(r"[\\*?\[\]{}]", r"\\\g<0>", name)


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
    path = _java("hadoop.fs.Path")(name)
    return path.getFileSystem(spark_private.hadoop_configuration(spark)), path


def _hint(store: Any, path: Any, source: Location) -> str:
    parent = path.getParent()
    siblings = store.listStatus(parent)[:1000] if parent and store.exists(parent) else []
    near = checks.nearest(source.name, [one.getPath().getName() for one in siblings])
    if near or not source.is_local:
        return near
    return "\nA path on HDFS starts with hdfs://, and a table is given as table:NAME."
