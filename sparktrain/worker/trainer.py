"""A worker's copy of the model, with its own optimizers."""

from __future__ import annotations

import functools
import logging
import math
import zlib
from collections.abc import Callable, Iterable

import keras
import numpy as np

from sparktrain.data.signature import Signature
from sparktrain.embeddings.worker.prefetch import prefetching
from sparktrain.model import averages, optimizer_state, tasks, trial, weights
from sparktrain.model.keras_private import (
    all_layers,
    consumers_of,
    continue_moving_averages,
    graph_of,
    unwrapped,
)
from sparktrain.model.metric_state import StateReader
from sparktrain.model.serialized import SerializedModel
from sparktrain.model.users_code import overrides
from sparktrain.protocol.tensors import Tensors, prefixed, under
from sparktrain.settings import Training
from sparktrain.worker.local_optimizer import LocalOptimizer
from sparktrain.worker.steps import KerasSteps
from sparktrain.worker.strategy import Strategy

logger = logging.getLogger(__name__)


class Trainer:
    def __init__(
        self, serialized: SerializedModel, signature: Signature, training: Training, batch_size: int, seed: int
    ) -> None:
        keras.utils.set_random_seed(seed)  # Before loading, which is when dropout layers draw their seeds.
        self.layout, self.model = serialized.layout, serialized.unpack()
        self.serialized, self.gradients = serialized, training.gradients
        self._optimizers = [
            LocalOptimizer(self.model, one, serialized.custom_objects, gradients=self.gradients)
            for one in serialized.optimizers
        ]
        self.scales_rate = functools.partial(training.scales_rate, several_optimizers=len(self._optimizers) > 1)
        self._ema_momentum = unwrapped(self.model.optimizer).ema_momentum if averages.are_kept(self.model) else None
        if self._ema_momentum is not None:
            self._optimizers[0].make()
            averages.attach(self.model)
            self.layout = weights.layout_of(self.model, self.layout)
        self.started = False
        self.version = 0  # Of the weights that its last round began with.
        # Code of the user's may change a frozen weight so seldom that no trial shows it.
        watched = self.layout.weights if trial.has_own_code(self.model) and not self.layout.tables else ()
        self._checksums = self._checksums_of([one.key for one in watched if one.role == "fixed"])
        self.sharing_with = 1  # The workers that its moving statistics are set for.
        dense = serialized.transform or signature.raw or self.layout.tables
        sparse = () if dense else _sparse_inputs(self.model, signature)
        self.feeder = tasks.feeder_for(self.model, signature, serialized.transform, sparse)
        self.metric_state = StateReader(self.model, signature)
        normalizing = [one for one in all_layers(self.model) if isinstance(one, keras.layers.BatchNormalization)]
        self._momenta = [(layer, layer.momentum) for layer in normalizing]

        # Makes the strategy of one loop. It comes before the steps, since it changes the model's layers.
        self.strategy_for: Callable[..., Strategy] = lambda *_: Strategy(self)
        if self.layout.tables:
            self.strategy_for = prefetching(self, batch_size)

        jit = training.jit_compile if isinstance(training.jit_compile, bool) else None
        if jit is None and serialized.jit_compile and not any(one.ragged for one in signature.fed):
            jit = True
        self.steps = _steps_class()(self.model, self.feeder, batch_size, jit, training.push_batches)

    @property
    def undecayed(self) -> dict[object, keras.Variable]:
        return self._optimizers[0].undecayed

    def share_with(self, workers: int) -> None:
        """Each of N workers sees 1/N of the batches, so its moving statistics must move N times as fast.

        Otherwise they trail the weights by epochs, and the model predicts badly as it trains well.
        """
        self.sharing_with = max(workers, 1)
        for layer, momentum in self._momenta:
            layer.momentum = self._shared(momentum)
        if self._ema_momentum is not None:
            unwrapped(self.model.optimizer).ema_momentum = self._shared(self._ema_momentum)
        if self.started and (self._momenta or self._ema_momentum):  # A traced step has the old ones built in.
            self.steps.optimizer_changed()

    def start(self, step: int, total_steps: int, state: Tensors, *, steered: bool = False) -> None:
        """Give the model new optimizers with this `state`, as at the start of training or after a failed round.

        Once it has been `steered`, a schedule is followed through `set_rate`, and not by the optimizer itself.
        """
        for number, optimizer in enumerate(self._optimizers):
            optimizer.start(step, under(str(number), state), steered=steered)
        self._done_at_start = self.steps.done
        if self._ema_momentum is not None:
            averages.attach(self.model)
            if step:
                continue_moving_averages(self.model.optimizer)
            self.share_with(self.sharing_with)
        self.steps.optimizer_changed()
        self.started = True
        self.steps.total_steps = self.steps.done + total_steps - step

    def rebuild_optimizer(self) -> None:
        """After variables of the model have been replaced. The others keep their optimizer state."""
        with weights.restored(self._optimizer_variables):
            self._optimizers[0].make()
        self.steps.optimizer_changed()

    @property
    def state_bytes(self) -> int:
        return sum(math.prod(one.shape) * np.dtype(one.dtype).itemsize for one in self._optimizer_variables())

    def read_state(self, *, final: bool) -> Tensors:
        """That of the optimizers. The `final` one also has any frozen weights that have changed after all."""
        state: Tensors = {}
        for number, optimizer in enumerate(() if self.gradients else self._optimizers):
            state |= prefixed(str(number), optimizer.read_state(self.steps.done - self._done_at_start))
        variables = weights.variables_of(self.model)
        changed = [
            key
            for key, now in self._checksums_of(self._checksums if final else ()).items()
            if now != self._checksums[key]
        ]
        return state | {f"weights/{key}": optimizer_state.as_float(variables[int(key)]) for key in changed}

    def follow_weights(self) -> None:
        for optimizer in self._optimizers:
            optimizer.follow_weights()

    def forget_rates(self) -> None:
        for optimizer in self._optimizers:
            optimizer.forget_rate()

    def replace_own_rate(self, rate: float) -> None:
        """As a callback's in Keras, it is that of `model.optimizer`."""
        for optimizer in self._optimizers:
            if optimizer.serialized.is_main:
                optimizer.replace_own_rate(rate)

    def set_rate(self, position: float, factor: float, steps: int, stride: float = 1.0) -> int:
        """Multiply the model's own rates for the next steps. Returns for how many of `steps` that holds.

        A schedule is at `position`, and goes on by `stride` with each step.
        """
        steps = min(optimizer.stair(position, steps, stride) for optimizer in self._optimizers)
        for optimizer in self._optimizers:
            optimizer.set_rate(position, steps, stride, factor)
        return steps

    def load(self, tensors: Tensors) -> None:
        weights.write(self.model, tensors)
        for key in self._checksums.keys() & tensors.keys():  # A callback looks after this one.
            del self._checksums[key]

    def read(self) -> Tensors:
        return weights.read(self.model, self.layout.merged)

    def update_since(self, base: Tensors) -> Tensors:
        """What to push: deltas or gradients for trainable weights, deltas for counters, and values for statistics."""
        tensors = self.read()
        for weight in self.layout.counters:
            tensors[weight.key] -= base[weight.key]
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

    def _checksums_of(self, keys: Iterable[str]) -> dict[str, int]:
        variables = weights.variables_of(self.model)
        return {key: zlib.crc32(np.asarray(variables[int(key)].numpy()).tobytes()) for key in keys}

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
    from sparktrain.worker.steps_tensorflow import TensorFlowSteps

    return TensorFlowSteps
