"""A `TorchModel` on its way to a worker, and that worker's copy. `framework.training` describes each method."""

from __future__ import annotations

import contextlib
import copy
import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.utils.parametrize import is_parametrized

from sparktrain.data.feeding import Feeder, Transform
from sparktrain.data.fingerprint import checksum
from sparktrain.data.signature import Signature
from sparktrain.framework.chunks import chunks_of, steps_in_chunk
from sparktrain.framework.training import Feed, PackedModel, Steps, Trainer, blended, deltas_since
from sparktrain.model.pytorch import weights
from sparktrain.model.pytorch.inference import TorchInference
from sparktrain.model.pytorch.metrics import Meter
from sparktrain.model.pytorch.model import TorchModel, evaluating, loss_of
from sparktrain.model.pytorch.optimizer import LocalOptimizer
from sparktrain.model.pytorch.signature import on_device, tensors_of
from sparktrain.protocol.tensors import Tensors, prefixed, under
from sparktrain.settings import Training
from sparktrain.state.history import scalars

NORMALIZING = (torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d, torch.nn.SyncBatchNorm)


@dataclass(frozen=True, kw_only=True)
class PackedTorchModel(PackedModel):
    """The user's code is pickled twice, so the model among it is hollow, and its weights go apart."""

    arrays: list[np.ndarray]

    @classmethod
    def of(cls, model: TorchModel, transform: Transform | None) -> PackedTorchModel:
        (hollow := _hollow_copy(model)).module.cpu()
        layout = weights.layout_of(model.module, model.tensors(), model.roles)
        return cls(layout=layout, custom_objects={"model": hollow}, transform=transform, arrays=model.get_weights())

    def unpack(self, device: torch.device | None = None) -> TorchModel:
        """A new copy on `device`. The default is the GPU, if this process has one."""
        model = _hollow_copy(self.custom_objects["model"])
        for tensor, array in zip(model.tensors().values(), self.arrays, strict=True):
            tensor.data = weights.to_tensor(array).clone()
        for one in (model.module, model.loss):
            if isinstance(one, torch.nn.Module):
                one.to(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        return model

    def digest(self) -> bytes:
        digest = hashlib.sha256(repr(self.layout).encode())
        for array in self.arrays:
            digest.update(array.reshape(-1).view(np.uint8).data)
        return digest.digest()

    def trainer(self, signature: Signature, training: Training, batch_size: int, seed: int) -> Trainer:
        torch.manual_seed(seed)
        return TorchTrainer(self, signature, training, batch_size)

    def open(self, *, compiled: bool = True) -> TorchInference:
        return TorchInference(self.unpack(), self.transform)


def _hollow_copy(model: TorchModel) -> TorchModel:
    held = [one for layer in model.module.modules() for one in vars(layer).values() if torch.is_tensor(one)]
    memo: dict[int, Any] = {id(one): one.detach() for one in held if not one.is_leaf}  # As pruning leaves a weight.
    memo[id(model.optimizer_state)] = {}
    for one in (tensors := model.tensors().values()):
        empty = torch.empty(0, dtype=one.dtype)
        memo[id(one)] = torch.nn.Parameter(empty, one.requires_grad) if isinstance(one, torch.nn.Parameter) else empty
    hollow = copy.deepcopy(model, memo)
    for one in tensors:  # An optimizer's groups may go by a parameter's attributes.
        vars(memo[id(one)]).update(copy.deepcopy(vars(one), memo))
    layer: Any
    for layer in filter(is_parametrized, hollow.module.modules()):  # PyTorch gives it a class that cannot be pickled.
        getters = {name: property(lambda own, at=name: own.parametrizations[at]()) for name in layer.parametrizations}  # type: ignore[misc]
        layer.__class__ = type(type(layer).__name__, type(layer).__bases__, getters)
    return hollow


class TorchTrainer(Trainer, Steps):
    caches, xla = None, False
    latest_loss: float | None

    def __init__(self, packed: PackedTorchModel, signature: Signature, training: Training, batch_size: int) -> None:
        self.layout, self.model, self.feeder = packed.layout, packed.unpack(), Feeder(signature, packed.transform)
        self._module, self._training, self._batch_size, self.steps = self.model.module, training, batch_size, self
        self._module.train()
        self._meter = Meter(self.model.metrics, weights.placement(self._module)[0])
        self._momenta = [(one, one.momentum) for one in self._module.modules() if isinstance(one, NORMALIZING)]
        self.started, self.version, self.sharing_with, self.done, self.latest_loss = False, 0, 1, 0, None
        self._position, self._factor, self._stride = 0.0, 1.0, 1.0
        self._marked: dict[str, torch.Tensor] = {}
        # A buffer may change so seldom that no trial shows it.
        buffers = dict(self._module.named_buffers(remove_duplicate=False)) | self.model.roles
        self._watched = [one for one in self.layout.weights if one.role == "fixed" and one.path in buffers]
        fixed = weights.read(self.model.tensors(), self._watched)
        self._checksums = {key: checksum([one]) for key, one in fixed.items()}

    def train(self, feed: Feed, rows: int) -> dict[str, float]:
        return self.train_on(self.chunks(feed, rows), rows)

    def chunks(self, feed: Feed, rows: int) -> Iterator[list[np.ndarray]]:
        size = steps_in_chunk(self.feeder, self._batch_size) * self._batch_size
        return chunks_of(self.feeder, feed, rows, size, ahead=weights.placement(self._module)[0].type != "cpu")

    def train_on(self, chunks: Iterable[list[np.ndarray]], rows: int) -> dict[str, float]:
        for arrays in chunks:
            tensors = tensors_of(self.model, self.feeder.signature, arrays)
            for start in range(0, len(arrays[0]), self._batch_size):
                # Detached, a module may change one in place, and the next has none of that step's graph.
                batch = [one[start : start + self._batch_size].detach() for one in tensors]
                self._step(len(batch[0]), *self.feeder.signature.batch(batch))
        found = scalars(self._meter.result())
        self.latest_loss = found["loss"]
        return {name: value for name, value in found.items() if name == "loss" or math.isfinite(value)}

    def _step(self, rows: int, x: Any, y: Any = None) -> None:
        self._optimizer.optimizer.zero_grad()
        with self._bearing_one_row() if rows == 1 else contextlib.nullcontext():
            loss, predictions = loss_of(self.model, x, y)
        loss.backward()
        self._optimizer.step(self.model.steps + round(self._position), self._factor)
        self._meter.add(rows, loss, predictions, y)
        self._position, self.done = self._position + self._stride, self.done + 1

    @contextlib.contextmanager
    def _bearing_one_row(self) -> Iterator[None]:
        """Nobody chooses a last batch's size. A single value has no variance, so it gets the running statistics."""

        def choose(layer: Any, inputs: Any) -> None:
            layer.training = inputs[0].numel() > layer.num_features

        with contextlib.ExitStack() as undo:
            for layer in (one for one, _ in self._momenta if one.training):
                undo.callback(layer.train)
                undo.enter_context(layer.register_forward_pre_hook(choose))
            yield

    def load(self, tensors: Tensors) -> None:
        self._marked.clear()
        weights.write(self.model.tensors(), tensors)

    def mark(self) -> None:
        own = list(self.model.tensors().values())
        self._marked = {one.key: own[int(one.key)].detach().clone() for one in self.layout.merged}

    def blend(self, tensors: Tensors) -> None:
        own = list(self.model.tensors().values())
        for key, value in tensors.items():
            now = own[int(key)].detach()
            merged, marked = weights.to_tensor(value).reshape(now.shape).to(now.device), self._marked.pop(key, None)
            now.copy_(merged if marked is None else blended(self.layout.by_key[key], merged, marked, now, torch))

    def read(self) -> Tensors:
        return weights.read(self.model.tensors(), self.layout.merged)

    def update_since(self, base: Tensors) -> Tensors:
        return deltas_since(base, self.read(), (*self.layout.trainable, *self.layout.counters))

    def share_with(self, workers: int) -> None:
        self.sharing_with = max(workers, 1)
        for layer, momentum in self._momenta:  # It is the new batch's share, where Keras's is the old value's.
            layer.momentum = momentum and min(1 - (1 - momentum) ** self.sharing_with, max(momentum, 0.5))

    def start(self, step: int, total_steps: int, state: Tensors, *, steered: bool = False) -> None:
        self._optimizer, self.started = LocalOptimizer(self.model, under("0", state), steered=steered), True

    @property
    def state_bytes(self) -> int:
        return self._optimizer.state_bytes

    def read_state(self, *, final: bool) -> Tensors:
        fixed = weights.read(self.model.tensors(), self._watched if final else ())
        changed = {key: one.astype(float) for key, one in fixed.items() if checksum([one]) != self._checksums[key]}
        return prefixed("0", self._optimizer.read_state()) | prefixed("weights", changed)

    def follow_weights(self) -> None:
        """None of PyTorch's optimizers works the weights out from its state."""

    def scales_rate(self, *, set_by_callback: bool) -> bool:
        return self._training.scales_rate()

    def replace_own_rate(self, rate: float) -> None:
        """No callback can set it."""

    def set_rate(self, position: float, factor: float, steps: int, stride: float = 1.0) -> int:
        self._position, self._factor, self._stride = position, factor, stride
        return steps

    def reset_metrics(self) -> None:
        self._meter.reset()

    def read_metrics(self, logs: Mapping[str, float]) -> Tensors:
        return self._meter.to_push()

    def loss(self, batch: list[np.ndarray]) -> float | None:
        with evaluating(self._module):
            return float(loss_of(self.model, *on_device(self.model, self.feeder.signature, batch))[0])
