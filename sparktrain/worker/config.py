"""What the driver tells every worker of a run."""

from __future__ import annotations

from dataclasses import dataclass

from sparktrain.protocol.client import Address
from sparktrain.settings import Deadlines, Schedule, Training


@dataclass(frozen=True)
class WorkerConfig:
    address: Address
    run: str
    seed: int
    backend: str
    training: Training
    schedule: Schedule
    deadlines: Deadlines
    workers: int = 1

    def epoch_rows(self, index: int, own_rows: int) -> int:
        """What a worker with rows of its own trains in an epoch."""
        if not (own_rows and self.schedule.steps_per_epoch):
            return own_rows
        steps, spare = divmod(self.schedule.steps_per_epoch, self.workers)
        return (steps + (index < spare)) * self.schedule.batch_size
