"""What a run that is over leaves in the model, and whether that counts as trained."""

import logging
import math
from dataclasses import replace
from typing import Any

from sparktrain.data.fingerprint import checksum
from sparktrain.driver import resuming
from sparktrain.driver.checkpointing import snapshots
from sparktrain.driver.following.epochs import Epochs
from sparktrain.errors import ClusterError, DataError, DivergenceError
from sparktrain.framework.handle import ModelHandle
from sparktrain.framework.training import SURPLUS
from sparktrain.protocol.status import Status
from sparktrain.protocol.tensors import Tensors
from sparktrain.settings import Schedule
from sparktrain.state.snapshot import WORSE_MERGED, Origin, Snapshot

logger = logging.getLogger(__name__)


def nothing_to_train(skipped: int) -> DataError:
    cause = f"all {skipped} rows were invalid, and skipped" if skipped else "the data has no rows"
    return DataError(f"Nothing was trained: {cause}.")


def carry_on(model: ModelHandle, origin: Origin, state: Tensors, steps: int, workers: int, *, per_worker: bool) -> None:
    """Give the model's optimizers the workers' `state`, and put them `steps` after the run's start.

    `per_worker` is whether the model's schedule counts the steps of one worker.
    """
    taken = [steps + workers * float(state.get(f"{at}/{SURPLUS}", 0)) for at in range(len(origin.first_steps))]
    pairs = zip(origin.first_steps, taken, strict=True)
    model.write_optimizers(state, [first + some / (workers if per_worker else 1) for first, some in pairs])


