"""Copies of a Keras model that train as the original would."""

import threading
from collections.abc import Mapping
from typing import Any

import keras

from sparktrain import quiet
from sparktrain.advice import marked
from sparktrain.errors import ModelError
from sparktrain.model import files, own_optimizers, trial, weights
from sparktrain.model.keras_private import step_counter
from sparktrain.model.packing import builders, compiling, users_code
from sparktrain.model.packing.serialized import SerializedModel

# CrossValidator's threads all copy the same model, and Keras does not promise that saving is thread-safe.
_copying = threading.Lock()


def clone(model: keras.Model, custom_objects: Mapping[str, Any]) -> keras.Model:
    trial.require_scorable(model)
    with _copying, quiet.ignoring(quiet.NOT_BUILT):  # The fit builds it.
        serialized = SerializedModel.pack(model, custom_objects)
        copy = serialized.unpack()
        builders.require_own_weights(model, copy)
        for one in serialized.optimizers:
            step_counter(one.install(copy, serialized.custom_objects)).assign(one.iterations)
        own_optimizers.write_state(copy, own_optimizers.read_state(model))
    return copy


def to_try(model: keras.Model, packed: SerializedModel) -> keras.Model:
    """A worker's copy. Loading builds its optimizer, whose memory TensorFlow never gives back, so that is avoided."""
    if packed.blueprint or trial.has_own_code(model) or users_code.overrides(model, "compile"):
        return packed.unpack()
    copy = packed.unpack(compiled=False)
    copy.compile(**keras.saving.deserialize_keras_object(model.get_compile_config()))
    return packed.unpack() if compiling.difference(packed.compiled_with, copy) else copy  # That raises the reason.


def require_storable(model: keras.Model, custom_objects: Mapping[str, Any], *, to_train: bool) -> None:
    """A stage holds its model as a `.keras` file, so it must come back from that as it is."""
    fault = files.fault_of(model, custom_objects)
    if to_train and not fault and weights.lora_adapters(model):
        fault = "The file does not keep LoRA's matrices apart from the kernels."
    if to_train and not fault and compiling.needs_repeating(model):
        lost = compiling.difference(compiling.describe(model), files.reloaded(model, custom_objects))
        if lost or len(own_optimizers.of(model)) > 1:
            fault = f"{type(model).__name__} overrides compile(), and {lost or 'has several optimizers'}."
    if fault:
        remedy = "Save the fitted stage instead." if to_train else "Save its weights with stage.model.save_weights."
        raise ModelError(f"The stage would not load as it is, since it holds a .keras file. {fault}\n{remedy}")


def training_state(model: keras.Model) -> dict[str, Any]:
    """What a `.keras` file forgets: variables frozen singly, a rate set after compile(), and loss scaling. As JSON."""
    frozen = [index for index, weight in enumerate(model.weights) if not weight.trainable]
    state: dict[str, Any] = {
        "frozen": [] if weights.lora_adapters(model) else frozen
    }  # The file may have fewer weights.
    if (optimizer := getattr(model, "optimizer", None)) is not None:
        state["optimizer"] = keras.optimizers.serialize(optimizer)
        state["iterations"] = int(step_counter(optimizer).numpy())
    return state


def restore(
    model: keras.Model, state: Mapping[str, Any], custom_objects: Mapping[str, Any], *, safe_mode: bool
) -> None:
    weights = model.weights
    for index in state["frozen"]:
        weights[index].trainable = False
    if "optimizer" in state and model.compiled:
        stored = own_optimizers.read_state(model)
        try:
            model.optimizer = keras.saving.deserialize_keras_object(state["optimizer"], dict(custom_objects), safe_mode)
        except Exception as error:
            raise ModelError(
                "Keras cannot rebuild the model's optimizer. ",
                *marked("Pass its class, or its schedule's, in `custom_objects`."),
            ) from error
        own_optimizers.write_state(model, stored)
        step_counter(model.optimizer).assign(state["iterations"])
