"""`KerasModel`: `SparkModel.predict` as a Spark ML stage."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pyspark.ml import Model
from pyspark.sql import DataFrame

from sparktrain import advice, checks, settings
from sparktrain.errors import DataError, SettingError
from sparktrain.ml import columns
from sparktrain.ml.params import PARAMS, PREDICTING, KerasParams, in_params
from sparktrain.ml.persistence import Persistent
from sparktrain.model.frameworks import refuse_pytorch
from sparktrain.model.signature import outputs
from sparktrain.spark import sessions
from sparktrain.spark.model import SparkModel

if TYPE_CHECKING:
    import keras


class KerasModel(Model, KerasParams, Persistent):
    """A Spark ML model that adds a Keras model's predictions to a DataFrame. `KerasEstimator.fit` returns one.

    `transform` is lazy, and runs on the executors. A classifier gets Spark's usual three columns: the vectors
    `rawPrediction` and `probability`, and the class index `prediction`. Any other model gets only `prediction`: a
    double, or an array if it has several units. `outputType` says which it is, and "" as a name leaves a column out.

    Under `handleInvalid="skip"` invalid rows are dropped. Under "keep" NaN reaches the model, and a row with any other
    fault gets null outputs. The stage has a getter for every Param of the estimator but `model`.
    """

    @settings.shows({name: PARAMS[name] for name in PREDICTING})
    def __init__(self, *, model: keras.Model, custom_objects: Mapping[str, Any] | None = None, **params: Any) -> None:
        """Wrap a model that is trained already.

        Args:
            model: a Keras model with one output. It need not be compiled
            custom_objects: classes and functions that the model uses, in the rare case that they are not found in it
        """
        super().__init__()
        for name in params.keys() - PREDICTING:
            raise checks.UnknownArgumentError(f"KerasModel takes no {name!r}.{checks.nearest(name, PREDICTING)}")
        refuse_pytorch(model, "A Spark ML stage")
        outputs.require_plain(model)
        self._model = model
        self._custom_objects = settings.custom_objects(custom_objects)
        self._assign(params)

    # Not a Param: CrossValidator passes a grid's values to transform too, which would swap in the untrained model.
    @property
    def model(self) -> keras.Model:
        """The Keras model. Copies of this stage share it."""
        return self._model

    @property
    def history(self) -> dict[str, list[Any]]:
        """Each training metric by epoch, as in Keras's `History.history`. Empty unless a fit made this stage."""
        return {name: list(values) for name, values in self._history.items()}

    def setParams(self, **params: Any) -> KerasModel:
        """Set Params by their names. None restores a default."""
        return self._assign(params)

    def __repr__(self) -> str:
        return f"{type(self).__name__}: uid={self.uid}, model={self._model.name}"

    def _transform(self, dataset: DataFrame) -> DataFrame:
        self._check_free(dataset)
        source = f"keras_output_{secrets.token_hex(4)}"
        meaning, shape = self._meaning(), outputs.shape_of(self._model)
        added = columns.derive(source, meaning, shape)
        predictor = SparkModel(
            self._model,
            features_col=self.getFeaturesCol(),
            output_col=source,
            handle_invalid=self.getHandleInvalid(),
            custom_objects=self._custom_objects,
            device=self.getDevice(),
        )
        predictor._skip = self.getHandleInvalid() != "error"  # Under "keep", rows with other faults get null outputs.
        with advice.rewording(in_params):
            scored = predictor.predict(dataset)
        if self.getHandleInvalid() == "skip":
            scored = columns.without_nulls(scored, source)
        named = [added[role].named(name) for role, name in self._output_names().items()]
        return scored.select("*", *named).drop(source)

    def _meaning(self) -> str:
        asked = self.getOutputType()
        return outputs.meaning_of(self._model) if asked == "auto" else asked

    def _output_names(self) -> dict[str, str]:
        """The columns to add, by their Params' names. As elsewhere in Spark ML, an empty name leaves one out."""
        # A model that is not built yet may turn out either way, and every kind has a prediction.
        is_classifier = self._model.built and self._meaning() != "values"
        roles = columns.CLASSIFIER if is_classifier else columns.REGRESSOR
        return {role: name for role in roles if (name := self.getOrDefault(role))}

    def _check_free(self, dataset: DataFrame) -> None:
        if not hasattr(dataset, "sparkSession"):
            raise DataError(f"A Spark ML stage takes a DataFrame, not {type(dataset).__name__}. SparkModel takes more.")
        sessions.require_running(dataset)
        taken = {name.lower() for name in dataset.columns}
        roles: dict[str, str] = {}
        for role, name in self._output_names().items():
            if name.lower() in taken:
                raise DataError(f"The DataFrame already has a column {name!r}. Drop it, or set {role}.")
            if (other := roles.setdefault(name.lower(), role)) != role:
                raise SettingError(f"{other} and {role} are both {name!r}. Give each a name of its own.")

    def _model_stage(self) -> KerasModel:
        return self

    @classmethod
    def _holding(cls, model: keras.Model | None, custom_objects: Mapping[str, Any]) -> KerasModel:
        return cls(model=model, custom_objects=custom_objects)
