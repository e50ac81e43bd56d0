"""A model's inputs and outputs by name, and which of the data's tensors goes to which, and which inputs are ids."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import keras

from sparktrain import checks
from sparktrain.advice import marked
from sparktrain.data.samples import Sample
from sparktrain.errors import DataError
from sparktrain.framework.inference import Spec, Specs
from sparktrain.model.embedding import ServerEmbedding
from sparktrain.model.keras_private import all_layers, consumers_of, graph_of

# They pass values on as they are, so what follows them still sees ids.
_SHAPING = {"Cast", "ExpandDims", "Flatten", "GetItem", "Identity", "Reshape", "Split", "Squeeze"}
_TABLES = (keras.layers.Embedding, ServerEmbedding)
_LOOKING_UP = (*_TABLES, keras.layers.Hashing, keras.layers.IntegerLookup, keras.layers.CategoryEncoding)


def of(tensors: Any, names: Sequence[str] = ()) -> Specs:
    """The items are in the order of keras.tree.flatten."""
    flat = keras.tree.flatten(tensors)
    nest = _plain(keras.tree.pack_sequence_as(tensors, list(range(len(flat)))))
    found = dict(enumerate(names or [f"output_{number + 1}" for number in range(len(flat))]))
    if isinstance(nest, dict):
        found |= {position: name for name, position in nest.items() if isinstance(position, int)}
    dtypes = [keras.backend.standardize_dtype(tensor.dtype) for tensor in flat]
    return Specs(tuple(Spec(found[n], tuple(flat[n].shape)[1:], dtypes[n]) for n in range(len(flat))), nest)


def inputs_of(model: keras.Model) -> Specs | None:
    """None for a subclassed model, or a Sequential one that is not built."""
    graph = graph_of(model)
    return graph and of(graph.input, [tensor.name for tensor in graph.inputs])


def outputs_of(model: keras.Model) -> Specs | None:
    graph = graph_of(model)
    return graph and of(graph.output, graph.output_names)


def match(specs: Specs, samples: Sequence[Sample], side: str, optional: Sequence[str] = ()) -> list[Sample | None]:
    """The sample for each spec. `side` is "input" or "output"."""
    by_key, names = {sample.key: sample for sample in samples}, specs.names
    argument = marked("`features_col`, or x,") if side == "input" else marked("`label_col`, or y,")
    if not any(isinstance(key, str) for key in by_key):
        if len(by_key) == len(names):
            return list(by_key.values())
        raise DataError(
            f"The model has {_listed(names, side)}, and the data gives {len(by_key)}.\nMake ",
            *argument,
            f" a dict with one entry for each, such as {{{names[0]!r}: ...}}.",
        )
    for key in by_key:
        if key not in names:
            raise DataError(
                f"The model has {_listed(names, side)}, and none named {key!r}.{checks.nearest(key, names)}"
            )
    if missing := [name for name in names if name not in by_key and name not in optional]:
        raise DataError(f"The model has {_listed(names, side)}, and ", *argument, f" has no entry for {missing[0]!r}.")
    return [by_key.get(name) for name in names]


def _plain(nest: Any) -> Any:
    """Keras wraps containers to track them. Tasks that pack rows unpickle this, and must not need Keras."""
    if isinstance(nest, dict):
        return {name: _plain(part) for name, part in nest.items()}
    if isinstance(nest, list | tuple):
        return (list if isinstance(nest, list) else tuple)(map(_plain, nest))
    return nest


def _listed(names: Sequence[str], side: str) -> str:
    shown = ", ".join([*names[:20], "..."] if len(names) > 20 else names)
    return f"{len(names)} {side}{'s' if len(names) > 1 else ''} ({shown})"


def several(model: keras.Model) -> dict[str, bool | None]:
    """For features and labels, whether a list is several tensors. None where the model does not tell."""
    found = {"features": inputs_of(model), "label": outputs_of(model)}
    if isinstance(model, keras.Sequential) and found["features"] is None:
        return dict.fromkeys(found, False)
    return {kind: _is_several(some) for kind, some in found.items()}


def _is_several(found: Specs | None) -> bool | None:
    """A model that was built from a list or dict of one tensor may be given that tensor either way."""
    if found is None or (len(found.items) == 1 and found.nest != 0):
        return None
    return len(found.items) > 1


# Inputs that a model takes as ids: the layers that look them up or mask them, and the checks on their values.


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
