"""Where a run starts: from the model as it is, or from a checkpoint of the same model, rows and epochs."""

import itertools
import logging
import math
import sys
import traceback
import warnings
from dataclasses import replace

from sparktrain.advice import marked
from sparktrain.data.fingerprint import Fingerprint, checksum
from sparktrain.driver.checkpointing.snapshots import spooled
from sparktrain.embeddings.driver import plan_for
from sparktrain.errors import CheckpointError, DivergenceError
from sparktrain.framework.callbacks import CallbackState
from sparktrain.framework.handle import ModelHandle
from sparktrain.settings import Schedule, Training
from sparktrain.state.plan import Plan
from sparktrain.state.snapshot import WORSE_MERGED, Origin, Snapshot, WorkerProgress
from sparktrain.storage import Location

logger = logging.getLogger(__name__)


def with_origin(model: ModelHandle, start: Snapshot, training: Training, schedule: Schedule) -> Snapshot:
    """Add what a resumed run must know of the model: how it trains, and its optimizers' steps and state."""
    origin = Origin(model.recipe(), model.optimizer_steps(), schedule.epochs)
    if training.gradients:  # The server's optimizer takes the place of the model's, and starts afresh.
        return replace(start, origin=origin, tables={key: one.without_slots() for key, one in start.tables.items()})
    return spooled(replace(start, origin=origin, local_state=model.read_optimizers()))


def plan_of(model: ModelHandle, training: Training, schedule: Schedule | None, start: Snapshot) -> Plan:
    """The run as its server is told of it. Its id and its number of workers are settled later."""
    plan = Plan("", 0, training.optimizer, tables=plan_for(model, training, start))
    if schedule is None:
        return plan
    return replace(
        plan,
        epochs=schedule.epochs,
        synchronous=training.synchronous,
        max_staleness=training.max_staleness,
        workload=model.workload(training, schedule.batch_size),
    )


def resumed(found: Snapshot, own: Snapshot, how_to_start_afresh: tuple[str, ...]) -> Snapshot:
    """`own` is the model as it is now. Raises CheckpointError if the checkpoint would answer for another model.

    Training may go on in another way if the model holds the checkpoint's weights, and so is the same one. A run that
    broke off may go on at another rate.
    """
    assert own.origin
    now, then = own.origin, found.origin or own.origin
    changed = [name for name, words in now.recipe.items() if then.recipe.get(name, words) != words]
    only_rates = all("learning_rate" in name for name in changed)
    done = found.initial_epoch + max(found.epoch, found.finished or 0)
    is_same = bool(changed) and checksum(own.weights[one.key] for one in own.layout.trainable) in (
        then.returned,
        checksum(found.weights[one.key] for one in own.layout.trainable),
    )
    steered = is_same and found.callbacks and CallbackState.from_tensors(found.callbacks).learning_rate is not None
    if only_rates and steered:  # A callback has left its own learning rate in the model.
        now = replace(now, recipe=then.recipe)
    elif changed and not (done < now.epochs and (is_same or (only_rates and done < then.epochs))):
        name = changed[0]
        raise CheckpointError(
            f"The checkpoint is of a model that trains in another way: {name} is {then.recipe[name]} there and "
            f"{now.recipe[name]} here.",
            *marked("\nGive this model its own `checkpoint_dir`, or "),
            *how_to_start_afresh,
            ".",
        )
    same_optimizers = not any(name.startswith("optimizer") and "learning_rate" not in name for name in changed)
    state = (same_optimizers and found.local_state) or own.local_state
    return replace(found, origin=replace(then, recipe=now.recipe, epochs=now.epochs), local_state=state)


def continued(checkpoint: Snapshot, training: Training) -> Snapshot:
    if checkpoint.optimizer != type(training.optimizer).__name__:
        logger.warning("The checkpoint's optimizer was %s, so this one's state starts afresh.", checkpoint.optimizer)
    progress = {name: replace(one, rows_trained=0) for name, one in checkpoint.progress.items()}
    return replace(checkpoint, counters={}, progress=progress)


