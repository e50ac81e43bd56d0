"""The models that are checked. Each framework has a `Case`, in a module that only the workers' processes import."""

import importlib
from collections.abc import Callable
from typing import Protocol

import numpy as np

from sparktrain.data.signature import Signature
from sparktrain.framework.training import PackedModel, Trainer
from sparktrain.protocol.tensors import Tensors
from sparktrain.state.snapshot import Snapshot

# For each name: the framework that it runs on, and its class.
CASES = {
    "keras-jax": ("jax", "benchmarks.worker.keras_case:KerasCase"),
    "keras-torch": ("torch", "benchmarks.worker.keras_case:KerasCase"),
    "keras-tensorflow": ("tensorflow", "benchmarks.worker.keras_case:KerasCase"),
    "pytorch": ("torch", "benchmarks.worker.torch_case:TorchCase"),
}
SHAPES = {"mlp": (784,), "cnn": (32, 32, 3)}
CLASSES = 10


class Case(Protocol):
    """A classifier that starts from the same weights in every process, with the framework's own way to train it."""

    def __init__(self, model: str, mixed: bool) -> None:
        """`model` is a key of SHAPES. With `mixed`, it computes in 16 bits."""

    def start(self) -> Snapshot: ...

    def pack(self, x: np.ndarray, y: np.ndarray) -> tuple[PackedModel, Signature]: ...

    def fit(
        self, x: np.ndarray, y: np.ndarray, batch_size: int, epochs: int, shuffle: bool, after_epoch: Callable[[], None]
    ) -> Tensors:
        """Train without sparktrain. Returns the weights, by the keys that the server has for them."""

    def placement(self, trainer: Trainer) -> tuple[bool, str]:
        """Whether all weights of the worker's model are on a GPU, and the type in which it computes."""


def load(name: str) -> type[Case]:
    module, kind = CASES[name][1].split(":")
    return getattr(importlib.import_module(module), kind)


def rows(model: str, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Noise around one pattern for each class, which repeats along all but the last axis."""
    rng, shape = np.random.default_rng(0), SHAPES[model]
    patterns = rng.normal(0, 3 / np.sqrt(shape[-1]), (CLASSES, *[1] * (len(shape) - 1), shape[-1]))
    y = rng.integers(0, CLASSES, count, np.int32)
    x = rng.standard_normal((count, *shape), np.float32)
    x += patterns.astype(np.float32)[y]
    return x, y
