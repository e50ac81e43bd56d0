"""What happened in a fit."""

from __future__ import annotations

import os
from dataclasses import InitVar, dataclass, fields
from typing import Any

from sparktrain.monitoring import dashboard, notebook
from sparktrain.protocol.replies import from_json
from sparktrain.protocol.status import Status, WorkerStatus
from sparktrain.storage import vanishing


@dataclass(frozen=True, kw_only=True)
class WorkerReport:
    """What one worker did in a fit. The times are those of its last attempt."""

    worker: int
    rows: int  # In one epoch. Where workers claim their rows, the mean of what it trained.
    rows_skipped: int
    epochs: int
    host: str | None
    device: str | None = None  # "cpu", or "gpu:0 (its model)"; None if it had nothing to train.
    xla: bool = False
    startup_seconds: float = 0.0  # Receiving rows, importing TensorFlow and building the model.
    train_seconds: float = 0.0
    exchange_seconds: float = 0.0  # Pushing, pulling, and waiting for other workers.
    rows_trained: int = 0  # In all epochs of this fit.
    compressed: bool = False  # Its pushes and pulls were sent in 8 or 4 bits.


@dataclass(frozen=True, kw_only=True)
class Report:
    pushes_applied: int
    pushes_duplicate: int
    pushes_rejected: int
    pushes_clipped: int
    rows_skipped: int
    rollbacks: int
    restores: int  # Times that the server died and came back from a checkpoint.
    seconds: float
    workers: tuple[WorkerReport, ...]
    shortest_round: int | None = None  # In steps, of the rounds that were pushed.
    longest_round: int | None = None
    schedule_steps: str | None = None  # What the learning-rate schedule counted: "run" or "worker".
    _page_data: InitVar[dict[str, Any] | None] = None  # Not a field, so that repr, == and asdict stay small.

    def __post_init__(self, _page_data: dict[str, Any] | None) -> None:
        vars(self)["_page_data"] = _page_data

    def to_html(self, uri: str | os.PathLike[str]) -> None:
        """Write the dashboard, as the run left it, to one file that needs no server and holds no token.

        `uri` is a path, or any URI that `save` takes. A file that is there is replaced atomically.
        """
        vanishing.lasting("to_html", uri).write(
            [dashboard.render(dashboard.to_json(vars(self)["_page_data"])).encode()]
        )

    def _repr_html_(self) -> str:
        return notebook.report_html(vars(self)["_page_data"])


def report_from(page_data: dict[str, Any], *, restores: int, seconds: float) -> Report:
    status = from_json(Status, page_data["status"])
    workers = [_worker(one) for one in status.workers if one.worker.isdecimal()]
    return Report(
        **{f"pushes_{name}": count for name, count in vars(status.pushes).items()},
        rows_skipped=sum(worker.rows_skipped for worker in workers),
        rollbacks=status.rollbacks,
        restores=restores,
        seconds=seconds,
        workers=tuple(sorted(workers, key=lambda worker: worker.worker)),
        shortest_round=status.shortest_round,
        longest_round=status.longest_round,
        schedule_steps=status.schedule_steps,
        _page_data=page_data,
    )


def _worker(status: WorkerStatus) -> WorkerReport:
    values: dict[str, Any] = dict(vars(status), worker=int(status.worker), rows=status.rows or 0)
    values["epochs"] = min(status.epoch, int(status.epochs_done))
    return WorkerReport(**{field.name: values[field.name] for field in fields(WorkerReport)})
