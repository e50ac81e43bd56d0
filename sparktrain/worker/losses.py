"""The loss that a worker has reported, and whether the merged model lives up to that."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable

RECENT_STEPS = 64
CHECKED_BATCHES = 16
# The merged model is clearly worse if its loss is above the reported one by all three of: a share of that loss, a
# share of how far it has fallen in the run, and a number of standard errors.
WORSE_SHARE, FALL_SHARE, STANDARD_ERRORS = 0.15, 0.05, 3.0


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
