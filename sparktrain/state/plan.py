"""What a server is told about its run when it starts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from sparktrain import optimizers
from sparktrain.embeddings.server.tables import TablePlan
from sparktrain.state.epoch_barrier import BarrierPlan
from sparktrain.state.workload import Workload


@dataclass(frozen=True, kw_only=True)
class Background:
    """What only the driver knows. After a restore, that includes what the server before this one had recorded."""

    spark_ui: str | None = None
    checkpoint_dir: str | None = None
    seconds: float = 0.0  # Since the run's first server was started.
    restores: int = 0
    events: Sequence[dict[str, Any]] = ()
    checkpoints: Sequence[dict[str, Any]] = ()
    curve: Sequence[Sequence[float]] = ()  # The live loss, as (epoch, loss).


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
    sharded: bool = False  # Workers claim rows of shards, and have none of their own.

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
