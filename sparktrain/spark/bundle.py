"""A model with its columns, transform and custom objects. `fit`, `evaluate` and `predict` start from this."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pyspark import RDD
from pyspark.sql import DataFrame, SparkSession

from sparktrain import spark_private
from sparktrain.data.feeding import Transform
from sparktrain.data.samples import Sample
from sparktrain.data.signature import Signature
from sparktrain.driver import memory
from sparktrain.errors import DataError, SettingError
from sparktrain.framework.handle import ModelHandle
from sparktrain.model.frameworks import handle_of
from sparktrain.settings import Columns
from sparktrain.spark.cluster import Cluster
from sparktrain.spark.connect import ConnectCluster
from sparktrain.spark.sessions import is_connect, require_running
from sparktrain.spark.shipping import PickledModel
from sparktrain.spark.sources.frames import FrameSource
from sparktrain.spark.sources.pairs import ArraySource, RddSource
from sparktrain.spark.sources.prepared import PreparedData
from sparktrain.spark.sources.source import Source


def is_frame(data: Any) -> bool:
    return isinstance(data, DataFrame) or (is_connect(data) and hasattr(data, "sparkSession"))


def is_distributed(data: Any) -> bool:
    return is_frame(data) or isinstance(data, RDD | PreparedData)


def active_session() -> Any:
    return SparkSession.getActiveSession() or SparkSession.builder.getOrCreate()


def cluster_of(data: Any) -> Cluster | ConnectCluster:
    """Arrays go to the session that is running, or to a new one."""
    if isinstance(data, PreparedData):
        require_running(data._cluster.session)
        return data._cluster
    if isinstance(data, RDD):
        return Cluster(data.context)
    if not is_frame(data) and (context := spark_private.active_context()):
        return Cluster(context)
    session = data.sparkSession if is_frame(data) else active_session()
    if is_connect(session) and not is_frame(data):
        raise DataError("Spark Connect cannot send arrays to the executors. Make a DataFrame of them.")
    return ConnectCluster(session) if is_connect(session) else Cluster(session.sparkContext)


def _is_pandas(data: Any) -> bool:
    return type(data).__module__.startswith("pandas") and hasattr(data, "columns")


@dataclass(frozen=True)
class ModelBundle:
    model: Any
    columns: Columns
    transform: Transform | None
    custom_objects: Mapping[str, Any]
    skip: bool
    device: str
    keeps_nan: bool = False

    @functools.cached_property
    def handle(self) -> ModelHandle:
        return handle_of(self.model, self.custom_objects, self.transform, keeps_nan=self.keeps_nan)

    def signature(self, samples: Sequence[Sample], class_weight: Mapping[int, float] | None = None) -> Signature:
        return self.handle.signature(samples, class_weight)

    def source(self, data: Any, y: Any = None, sample_weight: Any = None) -> Source:
        require_running(data)
        if is_distributed(data) and y is not None:
            raise DataError("y is for arrays. A DataFrame has its labels in label_col, and an RDD in its pairs.")
        if is_distributed(data) and sample_weight is not None:
            raise DataError("sample_weight is for arrays. A DataFrame takes sample_weight_col, and an RDD triples.")
        if isinstance(data, PreparedData):
            return data._open()
        if is_frame(data):
            return FrameSource(data, self.columns_of(data))
        if isinstance(data, RDD):
            self.require_no_weight_column()
            return RddSource(data, self.handle.several())
        if y is None:
            y = self._picked(data, "label")
        return ArraySource([self.features_in(data), y, sample_weight], self.handle.several())

    def check_executors(self, data: Any) -> str | None:
        """Before the first row of `data` is read. Returns a sentence on how their versions differ, if they do."""
        if not (preflight := cluster_of(data).preflight()):
            return None
        packages = [*self.handle.packages(), "numpy", *(["pandas", "pyarrow"] if is_frame(data) else [])]
        difference = preflight.check_environment(self.handle.backend, packages, self.device)
        preflight.check_files(data.inputFiles() if is_frame(data) else ())
        return difference

    def features_in(self, data: Any) -> Any:
        """The features of data on the driver. Of a pandas DataFrame, the named columns, or else all but the labels."""
        if type(data).__module__.startswith("pyspark.pandas"):
            raise DataError("A pandas-on-Spark object would be collected to the driver. Call to_spark() on it.")
        if isinstance(data, tuple) and self.handle.preprocesses:  # As in keras-hub: a pair's two sentences.
            return [np.asarray(part, object) if isinstance(part, list) else np.asarray(part) for part in data]
        picked = self._picked(data, "features")
        if picked is None and _is_pandas(data) and list(self.columns.get(("features", None), ())) != ["features"]:
            raise DataError(f"The pandas DataFrame lacks some of features_col; it has {list(data.columns)[:20]}.")
        if picked is None and _is_pandas(data):
            labels = {name for (kind, _), names in self.columns.items() if kind != "features" for name in names}
            others = [name for name in data.columns if name not in labels]
            return data[others] if 0 < len(others) < len(data.columns) else data
        return data if picked is None else picked

    def _picked(self, data: Any, kind: str) -> Any:
        groups = {key: list(names) for (of, key), names in self.columns.items() if of == kind}
        if not (groups and _is_pandas(data) and all(set(names) <= set(data.columns) for names in groups.values())):
            return None
        picked = {key: data[names if len(names) > 1 else names[0]] for key, names in groups.items()}
        return picked.get(None, picked)

    def require_no_weight_column(self) -> None:
        if any(kind == "weight" for kind, _ in self.columns):
            raise SettingError("sample_weight_col names a column, so it needs a DataFrame.")

    def columns_of(self, frame: Any) -> Columns:
        """Where a default name is no column, columns that are named like the model's inputs or outputs stand in.

        A model with a preprocessor does without labels, which that may make.
        """
        found: dict[tuple[str, str | int | None], Any] = {}
        present = {name.lower() for name in frame.columns}
        for (kind, key), names in self.columns.items():
            is_default = key is None and kind != "weight" and list(names) == [kind] and kind not in present
            own = [spec.name for spec in self.handle.specs_of(kind)] if is_default else []
            if own and all(name.lower() in present for name in own):
                found |= {(kind, name): [name] for name in own}
            elif not (is_default and kind == "label" and self.handle.preprocesses):
                found[kind, key] = names
        return found

    def ship_to_train(self, signature: Signature) -> PickledModel:
        """The model for the workers, once their copy has been shown to be a true one."""
        packed = self.handle.pack()
        memory.give_back(packed.layout)
        self.handle.require_true_copy(packed, signature)
        memory.give_back(packed.layout)
        return PickledModel.of(packed)
