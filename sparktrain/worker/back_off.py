"""The share of its learning rate that a worker keeps after rounds that have failed."""

from __future__ import annotations

# The rate doubles again after this many periods with no failure. A period is an epoch, or in a run of a few long ones,
# a share of the run.
RECOVERY_PERIODS, PERIOD_SHARE, PERIOD_STEPS = 5, 1 / 16, 256


class BackOff:
    def __init__(self, epoch_steps: int, epochs: int, factor: float = 1.0) -> None:
        self.factor = factor
        period = min(epoch_steps, max(PERIOD_STEPS, PERIOD_SHARE * epoch_steps * epochs))
        self._recovery_steps, self._clean_steps = RECOVERY_PERIODS * period, 0

    def failed(self) -> None:
        self.factor, self._clean_steps = self.factor / 2, 0

    def pushed(self, steps: int) -> None:
        self._clean_steps += steps
        if self._clean_steps >= self._recovery_steps:
            self.factor, self._clean_steps = min(1.0, 2 * self.factor), 0
