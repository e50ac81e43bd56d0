"""Write the trained model, and keep it somewhere else whenever it would otherwise be lost."""

from __future__ import annotations

import contextlib
import logging
import secrets
import shutil
import socket
import tempfile
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras

from sparktrain import quiet
from sparktrain.data.signature import Signature
from sparktrain.embeddings import layer as embedding
from sparktrain.embeddings import model as tables
from sparktrain.errors import ModelError, SparkTrainError, StorageError
from sparktrain.model import builders, files, lambdas, lora, notes, optimizer_state, trial, users_code, weights
from sparktrain.storage import Location, locate, vanishing

logger = logging.getLogger(__name__)

RETRY_PAUSES = (1.0, 4.0)  # Seconds before each further try at the final write.


def check_target(model: keras.Model, target: Location, custom_objects: Mapping[str, Any] | None = None) -> None:
    """Before training, so that a mistake does not show after it."""
    files.require_keras_name(target)
    target.check_writable()
    warn_if_unloadable(model, custom_objects)


def try_file(model: keras.Model, signature: Signature, custom_objects: Mapping[str, Any], *, refuse: bool) -> None:
    """If the model would come back from its file as another, its files hold only weights from now on.

    With `refuse` that is an error, unless there is a function to build the model with.
    """
    own = notes.of(model)
    own.file_fault = None
    if not trial.has_own_code(model):
        return
    with contextlib.suppress(ModelError), quiet.ignoring(quiet.NOT_COMPILED):  # Such a file misleads nobody.
        with embedding.without_vectors(), optimizer_state.left_out_of_files(model), files.staged(model) as path:
            copy = files.read(path, "it", custom_objects=_objects(model, custom_objects), safe_mode=False)
        tables.write(copy, tables.read(model))
        if what := trial.difference(model, copy, signature, training=False):
            own.file_fault = f"The model would come back from its .keras file as another, which differs in {what}."
    if own.file_fault and not builders.of(model) and refuse:
        raise ModelError(
            f"{own.file_fault}\nGive each of your layers and losses a get_config that holds every argument."
        )
    if refuse and own.file_fault:
        warn_if_unloadable(model, custom_objects)


def warn_if_unloadable(model: keras.Model, custom_objects: Mapping[str, Any] | None = None) -> None:
    if fault := why_unloadable(model, custom_objects):
        logger.warning(
            "The model's .keras file will hold its weights, but load_model will not open it. %s\n"
            "To use it, build the model again, and call load_weights on the file.",
            fault,
        )
    else:
        lambdas.warn_if_unloadable(model)


def why_unloadable(model: keras.Model, custom_objects: Mapping[str, Any] | None = None) -> str | None:
    """Unless it comes from a function, a model has to survive a file to reach the workers."""
    if (fault := notes.of(model).file_fault) or not builders.of(model):
        return fault
    objects = _objects(model, custom_objects)
    with embedding.without_vectors(), quiet.ignoring(quiet.NOT_BUILT), files.staged(model) as path:
        try:
            with quiet.ignoring(quiet.NOT_COMPILED):
                copy = files.read(path, "it", custom_objects=objects, safe_mode=False)
        except ModelError as error:
            return "Something in it has no get_config." if "only weights" in str(error) else str(error)
    difference = None if lora.adapters_of(model) else weights.own_layout(model).difference(weights.own_layout(copy))
    return difference and f"It comes back as another model: {difference}."


def _objects(model: keras.Model, custom_objects: Mapping[str, Any] | None) -> dict[str, Any]:
    return users_code.by_name(users_code.in_model(model)) | dict(custom_objects or {})


def publish(model: keras.Model, target: Location) -> None:
    files.require_keras_name(target)
    layout = weights.layout_of(model)
    for weight in layout.merged:  # One at a time, to make no copy of the whole model.
        weights.require_finite(replace(layout, weights=(weight,)), weights.read(model, [weight]))
    try:
        with files.staged(model) as path:
            target.publish(path)
    except OSError as error:
        raise StorageError(f"Cannot stage the model in {tempfile.gettempdir()}: {error.strerror}.") from None


def publish_or_keep(model: keras.Model, target: Location, checkpoint_dir: Location | None) -> None:
    for pause in RETRY_PAUSES:
        try:
            return publish(model, target)
        except StorageError as error:
            logger.warning("The model was not saved; trying again in %g s. %s", pause, error)
            time.sleep(pause)
    try:
        publish(model, target)
    except StorageError as error:
        raise StorageError(f"{error}\nTraining did finish. {keep(model, checkpoint_dir)}") from error.__cause__


def keep(model: keras.Model, checkpoint_dir: Location | None = None) -> str:
    """Save to `checkpoint_dir`, or else to a new local folder. Returns a sentence that says where."""
    host = socket.gethostname()
    if checkpoint_dir:
        with contextlib.suppress(SparkTrainError):
            publish(model, target := checkpoint_dir.child(f"model-{secrets.token_hex(4)}.keras"))
            return f"The run, on {host}, has kept the model at {target}"
    for parent in (None, "."):
        with contextlib.suppress(OSError, SparkTrainError), contextlib.ExitStack() as undo:
            folder = Path(tempfile.mkdtemp(prefix="sparktrain-kept-", dir=parent)).absolute()
            undo.callback(shutil.rmtree, folder, ignore_errors=True)
            files.write(model, folder / "unfinished.keras")  # So that not even a kill leaves half a model.keras.
            path = (folder / "unfinished.keras").rename(folder / "model.keras")
            undo.pop_all()
            if vanishing.disk_vanishes():
                return (
                    f"The model is only at {path}, on a disk that vanishes with the job. Next time give checkpoint_dir."
                )
            return f"The model is kept on the local disk, on {host}, at {locate(path)}"
    return f"The local disk, on {host}, could not take the model either; the weights are still in the Keras model."
