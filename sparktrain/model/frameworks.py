"""The one way into `model/` for a user's model. It imports only the framework that the model is of."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from sparktrain.errors import ModelError

if TYPE_CHECKING:
    from sparktrain.data.feeding import Transform
    from sparktrain.framework.handle import ModelHandle

_TORCH_MODEL = "sparktrain.model.pytorch.model", "TorchModel"


def is_torch_model(value: Any) -> bool:
    """Raises ModelError for a bare module, with the line to write."""
    if _is_module(value):
        raise ModelError(
            f"A PyTorch {type(value).__name__} needs a loss and an optimizer. Pass\n  sparktrain.TorchModel(module, "
            "loss=torch.nn.CrossEntropyLoss(), optimizer=lambda m: torch.optim.AdamW(m.parameters(), 1e-3))"
        )
    return _is_a(value, *_TORCH_MODEL)


def refuse_pytorch(value: Any, taker: str) -> None:
    if _is_module(value) or _is_a(value, *_TORCH_MODEL):
        raise ModelError(f"{taker} takes only Keras models. For PyTorch, give SparkModel a sparktrain.TorchModel.")


def model_from(value: Any) -> Any:
    """`value` is a `TorchModel`, a Keras model, or a function that returns a Keras model."""
    return value if is_torch_model(value) else keras_model_from(value, "SparkModel")


def keras_model_from(value: Any, taker: str) -> Any:
    refuse_pytorch(value, taker)
    from sparktrain.model.packing import builders

    return builders.model_from(value, taker)


def handle_of(
    model: Any,
    custom_objects: Mapping[str, Any] | None = None,
    transform: Transform | None = None,
    *,
    keeps_nan: bool = False,
) -> ModelHandle:
    if is_torch_model(model):
        from sparktrain.model.pytorch.handle import TorchHandle

        return TorchHandle(model, transform, keeps_nan=keeps_nan)
    from sparktrain.model.handle import KerasHandle

    return KerasHandle(model, custom_objects or {}, transform, keeps_nan=keeps_nan)


def _is_module(value: Any) -> bool:
    """On its PyTorch back end, Keras's layers are modules too."""
    return _is_a(value, "torch.nn", "Module") and not _is_a(value, "keras", "Layer")


def _is_a(value: Any, module: str, name: str) -> bool:
    """No value can be of a class whose module has not been imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
