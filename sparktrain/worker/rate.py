"""What a worker multiplies the model's learning rate by, step by step."""

from __future__ import annotations

import math
from collections.abc import Callable

POWER = 0.7
PROBE_STEPS = 32
WARM_UP_STEPS = 50
FADE_SHARE = 0.5  # The boost fades out over this last part of the run, so that it ends at the model's own rate.
FADE_STAIRS = 32
SETBACK = 1.25  # An epoch whose loss is this many times the one before halves the boost.
RECOVERY_EPOCHS = 5  # After a failure, the rate doubles back once in this many clean epochs.


class Rate:
    """With N workers, each takes 1/N of the steps that one process would. Longer steps make up for most of
    that, and the server's mean removes the noise that they add.

    A model whose rate is already at its limit is ruined by any more, often with a finite loss. So the rate
    rises only as far as `probe` has shown that twice as much would still do better.
    """

    def __init__(self, total_steps: int, *, scale: bool, back_off: float = 1.0) -> None:
        self._total = total_steps
        self._safe = 1.0
        self._may_probe = scale and total_steps >= 2 * PROBE_STEPS
        self._boost = 1.0  # The share of the safe rise that is used.
        self._back_off = back_off
        self._warm_from: int | None = None
        self._clean_epochs = 0
        self._loss = math.inf

    def probe(self, workers: int, loss_at: Callable[[float], float]) -> None:
        """Find how much the rate may rise for this many workers, unless that is known.

        `loss_at(factor)` trains PROBE_STEPS steps, always the same ones from the same state, and undoes them.
        """
        if not self._may_probe or self._safe >= most_boost(workers):
            return
        loss = loss_at(2 * self._safe)
        self._may_probe = loss < loss_at(self._safe)
        while self._may_probe and self._safe < most_boost(workers):
            loss, before = loss_at(4 * self._safe), loss
            self._may_probe = loss < before
            if self._may_probe:
                self._safe *= 2

    def at(self, step: int, workers: int) -> tuple[float, int]:
        """The factor for `step`, and for how many steps it holds."""
        extra = self._boost * (min(self._safe, most_boost(workers)) - 1)
        if not extra:
            return self._back_off, self._total
        if self._warm_from is None:
            self._warm_from = step
        age, fade_steps = step - self._warm_from, FADE_SHARE * self._total
        if age < WARM_UP_STEPS:
            steps = max(4, min(age, 16))
        else:
            steps = max(math.ceil(self._total - fade_steps - step), math.ceil(fade_steps / FADE_STAIRS), 32)
        warm = min(1.0, (age + steps / 2) / WARM_UP_STEPS)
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
        self._warm_from, self._clean_epochs, self._may_probe = None, 0, False

    def epoch_done(self, loss: float) -> None:
        if loss > SETBACK * self._loss > 0:
            self._boost /= 2
        self._loss = loss
        self._clean_epochs += 1
        if self._clean_epochs % RECOVERY_EPOCHS == 0:
            self._back_off = min(1.0, 2 * self._back_off)


def most_boost(workers: int) -> float:
    return max(workers, 1) ** POWER
