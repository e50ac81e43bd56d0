"""The buffers of wrapped torch modules, such as a batch norm's statistics. Keras tracks only their parameters."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np

from sparktrain.model.keras_private import all_layers
from sparktrain.protocol.layout import BUFFER_SUFFIX
from sparktrain.protocol.tensors import DTYPE_NAMES


class Buffer:
    """It does what this package needs of a `keras.Variable`. Its tensor is found by name, since it may be replaced."""

    trainable = False

    def __init__(self, layer: keras.Layer, name: str) -> None:
        self._module, self._name, self.path = layer.module, name, f"{layer.name}/{name}{BUFFER_SUFFIX}"
        self.shape, self.dtype = tuple(self.value.shape), str(self.value.dtype).removeprefix("torch.")

    def numpy(self) -> np.ndarray:
        return np.array(keras.ops.convert_to_numpy(self.value))

    def assign(self, value: Any) -> None:
        self.value.data.copy_(keras.ops.convert_to_tensor(value, self.dtype))

    @property
    def value(self) -> Any:
        return self._module.get_buffer(self._name)


def of(model: keras.Model) -> list[Buffer]:
    if keras.backend.backend() != "torch":
        return []
    wrappers = [layer for layer in all_layers(model) if isinstance(layer, keras.layers.TorchModuleWrapper)]
    found = [Buffer(layer, name) for layer in wrappers for name, _ in layer.module.named_buffers()]
    return [one for one in found if one.dtype in DTYPE_NAMES]
