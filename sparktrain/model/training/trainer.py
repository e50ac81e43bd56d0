"""A worker's copy of the model, with its own optimizers. `framework.training.Trainer` describes each method."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from sparktrain.data.fingerprint import checksum
from sparktrain.data.signature import Signature
from sparktrain.framework.training import Trainer, blended, deltas_since
from sparktrain.model import own_optimizers, tasks, trial, weights
from sparktrain.model.keras_private import (
    all_layers,
    consumers_of,
    continue_moving_averages,
    graph_of,
    unwrapped,
)
from sparktrain.model.metrics import StateReader
from sparktrain.model.packing.users_code import overrides
from sparktrain.model.training.cache import Caches
from sparktrain.model.training.local_optimizer import LocalOptimizer
from sparktrain.model.training.steps import KerasSteps
from sparktrain.protocol.layout import Weight
from sparktrain.protocol.tensors import Tensors, prefixed, under
from sparktrain.settings import Training

if TYPE_CHECKING:
    from sparktrain.model.packing.serialized import SerializedModel

logger = logging.getLogger(__name__)


class KerasTrainer(Trainer):
    steps: KerasSteps

    def __init__(
        self, serialized: SerializedModel, signature: Signature, training: Training, batch_size: int, seed: int
    ) -> None:
        keras.utils.set_random_seed(seed)  # Before loading, which is when dropout layers draw their seeds.
        self.layout, self.model = serialized.layout, serialized.unpack()
        self._training, self.gradients = training, training.gradients
        self._optimizers = [
            LocalOptimizer(self.model, one, serialized.custom_objects, gradients=self.gradients)
            for one in serialized.optimizers
        ]
        self._ema_momentum = (
            unwrapped(self.model.optimizer).ema_momentum if weights.keeps_averages(self.model) else None
        )
        if self._ema_momentum is not None:
            self._optimizers[0].make()
            weights.attach_averages(self.model)
            self.layout = weights.layout_of(self.model, self.layout)
        self.started, self.version, self.sharing_with = False, 0, 1
        self._marked: dict[Weight, Any] = {}
        # Code of the user's may change a frozen weight so seldom that no trial shows it.
        watched = self.layout.weights if trial.has_own_code(self.model) and not self.layout.tables else ()
        self._checksums = {one.key: self._checksum(one) for one in watched if one.role == "fixed"}
        dense = serialized.transform or signature.raw or self.layout.tables
        sparse = () if dense else _sparse_inputs(self.model, signature)
        self.feeder = tasks.feeder_for(self.model, signature, serialized.transform, sparse)
        self._metric_state = StateReader(self.model, signature)
        normalizing = [one for one in all_layers(self.model) if isinstance(one, keras.layers.BatchNormalization)]
        self._momenta = [(layer, layer.momentum) for layer in normalizing]

        # The caches come before the steps, since they change the model's layers.
        self.caches = None
        if self.layout.tables:
            undecayed = serialized.tables_undecayed
            self.caches = Caches(
                self.model, signature, batch_size, self._optimizers[0], self._rebuild_optimizer, undecayed
            )

        jit = training.jit_compile if isinstance(training.jit_compile, bool) else None
        if jit is None and serialized.jit_compile and not any(one.ragged for one in signature.fed):
            jit = True
        self.steps = _steps_class()(self.model, self.feeder, batch_size, jit, training.push_batches)

    def share_with(self, workers: int) -> None:
        """Otherwise the statistics trail the weights by epochs, and the model predicts badly as it trains well."""
        self.sharing_with = max(workers, 1)
        for layer, momentum in self._momenta:
            layer.momentum = self._shared(momentum)
        if self._ema_momentum is not None:
            unwrapped(self.model.optimizer).ema_momentum = self._shared(self._ema_momentum)
        if self.started and (self._momenta or self._ema_momentum):  # A traced step has the old ones built in.
            self.steps.optimizer_changed()

    def start(self, step: int, total_steps: int, state: Tensors, *, steered: bool = False) -> None:
        for number, optimizer in enumerate(self._optimizers):
            optimizer.start(step, under(str(number), state), steered=steered)
        self._done_at_start = self.steps.done
        if self._ema_momentum is not None:
            weights.attach_averages(self.model)
            if step:
                continue_moving_averages(self.model.optimizer)
            self.share_with(self.sharing_with)
        self.steps.optimizer_changed()
        self.started = True
        self.steps.total_steps = self.steps.done + total_steps - step

    def _rebuild_optimizer(self) -> None:
        """After variables of the model have been replaced. The others keep their optimizer state."""
        with weights.restored(self._optimizer_variables):
            self._optimizers[0].make()
        self.steps.optimizer_changed()

    @property
    def state_bytes(self) -> int:
        return sum(math.prod(one.shape) * np.dtype(one.dtype).itemsize for one in self._optimizer_variables())

    def read_state(self, *, final: bool) -> Tensors:
        state: Tensors = {}
        for number, optimizer in enumerate(() if self.gradients else self._optimizers):
            state |= prefixed(str(number), optimizer.read_state(self.steps.done - self._done_at_start))
        variables = weights.variables_of(self.model)
        changed = [
            key for key, old in self._checksums.items() if final and self._checksum(self.layout.by_key[key]) != old
        ]
        return state | {f"weights/{key}": own_optimizers.as_float(variables[int(key)]) for key in changed}

    def follow_weights(self) -> None:
        for optimizer in self._optimizers:
            optimizer.follow_weights()

    def replace_own_rate(self, rate: float) -> None:
        for optimizer in self._optimizers:
            if optimizer.serialized.is_main:
                optimizer.replace_own_rate(rate)

    def set_rate(self, position: float, factor: float, steps: int, stride: float = 1.0) -> int:
        steps = min(optimizer.stair(position, steps, stride) for optimizer in self._optimizers)
        for optimizer in self._optimizers:
            optimizer.set_rate(position, steps, stride, factor)
        return steps

    def load(self, tensors: Tensors) -> None:
        self._marked.clear()
        weights.write(self.model, tensors)
        for key in self._checksums.keys() & tensors.keys():  # A callback looks after this one.
            del self._checksums[key]

    def read(self) -> Tensors:
        return weights.read(self.model, self.layout.merged)

    def mark(self) -> None:
        variables, ops = weights.variables_of(self.model), keras.ops
        self._marked = {one: ops.copy(ops.stop_gradient(variables[int(one.key)].value)) for one in self.layout.merged}

    def blend(self, tensors: Tensors) -> None:
        variables, others = weights.variables_of(self.model), tensors.keys() - {one.key for one in self._marked}
        while self._marked:  # Each copy is freed once it has been used.
            weight, before = self._marked.popitem()
            variable = variables[int(weight.key)]
            merged = keras.ops.convert_to_tensor(np.asarray(tensors[weight.key]), weight.dtype)
            variable.assign(blended(weight, merged, before, keras.ops.stop_gradient(variable.value), keras.ops))
        self.load({key: tensors[key] for key in others})

    def update_since(self, base: Tensors) -> Tensors:
        tensors = deltas_since(base, self.read(), self.layout.counters)
        if self.gradients:
            variables = weights.variables_of(self.model)
            return tensors | {
                w.key: self._optimizers[0].take_gradient(variables[int(w.key)]) for w in self.layout.trainable
            }
        return deltas_since(base, tensors, self.layout.trainable)

    def scales_rate(self, *, set_by_callback: bool) -> bool:
        return self._training.scales_rate(set_by_callback=set_by_callback, several_optimizers=len(self._optimizers) > 1)

    def reset_metrics(self) -> None:
        self.model.reset_metrics()

    def read_metrics(self, logs: Mapping[str, float]) -> Tensors:
        return self._metric_state.read(logs)

    def loss(self, batch: list[np.ndarray]) -> float | None:
        try:
            return self.steps.loss(batch)
        except Exception as error:
            logger.info("The model cannot be evaluated, so its merged weights go unchecked: %s", error)
            return None

    def _checksum(self, weight: Weight) -> int:
        return checksum(weights.read(self.model, [weight]).values())

    def _shared(self, momentum: float) -> float:
        return max(momentum**self.sharing_with, min(momentum, 0.5))

    def _optimizer_variables(self) -> list[keras.Variable]:
        return [variable for one in self._optimizers for variable in one.optimizer.variables]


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


def _steps_class() -> type[KerasSteps]:
    if keras.backend.backend() != "tensorflow":
        return KerasSteps
    from sparktrain.model.training.steps_tensorflow import TensorFlowSteps

    return TensorFlowSteps
