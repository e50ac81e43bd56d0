"""Describes a fit to its server."""

from __future__ import annotations

import keras

from sparktrain.driver.callbacks import has_schedule
from sparktrain.model import schedules
from sparktrain.model.serialized import unwrapped
from sparktrain.settings import Training
from sparktrain.state.workload import Workload


def workload_of(model: keras.Model, training: Training, batch_size: int) -> Workload:
    if training.gradients or not has_schedule(model):
        return Workload(batch_size, training.frequency)
    optimizer = unwrapped(model.optimizer)
    curve, start = schedules.curve_of(optimizer._learning_rate), int(optimizer._iterations.numpy())
    end = schedules.end_of(curve)
    dies = end is not None and schedules.dies_at(curve, end)
    return Workload(batch_size, training.frequency, training.schedule_steps, start, end, dies)
