"""Spark ML's save and load, for a stage that holds a Keras model."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import pyspark
from pyspark.errors import PySparkException
from pyspark.ml import Estimator
from pyspark.ml.util import MLReadable, MLReader, MLWritable, MLWriter

from sparktrain import advice, checks, settings
from sparktrain.errors import ModelError, StorageError
from sparktrain.ml import folder
from sparktrain.model import files
from sparktrain.model.packing import copies
from sparktrain.settings import Uri
from sparktrain.storage import Location, vanishing

if TYPE_CHECKING:
    import keras

    from sparktrain.ml.model import KerasModel

S = TypeVar("S", bound="Persistent")

# Pipeline.load and CrossValidator.load have no arguments to pass on.
_IN_A_PIPELINE = {
    "safe_mode=False": "call keras.config.enable_unsafe_deserialization() first",
    "custom_objects": "load it inside keras.saving.custom_object_scope({...})",
}
# What a stage did that was saved before it had these Params.
_FORMER_DEFAULTS = {"scheduleSteps": "worker"}


class Persistent(MLWritable, MLReadable):
    """Saves a stage's Params, Keras model and history. Custom objects are code, so they are never stored."""

    _history: Mapping[str, list[Any]] = {}

    def _model_stage(self) -> KerasModel | None:
        """The stage that has the Keras model and its custom objects."""
        raise NotImplementedError

    @classmethod
    def _holding(cls: type[S], model: keras.Model | None, custom_objects: Mapping[str, Any]) -> S:
        raise NotImplementedError

    def write(self) -> MLWriter:
        """Its `overwrite()` replaces a saved stage all at once. A path with no scheme is on Hadoop's default store."""
        return _Writer(self)

    @classmethod
    def read(cls) -> MLReader:
        return _Reader(cls, {}, safe_mode=True)

    @classmethod
    def load(cls: type[S], path: Uri, *, custom_objects: Mapping[str, Any] | None = None, safe_mode: bool = True) -> S:
        """Open a saved stage. `custom_objects` and `safe_mode` are those of `keras.saving.load_model`."""
        objects = settings.custom_objects(custom_objects)
        return _Reader(cls, objects, safe_mode=checks.one_of("safe_mode", safe_mode, [True, False])).load(path)


class _Writer(MLWriter):
    def __init__(self, stage: Persistent) -> None:
        super().__init__()
        self._stage = stage

    def save(self, path: Uri) -> None:
        # Not MLWriter's, which deletes the old folder first.
        self.saveImpl(path)

    def saveImpl(self, path: Uri) -> None:
        stage, model = self._stage, None
        if holder := stage._model_stage():
            model = holder.model
            copies.require_storable(model, holder._custom_objects, to_train=isinstance(stage, Estimator))
        metadata = {
            "class": _class_name(type(stage)),
            "timestamp": round(time.time() * 1000),
            "sparkVersion": pyspark.__version__,
            "uid": stage.uid,
            "paramMap": _plain(stage._paramMap),
            "defaultParamMap": _plain(stage._defaultParamMap),
            "history": {name: np.asarray(values).tolist() for name, values in stage._history.items()},
            "trainingState": None if model is None else copies.training_state(model),
        }
        target = folder.resolve(path, _session(self))
        if target.is_local:
            vanishing.lasting("save", path)
        folder.write(target, metadata, model, overwrite=self.shouldOverwrite)


class _Reader(MLReader):
    def __init__(self, stage_class: type[Persistent], custom_objects: Mapping[str, Any], *, safe_mode: bool) -> None:
        super().__init__()
        self._class, self._custom_objects, self._safe_mode = stage_class, custom_objects, safe_mode

    def load(self, path: Uri) -> Any:
        source = folder.resolve(path, _session(self))
        metadata, model_file = folder.read(source)
        if (saved := metadata.get("class")) != _class_name(self._class):
            raise StorageError(f"{source} holds a {saved}, not a {self._class.__name__}. Use that class's load.")
        model = self._open(model_file) if model_file else None
        try:
            if model is not None:
                copies.restore(model, metadata["trainingState"], self._custom_objects, safe_mode=self._safe_mode)
            stage = self._class._holding(model, self._custom_objects)
            stage._history = dict(metadata["history"])
            # The defaults too, so that a stage goes on as it was saved if a later release changes one.
            metadata["defaultParamMap"].pop("tls", None)  # But that one changes no result, and was less safe.
            stage._resetUid(metadata["uid"])._setDefault(**_FORMER_DEFAULTS | metadata["defaultParamMap"])
            return stage._assign(metadata["paramMap"])
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise folder.damaged(source, f"{type(error).__name__}: {str(error).rstrip('.')}") from error

    def _open(self, source: Location) -> keras.Model:
        try:
            return files.load(source, custom_objects=self._custom_objects, safe_mode=self._safe_mode)
        except ModelError as error:
            for argument in advice.arguments_in(error):
                if instead := _IN_A_PIPELINE.get(argument):
                    raise ModelError(f"{error}\nFor a pipeline or a validator, {instead}.") from error.__cause__
            raise


def _class_name(stage_class: type) -> str:
    """Spark imports this to load a pipeline, so it is the public name, which outlasts a move between modules."""
    module = stage_class.__module__
    return f"{__package__ if module.startswith(f'{__package__}.') else module}.{stage_class.__name__}"


def _plain(values: Mapping[Any, Any]) -> dict[str, Any]:
    return {param.name: value for param, value in values.items() if param.name != "model"}


def _session(reader_or_writer: Any) -> Any:
    """None if Spark is not running. The property `sparkSession` would start it, or raise."""
    try:
        return reader_or_writer._sparkSession or pyspark.sql.SparkSession.active()
    except PySparkException:
        return None
