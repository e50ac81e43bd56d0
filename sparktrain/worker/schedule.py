"""A worker's estimate of the step that the run has reached on the model's learning-rate schedule."""

from __future__ import annotations

from sparktrain.protocol.messages import Guidance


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
