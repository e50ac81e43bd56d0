"""Whether a model comes back from its `.keras` file as it is. One save and one load answer every question."""

from __future__ import annotations

import inspect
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

REMEDY = (
    "Build the model again, and call load_weights on the file. "
    f"To save only the weights on purpose, give a name that ends in {files.WEIGHTS_SUFFIX}."
)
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
    own = notes.of(model)
    if own.file_fault or not (builders.of(model) or trial.has_own_code(model)):  # Keras's own parts come back.
        return own.file_fault
    try:
        copy = reloaded(model, custom_objects)
    except ModelError as error:
        return "\n".join(filter(None, [str(error), _lambda_fault(model)]))
    if signature and (what := trial.difference(model, copy, signature, training=False)):
        own.file_fault = f"The model would come back from its .keras file as another, which differs in {what}."
    difference = None if lora.adapters_of(model) else weights.own_layout(model).difference(weights.own_layout(copy))
    return own.file_fault or _lambda_fault(model, copy) or (difference and f"It comes back changed: {difference}.")


def try_before_fit(model: keras.Model, custom_objects: Mapping[str, Any], signature: Signature, *, saves: bool) -> None:
    """A fit that `saves` a model which would come back as another is refused, unless a function can build that."""
    notes.of(model).file_fault, has_own_code = None, trial.has_own_code(model)
    fault = fault_of(model, custom_objects, signature if has_own_code else None) if saves or has_own_code else None
    if saves and notes.of(model).file_fault and not builders.of(model):
        raise ModelError(f"{fault}\nGive each of your layers and losses a get_config that holds every argument.")
    if saves:
        warn(fault)


def warn(fault: str | None) -> None:
    """Say before training that the model's file will not serve."""
    if fault:
        logger.warning("The .keras file will hold the weights, but load_model will not open it. %s\n%s", fault, REMEDY)


def _lambda_fault(model: keras.Model, copy: keras.Model | None = None) -> str | None:
    """A file keeps a lambda's code and not its globals. With no `copy` from the file, any lambda may be the cause."""
    in_copy = filter(inspect.isfunction, users_code.reachable(copy) if copy else ())
    globals_there = {one.__code__: one.__globals__ for one in in_copy}
    for one in users_code.in_model(model):
        if one.__name__ != "<lambda>":
            continue
        there = globals_there.get(one.__code__, one.__globals__) if copy else {}
        if used := [name for name in users_code.globals_of(one) if name not in there]:
            return (
                f"The lambda at {one.__code__.co_filename}:{one.__code__.co_firstlineno} uses {used[0]}, which a "
                ".keras file does not keep. Write the function with def."
            )
    return None
