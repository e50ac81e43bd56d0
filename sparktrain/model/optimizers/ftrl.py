"""Ftrl does not move a weight: each step computes it anew from the optimizer's state, as (clip(z, l1) - z) / q.

So a weight that a merge has changed would be back at the worker's own value after one step, unless z follows it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from sparktrain.model.keras_private import ftrl_state, unwrapped, variables_trained_by


def follow_weights(optimizer: Any) -> None:
    """Shift z by what the weights have moved. One that the L1 penalty holds at zero then stays there."""
    for weight, linear, z, q, l1 in _terms(optimizer):
        linear.assign(z - q * weight.numpy() + (np.clip(z, -l1, l1) - z))


def settle(optimizer: Any) -> None:
    """After a merge of both: make the weights zero where the state has them so, and z exact elsewhere."""
    for weight, linear, z, q, l1 in _terms(optimizer):
        values = np.array(weight.numpy())
        values[(np.abs(z) <= l1) & (np.abs(q * values) <= l1)] = 0
        weight.assign(values)
        linear.assign(np.where(values == 0, np.clip(z, -l1, l1), -q * values - np.sign(values) * l1))


def _terms(optimizer: Any) -> Iterator[tuple[keras.Variable, keras.Variable, np.ndarray, np.ndarray, float]]:
    ftrl = unwrapped(optimizer)
    if isinstance(ftrl, keras.optimizers.Ftrl) and (rate := float(keras.ops.convert_to_numpy(ftrl.learning_rate))):
        for weight in variables_trained_by(ftrl):
            accumulator, linear = ftrl_state(ftrl, weight)
            q = (accumulator.numpy() ** -ftrl.learning_rate_power + ftrl.beta) / rate
            yield (
                weight,
                linear,
                linear.numpy(),
                q + 2 * ftrl.l2_regularization_strength,
                ftrl.l1_regularization_strength,
            )
