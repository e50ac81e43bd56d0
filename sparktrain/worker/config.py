"""What the driver tells every worker of a run, and what the server tells one that joins."""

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


@dataclass(frozen=True)
class ResumePosition:
    """Where a worker is in the run, as the server has it."""

    generation: int
    seq: int
    epoch: int  # Epochs done.
    offset: int  # Rows done of the next.
    # The same for its pushes of table rows.
    row_seq: int = 1
    row_epoch: int = 0
    row_offset: int = 0
    back_off: float = 1.0
