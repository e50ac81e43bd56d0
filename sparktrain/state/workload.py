"""What a server must know about its workers' training to count their steps, and so to steer rounds and schedules."""

import math
from dataclasses import dataclass

from sparktrain.state.snapshot import WorkerProgress

# With fewer steps than this for each, more workers end further behind one process than they are worth.
WORKER_STEPS = 2500


def useful_workers(steps: int) -> int:
    """The most workers that a run of so many steps in all can use."""
    return max(1, math.ceil(steps / WORKER_STEPS))


@dataclass(frozen=True)
class Workload:
    batch_size: int
    frequency: str | int
    schedule_steps: str | None = None  # As the user gave it. None if the model has no learning-rate schedule.
    schedule_start: int = 0  # The step that earlier fits have taken it to.
    schedule_end: int | None = None  # The step at which it ends, if it does.
    schedule_dies: bool = False  # From its end on, its rate is as good as zero.

    def steps(self, rows: int) -> int:
        return math.ceil(rows / self.batch_size)

    def steps_done(self, progress: WorkerProgress) -> int:
        return progress.epoch * self.steps(progress.rows or 0) + self.steps(progress.offset)
