"""The errors of a run's last steps, and the words for how it has ended."""

import contextlib
import logging
from collections.abc import Iterator

from sparktrain.advice import replace_message
from sparktrain.driver.following.epochs import Epochs
from sparktrain.errors import SparkTrainError
from sparktrain.monitoring.status_monitor import message_of
from sparktrain.protocol.endings import Ending

logger = logging.getLogger(__name__)


class Steps:
    """No step that fails keeps the next from running. The first error is the run's, and later ones are added to it."""

    def __init__(self) -> None:
        self.error: BaseException | None = None

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self.error is None:
                self.error = error
            elif isinstance(error, Exception):
                add_note(self.error, *(error.parts if isinstance(error, SparkTrainError) else [message_of(error)]))

    def __enter__(self) -> "Steps":
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if self.error is not None:
                raise self.error
        finally:
            self.error = None  # Or a cycle through the traceback would keep the run's weights in memory.


def ending_of(error: BaseException | None, epochs: Epochs) -> Ending:
    if isinstance(error, Exception):
        return Ending("failed", message_of(error))
    if error is not None:
        return Ending("interrupted")
    if epochs.hooks and epochs.stopped:
        callback = epochs.hooks.runner.stopped_by or "A callback"
        return Ending("stopped", f"{callback} stopped the run after epoch {epochs.initial_epoch + epochs.hooks.done}.")
    return Ending("finished")


def add_note(error: BaseException, *note: object) -> None:
    """An exception that is not ours reaches its owner with its message unchanged, and may never be printed."""
    if isinstance(error, SparkTrainError):
        replace_message(error, *error.parts, "\n", *note)
    else:
        logger.warning("%s", "".join(map(str, note)))


def is_pruning(error: BaseException) -> bool:
    """Optuna's callbacks end a trial by raising. Its model is not wanted, and a search would pile them up."""
    return any((kind.__module__, kind.__name__) == ("optuna.exceptions", "TrialPruned") for kind in type(error).__mro__)
