"""A module's parameters and buffers as the layout and tensors that the server works with."""

import math
from collections.abc import Iterable, Mapping

import ml_dtypes
import numpy as np
import torch

from sparktrain.errors import ModelError
from sparktrain.protocol.layout import Layout, Role, Weight
from sparktrain.protocol.tensors import DTYPE_NAMES, Tensors

Named = Mapping[str, torch.Tensor]  # Their positions are their keys.


def layout_of(module: torch.nn.Module, tensors: Named, observed: Mapping[str, Role]) -> Layout:
    """`observed` has the roles of what training changes with no optimizer, by name."""
    found = []
    for key, (name, tensor) in enumerate(tensors.items()):
        if (dtype := str(tensor.dtype).removeprefix("torch.")) not in DTYPE_NAMES:
            raise ModelError(f"The weight {name} has type {dtype}, which cannot be exchanged.")
        # The merge rule takes a kernel for a matrix whose last axis is one side. PyTorch has the outputs first.
        shape = (len(tensor), math.prod(tensor.shape[1:])) if tensor.ndim > 2 else tuple(tensor.shape)
        found.append(
            Weight(str(key), name, shape, dtype, "trainable" if tensor.requires_grad else observed.get(name, "fixed"))
        )
    return Layout(type(module).__name__, tuple(type(one).__name__ for one in module.modules()), tuple(found))


def read(named: Named, some: Iterable[Weight]) -> Tensors:
    """Copies, which the caller may overwrite."""
    tensors = list(named.values())
    return {one.key: to_array(tensors[int(one.key)]).reshape(one.shape) for one in some}


def write(named: Named, values: Tensors) -> None:
    tensors = list(named.values())
    for key, value in values.items():
        tensors[int(key)].detach().copy_(to_tensor(value).reshape(tensors[int(key)].shape))


def to_array(tensor: torch.Tensor) -> np.ndarray:
    copy = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    return copy.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if copy.dtype == torch.bfloat16 else copy.numpy()


def to_tensor(value: np.ndarray) -> torch.Tensor:
    """It may share the array's memory."""
    array = np.require(np.asarray(value), requirements=["C", "W"])
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def placement(module: torch.nn.Module) -> tuple[torch.device, torch.dtype]:
    """The device and the type of its first parameter, which its inputs are given."""
    first = next((one for one in module.parameters() if one.is_floating_point()), torch.zeros(()))
    return first.device, first.dtype
