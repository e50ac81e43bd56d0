"""Keras's initializers as distributions, from which one vector can be drawn without the others."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from keras import initializers

from sparktrain.embeddings.contents import Distribution
from sparktrain.errors import SettingError

TRUNCATED_DEVIATION = 0.87962566103423978  # Of a standard normal that is cut off at 2.


def distribution_of(initializer: Any, input_dim: int | None, output_dim: int) -> Distribution | None:
    """None for an initializer that must be called for the whole table."""
    start = _known(initializer, input_dim, output_dim) if type(initializer).__module__.startswith("keras.") else None
    if start is None and input_dim is None:
        name = getattr(initializer, "__name__", type(initializer).__name__)
        raise SettingError(
            f"The initializer {name} needs the number of vectors, and input_dim is None.\n"
            "Use RandomUniform, RandomNormal, TruncatedNormal, or a constant."
        )
    return start


def _known(one: Any, count: int | None, width: int) -> Distribution | None:
    if isinstance(one, initializers.Zeros | initializers.Ones):
        return Distribution("constant", float(isinstance(one, initializers.Ones)))
    if isinstance(one, initializers.Constant):
        return Distribution("constant", float(one.value)) if np.ndim(one.value) == 0 else None
    if isinstance(one, initializers.RandomUniform):
        return Distribution("uniform", float(one.minval + one.maxval) / 2, float(one.maxval - one.minval) / 2)
    if isinstance(one, initializers.TruncatedNormal):
        return Distribution("truncated_normal", float(one.mean), float(one.stddev))
    if isinstance(one, initializers.RandomNormal):
        return Distribution("normal", float(one.mean), float(one.stddev))
    if not isinstance(one, initializers.VarianceScaling) or (count is None and one.mode != "fan_out"):
        return None
    fan = {"fan_in": count or 1, "fan_out": width}.get(one.mode, ((count or 1) + width) / 2)
    deviation = math.sqrt(one.scale / fan)
    if one.distribution == "truncated_normal":
        return Distribution("truncated_normal", 0.0, deviation / TRUNCATED_DEVIATION)
    if one.distribution == "uniform":
        return Distribution("uniform", 0.0, math.sqrt(3) * deviation)
    return Distribution("normal", 0.0, deviation)
