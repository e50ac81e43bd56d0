"""A compiled model, packed so that another process can rebuild it."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import keras
import numpy as np

from sparktrain import quiet
from sparktrain.data.feeding import Transform
from sparktrain.embeddings import layer as embedding
from sparktrain.embeddings import model as tables
from sparktrain.embeddings.contents import Contents
from sparktrain.errors import ModelError
from sparktrain.model import attributes, batches, compiling, files, keras_private, lambdas
from sparktrain.model.keras_private import all_layers, is_exempt_from_decay
from sparktrain.model.weights import layout_of
from sparktrain.protocol.layout import Layout

_NOT_COMPILED = r"`compile\(\)` was not called"  # Keras's warning. Where that matters, it is an error here.


@dataclass(frozen=True)
class SerializedModel:
    archive: bytes  # A .keras file, without the vectors of its tables.
    custom_objects: dict[str, Any]
    layout: Layout
    # Apart from the archive, which forgets a rate set after compile() and the wrapper that scales the loss.
    optimizer: dict[str, Any]
    iterations: int
    jit_compile: bool  # Whether the user is known to want XLA. Keras does not record that "auto" was the cause.
    floatx: str
    attributes: attributes.Attributes
    undecayed: tuple[int, ...]  # Positions of the weights that are exempt from weight decay.
    transform: Transform | None = None
    tables_undecayed: bool = False
    tables: dict[str, Contents] = field(default_factory=dict)  # A worker needs none of these.
    compiled_with: compiling.Description = field(default_factory=dict)
    states: list[np.ndarray] = field(default_factory=list)  # Of stateful layers.
    # Each layer's flag. Loading passes a parent's on to its layers, and BatchNormalization acts on its own.
    trainable_layers: tuple[bool, ...] = ()

    @classmethod
    def pack(
        cls, model: keras.Model, custom_objects: Mapping[str, Any] | None = None, transform: Transform | None = None
    ) -> SerializedModel:
        """A model that is not compiled travels too, to predict."""
        with lambdas.named(model):
            layout, owned = layout_of(model), users_code_in(model)
            with _told_apart(owned), embedding.without_vectors(), files.staged(model) as path:
                archive = path.read_bytes()
                found = by_name(owned)
        optimizer = getattr(model, "optimizer", None)
        return cls(
            archive,
            {**found, **(custom_objects or {})},
            layout,
            keras.optimizers.serialize(optimizer) if optimizer else {},
            int(keras.ops.convert_to_numpy(optimizer.iterations)) if optimizer else 0,
            bool(model.jit_compile) and not keras_private.auto_jit_compile(model),
            keras.config.floatx(),
            attributes.read(model),
            tuple(n for n, one in enumerate(model.weights) if is_exempt_from_decay(optimizer, one.name, one)),
            transform,
            is_exempt_from_decay(optimizer, "embeddings"),
            tables.read(model),
            compiling.describe(model),
            batches.read_states(model),
            tuple(layer.trainable for layer in all_layers(model)),
        )

    def bare(self) -> SerializedModel:
        """Without what travels apart from it: the user's code, and the tables."""
        return replace(self, custom_objects={}, transform=None, tables={})

    def unpack(self, *, compiled: bool = True) -> keras.Model:
        keras.config.set_floatx(self.floatx)
        with files.staging_path() as path, quiet.ignoring(_NOT_COMPILED):
            path.write_bytes(self.archive)
            # Safe mode guards against strangers' files. This one came from the user's own driver.
            model = files.read(
                path, "the model's copy", custom_objects=self.custom_objects, safe_mode=False, compile=compiled
            )
        rebuilt = layout_of(model)
        if difference := self.layout.difference(rebuilt):
            raise ModelError(f"The model changes when it is saved and loaded: {difference}. Check its get_config.")
        for layer, trainable in zip(all_layers(model), self.trainable_layers, strict=True):
            keras_private.set_own_trainable(layer, trainable)
        for weight, variable in zip(self.layout.weights, model.weights, strict=True):
            variable.trainable = weight.role == "trainable"  # A .keras file forgets variables frozen singly.
        attributes.write(model, self.attributes)
        if compiled:
            compiling.require_same(self.compiled_with, model)
        tables.write(model, self.tables)
        batches.write_states(model, self.states)
        return model


def innermost(optimizer: dict[str, Any]) -> dict[str, Any]:
    """The options of a serialized optimizer, looking through the wrapper that scales the loss."""
    config = optimizer["config"]
    return innermost(config["inner_optimizer"]) if "inner_optimizer" in config else config


@contextlib.contextmanager
def _told_apart(owned: list[Any]) -> Iterator[None]:
    """Keras saves a function by its name, and those that one factory has made all have the same."""
    names = [one.__name__ for one in owned]
    with contextlib.ExitStack() as undo:
        for number, (one, name) in enumerate(zip(owned, names, strict=True)):
            if inspect.isfunction(one) and names.count(name) > 1:
                one.__name__ = f"{name}_{number}"
                undo.callback(setattr, one, "__name__", name)
        yield


def by_name(code: list[Any]) -> dict[str, Any]:
    """Classes and functions as the `custom_objects` that Keras needs to load them."""
    return {name: one for one in code for name in (keras.saving.get_registered_name(one), one.__name__)}


def users_code_in(model: keras.Model) -> list[Any]:
    """The classes and functions that the model uses and Keras does not own."""
    found, seen = {}, set()
    pending = [*all_layers(model), getattr(model, "loss", None), getattr(model, "optimizer", None)]
    pending += keras_private.compiled_metrics(model)
    while pending:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        pending.extend(_parts(item))
        if inspect.isfunction(item) or hasattr(type(item), "get_config"):
            owner = item if inspect.isfunction(item) else type(item)
            # Keras wraps a layer's build() in a closure that bears the user's module's name, and holds the layer.
            home = item.__globals__.get("__name__") if inspect.isfunction(item) else owner.__module__
            if not (home or "").startswith("keras.") and owner.__name__ != "<lambda>":
                found[id(owner)] = owner
    return list(found.values())


def _parts(item: Any) -> Iterator[Any]:
    if isinstance(item, dict):
        yield from item.values()
    elif isinstance(item, list | tuple):
        yield from item
    elif hasattr(type(item), "get_config"):
        yield from keras_private.attributes_of(item).values()
