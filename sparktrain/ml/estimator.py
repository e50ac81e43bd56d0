"""`KerasEstimator`: `SparkModel.fit` as a Spark ML stage."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import keras
from pyspark import keyword_only
from pyspark.ml import Estimator
from pyspark.ml.param import Param
from pyspark.sql import DataFrame
from pyspark.sql.types import BooleanType

from sparktrain import advice
from sparktrain.errors import DataError, SettingError
from sparktrain.ml import copies, messages
from sparktrain.ml.model import KerasModel
from sparktrain.ml.params import KerasParams, optional, param
from sparktrain.ml.persistence import Persistent, StageContents
from sparktrain.ml.search import Search
from sparktrain.model import builders
from sparktrain.spark.columns import locate


def _as_stage(_name: str, value: Any) -> KerasModel:
    # CrossValidator saves a grid's values as JSON unless they are stages, so the Param holds the model as one.
    if isinstance(value, KerasModel):
        return value
    return KerasModel(model=builders.model_from(value, "KerasEstimator") if builders.is_function(value) else value)


def _split(dataset: DataFrame, indicator: str) -> tuple[DataFrame, DataFrame]:
    """The rows to train on and to validate on. A null is not true, so its row trains."""
    column = locate(dataset, indicator, "validationIndicatorCol")
    if not isinstance(column.type, BooleanType):
        raise DataError(
            f"Column {indicator!r} holds {column.type.simpleString()}, and validationIndicatorCol must be boolean."
        )
    return dataset.where(f"NOT ({column.sql} <=> true)"), dataset.where(column.sql)


class KerasEstimator(Estimator, KerasParams, Persistent):
    """Trains a copy of a compiled Keras model, and returns it as a `KerasModel`. docs/ml.md describes the Params."""

    model = param(
        "model", "the compiled Keras model, or a function that builds it. Each fit trains a copy", optional(_as_stage)
    )
    _search: Search | None = None

    @keyword_only
    def __init__(
        self,
        *,
        model: keras.Model | builders.Build | KerasModel | None = None,
        featuresCol: str = "features",
        labelCol: str = "label",
        weightCol: str | None = None,
        validationIndicatorCol: str | None = None,
        predictionCol: str = "prediction",
        probabilityCol: str = "probability",
        rawPredictionCol: str = "rawPrediction",
        handleInvalid: str = "error",
        outputType: str = "auto",
        device: str = "auto",
        epochs: int = 1,
        batchSize: int = 32,
        stepsPerEpoch: int | None = None,
        earlyStoppingPatience: int | None = None,
        numWorkers: int | None = None,
        optimizer: str = "adam",
        mode: str = "asynchronous",
        frequency: str | int = "auto",
        scaleLearningRate: bool | str = "auto",
        scheduleSteps: str = "auto",
        compression: str | None = "auto",
        tableMemory: str | int = "4g",
        host: str | None = None,
        port: int | str | None = None,
        tls: bool | Sequence[str] = False,
        seed: int | None = None,
        verbose: bool = False,
    ) -> None:
        super().__init__()
        self._assign(self._input_kwargs)

    def setParams(self, **params: Any) -> KerasEstimator:
        """Set any of the constructor's arguments."""
        return self._assign(params)

    def fitMultiple(self, dataset: DataFrame, paramMaps: Sequence[Any]) -> Iterator[tuple[int, Any]]:
        """As `CrossValidator` calls it for each fold. The rows are prepared once for all of `paramMaps`."""
        searching = self.copy()
        searching._search = Search(dataset, len(paramMaps)) if len(paramMaps) > 1 else None
        return Estimator.fitMultiple(searching, dataset, paramMaps)

    def _fit(self, dataset: DataFrame) -> KerasModel:
        initial = self._initial()
        if initial is None:
            raise SettingError("KerasEstimator has no model. Pass a compiled Keras model as model=, or call setModel.")
        copy = copies.clone(initial.model, initial._custom_objects)
        fitted = KerasModel(model=copy, custom_objects=initial._custom_objects)
        # Sharing the uid lets the estimator's Params address the model, as a grid's do in CrossValidator.
        self._copyValues(fitted._resetUid(self.uid))
        fitted._check_free(dataset)
        weights, indicator = self._column(self.weightCol), self._column(self.validationIndicatorCol)
        callbacks = self._callbacks(validates=bool(indicator))
        train, validation = _split(dataset, indicator) if indicator else (dataset, None)
        trainer = fitted._spark_model(
            label_col=self.getLabelCol(),
            sample_weight_col=weights,
            num_workers=self.getNumWorkers(),
            optimizer=self.getOptimizer(),
            mode=self.getMode(),
            frequency=self.getFrequency(),
            scale_learning_rate=self.getScaleLearningRate(),
            schedule_steps=self.getScheduleSteps(),
            compression=self.getCompression(),
            table_memory=self.getTableMemory(),
            host=self.getHost(),
            port=self.getPort(),
            tls=self.getTls(),
            seed=self.getSeed(),
        )
        verbose = "auto" if self.getVerbose() else 0
        rows: AbstractContextManager[Any] = nullcontext(train)
        if self._search and self._search.dataset is dataset:
            rows = self._search.rows_for(
                trainer, train, (self.getFeaturesCol(), self.getLabelCol(), weights, indicator, self.getHandleInvalid())
            )
        with advice.rewording(messages.in_params), rows as data:
            history = trainer.fit(
                data,
                epochs=self.getEpochs(),
                batch_size=self.getBatchSize(),
                steps_per_epoch=self.getStepsPerEpoch(),
                validation_data=validation,
                callbacks=callbacks,
                verbose=verbose,
            )
        fitted._history = history.history
        return fitted

    def _column(self, name: Param) -> str | None:
        return (self.getOrDefault(name) or None) if self.isDefined(name) else None

    def _callbacks(self, *, validates: bool) -> list[keras.callbacks.Callback]:
        if (patience := self.getEarlyStoppingPatience()) is None:
            return []
        if not validates:
            raise SettingError("earlyStoppingPatience watches val_loss, so it needs validationIndicatorCol.")
        return [keras.callbacks.EarlyStopping("val_loss", patience=patience, restore_best_weights=True)]

    def _initial(self) -> KerasModel | None:
        return self.getOrDefault(self.model) if self.isDefined(self.model) else None

    def _contents(self) -> StageContents:
        initial = self._initial()
        return StageContents(initial.model, initial._custom_objects) if initial else StageContents(None)

    @classmethod
    def _from_contents(cls, contents: StageContents) -> KerasEstimator:
        return cls() if contents.model is None else cls().setModel(KerasModel._from_contents(contents))

    def getModel(self) -> keras.Model | None:
        """The Keras model that was set, which no fit changes."""
        return initial.model if (initial := self._initial()) else None

    def setModel(self, value: keras.Model | builders.Build | KerasModel | None) -> KerasEstimator:
        return self._assign({"model": value})

    def setLabelCol(self, value: str) -> KerasEstimator:
        return self._assign({"labelCol": value})

    def setWeightCol(self, value: str | None) -> KerasEstimator:
        return self._assign({"weightCol": value})

    def setValidationIndicatorCol(self, value: str | None) -> KerasEstimator:
        return self._assign({"validationIndicatorCol": value})

    def setEarlyStoppingPatience(self, value: int | None) -> KerasEstimator:
        return self._assign({"earlyStoppingPatience": value})

    def setStepsPerEpoch(self, value: int | None) -> KerasEstimator:
        return self._assign({"stepsPerEpoch": value})

    def setEpochs(self, value: int) -> KerasEstimator:
        return self._assign({"epochs": value})

    def setBatchSize(self, value: int) -> KerasEstimator:
        return self._assign({"batchSize": value})

    def setNumWorkers(self, value: int | None) -> KerasEstimator:
        return self._assign({"numWorkers": value})

    def setOptimizer(self, value: str) -> KerasEstimator:
        return self._assign({"optimizer": value})

    def setMode(self, value: str) -> KerasEstimator:
        return self._assign({"mode": value})

    def setFrequency(self, value: str | int) -> KerasEstimator:
        return self._assign({"frequency": value})

    def setScaleLearningRate(self, value: bool | str) -> KerasEstimator:
        return self._assign({"scaleLearningRate": value})

    def setScheduleSteps(self, value: str) -> KerasEstimator:
        return self._assign({"scheduleSteps": value})

    def setCompression(self, value: str | None) -> KerasEstimator:
        return self._assign({"compression": value})

    def setTableMemory(self, value: str | int) -> KerasEstimator:
        return self._assign({"tableMemory": value})

    def setHost(self, value: str | None) -> KerasEstimator:
        return self._assign({"host": value})

    def setPort(self, value: int | str | None) -> KerasEstimator:
        return self._assign({"port": value})

    def setTls(self, value: bool | Sequence[str]) -> KerasEstimator:
        return self._assign({"tls": value})

    def setSeed(self, value: int | None) -> KerasEstimator:
        return self._assign({"seed": value})

    def setVerbose(self, value: bool) -> KerasEstimator:
        return self._assign({"verbose": value})
