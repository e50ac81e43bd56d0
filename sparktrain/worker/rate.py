"""What a worker multiplies the model's learning rate by, step by step."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

POWER = 0.7
TRIAL_STEPS, FEWEST_TRIAL_STEPS = 32, 8
# A rate that takes the weights further than their own norm within a trial is not short of steps. More would lower the
# trial's loss too, but by saturating units that the model needs later.
MOST_TRIAL_DRIFT = 1.2
WARM_UP_STEPS, WARM_UP_SHARE = 50, 1 / 8  # Whichever is less.
FADE_SHARE = 0.2  # The boost fades out over this last part of the run, so that it ends at the model's own rate.
FADE_STAIRS = 16
# The loss is watched period by period. A period is an epoch, or in a run of a few long ones, a share of the run.
PERIOD_SHARE, PERIOD_STEPS = 1 / 16, 256
SETBACK = 1.25  # A period whose loss is this many times the one before halves the boost.
RECOVERY_PERIODS = 5  # After a failure, the rate doubles back once in this many clean periods.


class Trial(NamedTuple):
    loss: float  # In its second half.
    drift: float  # How far it moved the weights, as a share of their norm.


class Rate:
    """With N workers, each takes 1/N of the steps that one process would. Longer steps make up for most of
    that, and the server's mean removes the noise that they add.

    A model whose rate is already at its limit is ruined by any more, often with a finite loss. So the rate rises
    only while `probe` shows that it helps, and that twice as much would still beat the model's own.
    """

    def __init__(self, epoch_steps: int, epochs: int, *, scale: bool, back_off: float = 1.0) -> None:
        self._total = total = epoch_steps * epochs
        self.trial_steps = min(TRIAL_STEPS, total // 4 * 2)
        self._safe = 1.0
        self._may_probe = scale and self.trial_steps >= FEWEST_TRIAL_STEPS
        self._boost = 1.0  # The share of the safe rise that is used.
        self._back_off = back_off
        self._warm_from: int | None = None
        self._period = min(epoch_steps, max(PERIOD_STEPS, PERIOD_SHARE * total))
        self._period_steps, self._period_sum, self._clean_periods = 0, 0.0, 0
        self._loss = math.inf

    def probe(self, workers: int, trial: Callable[[float], Trial]) -> None:
        """Find how much the rate may rise for this many workers, unless that is known.

        `trial(factor)` trains `trial_steps` steps, always the same ones from the same state, and undoes them.
        """
        at = functools.cache(trial)
        while self._may_probe and self._safe < most_boost(workers):
            higher = at(2 * self._safe)
            self._may_probe = (
                higher.drift < MOST_TRIAL_DRIFT
                and higher.loss < at(self._safe).loss
                and at(4 * self._safe).loss < at(1.0).loss
            )
            if self._may_probe:
                self._safe *= 2

    def at(self, step: int, workers: int) -> tuple[float, int]:
        """The factor for `step`, and for how many steps it holds."""
        extra = self._boost * (min(self._safe, most_boost(workers)) - 1)
        if not extra:
            return self._back_off, self._total
        if self._warm_from is None:
            self._warm_from = step
        age, warm_steps = max(0, step - self._warm_from), min(WARM_UP_STEPS, WARM_UP_SHARE * self._total)
        fade_steps = FADE_SHARE * self._total
        if age < warm_steps:
            steps = max(4, min(age, 16))
        else:
            steps = max(math.ceil(self._total - fade_steps - step), math.ceil(fade_steps / FADE_STAIRS), 4)
        warm = min(1.0, (age + steps / 2) / warm_steps)
        fade = min(1.0, (self._total - step) / fade_steps)
        return self._back_off * (1 + extra * warm * fade), steps

    def boost_in(self, factor: float) -> float:
        """How much of a factor from `at` is there for the number of workers."""
        return factor / self._back_off

    def stop_scaling(self) -> None:
        self._safe, self._may_probe = 1.0, False

    def failed(self) -> None:
        self._back_off /= 2
        self._boost /= 2
        self._warm_from, self._clean_periods, self._may_probe = None, 0, False

    def round_done(self, loss: float, steps: int) -> None:
        self._period_steps += steps
        self._period_sum += loss * steps
        if self._period_steps < self._period:
            return
        loss, self._period_steps, self._period_sum = self._period_sum / self._period_steps, 0, 0.0
        if loss > SETBACK * self._loss > 0:
            self._boost /= 2
        self._loss = loss
        self._clean_periods += 1
        if self._clean_periods % RECOVERY_PERIODS == 0:
            self._back_off = min(1.0, 2 * self._back_off)


def most_boost(workers: int) -> float:
    return max(workers, 1) ** POWER
