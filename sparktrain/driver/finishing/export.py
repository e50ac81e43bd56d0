"""Write the trained model, and keep it somewhere else whenever it would otherwise be lost."""

import contextlib
import logging
import secrets
import shutil
import socket
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from sparktrain.advice import marked
from sparktrain.errors import SparkTrainError, StorageError
from sparktrain.framework.handle import ModelHandle
from sparktrain.storage import Location, locate, vanishing

logger = logging.getLogger(__name__)

RETRY_PAUSES = (1.0, 4.0)  # Seconds before each further try at the final write.


def publish_or_keep(model: ModelHandle, target: Location, folders: Iterable[Location]) -> None:
    for pause in RETRY_PAUSES:
        try:
            return model.publish(target)
        except StorageError as error:
            logger.warning("The model was not saved; trying again in %g s. %s", pause, error)
            time.sleep(pause)
    try:
        model.publish(target)
    except StorageError as error:
        kept = keep_in(model, folders, "model") or keep(model)
        raise StorageError(f"{error}\nTraining did finish. ", *kept) from error.__cause__


def keep_in(model: ModelHandle, folders: Iterable[Location], stem: str) -> tuple[str, ...]:
    """Save to the first folder that takes the model. Returns the parts of a sentence that says where, if one does."""
    for folder in folders:
        with contextlib.suppress(SparkTrainError):
            model.publish(target := folder.child(f"{stem}-{secrets.token_hex(4)}{model.suffix}"))
            return (f"The run, on {socket.gethostname()}, has kept the model at {target}",)
    return ()


def new_local_folder(parent: str | None = None) -> Path:
    """For what a run would otherwise lose. It outlasts the process."""
    return Path(tempfile.mkdtemp(prefix="sparktrain-kept-", dir=parent)).absolute()


def keep(model: ModelHandle) -> tuple[str, ...]:
    """Save to a new local folder. Returns the parts of a sentence that says where."""
    host = socket.gethostname()
    for parent in (None, "."):
        with contextlib.suppress(OSError, SparkTrainError), contextlib.ExitStack() as undo:
            folder = new_local_folder(parent)
            undo.callback(shutil.rmtree, folder, ignore_errors=True)
            model.write_file(draft := folder / f"unfinished{model.suffix}")  # Not even a kill may leave half a model.
            path = draft.rename(draft.with_stem("model"))
            undo.pop_all()
            if vanishing.disk_vanishes():
                warning = marked(", on a disk that vanishes with the job. Next time give `output`.")
                return (f"The model is only at {path}", *warning)
            return (f"The model is kept on the local disk, on {host}, at {locate(path)}",)
    return (f"The local disk, on {host}, could not take the model either; the weights are still in the model.",)
