"""Whether a run may go on from a checkpoint, where it does, and how messages name that position."""

from __future__ import annotations

import logging
import math
import warnings
from dataclasses import replace

from sparktrain.data.fingerprint import Fingerprint
from sparktrain.errors import CheckpointError
from sparktrain.settings import Training
from sparktrain.state.ledger import WorkerProgress
from sparktrain.state.snapshot import Snapshot
from sparktrain.storage import Location

logger = logging.getLogger(__name__)


def continued(checkpoint: Snapshot, training: Training) -> Snapshot:
    if checkpoint.optimizer != type(training.optimizer).__name__:
        logger.warning("The checkpoint's optimizer was %s, so this one's state starts afresh.", checkpoint.optimizer)
    return replace(checkpoint, counters={})


def has_epochs_left(start: Snapshot, epochs: int | None) -> bool:
    """A run that a callback has stopped has none, unless this fit asks for more epochs than that one did."""
    return epochs is None or epochs > max(start.epoch, start.finished or 0)


def has_hooks_left(start: Snapshot, epochs: int) -> bool:
    """If the last fit broke off after its last push, its callbacks have yet to see the end."""
    return bool(start.callbacks) and not start.finished and start.epoch <= epochs


def warn_of_no_epochs(start: Snapshot, epochs: int, how_to_start_afresh: str) -> None:
    if start.epoch < epochs:
        cause = f"A callback stopped the checkpoint's run after epoch {start.epoch}"
        remedy = f"Raise epochs above {start.finished}"
    else:
        cause, remedy = f"The checkpoint already holds {start.epoch} epochs", "Raise epochs"
    warnings.warn(
        f"{cause}, so none of the {epochs} is left to train. "
        f"{remedy} to go on, or {how_to_start_afresh} to start again.",
        stacklevel=5,  # The line that called SparkModel.fit.
    )


def require_same_rows(stored: str, now: Fingerprint, folder: Location) -> None:
    if now != (before := Fingerprint.parse(stored)):
        how = f"{before.rows:,}, and these are {now.rows:,}"
        if now.rows == before.rows:
            how = "as many, with other values"
        raise CheckpointError(
            f"The checkpoints in {folder} are of a run on other rows: those were {how}.\n"
            "Pass resume=False to train from the model's own weights, or give this run its own checkpoint_dir."
        )


def assigned_to(start: Snapshot, workers: int, epochs: int) -> Snapshot:
    """Workers' positions carry over only if they are the same workers. Others start from the last closed epoch."""
    if not start.changes:
        return replace(start, workers=workers)
    same = start.progress if start.workers == workers else {}
    if not same:
        start.history.forget_after(start.epoch)
        if start.epoch < min(epochs, _epochs_done(start)):
            logger.warning(
                "The number of workers has changed from %d to %d, so training goes back to the start of epoch %d, "
                "with the checkpoint's weights. With the same number it would go on %s.",
                start.workers,
                workers,
                start.epoch + 1,
                position(start),
            )
    progress = {}
    for name in map(str, range(workers)):
        done = same.get(name) or WorkerProgress()
        # A worker with no rows counts as finished, and this time it may get some.
        progress[name] = replace(done, epoch=max(done.epoch, start.epoch), rows=done.rows or None, rows_skipped=0)
    return replace(start, workers=workers, progress=progress)


def position(start: Snapshot) -> str:
    """The workers' mean progress, in words that can follow "going on"."""
    epoch, permille = divmod(math.floor(1000 * _epochs_done(start) + 1e-6), 1000)
    if permille:
        return f"from {permille / 10:g}% of epoch {epoch + 1}"
    return f"after epoch {epoch}" if epoch else "from the start of epoch 1"


def _epochs_done(start: Snapshot) -> float:
    empty = sum(one.rows == 0 for one in start.progress.values())
    done = [one.epochs_done for one in start.progress.values() if one.rows != 0 and one.epochs_done]
    return max(start.epoch, sum(done) / max(start.workers - empty, len(done), 1))
