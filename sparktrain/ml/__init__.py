"""Keras models as Spark ML stages. docs/how-to/spark-ml.md describes them."""

from sparktrain.ml.estimator import KerasEstimator
from sparktrain.ml.model import KerasModel

__all__ = ["KerasEstimator", "KerasModel"]
