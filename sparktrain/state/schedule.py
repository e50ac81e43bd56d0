"""Where the run stands on the model's learning-rate schedule."""

from __future__ import annotations

from sparktrain.state.ledger import Ledger
from sparktrain.state.workload import Workload

BEYOND = 1.25  # A schedule that ends after this many times one worker's steps was written for one machine.


class ScheduleClock:
    """It counts the steps of all workers, so slow workers and later waves are at the same place as the others."""

    def __init__(self, workload: Workload | None, ledger: Ledger) -> None:
        self._workload, self._ledger = workload, ledger
        self._counts = workload.schedule_steps if workload else None

    @property
    def counts(self) -> str | None:
        """Either "run" or "worker". None without a schedule, and for "auto" until a worker has begun to train."""
        return None if self._counts == "auto" else self._counts

    def settle(self) -> None:
        """Call when a worker begins to train. Those that have joined by then stand for all."""
        if self._counts == "auto" and self._workload and (rows := self._known_rows()):
            steps = self._workload.steps(round(sum(rows) / len(rows))) * (self._ledger.epochs or 0)
            self._counts = "run" if (self._workload.schedule_end or 0) > BEYOND * steps else "worker"

    def read(self) -> tuple[float, float] | None:
        """The schedule's step after all that is pushed, and how far one step of one worker takes it.

        None if there is no schedule, or if a lone worker can follow it by its own count.
        """
        ledger, workload = self._ledger, self._workload
        if not (workload and self.counts and ledger.workers > 1):
            return None
        tick = 1.0 if self.counts == "run" else 1 / ledger.workers
        rows = self._known_rows()
        usual = workload.steps(round(sum(rows) / max(len(rows), 1)))
        done = 0
        for record in ledger.records.values():
            # After a resume with other workers, those yet to join have their epochs but no count of rows.
            known = record.progress.rows is not None
            done += workload.steps_done(record.progress) if known else record.progress.epoch * usual
        return done * tick, tick

    def _known_rows(self) -> list[int]:
        return [record.progress.rows for record in self._ledger.records.values() if record.progress.rows]
