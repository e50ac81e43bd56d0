"""What sets a worker's learning rate: the run's step on the model's schedule, and a back-off after failed rounds."""

from sparktrain.protocol.messages import Guidance

# The rate doubles again after this many periods with no failure. A period is an epoch, or in a run of a few long ones,
# a share of the run.
RECOVERY_PERIODS, PERIOD_SHARE, PERIOD_STEPS = 5, 1 / 16, 256


class BackOff:
    """The share of its learning rate that a worker keeps after rounds that have failed."""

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


class SchedulePosition:
    """The server knows what is pushed. Between pulls, the others are taken to train as fast as this worker."""

    def __init__(self) -> None:
        self._position, self._since, self._aligned = 0.0, 0, False
        self.stride = 1.0  # Steps of the schedule for each of this worker's.

    def at(self, step: int) -> float:
        """`step` counts this worker's own."""
        return self._position + (step - self._since) * self.stride

    def align(self, guidance: Guidance, step: int) -> None:
        """At the start of a round."""
        pushed, tick, running = guidance.schedule_step, guidance.schedule_tick, max(guidance.running, 1)
        if pushed is None or tick is None:
            return
        # Each of the others may have trained up to a round that it has not pushed yet.
        unpushed = (running - 1) * tick * (step - self._since) if self._aligned else 0.0
        self._position = min(max(self.at(step), pushed), pushed + unpushed)
        self._since, self.stride, self._aligned = step, running * tick, True
