"""The folder of a saved stage, which is replaced all at once or not at all.

    metadata/part-00000     One line of JSON, where Spark looks for it. It names the model's file.
    model-1a2b3c4d.keras    A new name for each save.

Replacing the metadata is the commit: until then it names the old model, which is deleted only afterwards.
"""

from __future__ import annotations

import json
import logging
import os
import re
import secrets
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from py4j.protocol import Py4JError
from pyspark.errors import PySparkException

from sparktrain import spark_private
from sparktrain.errors import StorageError
from sparktrain.model import files
from sparktrain.storage import Location, locate

if TYPE_CHECKING:
    import keras

logger = logging.getLogger(__name__)

FORMAT = 1
_METADATA = "part-00000"
_MODEL_FILE = re.compile(r"model-[0-9a-f]{8}\.keras")


def resolve(path: str | os.PathLike[str], session: Any) -> Location:
    """Where Spark's own stages would go: with no scheme, that is Hadoop's default file system."""
    named = locate(path)
    if not named.is_local or (configuration := spark_private.hadoop_configuration(session)) is None:
        return named
    hadoop_path = spark_private.jvm().org.apache.hadoop.fs.Path(re.sub(r"^(?!file:|/)", "./", os.fspath(path)))
    # Spark 3 writes a pipeline's own files as RDDs, which do not see the session's settings.
    if session.version.startswith("3."):
        configuration = spark_private.java_context(session.sparkContext).hadoopConfiguration()
    try:
        qualified = hadoop_path.getFileSystem(configuration).makeQualified(hadoop_path)
    except (Py4JError, PySparkException) as error:
        raise StorageError(f"Hadoop cannot resolve {path}. Check fs.defaultFS, or give a full URI.") from error
    uri = qualified.toUri()
    return locate(Path(uri.getPath()) if uri.getScheme() == "file" else qualified.toString())


def write(folder: Location, metadata: dict[str, Any], model: keras.Model | None, *, overwrite: bool) -> None:
    old_models = _claim(folder, overwrite)
    name = None if model is None else f"model-{secrets.token_hex(4)}.keras"
    try:
        text = json.dumps({**metadata, "sparktrainFormat": FORMAT, "modelFile": name}, separators=(",", ":"))
    except TypeError as error:
        raise StorageError(f"Cannot write {folder}: {error}. Give each Param a plain value.") from error
    if name:
        files.publish(model, folder.child(name))
    # If this fails, the new model stays for the next save to remove: a rename that timed out may yet happen.
    folder.child("metadata").child(_METADATA).write([f"{text}\n".encode("ascii")])
    for old in old_models:
        try:
            folder.child(old).delete()
        except StorageError as error:
            logger.warning("The stage is saved, but its previous model is still beside it. %s", error)


def read(folder: Location) -> tuple[dict[str, Any], Location | None]:
    """The metadata, and the model's file if there is one."""
    if _visible(folder.child("metadata")) != [_METADATA]:
        raise _foreign(folder)
    with tempfile.TemporaryDirectory(prefix="sparktrain-") as staging:
        copy = Path(staging, _METADATA)
        folder.child("metadata").child(_METADATA).fetch(copy)
        try:
            metadata = json.loads(copy.read_bytes())
        except ValueError as error:
            raise damaged(folder, "it is not JSON") from error
    if not isinstance(metadata, dict) or not isinstance(version := metadata.get("sparktrainFormat"), int):
        raise _foreign(folder)
    if version > FORMAT:
        raise StorageError(
            f"{folder} is in format {version}, from a newer sparktrain, and this one reads up to format {FORMAT}. "
            "Upgrade sparktrain."
        )
    name = metadata.get("modelFile")
    if name is not None and not _MODEL_FILE.fullmatch(str(name)):
        raise damaged(folder, f"it names the model {name!r}")
    return metadata, folder.child(name) if name else None


def damaged(folder: Location, how: str) -> StorageError:
    return StorageError(f"The metadata in {folder} is damaged: {how}. Save the stage again.")


def _claim(folder: Location, overwrite: bool) -> list[str]:
    """Raises unless the folder may be written. Returns the model files that the save makes obsolete."""
    names, metadata = _visible(folder), _visible(folder.child("metadata"))
    models = [name for name in names if _MODEL_FILE.fullmatch(name)]
    if others := sorted({*names} - {*models, "metadata"}) or [name for name in metadata if name != _METADATA]:
        # Spark would delete it all, and could not bring it back if the save then failed.
        raise StorageError(
            f"{folder} holds something other than a saved Keras stage, such as {others[0]!r}. "
            "Delete it, or choose another path."
        )
    if metadata and not overwrite:
        raise StorageError(f"{folder} already exists. To replace it, use write().overwrite().save(path).")
    return models


def _visible(folder: Location) -> list[str]:
    """Without what Hadoop too passes over: checksums, markers and temporary files."""
    return [name for name in folder.names() if not name.startswith((".", "_"))]


def _foreign(folder: Location) -> StorageError:
    return StorageError(
        f"There is no saved KerasEstimator or KerasModel at {folder}. Check the path. "
        "A saved pipeline opens with Pipeline.load or PipelineModel.load."
    )
