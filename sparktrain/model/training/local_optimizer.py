"""One of the optimizers of a worker's model, whose rate the worker steers. The server has its own."""

import math
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from sparktrain.framework.chunks import CHUNK_STEPS
from sparktrain.framework.training import SURPLUS
from sparktrain.model import own_optimizers, schedules
from sparktrain.model.keras_private import count_steps_with, step_counter, unwrapped, variable_index
from sparktrain.model.own_optimizers import STEP, SerializedOptimizer
from sparktrain.protocol.tensors import Tensors

STAIR = 0.05  # A schedule is followed in stairs, within each of which it changes by this share at most.


class LocalOptimizer:
    optimizer: Any

    def __init__(
        self, model: keras.Model, serialized: SerializedOptimizer, custom_objects: Mapping[str, Any], *, gradients: bool
    ) -> None:
        """With `gradients` it only records those, for the server to apply."""
        self._model, self.serialized, self._objects, self.gradients = model, serialized, custom_objects, gradients
        rate = serialized.rate(custom_objects)
        self._own_rate: Any = schedules.curve_of(rate) if callable(rate) else rate
        self._schedule_is_intact = callable(rate)  # Whether the optimizer follows it by its own step count.
        self._first_rate: float | None = None
        self._factor: float | None = None
        self._run_step: _RunStep | None = None
        # Exempt from weight decay. The tables' caches add their variables.
        self.undecayed: dict[object, keras.Variable] = {at: model.weights[at] for at in serialized.undecayed}

    @property
    def has_schedule(self) -> bool:
        return callable(self._own_rate)

    def start(self, step: int, state: Tensors, *, steered: bool) -> None:
        """From `state`, at this `step` of the run.

        Once it has been `steered`, a schedule is followed through `set_rate`, and not by the optimizer itself.
        """
        self._schedule_is_intact &= not steered
        self._first_rate = None if self._schedule_is_intact else self._rate_at(step)
        self._run_step = None
        self.make()
        if not self.gradients:
            own_optimizers.write_one(self._model, self.optimizer, state)
        surplus, counter = float(state.get(SURPLUS, 0)), step_counter(self.optimizer)
        exact = self.serialized.iterations + step + round(surplus)
        if self._schedule_is_intact and not self.gradients:
            # Only for a schedule's sake: Adam's bias correction is better off with the steps behind its moments.
            counter.assign(exact)
        self._surplus = surplus - int(counter.numpy())
        # On JAX a step gets the optimizer's variables as arguments, so no code of it reads the attribute.
        if (steered or int(counter.numpy()) != exact) and keras.backend.backend() != "jax":
            self._run_step = _RunStep()
            self._run_step.follow(self.optimizer)
        # With no step behind it, Ftrl forgets the weights that it starts from, as it does in Keras.
        self._lags, self._is_steered = bool(step), steered
        self.forget_rate()

    def read_state(self, steps: int) -> Tensors:
        """`steps` were trained since its start."""
        state = own_optimizers.read_one(self._model, self.optimizer)
        return state | {SURPLUS: np.array(self._surplus + state[STEP] - steps)}

    def follow_weights(self) -> None:
        """At the start of a round, once its weights and its rate are set."""
        if self._lags:
            own_optimizers.shift_ftrl(self.optimizer)
        self._lags = self._is_steered

    def make(self) -> None:
        """Give the model a new one."""
        model, serialized = self._model, self.serialized
        optimizer: Any
        if self.gradients:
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
        own_optimizers.put(model, serialized.places, optimizer)
        self.optimizer = optimizer
        if self._run_step:
            self._run_step.follow(optimizer)

    def take_gradient(self, variable: keras.Variable) -> np.ndarray:
        """Where gradients are pushed: the variable's since the last call."""
        return unwrapped(self.optimizer).take(variable)

    def forget_rate(self) -> None:
        """After its variables have been written to."""
        self._factor = None

    def replace_own_rate(self, rate: float) -> None:
        if rate != self._own_rate:
            self._own_rate, self._factor = rate, None

    def stair(self, position: float, steps: int, stride: float) -> int:
        """For how many of `steps` one rate will do. A schedule is at `position`, and goes on by `stride` a step."""
        if self.gradients or self._schedule_is_intact or not self.has_schedule:
            return steps
        first, steps = self._rate_at(position), min(steps, CHUNK_STEPS)
        while steps > 1 and not math.isclose(first, self._rate_at(position + (steps - 1) * stride), rel_tol=STAIR):
            steps //= 2
        return steps

    def set_rate(self, first: float, steps: int, stride: float, factor: float) -> None:
        """To `factor` times its own, for `steps` from the position `first` on."""
        last = first + (steps - 1) * stride
        if self._run_step:
            self._run_step.align(self.serialized.iterations + first, stride)
        if self.gradients or self._schedule_is_intact:
            return
        if self.has_schedule:
            self.optimizer.learning_rate = factor * (self._rate_at(first) + self._rate_at(last)) / 2
        elif factor != self._factor:
            self.optimizer.learning_rate, self._factor = self._own_rate * factor, factor

    def _rate_at(self, position: float) -> float:
        rate = self._own_rate
        return float(rate(self.serialized.iterations + round(position)) if callable(rate) else rate)


class _RunStep:
    """Makes `optimizer.iterations` the run's step for a loss or a train_step, though this worker takes only some."""

    def __init__(self) -> None:
        self._first, self._since = (keras.Variable(0, dtype="int", trainable=False) for _ in range(2))
        self._stride = keras.Variable(1.0, dtype="float32", trainable=False)

    def follow(self, optimizer: Any) -> None:
        self._counter, ops = step_counter(optimizer), keras.ops

        def step() -> Any:
            ahead = ops.cast(self._counter - self._since, "float32") * self._stride
            return self._first + ops.cast(ahead, self._first.dtype)

        count_steps_with(optimizer, step)

    def align(self, step: float, stride: float) -> None:
        self._first.assign(round(step))
        self._since.assign(self._counter.numpy())
        self._stride.assign(stride)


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
