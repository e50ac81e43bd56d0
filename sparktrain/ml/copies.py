"""Copies of a Keras model that train as the original would."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Mapping
from typing import Any

import keras

from sparktrain import quiet
from sparktrain.errors import ModelError
from sparktrain.model import support
from sparktrain.model.keras_private import step_counter, unwrapped
from sparktrain.model.serialized import SerializedModel

# CrossValidator's threads all copy the same model, and Keras does not promise that saving is thread-safe.
_copying = threading.Lock()


def clone(model: keras.Model, custom_objects: Mapping[str, Any]) -> keras.Model:
    support.require_scorable(model)
    with _copying, quiet.ignoring("You are saving a model that has not yet been built"):  # The fit builds it.
        serialized = SerializedModel.pack(model, custom_objects)
        copy = serialized.unpack()
        # Safe mode guards against strangers' files. This is the user's own model.
        restore(copy, training_state(model), serialized.custom_objects, safe_mode=False)
    if serialized.undecayed:
        unwrapped(copy.optimizer).exclude_from_weight_decay([copy.weights[index] for index in serialized.undecayed])
    for name, item in serialized.custom_objects.items():
        # Serializing gave the model's lambdas names. Left so, they would be saved as names that nobody has.
        if name.startswith("lambda_") and inspect.isfunction(item) and item.__code__.co_name == "<lambda>":
            item.__name__ = "<lambda>"
    return copy


def training_state(model: keras.Model) -> dict[str, Any]:
    """What a `.keras` file forgets: variables frozen singly, a rate set after compile(), and loss scaling. As JSON."""
    state: dict[str, Any] = {"frozen": [index for index, weight in enumerate(model.weights) if not weight.trainable]}
    if (optimizer := getattr(model, "optimizer", None)) is not None:
        state["optimizer"] = keras.optimizers.serialize(optimizer)
        state["iterations"] = int(keras.ops.convert_to_numpy(unwrapped(optimizer).iterations))
    return state


def restore(
    model: keras.Model, state: Mapping[str, Any], custom_objects: Mapping[str, Any], *, safe_mode: bool
) -> None:
    weights = model.weights
    for index in state["frozen"]:
        weights[index].trainable = False
    if "optimizer" in state and model.compiled:
        try:
            model.optimizer = keras.saving.deserialize_keras_object(state["optimizer"], dict(custom_objects), safe_mode)
        except Exception as error:
            raise ModelError(
                "Keras cannot rebuild the model's optimizer. Pass its class, or its schedule's, in custom_objects."
            ) from error
        step_counter(model.optimizer).assign(state["iterations"])