def counted_from(start: Snapshot, schedule: Schedule) -> Schedule:
    """With the `epochs` that the run has in all, from its own start. A checkpoint's run keeps its numbering."""
    first, last = start.initial_epoch, start.initial_epoch + start.epoch
    if schedule.epochs <= first or (schedule.initial_epoch and not first <= schedule.initial_epoch <= last):
        raise CheckpointError(
            f"The checkpoint's run began with epoch {first + 1} and has finished epoch {last}, and this "
            f"fit is from {schedule.initial_epoch + 1} to {schedule.epochs}.",
            *marked("\nLeave `initial_epoch` out to go on with that run, or give this one its own `checkpoint_dir`."),
        )
    return replace(schedule, epochs=schedule.epochs - first, initial_epoch=first)


def has_epochs_left(start: Snapshot, epochs: int | None) -> bool:
    """A run that a callback has stopped has none, unless this fit asks for more epochs than that one did."""
    return epochs is None or epochs > max(start.epoch, start.finished or 0)


def has_hooks_left(start: Snapshot, epochs: int) -> bool:
    """If the last fit broke off after its last push, its callbacks have yet to see the end."""
    return bool(start.callbacks) and not start.finished and start.epoch <= epochs


def warn_of_no_epochs(start: Snapshot, epochs: int, how_to_start_afresh: tuple[str, ...]) -> None:
    done, epochs = start.initial_epoch + start.epoch, start.initial_epoch + epochs
    if done < epochs:
        cause = f"A callback stopped the checkpoint's run after epoch {done}"
        remedy = f"Raise epochs above {start.initial_epoch + (start.finished or 0)}"
    else:
        cause, remedy = f"The checkpoint already holds {done} epochs", "Raise epochs"
    warnings.warn(
        f"{cause}, so none of the {epochs} is left to train. "
        f"{remedy} to go on, or {''.join(how_to_start_afresh)} to start again.",
        stacklevel=_users_level(),
    )


def _users_level() -> int:
    """For a warning of the caller's: the `stacklevel` of the line that called into this package."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1)))
    ours = itertools.takewhile(lambda name: name.partition(".")[0] in ("sparktrain", "contextlib"), modules)
    return 1 + len(list(ours))


def require_same_rows(stored: str, now: Fingerprint, folder: Location) -> None:
    if now != (before := Fingerprint.parse(stored)):
        how = f"{before.rows:,}, and these are {now.rows:,}"
        if now.rows == before.rows:
            how = "as many, with other values"
        raise CheckpointError(
            f"The checkpoints in {folder} are of a run on other rows: those were {how}.",
            *marked(
                "\nPass `resume=False` to train from the model's own weights, "
                "or give this run its own `checkpoint_dir`."
            ),
        )


def require_not_rejected(checkpoint: Snapshot, schedule: Schedule, how_to_start_afresh: tuple[str, ...]) -> None:
    """Or a job that is simply tried again would publish the model that its first try has refused to."""
    if WORSE_MERGED in checkpoint.counters and checkpoint.initial_epoch + checkpoint.epoch >= schedule.epochs:
        raise DivergenceError(
            "The checkpoint's run ended with a merged model that was clearly worse than its workers' own.",
            *marked("\nRaise `epochs` to go on from it, or "),
            *how_to_start_afresh,
            " to start again.",
        )


def assigned_to(start: Snapshot, workers: int) -> Snapshot:
    """What is trained names no worker, so it carries over to any."""
    return replace(start, workers=workers, progress={str(n): WorkerProgress(epoch=start.epoch) for n in range(workers)})


def position(start: Snapshot) -> str:
    """The progress of the first open epoch, in words that can follow "going on"."""
    if start.shards:
        first = {epoch: spans for epoch, spans in start.shards.untrained.items() if epoch == start.epoch + 1}
        start = replace(start, shards=replace(start.shards, untrained=first))
    epoch, permille = divmod(math.floor(1000 * epochs_done(start) + 1e-6), 1000)
    epoch += start.initial_epoch
    if permille:
        return f"from {permille / 10:g}% of epoch {epoch + 1}"
    return f"after epoch {epoch}" if epoch else "from the start of epoch 1"


def epochs_done(start: Snapshot) -> float:
    """It is beyond the last closed epoch if any later row is trained."""
    return start.epoch + (start.shards.open_epochs_done if start.shards else 0.0)
