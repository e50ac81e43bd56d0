"""Where the run stands on the model's learning-rate schedule."""

import math
from collections.abc import Callable

from sparktrain.state.ledger import Ledger
from sparktrain.state.workload import Workload

IDLE_SHARE = 0.25  # More of a fit than this after a schedule has reached zero is worth a warning.


class ScheduleClock:
    """It counts the steps of all workers, so slow workers and late ones are at the same step as the others."""

    def __init__(self, workload: Workload | None, ledger: Ledger, warn: Callable[[str], None]) -> None:
        self._workload, self._ledger, self._warn = workload, ledger, warn
        self._settled = False
        self.counts: str | None = None  # "run" or "worker", once a worker has begun to train on a schedule.

    def settle(self) -> None:
        """Call when a worker begins a round. Until all nodes have come, the length of the run is not known."""
        ledger, workload, account = self._ledger, self._workload, self._ledger.account
        if self._settled or not (workload and workload.schedule_steps and account):
            return
        self._settled, end = not account.missing, workload.schedule_end or 0
        steps = workload.steps(math.ceil(account.rows / ledger.workers)) * (ledger.epochs or 0)
        self.counts = "worker" if workload.schedule_steps == "worker" else "run"

        counted = steps * (ledger.workers if self.counts == "run" else 1)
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
        workers, workload, account = self._ledger.workers, self._workload, self._ledger.account
        if not (workload and account and workers > 1):
            return None
        tick = 1 / workers if workload.schedule_steps == "worker" else 1.0
        # As if the workers had even shares, and had all come equally far.
        known = max(1, len(account.nodes) or workers)
        rows, (epoch, part) = math.ceil(account.rows / known), divmod(account.epochs_done(self._ledger.epochs), 1)
        return workers * (epoch * workload.steps(rows) + workload.steps(round(part * rows))) * tick, tick
