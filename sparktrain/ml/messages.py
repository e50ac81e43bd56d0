"""`SparkModel`'s errors recommend its own arguments. The user of a stage has Params instead."""

from __future__ import annotations

from sparktrain import advice
from sparktrain.errors import SparkTrainError
from sparktrain.ml.params import PARAM_NAMES
from sparktrain.settings import OPTIONS


def in_params(error: SparkTrainError) -> str:
    message = advice.reworded(error, _as_param)
    named = dict.fromkeys(one.name for one in advice.arguments_in(error))
    if lacking := [name for name in named if name in OPTIONS and name not in PARAM_NAMES]:
        message += f"\nA Spark ML stage has no {' or '.join(lacking)}; SparkModel does."
    return message


def _as_param(argument: advice.Argument) -> str:
    return argument.replace(argument.name, PARAM_NAMES.get(argument.name, argument.name), 1)
