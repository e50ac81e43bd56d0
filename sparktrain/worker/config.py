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
