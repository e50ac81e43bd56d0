"""A compiled model, packed so that another process can rebuild it."""

from __future__ import annotations

import contextlib
import hashlib
import io
import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any

import keras
import numpy as np

from sparktrain import quiet
from sparktrain.data.feeding import Transform
from sparktrain.data.signature import Signature
from sparktrain.errors import ModelError
from sparktrain.framework.inference import Inference
from sparktrain.framework.training import PackedModel, Trainer
from sparktrain.model import adapting, batches, files, keras_private, notes, own_optimizers, tables, weights
from sparktrain.model.dtypes import x64_mode
from sparktrain.model.inference import KerasInference
from sparktrain.model.keras_private import all_layers, is_exempt_from_decay
from sparktrain.model.own_optimizers import SerializedOptimizer
from sparktrain.model.packing import builders, compiling, users_code
from sparktrain.model.packing.builders import Blueprint
from sparktrain.model.packing.compiling import Compilation
from sparktrain.model.training.trainer import KerasTrainer
from sparktrain.model.weights import Adapters
from sparktrain.protocol.tensors import Tensors
from sparktrain.settings import Training

BUILD = "the function that builds it"  # Its key among the custom objects.
RULES = "the constraints and regularizers of its weights"  # Likewise.


@dataclass(frozen=True, kw_only=True)
class SerializedModel(PackedModel):
    """It is rebuilt from its `archive`, or if it came from a function, by that and its `blueprint`."""

    archive: bytes  # A .keras file, without the vectors of its tables.
    blueprint: Blueprint | None
    weights: Tensors  # Those that the archive does not hold as they are.
    adapters: Adapters
    optimizers: tuple[SerializedOptimizer, ...]
    compilation: Compilation | None  # If rebuilding does not compile it as it is.
    compiled_with: compiling.Description
    jit_compile: bool | None  # The user's choice. None if "auto" gives the same, since Keras does not record "auto".
    floatx: str
    x64_mode: str | None
    attributes: users_code.Attributes
    tables_undecayed: bool
    states: list[np.ndarray]  # Of stateful layers.
    # Each layer's flag. Loading passes a parent's on to its layers, and BatchNormalization acts on its own.
    trainable_layers: tuple[bool, ...]
    notes: notes.Notes

    @classmethod
    def pack(
        cls, model: keras.Model, custom_objects: Mapping[str, Any] | None = None, transform: Transform | None = None
    ) -> SerializedModel:
        """A model that is not compiled travels too, to predict."""
        builder = builders.of(model)
        recompile = builder.compiled_since(model) if builder else compiling.needs_repeating(model)
        with _naming_remedy(not builder):
            layout, code = weights.own_layout(model), _code_to_send(model, recompile=recompile)
            with users_code.told_apart(code):
                archive = b"" if builder else _archive(model)
                optimizers, schedules = own_optimizers.serialize(model, schedules_as_code=bool(builder))
                compilation, values = Compilation.of(model) if recompile else (None, {})
                found = users_code.by_name(code)
        # A lambda that no config names is made anew with its layer, and its closure may hold that layer.
        named = set(re.findall(r"<lambda>_\d+", f"{_config_in(archive)} {optimizers} {compilation}"))
        found = {name: one for name, one in found.items() if name in named or one.__name__ != "<lambda>"}
        found |= schedules | values | ({BUILD: builder.function} if builder else {})
        if any(map(any, rules := [(one.constraint, one.regularizer) for one in _stock_weights(model)])):
            found[RULES] = rules
        apart = layout.weights if builder else [layout.weights[at] for at in weights.folded_weights(model)]
        return cls(
            archive=archive,
            blueprint=Blueprint.of(model, builder) if builder else None,
            custom_objects={**found, **(custom_objects or {})},
            layout=layout,
            weights=weights.read(model, apart),
            adapters=weights.lora_adapters(model),
            optimizers=optimizers,
            compilation=compilation,
            compiled_with=compiling.describe(model),
            jit_compile=None if (jit := bool(model.jit_compile)) == keras_private.auto_jit_compile(model) else jit,
            floatx=keras.config.floatx(),
            x64_mode=x64_mode(),
            attributes=users_code.read_attributes(model),
            transform=transform,
            tables_undecayed=is_exempt_from_decay(getattr(model, "optimizer", None), "embeddings"),
            tables=tables.read(model),
            states=batches.read_states(model),
            trainable_layers=tuple(layer.trainable for layer in all_layers(model)),
            notes=replace(notes.of(model), file_fault=None, averages=[], predictions=0),
        )

    def digest(self) -> bytes:
        digest = hashlib.sha256(pickle.dumps(replace(self, archive=b"")))
        if not self.archive:
            return digest.digest()
        with zipfile.ZipFile(io.BytesIO(self.archive)) as archive:
            for name in archive.namelist():
                if name != "metadata.json":  # It holds the time of saving, as do the zip's own headers.
                    digest.update(name.encode())
                    with archive.open(name) as member:
                        while piece := member.read(1 << 20):
                            digest.update(piece)
        return digest.digest()

    def trainer(self, signature: Signature, training: Training, batch_size: int, seed: int) -> Trainer:
        return KerasTrainer(self, signature, training, batch_size, seed)

    def open(self, *, compiled: bool = True) -> Inference:
        return KerasInference(self.unpack(compiled=compiled), self.transform, pads=True)

    def unpack(self, *, compiled: bool = True) -> keras.Model:
        keras.config.set_floatx(self.floatx)
        if self.x64_mode and x64_mode() not in (None, self.x64_mode):
            keras.config.set_x64_mode(self.x64_mode)
        with _naming_remedy(not self.blueprint):
            model = self.blueprint.build(self.custom_objects[BUILD]) if self.blueprint else self._load(compiled)
            weights.enable_lora(model, self.adapters)
            notes.give(model, replace(self.notes))
            if difference := self.layout.difference(weights.own_layout(model)):
                if self.blueprint:
                    raise builders.another_model(difference)
                raise ModelError(f"The model changes when it is saved and loaded: {difference}. Check its get_config.")
            self._restore_state(model)
            if self.blueprint:
                self.blueprint.require_same(model)
            if compiled:
                self._compile(model)
            if self.jit_compile is False:
                model.jit_compile = False
        return model

    def _load(self, compiled: bool) -> keras.Model:
        with files.staging_path() as path, quiet.ignoring(quiet.NOT_COMPILED):
            path.write_bytes(self.archive)
            # Safe mode guards against strangers' files. This one came from the user's own driver.
            return files.read(
                path, "the model's copy", custom_objects=self.custom_objects, safe_mode=False, compile=compiled
            )

    def _restore_state(self, model: keras.Model) -> None:
        if self.weights:
            weights.restore(model, self.weights)
        for layer, trainable in zip(all_layers(model), self.trainable_layers, strict=True):
            keras_private.set_own_trainable(layer, trainable)
        for weight, variable in zip(self.layout.weights, weights.own_variables_of(model), strict=True):
            variable.trainable = weight.role == "trainable"  # A .keras file forgets variables frozen singly.
        # A layer's config has those that it was made with. Keras goes by those that its weights have now.
        rules = self.custom_objects.get(RULES) or repeat((None, None))
        for variable, rule in zip(_stock_weights(model), rules, strict=False):
            variable.constraint, variable.regularizer = rule
        users_code.write_attributes(model, self.attributes)
        tables.write(model, self.tables)
        batches.write_states(model, self.states)

    def _compile(self, model: keras.Model) -> None:
        if self.compilation:
            self.compilation.repeat_on(model, self.custom_objects)
            users_code.write_attributes(model, self.attributes)
        for optimizer in self.optimizers if self.compilation or self.blueprint else ():
            optimizer.install(model, self.custom_objects)
        keras_private.note_trainable_state(model)
        if not (difference := compiling.difference(self.compiled_with, model)):
            return
        if self.blueprint and not self.compilation:
            raise builders.another_model(difference)
        remedy = "Give the loss or metric a get_config that holds every argument."
        if users_code.overrides(model, "compile_from_config"):
            remedy = f"Check {type(model).__name__}.compile_from_config."
        raise ModelError(f"The model's copy on a worker would not be compiled as the model is: {difference}.\n{remedy}")


