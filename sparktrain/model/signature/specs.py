"""A model's inputs and outputs by name, and which of the data's tensors goes to which."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras

from sparktrain import checks
from sparktrain.advice import marked
from sparktrain.data.samples import Sample
from sparktrain.errors import DataError
from sparktrain.framework.inference import Spec, Specs
from sparktrain.model.keras_private import graph_of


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
