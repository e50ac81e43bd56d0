"""Inputs that a model takes as ids: the layers that look them up or mask them, and the checks on their values."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any

import keras

from sparktrain.model.embedding import ServerEmbedding
from sparktrain.model.keras_private import all_layers, consumers_of, graph_of

# They pass values on as they are, so what follows them still sees ids.
_SHAPING = {"Cast", "ExpandDims", "Flatten", "GetItem", "Identity", "Reshape", "Split", "Squeeze"}
_TABLES = (keras.layers.Embedding, ServerEmbedding)
_LOOKING_UP = (*_TABLES, keras.layers.Hashing, keras.layers.IntegerLookup, keras.layers.CategoryEncoding)


@dataclass(frozen=True)
class Use:
    """What a model does with one input."""

    masks: bool = False
    ids: bool = False
    vocabulary: int | None = None


def use_of(model: keras.Model, position: int) -> Use:
    tensor, own = graph_of(model).inputs[position], {id(layer) for layer in all_layers(model)}
    first = [one for one in _readers(tensor, own) if type(one).__name__ != "NotEqual"]  # That one makes the mask.
    sizes = [layer.input_dim for layer in first if type(layer) in _TABLES and layer.input_dim]
    return Use(
        masks=bool(first) and all(map(masks_zeros, first)),
        ids=any(map(looks_up, _readers(tensor, own, through=_SHAPING))),
        vocabulary=min(sizes, default=None),
    )


def looks_up(layer: Any) -> bool:
    return isinstance(layer, _LOOKING_UP)


def masks_zeros(layer: Any) -> bool:
    return bool(getattr(layer, "mask_zero", False)) or (
        isinstance(layer, keras.layers.Masking) and not layer.mask_value
    )


def _readers(tensor: Any, own: set[int], through: Container[str] = ()) -> Iterator[Any]:
    for operation, outputs in consumers_of(tensor):
        if isinstance(operation, keras.Layer) and id(operation) not in own:  # Another model uses the same Input.
            continue
        if type(operation).__name__ in through:
            for output in outputs:
                yield from _readers(output, own, through)
        else:
            yield operation
