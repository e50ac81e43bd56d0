"""What a worker leaves for its next task, when it ends one to fetch other shards.

Its state goes to a file on the executor, where any Python process finds it. The compiled model can only stay in this
process, which Spark gives the next task unless it has others idle, or is told to reuse none.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import time
from pathlib import Path
from typing import TYPE_CHECKING

from sparktrain.worker.shard_rounds import WorkerState

if TYPE_CHECKING:
    from sparktrain.worker.trainer import Trainer

RESERVED_SECONDS = 10.0  # For this long after a worker has left its slot, others leave that to it.

_trainers: dict[str, Trainer] = {}  # At most one, by its run.


class Handover:
    def __init__(self, folder: str, run: str, worker: int) -> None:
        self._run, self._path = run, Path(folder, f"sparktrain-{run}-{worker}.state")

    def leave(self, trainer: Trainer, state: WorkerState | None) -> None:
        _trainers[self._run] = trainer
        # With no room on the disk, the next task starts with a new optimizer, as one on another executor does.
        with contextlib.suppress(OSError):
            (staged := self._path.with_suffix(".part")).write_bytes(pickle.dumps(state))
            os.replace(staged, self._path)

    def slot_is_reserved(self) -> bool:
        """Whether this task has come between two tasks of another worker."""
        if self._path.exists():
            return False
        for other in self._path.parent.glob(f"sparktrain-{self._run}-*.state"):
            with contextlib.suppress(OSError):
                if time.time() - other.stat().st_mtime < RESERVED_SECONDS:
                    return True
        return False

    def take(self) -> tuple[Trainer | None, WorkerState | None]:
        trainer = _trainers.get(self._run)
        _trainers.clear()
        try:
            state = pickle.loads(self._path.read_bytes())
        except FileNotFoundError:
            return None, None
        self._path.unlink()
        return trainer if state or (trainer and not trainer.started) else None, state
