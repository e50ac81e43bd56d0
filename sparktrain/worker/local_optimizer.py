"""One of the optimizers of a worker's model, whose rate the worker steers. The server has its own."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from sparktrain.model import schedules
from sparktrain.model.keras_private import step_counter, unwrapped, variable_index
from sparktrain.model.own_optimizers import SerializedOptimizer
from sparktrain.worker.steps import CHUNK_STEPS

STAIR = 0.05  # A schedule is followed in stairs, within each of which it changes by this share at most.


class LocalOptimizer:
    optimizer: Any

    def __init__(
        self, model: keras.Model, serialized: SerializedOptimizer, custom_objects: Mapping[str, Any], *, gradients: bool
    ) -> None:
        """With `gradients` it only records those, for the server to apply."""
        self._model, self.serialized, self._objects, self._gradients = model, serialized, custom_objects, gradients
        rate = serialized.rate(custom_objects)
        self._own_rate: Any = schedules.curve_of(rate) if callable(rate) else rate
        self._schedule_is_intact = callable(rate)  # Whether the optimizer follows it by its own step count.
        self._first_rate: float | None = None
        self._factor: float | None = None
        # Exempt from weight decay. A strategy adds any variables of its own.
        self.undecayed: dict[object, keras.Variable] = {at: model.weights[at] for at in serialized.undecayed}

    @property
    def has_schedule(self) -> bool:
        return callable(self._own_rate)

    def start(self, step: int, *, steered: bool) -> None:
        """Once it has been `steered`, a schedule is followed through `set_rate`, and not by the optimizer itself."""
        self._schedule_is_intact &= not steered
        self._first_rate = None if self._schedule_is_intact else self._rate_at(step)
        self.make()
        if self._schedule_is_intact and not self._gradients:
            # Only for a schedule's sake: with fresh moments, Adam's bias correction is better off at step 0.
            step_counter(self.optimizer).assign(self.serialized.iterations + step)
        self.forget_rate()

    def make(self) -> None:
        """Give the model a new one."""
        model, serialized = self._model, self.serialized
        optimizer: Any
        if self._gradients:
            optimizer = _GradientRecorder()
            if "inner_optimizer" in serialized.config["config"]:
                optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
        else:
            optimizer = serialized.new(self._objects, self._first_rate)
            if self.undecayed:
                unwrapped(optimizer).exclude_from_weight_decay(list(self.undecayed.values()))
        # One of several may train only some. Which those are would not show before its first step.
        some = serialized.built_on and not (serialized.is_main and unwrapped(optimizer).use_ema)
        optimizer.build([model.weights[at] for at in serialized.built_on or ()] if some else model.trainable_weights)
        serialized.put(model, optimizer)
        self.optimizer = optimizer

    def forget_rate(self) -> None:
        """After its variables have been written to."""
        self._factor = None

    def replace_own_rate(self, rate: float) -> None:
        if rate != self._own_rate:
            self._own_rate, self._factor = rate, None

    def stair(self, position: float, steps: int, stride: float) -> int:
        """For how many of `steps` one rate will do. A schedule is at `position`, and goes on by `stride` a step."""
        if self._gradients or self._schedule_is_intact or not self.has_schedule:
            return steps
        first, steps = self._rate_at(position), min(steps, CHUNK_STEPS)
        while steps > 1 and not math.isclose(first, self._rate_at(position + (steps - 1) * stride), rel_tol=STAIR):
            steps //= 2
        return steps

    def set_rate(self, first: float, last: float, factor: float) -> None:
        """To `factor` times its own, for the steps from one position to the other."""
        if self._gradients or self._schedule_is_intact:
            return
        if self.has_schedule:
            self.optimizer.learning_rate = factor * (self._rate_at(first) + self._rate_at(last)) / 2
        elif factor != self._factor:
            self.optimizer.learning_rate, self._factor = self._own_rate * factor, factor

    def _rate_at(self, position: float) -> float:
        rate = self._own_rate
        return float(rate(self.serialized.iterations + round(position)) if callable(rate) else rate)


class _GradientRecorder(keras.optimizers.Optimizer):
    """Keeps each gradient and moves nothing. Through it, any train_step on any back end yields its gradients."""

    def __init__(self) -> None:
        super().__init__(learning_rate=1.0, name="gradient_recorder")

    def build(self, variables: list[Any]) -> None:
        if not self.built:
            super().build(variables)
            self._sums = [self.add_variable_from_reference(variable, "gradient") for variable in variables]

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        self.assign_add(self._sums[variable_index(self, variable)], keras.ops.cast(gradient, variable.dtype))

    def take(self, variable: Any) -> np.ndarray:
        total = self._sums[variable_index(self, variable)]
        gradient = np.array(total.numpy())
        total.assign(keras.ops.zeros_like(total))
        return gradient