def able_to_travel(function: builders.Build) -> Any:
    """The function's model. Workers call the function only if they must, since it may read what only the driver has."""
    policy, model = keras.config.dtype_policy().name, function()
    if isinstance(model, keras.Model) and getattr(model, "compiled", False):
        try:
            with quiet.ignoring(quiet.NOT_BUILT):
                SerializedModel.pack(model).unpack()
        except ModelError:
            builders.remember(model, function, policy)
    return model


def _archive(model: keras.Model) -> bytes:
    adapting.require_storable_vocabularies(model)
    with files.bare_file(model) as path:
        return path.read_bytes()


def _config_in(archive: bytes) -> str:
    return zipfile.Path(zipfile.ZipFile(io.BytesIO(archive)), "config.json").read_text("utf-8") if archive else ""


def _stock_weights(model: keras.Model) -> list[keras.Variable]:
    """Those of Keras's own layers."""
    layers = [layer for layer in all_layers(model) if type(layer).__module__.startswith("keras.")]
    own = {id(one) for layer in layers for one in keras_private.own_variables(layer, trainable=True)}
    return [one for one in model.weights if id(one) in own]


def _code_to_send(model: keras.Model, *, recompile: bool) -> list[Any]:
    """A function that builds the model brings the code of all that it makes."""
    if not builders.of(model):
        return users_code.in_model(model)
    compiled = [keras_private.compile_arguments(model), compiling.set_by_compile(model)] if recompile else []
    return users_code.among([*own_optimizers.of(model), *compiled])


@contextlib.contextmanager
def _naming_remedy(applies: bool) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        if not applies:
            raise
        raise ModelError(*error.parts, f"\nOr {builders.REMEDY}.") from error.__cause__
