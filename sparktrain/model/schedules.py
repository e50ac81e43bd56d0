"""What a learning-rate schedule does, read from its values so that a user's own class is understood like Keras's."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from sparktrain.errors import SettingError
from sparktrain.model import own_optimizers, weights
from sparktrain.model.keras_private import rate_of, step_counter
from sparktrain.settings import Training
from sparktrain.state.workload import Workload

Curve = Callable[[int], Any]

LAST_STEP = 2**31 - 1
SPACING = 1.06  # From one step that is looked at to the next.
PEAK_SAMPLES = 64
UNDERFLOW = 1e-12  # Of the peak. A rate that was this low before it stopped changing is an endless decay.
TROUGH, DEAD = 0.02, 1e-4  # Of the peak.


def has_schedule(model: keras.Model) -> bool:
    return any(callable(rate_of(one)) for one in own_optimizers.of(model))


def curve_of(schedule: Any) -> Curve:
    """Keras also takes a function of no argument as a learning rate."""
    if isinstance(schedule, keras.optimizers.schedules.LearningRateSchedule):
        return functools.partial(_rate_at, schedule)
    return lambda _step: schedule()


def _rate_at(schedule: Any, step: int) -> Any:
    with contextlib.ExitStack() as undo:
        if keras.backend.backend() == "jax":  # It would compile a schedule's branches anew for each call.
            import jax

            undo.enter_context(jax.disable_jit())
        return schedule(keras.ops.convert_to_tensor(step, "int"))  # As an optimizer calls it.


def base_rate(optimizer: Any) -> float:
    """Its rate, or its schedule's at the start, so that it changes only when somebody sets it."""
    rate = rate_of(optimizer)
    return float(keras.ops.convert_to_numpy(curve_of(rate)(0) if callable(rate) else rate))


def peak_step(curve: Curve, first: float, last: float) -> int:
    return max(np.unique(np.linspace(first, last, PEAK_SAMPLES).astype(int)).tolist(), key=lambda at: float(curve(at)))


def end_of(curve: Curve) -> int | None:
    """About the step at which a schedule is over, or None if it goes on for ever.

    It is over where it stops changing. One that was not written to go past its end may instead fail there, turn
    negative, or bottom out and rise again as a cosine does. A jump back up is a restart, and no end.
    """
    peak, before, changed, restarts = 0.0, math.nan, (0, math.nan), False
    for step in _steps():
        try:
            rate = float(curve(step))
        except Exception:  # The user's own code, past the steps that it was written for.
            return step
        bottomed = before < rate < TROUGH * peak and not restarts
        if not rate >= 0 or bottomed:
            return step
        restarts |= before < peak and rate > before
        if rate != before:
            changed = step, before
        peak, before = max(peak, rate), rate
    step, rate = changed
    return step if step < LAST_STEP / 4 and rate > UNDERFLOW * peak else None


def dies_at(curve: Curve, end: int) -> bool:
    """Whether nothing is learned after `end`."""
    try:
        return float(curve(end)) <= DEAD * float(curve(peak_step(curve, 1, end)))
    except Exception:  # It ends by failing, which needs no warning.
        return False


def _steps() -> Iterator[int]:
    steps = itertools.accumulate(itertools.repeat(SPACING), lambda step, by: max(step + 1, step * by), initial=1.0)
    return map(int, itertools.takewhile(lambda step: step < LAST_STEP, steps))


def workload_of(model: keras.Model, training: Training, batch_size: int) -> Workload:
    if training.gradients and (found := weights.constrained(model)):
        name = type(training.optimizer).__name__
        raise SettingError(f"The server cannot apply the constraint of {found[0].path}, so {name} will not do for it.")
    if training.gradients or not has_schedule(model):
        return Workload(batch_size, training.frequency)
    optimizer = next(one for one in own_optimizers.of(model) if callable(rate_of(one)))
    curve, start = curve_of(rate_of(optimizer)), int(step_counter(optimizer).numpy())
    end = end_of(curve)
    dies = end is not None and dies_at(curve, end)
    return Workload(batch_size, training.frequency, training.schedule_steps, start, end, dies)
