"""`KerasEstimator`: `SparkModel.fit` as a Spark ML stage."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pyspark.ml import Estimator
from pyspark.ml.param import Param, Params
from pyspark.sql import DataFrame
from pyspark.sql.types import BooleanType

from sparktrain import advice, settings
from sparktrain.errors import DataError, SettingError
from sparktrain.ml.model import KerasModel
from sparktrain.ml.params import PARAM_NAMES, PARAMS, PREDICTING, KerasParams, add_setter, in_params
from sparktrain.ml.persistence import Persistent
from sparktrain.model.callbacks import stopping_early
from sparktrain.model.packing import builders, copies
from sparktrain.spark.model import SparkModel
from sparktrain.spark.sources.columns import locate
from sparktrain.spark.sources.prepared import PreparedData

if TYPE_CHECKING:
    import keras


def _as_stage(value: Any) -> KerasModel | None:
    # CrossValidator saves a grid's values as JSON unless they are stages, so the Param holds the model as one.
    if isinstance(value, KerasModel | None):
        return value
    return KerasModel(model=builders.model_from(value, "KerasEstimator") if builders.is_function(value) else value)


def _split(dataset: DataFrame, indicator: str) -> tuple[DataFrame, DataFrame]:
    """The rows to train on and to validate on. A null is not true, so its row trains."""
    column = locate(dataset.schema, indicator, "validationIndicatorCol")
    if not isinstance(column.type, BooleanType):
        raise DataError(
            f"Column {indicator!r} holds {column.type.simpleString()}, and validationIndicatorCol must be boolean."
        )
    return dataset.where(f"NOT ({column.sql} <=> true)"), dataset.where(column.sql)


class _Search:
    """The fits of one search over Params, which read and pack their rows once."""

    def __init__(self, dataset: DataFrame, fits: int) -> None:
        self.dataset, self._fits_left = dataset, fits
        self._lock = threading.Lock()  # Spark's validators fit from several threads.
        self._prepared: defaultdict[Hashable, list[PreparedData]] = defaultdict(list)
        self._undo = contextlib.ExitStack()
        self._free = weakref.finalize(self, self._undo.close)  # A search may be given up before its last fit.
        self._free.atexit = False

    @contextlib.contextmanager
    def rows_for(self, trainer: SparkModel, frame: DataFrame, columns: Hashable) -> Iterator[PreparedData]:
        """For one fit. `columns` decide which part of the dataset `frame` is. Models with the same tensors share it."""
        try:
            with self._lock:
                known = self._prepared[columns]
                if not (rows := next(filter(trainer._matches, known), None)):
                    known.append(rows := self._undo.enter_context(trainer.prepare(frame)))
            yield rows
        finally:
            with self._lock:
                self._fits_left -= 1
                if not self._fits_left:
                    self._free()


class KerasEstimator(Estimator, KerasParams, Persistent):
    """A Spark ML estimator that trains a copy of a compiled Keras model, and returns it as a `KerasModel`.

    Your model never changes, so every fold starts from the same weights. It must have one output. For several, and for
    PyTorch, callbacks, transforms and checkpoints, use `SparkModel`.

    Each Param is a keyword of the constructor and of `setParams`, and has a getter and a setter: `getEpochs()`,
    `setEpochs(5)`. A bad value is refused as it is set, and None restores the default. A grid can vary any Param,
    also `model`.
    """

    model = Param(
        Params._dummy(),
        "model",
        "the compiled Keras model, or a function that builds it. Each fit trains a copy",
        _as_stage,
    )
    _search: _Search | None = None

    @settings.shows(PARAMS)
    def __init__(self, *, model: keras.Model | builders.Build | KerasModel | None = None, **params: Any) -> None:
        """Set any Params.

        Args:
            model: a compiled Keras model, a function that builds one, or a `KerasModel` to go on training from
        """
        super().__init__()
        self._assign({"model": model, **params})

    def setParams(self, **params: Any) -> KerasEstimator:
        """Set any of the constructor's arguments."""
        return self._assign(params)

    def fitMultiple(self, dataset: DataFrame, paramMaps: Sequence[Any]) -> Iterator[tuple[int, Any]]:
        """As `CrossValidator` calls it for each fold. The rows are prepared once for all of `paramMaps`."""
        searching = self.copy()
        searching._search = _Search(dataset, len(paramMaps)) if len(paramMaps) > 1 else None
        return Estimator.fitMultiple(searching, dataset, paramMaps)

    def _fit(self, dataset: DataFrame) -> KerasModel:
        initial = self._value("model")
        if initial is None:
            raise SettingError("KerasEstimator has no model. Pass a compiled Keras model as model=, or call setModel.")
        copy = copies.clone(initial.model, initial._custom_objects)
        fitted = KerasModel(model=copy, custom_objects=initial._custom_objects)
        # Sharing the uid lets the estimator's Params address the model, as a grid's do in CrossValidator.
        self._copyValues(fitted._resetUid(self.uid))
        fitted._check_free(dataset)
        options = {name: self._value(param) for name, param in PARAM_NAMES.items()}
        options["sample_weight_col"] = options["sample_weight_col"] or None  # As in Spark, "" is no column.
        indicator = self._value("validationIndicatorCol")
        callbacks = self._callbacks(validates=bool(indicator))
        train, validation = _split(dataset, indicator) if indicator else (dataset, None)
        trainer = SparkModel(copy, custom_objects=initial._custom_objects, **settings.only(settings.MODEL, options))
        rows: contextlib.AbstractContextManager[Any] = contextlib.nullcontext(train)
        if self._search and self._search.dataset is dataset:
            reading = [options[name] for name in ("features_col", "label_col", "sample_weight_col", "handle_invalid")]
            rows = self._search.rows_for(trainer, train, (*reading, indicator))
        options |= {"validation_data": validation, "verbose": "auto" if self.getVerbose() else 0}
        with advice.rewording(in_params), rows as data:
            history = trainer.fit(data, callbacks=callbacks, **settings.only(settings.FIT, options))
        fitted._history = history.history
        return fitted

    def _value(self, name: str) -> Any:
        return self.getOrDefault(name) if self.isDefined(name) else None

    def _callbacks(self, *, validates: bool) -> list[keras.callbacks.Callback]:
        if (patience := self.getEarlyStoppingPatience()) is None:
            return []
        if not validates:
            raise SettingError("earlyStoppingPatience watches val_loss, so it needs validationIndicatorCol.")
        return [stopping_early(patience)]

    def _model_stage(self) -> KerasModel | None:
        return self._value("model")

    @classmethod
    def _holding(cls, model: keras.Model | None, custom_objects: Mapping[str, Any]) -> KerasEstimator:
        return cls() if model is None else cls().setModel(KerasModel._holding(model, custom_objects))

    def getModel(self) -> keras.Model | None:
        """The Keras model that was set, which no fit changes."""
        return initial.model if (initial := self._value("model")) else None

    def setModel(self, value: keras.Model | builders.Build | KerasModel | None) -> KerasEstimator:
        """Set the model to train a copy of."""
        return self._assign({"model": value})


for _name in PARAMS.keys() - PREDICTING:
    add_setter(KerasEstimator, _name)
