"""Where the run stands on the model's learning-rate schedule."""

from __future__ import annotations

from collections.abc import Callable

from sparktrain.state.ledger import Ledger
from sparktrain.state.workload import Workload

IDLE_SHARE = 0.25  # More of a fit than this after a schedule has reached zero is worth a warning.


class ScheduleClock:
    """It counts the steps of all workers, so slow workers and later waves are at the same step as the others."""

    def __init__(self, workload: Workload | None, ledger: Ledger, warn: Callable[[str], None]) -> None:
        self._workload, self._ledger, self._warn = workload, ledger, warn
        self._settled = False
        self.counts: str | None = None  # "run" or "worker", once a worker has begun to train on a schedule.

    def settle(self) -> None:
        """Call when a worker begins a round. Until all have joined, those that have stand for the rest."""
        ledger, workload = self._ledger, self._workload
        if self._settled or not (workload and workload.schedule_steps and (rows := self._known_rows())):
            return
        self._settled = sum(one.rows is not None for one in ledger.shares()) >= ledger.workers
        steps, end = workload.steps(round(sum(rows) / len(rows))) * (ledger.epochs or 0), workload.schedule_end or 0
        self.counts = "worker" if workload.schedule_steps == "worker" else "run"

        counted = steps * (len(rows) if self.counts == "run" else 1)
        idle = min(1.0, (workload.schedule_start + counted - end) / max(counted, 1))
        if self._settled and workload.schedule_dies and idle > IDLE_SHARE:
            remedy = ', or if it is sized for one worker, pass schedule_steps="worker"' if self.counts == "run" else ""
            self._warn(
                f"the learning-rate schedule reaches zero near step {end}, and this fit counts from step "
                f"{workload.schedule_start} to {workload.schedule_start + counted}, so {idle:.0%} of it learns "
                f"nothing. Lengthen the schedule{remedy}"
            )

    def read(self) -> tuple[float, float] | None:
        """The schedule's step after all that is pushed, and how far one step of one worker takes it.

        With no schedule, user code may still read that step. None if a lone worker can go by its own count.
        """
        ledger, workload = self._ledger, self._workload
        if not (workload and ledger.workers > 1):
            return None
        tick = 1 / ledger.workers if workload.schedule_steps == "worker" else 1.0
        rows = self._known_rows()
        usual = workload.steps(round(sum(rows) / max(len(rows), 1)))
        done = 0
        for share in ledger.shares():
            # After a resume with other workers, those yet to join have their epochs but no count of rows.
            done += share.epoch * usual if share.rows is None else workload.steps_done(share)
        return done * tick, tick

    def _known_rows(self) -> list[int]:
        return [share.rows for share in self._ledger.shares() if share.rows]
