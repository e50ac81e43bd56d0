"""What a run began with, which its checkpoints keep: how the model trains, and the step that its optimizers were at."""

from __future__ import annotations

import math
from dataclasses import replace

from sparktrain.advice import marked
from sparktrain.data.fingerprint import checksum
from sparktrain.driver import resuming
from sparktrain.driver.checkpointing.snapshots import spooled
from sparktrain.embeddings.driver import plan_for
from sparktrain.errors import CheckpointError
from sparktrain.framework.callbacks import CallbackState
from sparktrain.framework.handle import ModelHandle
from sparktrain.framework.training import SURPLUS
from sparktrain.protocol.tensors import Tensors
from sparktrain.settings import Schedule, Training
from sparktrain.state.plan import Plan
from sparktrain.state.snapshot import Origin, Snapshot


def of_model(model: ModelHandle, start: Snapshot, training: Training, schedule: Schedule) -> Snapshot:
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


def steps_in(snapshot: Snapshot, batch_size: int, epochs: float | None = None) -> int:
    """Of the run so far, or of its first `epochs`, as one Keras process would have counted them."""
    rows = snapshot.shards.rows if snapshot.shards else sum(one.rows or 0 for one in snapshot.progress.values())
    if not rows:
        return snapshot.origin.steps if snapshot.origin else 0
    return round(math.ceil(rows / batch_size) * (resuming.epochs_done(snapshot) if epochs is None else epochs))


def carry_on(model: ModelHandle, origin: Origin, state: Tensors, steps: int, workers: int, *, per_worker: bool) -> None:
    """Give the model's optimizers the workers' `state`, and put them `steps` after the run's start.

    `per_worker` is whether the model's schedule counts the steps of one worker.
    """
    taken = [steps + workers * float(state.get(f"{at}/{SURPLUS}", 0)) for at in range(len(origin.first_steps))]
    pairs = zip(origin.first_steps, taken, strict=True)
    model.write_optimizers(state, [first + some / (workers if per_worker else 1) for first, some in pairs])
