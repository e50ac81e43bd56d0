"""What a worker leaves in its process when it ends a task, and is to get another: the model, compiled.

Spark gives the next task this process, unless it has others idle or is told to reuse none. A task that finds no model
builds one, and takes the optimizers' state from the server.
"""

import time

from sparktrain.framework.training import Trainer

RESERVED_SECONDS = 10.0  # For this long after a worker has left its slot, one that is new leaves that to it.

_left: dict[str, tuple[Trainer, float]] = {}  # At most one, by its run.


def leave(run: str, trainer: Trainer) -> None:
    _left[run] = trainer, time.monotonic()


def slot_is_reserved(run: str) -> bool:
    """Whether this task has come between two tasks of another worker."""
    return run in _left and time.monotonic() - _left[run][1] < RESERVED_SECONDS


def take(run: str) -> Trainer | None:
    trainer = _left[run][0] if run in _left else None
    _left.clear()
    return trainer
