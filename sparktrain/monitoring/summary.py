"""A status in words. The dashboard, the bar, the log, `sparktrain status` and the notebook all show these."""

import math
from typing import Any, NamedTuple

from sparktrain.protocol.status import Phase, Status, WorkerStatus

# The phases of a fit in which no worker trains, though there are epochs left.
PREPARING: dict[Phase, str] = {
    "reading": "Reading rows",
    "waiting_for_executors": "Waiting for executors",
    "waiting_for_workers": "Waiting for workers",
    "compiling": "Compiling the model",
}


class WorkerRow(NamedTuple):
    worker: WorkerStatus
    state: str
    epochs: float | None  # Rounded down to a tenth, and counted on from `initial_epoch`. None if it has never come.


def for_page(status: Status) -> dict[str, Any]:
    return {
        "phase": phase(status),
        "position": position(status),
        "percent": percent(status),
        "refused": status.pushes.rejected + status.row_pushes.rejected,
        "pushes": pushes(status),
        "workers": [(row.worker.worker, row.state, row.epochs) for row in workers(status)],
    }


def phase(status: Status) -> str:
    return PREPARING.get(status.phase) or status.phase.capitalize()


def epoch_under_way(status: Status) -> tuple[int, int]:
    """Its number and that of the last epoch, as Keras prints them."""
    last = status.initial_epoch + (status.epochs or 0)
    return min(status.initial_epoch + status.epoch + 1, last), last


def position(status: Status) -> str:
    current, last = epoch_under_way(status)
    if not status.epochs:
        return f"{_counted(status.epoch, 'epoch')} done"
    if status.closed or status.ending:
        return f"{status.initial_epoch + status.epoch:,} of {_counted(last, 'epoch')} done"
    return f"epoch {current:,} of {last:,}"


def percent(status: Status) -> int:
    return int(_down_to_a_tenth(100 * status.completion))


def pushes(status: Status) -> list[str]:
    """The counts of pushes, of weights and of vectors together, and of what else went wrong."""
    totals = {name: count + getattr(status.row_pushes, name) for name, count in vars(status.pushes).items()}
    lost = sum(one.kind == "round_failed" for one in status.events)
    words = {"rejected": "refused", "clipped": "clipped", "duplicate": "repeated"}
    return [
        f"{totals['applied']:,} applied",
        *(f"{totals[name]:,} {word}" for name, word in words.items() if totals[name]),
        *(_counted(count, what) for count, what in ((lost, "lost round"), (status.rollbacks, "rollback")) if count),
    ]


def workers(status: Status) -> list[WorkerRow]:
    """Silent workers come first, and then slow ones."""

    def row(one: WorkerStatus) -> WorkerRow:
        is_over = status.closed or status.ending
        if not (one.generation or one.seq or one.row_seq or one.state == "silent"):
            return WorkerRow(one, "never joined" if is_over else "not joined", None)
        state = one.state.replace("_", " ")
        if state == "running" and not (one.seq or one.steps):
            state = "starting"
        if is_over and state not in ("finished", "silent"):  # The server was killed before it could say so.
            state = "stopped"
        if one.straggler:
            state = "slow" if state == "running" else f"{state}, slow"
        return WorkerRow(one, state, status.initial_epoch + _down_to_a_tenth(one.epochs_done))

    ordered = sorted(
        status.workers, key=lambda one: (one.state != "silent", not one.straggler, len(one.worker), one.worker)
    )
    return list(map(row, ordered))


def round_lengths(shortest: int | None, longest: int) -> str:
    return _counted(longest, "step") if shortest == longest else f"{shortest:,} to {longest:,} steps"


def _down_to_a_tenth(value: float) -> float:
    """9.97 epochs are not yet 10.0. The allowance is for the rounding of floats."""
    return math.floor(10 * value + 1e-6) / 10


def _counted(count: int, what: str) -> str:
    return f"{count:,} {what}{'s' * (count != 1)}"
