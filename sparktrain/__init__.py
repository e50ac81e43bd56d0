"""Asynchronous Keras and PyTorch training on Spark, through a guarded weight server."""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING, Any

from sparktrain import yarn
from sparktrain.errors import SparkTrainError

if TYPE_CHECKING:
    from sparktrain.model.pytorch.callbacks import EarlyStopping as EarlyStopping
    from sparktrain.model.pytorch.model import TorchModel as TorchModel
    from sparktrain.spark.adapt import adapt
    from sparktrain.spark.model import SparkModel, load

__version__ = "0.2.0"
__all__ = ["SparkModel", "SparkTrainError", "adapt", "load"]  # Not those that need PyTorch.

# A back end reads these when it first uses a GPU. By default it would take all memory, and leave local workers none.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
yarn.report_uncaught_errors()


def __getattr__(name: str) -> Any:
    # The server process imports this package too, and must not pay for Keras or PySpark.
    if name in ("SparkModel", "adapt", "load"):
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # It counts only if TensorFlow has not been imported yet.
        return getattr(importlib.import_module(f"sparktrain.spark.{'adapt' if name == 'adapt' else 'model'}"), name)
    if module := {"TorchModel": "model", "EarlyStopping": "callbacks"}.get(name):
        return getattr(importlib.import_module(f"sparktrain.model.pytorch.{module}"), name)
    if name in ("layers", "optimizers"):
        return importlib.import_module(f"sparktrain.{name}")
    raise AttributeError(f"module 'sparktrain' has no attribute {name!r}")
