"""LoRA, which does not survive a `.keras` file: Keras folds its matrices into the kernel, and keras-hub forgets it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import keras

from sparktrain.model.keras_private import all_layers

Adapters = Mapping[int, dict[str, Any]]  # The arguments of `enable_lora`, by the layer's position.


def adapters_of(model: keras.Model) -> Adapters:
    return {
        at: {"rank": layer.lora_rank} | ({"lora_alpha": layer.lora_alpha} if hasattr(layer, "lora_alpha") else {})
        for at, layer in enumerate(all_layers(model))
        if getattr(layer, "lora_enabled", False)
    }


def enable(model: keras.Model, adapters: Adapters) -> None:
    """If the model is another one, its layout will show that."""
    for at, layer in enumerate(all_layers(model)):
        if at in adapters and not getattr(layer, "lora_enabled", True):
            layer.enable_lora(**adapters[at])


def folded_weights(model: keras.Model) -> list[int]:
    """The positions of the weights that a file does not hold as they are."""
    layers = all_layers(model)
    folded = {id(variable) for at in adapters_of(model) for variable in layers[at].weights}
    return [at for at, variable in enumerate(model.weights) if id(variable) in folded]
