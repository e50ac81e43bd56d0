"""The one way into `model/` for a fit on Spark. It imports only the framework that the user's model is of."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from sparktrain.data.feeding import Transform
from sparktrain.errors import ModelError
from sparktrain.framework.handle import ModelHandle


def model_from(value: Any) -> Any:
    """`value` is a `TorchModel`, a Keras model, or a function that returns a Keras model."""
    if _is_a(value, "sparktrain.model.pytorch.model", "TorchModel"):
        return value
    if _is_a(value, "torch.nn", "Module") and not _is_a(value, "keras", "Layer"):
        raise ModelError(
            f"A PyTorch {type(value).__name__} needs a loss and an optimizer. Pass\n  sparktrain.TorchModel(module, "
            "loss=torch.nn.CrossEntropyLoss(), optimizer=lambda m: torch.optim.AdamW(m.parameters(), 1e-3))"
        )
    from sparktrain.model import handle

    return handle.model_from(value, "SparkModel")


def handle_of(
    model: Any, custom_objects: Mapping[str, Any], transform: Transform | None, *, keeps_nan: bool = False
) -> ModelHandle:
    if _is_a(model, "sparktrain.model.pytorch.model", "TorchModel"):
        from sparktrain.model.pytorch.handle import TorchHandle

        return TorchHandle(model, transform, keeps_nan=keeps_nan)
    from sparktrain.model.handle import KerasHandle

    return KerasHandle(model, custom_objects, transform, keeps_nan=keeps_nan)


def _is_a(value: Any, module: str, name: str) -> bool:
    """No value can be of a class whose module has not been imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
