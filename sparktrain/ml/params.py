"""The Params that the estimator and its model share, each checked as it is set.

A Param, its default, its getter and its setter are made from each option that `STAGE` takes.
"""

from __future__ import annotations

import functools
import numbers
import os
from collections.abc import Mapping
from typing import Any, TypeVar

from pyspark.ml.param import Param, Params, shared

from sparktrain import advice, checks, settings
from sparktrain.errors import SparkTrainError
from sparktrain.settings import STAGE, choice, option, whole

P = TypeVar("P", bound="KerasParams")


class _Own:
    """The Params that only a stage has. Those of columns are Spark's own, and are here for the constructor."""

    validationIndicatorCol: str | None = option(None, None, "a boolean column, true for the rows to validate on", STAGE)
    predictionCol: str = option("prediction", None, "the column for the predicted class or value", STAGE)
    probabilityCol: str = option("probability", None, "the column for each class's probability", STAGE)
    rawPredictionCol: str = option("rawPrediction", None, "the column for each class's score", STAGE)
    outputType: str = option(
        "auto",
        choice("auto", "probabilities", "logits", "values"),
        "what the Keras model puts out: 'probabilities' or 'logits' of classes, 'values' to be passed on as they "
        "are, or 'auto' to tell from its loss and last activation",
        STAGE,
    )
    earlyStoppingPatience: int | None = option(
        None, whole(0), "stop after this many epochs with no better val_loss, and restore the best weights", STAGE
    )
    verbose: bool = option(False, choice(True, False), "whether fit shows its progress", STAGE)


def _param_name(name: str) -> str:
    first, *others = name.removeprefix("sample_").split("_")  # Spark's name for sample_weight_col is weightCol.
    return first + "".join(map(str.capitalize, others))


# The Param for each of SparkModel's options that has one.
PARAM_NAMES = {name: _param_name(name) for name in settings.taken_by(STAGE)}
PARAMS = {param: settings.OPTIONS[name] for name, param in PARAM_NAMES.items()} | settings.declared(_Own)
PREDICTING = [
    "featuresCol",
    "predictionCol",
    "probabilityCol",
    "rawPredictionCol",
    "handleInvalid",
    "outputType",
    "device",
]


class KerasParams(
    shared.HasFeaturesCol,
    shared.HasLabelCol,
    shared.HasWeightCol,
    shared.HasPredictionCol,
    shared.HasProbabilityCol,
    shared.HasRawPredictionCol,
    shared.HasValidationIndicatorCol,
):
    """As with Spark's own models, a fitted model can be asked how it was trained, and sets only how it predicts."""

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(**{name: one.default for name, one in PARAMS.items() if name in vars(KerasParams)})

    def _assign(self: P, values: Mapping[str, Any]) -> P:
        """Like `_set`, but None means the default, and a name that is no Param is an error of ours."""
        for name, value in values.items():
            if not self.hasParam(name):
                hint = checks.nearest(name, [known.name for known in self.params])
                raise checks.UnknownArgumentError(f"{type(self).__name__} has no Param {name!r}.{hint}")
            if value is None:
                self.clear(self.getParam(name))
            else:
                self._set(**{name: value})
        return self


def in_params(error: SparkTrainError) -> str:
    """`SparkModel`'s errors recommend its own arguments. This gives the message with a stage's Params instead."""
    message = advice.reworded(error, _as_param)
    named = dict.fromkeys(one.name for one in advice.arguments_in(error))
    if lacking := [name for name in named if name in settings.OPTIONS and name not in PARAM_NAMES]:
        message += f"\nA Spark ML stage has no {' or '.join(lacking)}; SparkModel does."
    return message


def _as_param(argument: advice.Argument) -> str:
    return argument.replace(argument.name, PARAM_NAMES.get(argument.name, argument.name), 1)


def _converted(name: str, value: Any) -> Any:
    """A Param's value, checked, and in a form that JSON can hold: stages and CrossValidator's grids are saved so."""
    PARAMS[name].checked(value := checks.as_int(value), name)
    if isinstance(value, str | bool | None):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, list | tuple):
        return [os.fspath(item) if isinstance(item, os.PathLike) else item for item in value]
    raise checks.refuse(name, value, "a string or a number, so that Spark can save it", f"\nIt is {PARAMS[name].help}.")


def _add_method(stage: type, verb: str, name: str, method: Any) -> None:
    method.__name__ = f"{verb}{name[0].upper()}{name[1:]}"
    method.__qualname__, method.__doc__ = f"{stage.__name__}.{method.__name__}", f"{name}: {PARAMS[name].help}"
    setattr(stage, method.__name__, method)


def _add_param(name: str) -> None:
    setattr(KerasParams, name, Param(Params._dummy(), name, PARAMS[name].help, functools.partial(_converted, name)))
    _add_method(KerasParams, "get", name, lambda self: self.getOrDefault(name))


def add_setter(stage: type, name: str) -> None:
    _add_method(stage, "set", name, lambda self, value: self._assign({name: value}))


for _name in PARAMS:
    if not hasattr(KerasParams, _name):
        _add_param(_name)
for _name in PREDICTING:
    add_setter(KerasParams, _name)
