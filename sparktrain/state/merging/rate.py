"""What workers multiply the model's learning rate by.

Each of N workers takes 1/N of the steps that one process would. Longer steps make up for part of that, and the merge
removes the noise that they add. Nobody can know in advance how much a model bears, so the factor creeps up for as
long as the training loss allows.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

POWER = 0.6
GROWTH = 1.1  # In a round of all workers.
# The factor is halved by a loss that is above an earlier one by both: this many standard errors, and this share of it.
STANDARD_ERRORS, TOLERANCE = 3.0, 0.03
FEWEST_LOSSES = 8  # Of pushes, to take a mean and its error from.
FADE = 0.25  # Over this last part of the run, the factor returns to 1.


class RateFactor:
    def __init__(self) -> None:
        self._factor, self._fade = 1.0, 1.0
        self._losses: list[float] = []
        self._ceiling = math.inf  # For the mean loss.

    @property
    def value(self) -> float:
        return 1 + (self._factor - 1) * self._fade

    def merged(self, losses: Iterable[float], *, share: float, workers: int, left: float) -> None:
        """After each group, which is `share` of a round of all `workers`. `left` is the part of the run to come."""
        self._factor, self._fade = min(self._factor * GROWTH**share, most_factor(workers)), min(1.0, left / FADE)
        self._losses += losses
        if len(self._losses) < FEWEST_LOSSES:
            return
        with np.errstate(all="ignore"):
            mean, error = np.mean(self._losses), np.std(self._losses, ddof=1) / math.sqrt(len(self._losses))
        if mean > self._ceiling:
            self.halve()
        margin = max(STANDARD_ERRORS * error, TOLERANCE * abs(mean))
        self._ceiling, self._losses = min(self._ceiling, float(mean + margin)), []

    def halve(self) -> None:
        self._factor, self._ceiling = max(1.0, self._factor / 2), math.inf


def most_factor(workers: int) -> float:
    return max(workers, 1) ** POWER