class Result:
    def __init__(
        self,
        model: ModelHandle,
        schedule: Schedule,
        start: Snapshot,
        latest: Snapshot,
        status: Status | None,
        epochs: Epochs,
        *,
        per_worker: bool,
    ) -> None:
        """`latest` has the newest good weights that the driver could get, and `status` is the server's last.

        `per_worker` is whether the model's schedule counts the steps of one worker.
        """
        self._per_worker = per_worker
        self._model, self._schedule, self._start, self._latest = model, schedule, start, latest
        self._status, self._epochs, self._hooks = status, epochs, epochs.hooks
        self._had_work = resuming.has_epochs_left(start, schedule.epochs)
        self._collected = self._ended = False
        self.moved = snapshots.has_moved(start, latest)
        self.rejected = bool(status and status.failure_code == WORSE_MERGED)

    def conclude(self) -> None:
        """After training has ended with no error. Raises if the model is not trained all the same."""
        self._collect()
        if not self._had_work:
            return
        assert self._status
        if self._status.failure_code:  # It came with the last worker's last word.
            raise self._status.error()
        workers = self._status.workers
        skipped = sum(one.rows_skipped for one in workers)
        if not any(one.rows for one in workers):
            raise nothing_to_train(skipped)
        unfinished = [name for name, one in self._status.planned().items() if not (one and one.state == "finished")]
        if unfinished and not self._epochs.stopped:
            raise ClusterError(f"The job ended before worker {', '.join(unfinished[:5])} had pushed every epoch.")
        if self._rolled_back_to_start():
            raise DivergenceError(
                "Nothing was trained: the merged weights gave a loss that is not finite, and were rolled back to "
                "the starting ones.\nLook for a loss that takes the log of zero or divides by it, or lower the rate."
            )
        if skipped:
            logger.warning("Skipped %d invalid %s.", skipped, "row" if skipped == 1 else "rows")

    def end_training(self) -> None:
        self._model.end_on_averages()
        if self._hooks:
            self._hooks.runner.end()
        self._ended = True

    def for_checkpoint(self, snapshot: Snapshot) -> Snapshot:
        """Callbacks may have stopped the run, or put other weights back. The same call again must return those."""
        if self.rejected:
            return replace(snapshot, counters=snapshot.counters | {WORSE_MERGED: 1})
        if self._ended and self._start.origin:  # Moving averages, for one, make the model's differ from the server's.
            returned = (self._model.read([one])[one.key] for one in self._start.layout.trainable)
            snapshot = replace(snapshot, origin=replace(self._start.origin, returned=checksum(returned)))
        if not self._hooks:
            return snapshot if self._had_work else self._start
        if not (self._ended or self._epochs.stopped):
            return snapshot
        self.settle_model()
        self._model.restart_averages()  # The weights are final, and the next call must not go back to the averages.
        snapshot = snapshots.with_weights_of(self._model, snapshot)
        if self._epochs.stopped:  # The server may have gone further, or have died before any copy.
            began = snapshot.origin or self._start.origin
            assert began
            snapshot = replace(snapshot, epoch=self._hooks.done, progress={}, shards=None)
            snapshot = replace(snapshot, version=max(snapshot.version, 1), origin=replace(began, steps=self._steps))
        return replace(snapshot, finished=self._schedule.epochs)

    def settle_model(self) -> bool:
        """Give the model the weights that the fit leaves in it. Returns whether they are fully trained."""
        self._collect()
        if self._ended:
            return True
        whole = self._has_every_epoch() and not self._rolled_back_to_start()
        if whole:
            self._model.end_on_averages()
        if whole and self._hooks:
            self._hooks.runner.restore_best()
        return whole

    def history(self) -> Any:
        epochs, filled = self._epochs.history, {}
        names = list(dict.fromkeys(name for metrics in epochs.values() for name in metrics))
        for epoch, metrics in epochs.items():
            # Keras leaves no gap for an epoch without validation.
            skipped = self._hooks and self._hooks.skips_validation(self._schedule.initial_epoch + epoch)
            filled[epoch] = {name: math.nan for name in names if not (skipped and name.startswith("val_"))} | metrics
        return self._model.history(self._schedule, filled)

    def _collect(self) -> None:
        """Put the run's weights in the model, once: callbacks may change them afterwards."""
        if self._collected:
            return
        self._collected = True
        if (self._had_work or self._hooks) and not self._epochs.stopped:  # Otherwise it holds them.
            snapshots.write(self._model, self._latest, merged=self.moved or bool(self._start.changes))
        if self._reached.changes:
            self._carry_on()

    def _carry_on(self) -> None:
        """As after a fit in Keras, the optimizers have their state, and stand at the run's step."""
        assert self._start.origin
        model, reached, workers = self._model, self._reached, max(self._reached.workers, 1)
        snapshots.write_unmerged(model, reached)
        carry_on(model, self._start.origin, reached.local_state, self._steps, workers, per_worker=self._per_worker)
        if self._epochs.stopped:  # The model has kept its own vectors.
            own = model.read_tables()
            model.write_tables({key: own[key].with_slots_of(one) for key, one in reached.tables.items()})
        if reached.local_state and (workers > 1 or (self._had_work and not self._has_every_epoch())):
            model.settle_optimizers()

    @property
    def _reached(self) -> Snapshot:
        return self._latest if self._had_work else self._start

    @property
    def _steps(self) -> int:
        """The run's steps up to its last epoch or a callback's stop, as one Keras process would have counted them."""
        reached = self._reached
        rows = reached.shards.rows if reached.shards else sum(one.rows or 0 for one in reached.progress.values())
        if not rows:
            return reached.origin.steps if reached.origin else 0
        epochs = self._hooks.done if self._hooks and self._epochs.stopped else resuming.epochs_done(reached)
        return round(math.ceil(rows / self._schedule.batch_size) * epochs)

    def _has_every_epoch(self) -> bool:
        """Or a callback has said that no more are wanted."""
        if self._epochs.stopped:
            return True
        status = self._status
        if not (status and status.epochs) or status.failure_code:
            return False
        return status.epoch >= status.epochs and self._latest.changes == status.changes

    def _rolled_back_to_start(self) -> bool:
        return bool(self._status and self._status.rollbacks) and not self.moved
