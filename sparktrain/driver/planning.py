"""Describes a run to its server, and refuses one that the server could not train."""

from __future__ import annotations

from dataclasses import replace

import keras

from sparktrain.embeddings.driver import plan_for
from sparktrain.errors import SettingError
from sparktrain.model import own_optimizers, schedules, weights
from sparktrain.model.keras_private import rate_of, step_counter, unwrapped
from sparktrain.settings import Schedule, Training
from sparktrain.state.plan import Plan
from sparktrain.state.snapshot import Snapshot
from sparktrain.state.workload import Workload


def plan_of(model: keras.Model, training: Training, schedule: Schedule | None, start: Snapshot) -> Plan:
    """Its id and its number of workers are settled later."""
    if schedule and training.gradients and (found := weights.constrained(model)):
        name = type(training.optimizer).__name__
        raise SettingError(f"The server cannot apply the constraint of {found[0].path}, so {name} will not do for it.")
    plan = Plan("", 0, training.optimizer, tables=plan_for(model, training, start))
    if schedule is None:
        return plan
    return replace(
        plan,
        epochs=schedule.epochs,
        synchronous=training.synchronous,
        max_staleness=training.max_staleness,
        workload=workload_of(model, training, schedule.batch_size),
    )


def needs_optimizer(model: keras.Model) -> bool:
    """For a plan with no schedule. The optimizer says what state the tables' vectors have."""
    return weights.layout_of(model).trains_tables


def workload_of(model: keras.Model, training: Training, batch_size: int) -> Workload:
    if training.gradients or not schedules.has_schedule(model):
        return Workload(batch_size, training.frequency)
    optimizer = unwrapped(own_optimizers.scheduled(model)[0])
    curve, start = schedules.curve_of(rate_of(optimizer)), int(step_counter(optimizer).numpy())
    end = schedules.end_of(curve)
    dies = end is not None and schedules.dies_at(curve, end)
    return Workload(batch_size, training.frequency, training.schedule_steps, start, end, dies)
