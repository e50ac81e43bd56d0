"""What a server is told about its run when it starts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from sparktrain import optimizers
from sparktrain.embeddings.server.tables import TablePlan
from sparktrain.state.workload import Workload


@dataclass(frozen=True, kw_only=True)
class Background:
    """What only the driver knows. After a restore, that includes what the server before this one had recorded."""

    spark_ui: str | None = None
    checkpoint_dir: str | None = None
    initial_epoch: int = 0  # Epochs are shown with this much added.
    seconds: float = 0.0  # Since the run's first server was started.
    restores: int = 0
    events: Sequence[dict[str, Any]] = ()
    # The counts of pushes of weights and of vectors that go with `events`. A checkpoint's would be older.
    counters: Mapping[str, int] = field(default_factory=dict)
    row_pushes: Mapping[str, int] = field(default_factory=dict)
    checkpoints: Sequence[dict[str, Any]] = ()
    curve: Sequence[Sequence[float]] = ()  # The live loss, as (epoch, loss).


@dataclass(frozen=True)
class BarrierPlan:
    """How a run waits for the driver's validation and callbacks."""

    lockstep: bool  # No worker starts an epoch until the driver is done with the one before.
    done: int = 0  # The last epoch that the driver is done with.
    learning_rate: float | None = None  # In place of the model's own.
    assigned: Sequence[str] = ()  # The keys of weights that callbacks have set since the model was sent to workers.
    keeps_best: bool = False  # The fit returns its best epoch's weights, so it does not matter how the last ones do.
    needs_slots: bool = False  # Validation runs on Spark, so workers end their tasks while it does.


@dataclass(frozen=True)
class Plan:
    run: str
    workers: int
    optimizer: optimizers.Optimizer
    epochs: int | None = None
    synchronous: bool = False
    max_staleness: int | None = None
    barrier_plan: BarrierPlan | None = None
    background: Background = field(default_factory=Background)
    tables: TablePlan = field(default_factory=TablePlan)
    back_off: float = 1.0  # The share of their learning rate that workers start at: less after tables have rolled back.
    handshake: dict[str, Any] | None = None  # What all nodes must agree on.
    workload: Workload | None = None  # None for a standalone server.
    servers: int = 1
    follower_seconds: float = 150.0  # After so long a silence, one of the other servers counts as lost.

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "optimizer": [type(self.optimizer).__name__, vars(self.optimizer)]}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Plan:
        kind, options = fields["optimizer"]
        parts = {
            "optimizer": getattr(optimizers, kind)(**options),
            "barrier_plan": fields["barrier_plan"] and BarrierPlan(**fields["barrier_plan"]),
            "background": Background(**fields["background"]),
            "tables": TablePlan(**fields["tables"]),
            "workload": fields["workload"] and Workload(**fields["workload"]),
        }
        return cls(**fields | parts)
