"""A worker's copy of the model, with its own optimizer."""

from __future__ import annotations

import contextlib
import copy
import logging
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from sparktrain.data.feeding import Feeder
from sparktrain.data.signature import Signature
from sparktrain.embeddings.worker.prefetch import prefetching
from sparktrain.model import schedules, weights
from sparktrain.model.keras_private import all_layers, consumers_of, graph_of, step_counter, unwrapped, variable_index
from sparktrain.model.metric_state import StateReader
from sparktrain.model.serialized import SerializedModel, innermost
from sparktrain.model.support import overrides
from sparktrain.protocol.tensors import Tensors
from sparktrain.settings import Training
from sparktrain.worker.steps import CHUNK_STEPS, KerasSteps
from sparktrain.worker.strategy import Strategy

logger = logging.getLogger(__name__)

STAIR = 0.05  # A schedule is followed in stairs, within each of which it changes by this share at most.


class Trainer:
    def __init__(
        self, serialized: SerializedModel, signature: Signature, training: Training, batch_size: int, seed: int
    ) -> None:
        keras.utils.set_random_seed(seed)  # Before loading, which is when dropout layers draw their seeds.
        self.layout, self.model = serialized.layout, serialized.unpack()
        self.serialized, self.gradients = serialized, training.gradients
        self._own_rate = _own_rate(serialized)
        self.scales = training.scales_rate()
        self._schedule_is_intact = callable(self._own_rate)  # Whether the optimizer follows it by its own step count.
        self._factor: float | None = None
        self.started = False
        self.sharing_with = 1  # The workers that its moving statistics are set for.
        sparse = () if serialized.transform or self.layout.tables else _sparse_inputs(self.model, signature)
        self.feeder = Feeder(signature, serialized.transform, sparse)
        self.metric_state = StateReader(self.model, signature)
        normalizing = [one for one in all_layers(self.model) if isinstance(one, keras.layers.BatchNormalization)]
        self._momenta = [(layer, layer.momentum) for layer in normalizing]
        # Exempt from weight decay. A strategy adds any variables of its own.
        self.undecayed: dict[object, keras.Variable] = {at: self.model.weights[at] for at in serialized.undecayed}

        # Makes the strategy of one loop. It comes before the steps, since it changes the model's layers.
        self.strategy_for: Callable[..., Strategy] = lambda *_: Strategy(self)
        if self.layout.tables:
            self.strategy_for = prefetching(self, batch_size)

        jit = training.jit_compile if isinstance(training.jit_compile, bool) else None
        if jit is None and serialized.jit_compile and not any(one.ragged for one in signature.fed):
            jit = True
        self.steps = _steps_class()(self.model, self.feeder, batch_size, jit, training.push_batches)

    def share_with(self, workers: int) -> None:
        """Each of N workers sees 1/N of the batches, so its moving statistics must move N times as fast.

        Otherwise they trail the weights by epochs, and the model predicts badly as it trains well.
        """
        self.sharing_with = max(workers, 1)
        for layer, momentum in self._momenta:
            layer.momentum = max(momentum**self.sharing_with, min(momentum, 0.5))
        if self._momenta and self.started:  # A traced step has the old ones built in.
            self.steps.optimizer_changed()

    def start(self, step: int, total_steps: int, *, steered: bool = False) -> None:
        """Give the model a new optimizer, as at the start of training or after a failed round.

        Once it has been `steered`, a schedule is followed through `set_rate`, and not by the optimizer itself.
        """
        self._schedule_is_intact &= not steered
        self._config = copy.deepcopy(self.serialized.optimizer)
        if not self._schedule_is_intact:
            innermost(self._config)["learning_rate"] = self._rate_at(step)
        self._make_optimizer()
        if self._schedule_is_intact and not self.gradients:
            # Only for a schedule's sake: with fresh moments, Adam's bias correction is better off at step 0.
            step_counter(self.model.optimizer).assign(self.serialized.iterations + step)
        self._factor, self.started = None, True
        self.steps.total_steps = self.steps.done + total_steps - step

    def _make_optimizer(self) -> None:
        config = copy.deepcopy(self._config)
        optimizer: Any
        if self.gradients:
            optimizer = _GradientRecorder()
            if "inner_optimizer" in config["config"]:
                optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
        else:
            optimizer = keras.optimizers.deserialize(config, self.serialized.custom_objects)
            if self.undecayed:
                unwrapped(optimizer).exclude_from_weight_decay(list(self.undecayed.values()))
        optimizer.build(self.model.trainable_weights)
        self.model.optimizer = optimizer
        self.steps.optimizer_changed()

    def rebuild_optimizer(self) -> None:
        """After variables of the model have been replaced. The others keep their optimizer state."""
        with weights.restored(lambda: self.model.optimizer.variables):
            self._make_optimizer()

    def optimizer_state(self) -> list[np.ndarray]:
        return [np.array(variable.numpy()) for variable in self.model.optimizer.variables]

    def restore_optimizer(self, state: list[np.ndarray]) -> None:
        for variable, value in zip(self.model.optimizer.variables, state, strict=True):
            variable.assign(value)
        self._factor = None

    def replace_own_rate(self, rate: float) -> None:
        if rate != self._own_rate:
            self._own_rate, self._factor = rate, None

    def set_rate(self, position: float, factor: float, steps: int, stride: float = 1.0) -> int:
        """Multiply the model's own rate for the next steps. Returns for how many of `steps` that holds.

        A schedule is at `position`, and goes on by `stride` with each step.
        """
        if self.gradients or self._schedule_is_intact:
            return steps
        if not callable(self._own_rate):
            if factor != self._factor:
                self.model.optimizer.learning_rate, self._factor = self._own_rate * factor, factor
            return steps
        first, steps = self._rate_at(position), min(steps, CHUNK_STEPS)
        while steps > 1:
            last = self._rate_at(position + (steps - 1) * stride)
            if math.isclose(first, last, rel_tol=STAIR):
                break
            steps //= 2
        else:
            last = first
        self.model.optimizer.learning_rate = factor * (first + last) / 2
        return steps

    def peak_between(self, first: float, last: float) -> float:
        """The position at which the model's own rate is highest."""
        return schedules.peak_step(self._rate_at, first, last) if callable(self._own_rate) else first

    @contextlib.contextmanager
    def optimizer_restored(self) -> Iterator[None]:
        try:
            with weights.restored(lambda: self.model.optimizer.variables):
                yield
        finally:
            self._factor = None

    def load(self, tensors: Tensors) -> None:
        weights.write(self.model, tensors)

    def read(self) -> Tensors:
        return weights.read(self.model, self.layout.merged)

    def move_with(self, old: Tensors, new: Tensors) -> None:
        """Add to the trainable weights what the server's have moved."""
        variables = weights.variables_of(self.model)
        for weight in self.layout.trainable:
            variables[int(weight.key)].assign_add(new[weight.key] - old[weight.key])

    def update_since(self, base: Tensors) -> Tensors:
        """What to push: deltas or gradients for trainable weights, and values for statistics."""
        tensors = self.read()
        if self.gradients:
            variables = weights.variables_of(self.model)
            return tensors | {w.key: self.take_gradient(variables[int(w.key)]) for w in self.layout.trainable}
        with np.errstate(all="ignore"):
            for weight in self.layout.trainable:
                tensors[weight.key] -= base[weight.key]
        return tensors

    def take_gradient(self, variable: keras.Variable) -> np.ndarray:
        """Where gradients are pushed: the variable's since the last call."""
        return unwrapped(self.model.optimizer).take(variable)

    def loss(self, batch: list[np.ndarray]) -> float | None:
        """The loss of a fed batch in inference mode, or None for a model that can train but not be evaluated."""
        try:
            return self.steps.loss(batch)
        except Exception as error:
            logger.info("The model cannot be evaluated, so its merged weights go unchecked: %s", error)
            return None

    def _rate_at(self, position: float) -> float:
        rate = self._own_rate
        return float(rate(self.serialized.iterations + round(position)) if callable(rate) else rate)


def _sparse_inputs(model: keras.Model, signature: Signature) -> list[int]:
    """The positions of the sparse fields that are fed so: to an Input with sparse=True, which only Dense layers read.

    Most other layers fail on a sparse tensor, as may a train_step of the user's.
    """
    graph = graph_of(model) if keras.backend.backend() == "tensorflow" and not overrides(model, "train_step") else None
    return [
        at
        for at, (tensor, field) in enumerate(zip(graph.inputs if graph else (), signature.fields, strict=False))
        if tensor.sparse and field.sparse and len(field.shape) == 1
        if all(type(layer) is keras.layers.Dense for layer, _ in consumers_of(tensor))
    ]


def _own_rate(serialized: SerializedModel) -> Any:
    rate = innermost(serialized.optimizer)["learning_rate"]
    if not isinstance(rate, dict):
        return rate
    return schedules.curve_of(keras.saving.deserialize_keras_object(rate, serialized.custom_objects, safe_mode=False))


def _steps_class() -> type[KerasSteps]:
    if keras.backend.backend() != "tensorflow":
        return KerasSteps
    from sparktrain.worker.steps_tensorflow import TensorFlowSteps

    return TensorFlowSteps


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
