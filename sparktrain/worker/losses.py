"""What a worker reports of its rounds, and whether the merged model lives up to that."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable

RECENT_STEPS = 64
CHECKED_BATCHES = 16
# The merged model is clearly worse if its loss is above the reported one by all three of: a share of that loss, a
# share of how far it has fallen in the run, and a number of standard errors.
WORSE_SHARE, FALL_SHARE, STANDARD_ERRORS = 0.15, 0.05, 3.0


class EpochMetrics:
    """The server's history is a mean of pushes by rows, but a mean of AUCs over a few batches each is not their AUC.

    So metrics run on through an epoch, and each push has the value that brings that mean to the epoch's value so far.
    The loss is left alone: it is a mean already, and starts afresh with each round.
    """

    def __init__(self) -> None:
        self.restart()

    @property
    def under_way(self) -> bool:
        return self._rows > 0

    def restart(self) -> None:
        self._rows = 0
        self._so_far: dict[
            str, tuple[float, int]
        ] = {}  # The last finite value, and the rows that were pushed with one.

    def for_push(self, metrics: dict[str, float], rows: int) -> dict[str, float]:
        self._rows += rows
        pushed = dict(metrics)
        for name, value in metrics.items():
            if math.isfinite(value):
                before, counted = self._so_far.get(name, (value, 0))
                self._so_far[name] = value, counted + rows
                if value != metrics.get("loss"):  # By value, since the loss may be logged under a second name too.
                    pushed[name] += (value - before) * counted / rows
        return pushed


class ReportedLoss:
    def __init__(self) -> None:
        self._first: float | None = None
        self._steps = 0
        self.recent = math.nan

    def add(self, loss: float | None, steps: int) -> None:
        if loss is None:
            return
        self._steps += steps
        if self._first is None:
            self._first = self.recent = loss
        self.recent += (loss - self.recent) * min(1.0, steps / min(self._steps, RECENT_STEPS))

    def shortfall(self, batch_losses: Iterable[float | None]) -> float | None:
        """The merged model's loss, if that is clearly worse. For a healthy model it takes a batch or two to tell."""
        if self._first is None:
            return None
        bound = self.recent + max(WORSE_SHARE * abs(self.recent), FALL_SHARE * (self._first - self.recent))
        losses: list[float] = []
        for loss in batch_losses:
            if loss is None or not math.isfinite(loss):
                return None
            losses.append(loss)
            if statistics.fmean(losses) <= self.recent:
                return None
        mean = statistics.fmean(losses)
        error = statistics.stdev(losses) / math.sqrt(len(losses)) if len(losses) > 1 else 0.0
        return mean if mean > max(bound, self.recent + STANDARD_ERRORS * error) else None
