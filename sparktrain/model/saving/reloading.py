"""Whether a model comes back from its `.keras` file as it is. One save and one load answer every question."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

import keras

from sparktrain import quiet
from sparktrain.data.signature import Signature
from sparktrain.errors import ModelError
from sparktrain.model import embedding, notes
from sparktrain.model.optimizers import optimizer_state
from sparktrain.model.packing import builders, users_code
from sparktrain.model.saving import files
from sparktrain.model.trying import trial
from sparktrain.model.variables import lora, weights
from sparktrain.model.vectors import tables

logger = logging.getLogger(__name__)

_EXPECTED = f"{quiet.NOT_BUILT}|{quiet.NOT_COMPILED}"


def reloaded(model: keras.Model, custom_objects: Mapping[str, Any]) -> keras.Model:
    """The model as its file gives it back, but for the optimizers' state. Raises ModelError if it does not."""
    objects = users_code.by_name(users_code.in_model(model)) | dict(custom_objects)
    without_state = optimizer_state.left_out_of_files(model)
    with (
        without_state,
        embedding.without_vectors(),
        quiet.ignoring(_EXPECTED),
        files.staged(model, as_it_is=True) as path,
    ):
        copy = files.read(path, "it", custom_objects=objects, safe_mode=False)
    tables.write(copy, tables.read(model))
    return copy


def fault_of(model: keras.Model, custom_objects: Mapping[str, Any], signature: Signature | None = None) -> str | None:
    """Why the model's file would not give it back.

    With a `signature` the two are also run. If they then differ, the model's files hold only weights from now on.
    """
    own, builder = notes.of(model), builders.of(model)
    if own.file_fault or not (builder or signature):  # Any other model has to survive a file to reach the workers.
        return own.file_fault
    try:
        copy = reloaded(model, custom_objects)
    except ModelError as error:  # Such a file misleads nobody. Without a function, packing the model fails too.
        return str(error) if builder else None
    if signature and (what := trial.difference(model, copy, signature, training=False)):
        own.file_fault = f"The model would come back from its .keras file as another, which differs in {what}."
    difference = None if lora.adapters_of(model) else weights.own_layout(model).difference(weights.own_layout(copy))
    return own.file_fault or (difference and f"It comes back as another model: {difference}.")


def try_before_fit(model: keras.Model, custom_objects: Mapping[str, Any], signature: Signature, *, saves: bool) -> None:
    """A fit that `saves` a model which would come back as another is refused, unless a function can build that."""
    notes.of(model).file_fault, has_own_code = None, trial.has_own_code(model)
    fault = fault_of(model, custom_objects, signature if has_own_code else None) if saves or has_own_code else None
    if saves and notes.of(model).file_fault and not builders.of(model):
        raise ModelError(f"{fault}\nGive each of your layers and losses a get_config that holds every argument.")
    if saves:
        warn(model, fault if builders.of(model) else None)


def warn(model: keras.Model, fault: str | None = None) -> None:
    """Say before the model is saved that its file will not serve, for this `fault` or because of a lambda."""
    if fault:
        logger.warning(
            "The model's .keras file will hold its weights, but load_model will not open it. %s\n"
            "To use it, build the model again, and call load_weights on the file.",
            fault,
        )
    for one in () if fault else users_code.in_model(model):
        if one.__name__ == "<lambda>" and (used := list(users_code.globals_of(one))):
            logger.warning(
                f"The lambda at {one.__code__.co_filename}:{one.__code__.co_firstlineno} uses {used[0]}, which a "
                ".keras file does not keep. To load the saved model, write the function with def; or build the model "
                "again and call load_weights on the file."
            )
