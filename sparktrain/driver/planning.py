"""Describes a run to its server, and refuses one that the server could not train."""

from __future__ import annotations

from dataclasses import replace

from sparktrain.embeddings.driver import plan_for
from sparktrain.framework.handle import ModelHandle
from sparktrain.settings import Schedule, Training
from sparktrain.state.plan import Plan
from sparktrain.state.snapshot import Snapshot


def plan_of(model: ModelHandle, training: Training, schedule: Schedule | None, start: Snapshot) -> Plan:
    """Its id and its number of workers are settled later."""
    plan = Plan("", 0, training.optimizer, tables=plan_for(model, training, start))
    if schedule is None:
        return plan
    return replace(
        plan,
        epochs=schedule.epochs,
        synchronous=training.synchronous,
        max_staleness=training.max_staleness,
        workload=model.workload(training, schedule.batch_size),
    )
