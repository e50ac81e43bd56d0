"""Describes a fit to its server."""

from __future__ import annotations

import keras

from sparktrain.model import schedules
from sparktrain.model.parcel import unwrapped
from sparktrain.run.callbacks import has_schedule
from sparktrain.settings import Training
from sparktrain.state.workload import Workload


def workload_of(model: keras.Model, training: Training, batch_size: int) -> Workload:
    if training.gradients or not has_schedule(model):
        return Workload(batch_size, training.frequency)
    curve = schedules.curve_of(unwrapped(model.optimizer)._learning_rate)
    end = schedules.end_of(curve) if training.schedule_steps == "auto" else None
    return Workload(batch_size, training.frequency, training.schedule_steps, end)
