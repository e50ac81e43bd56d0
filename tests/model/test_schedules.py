import math

import keras
import pytest
from keras.optimizers import schedules as stock

from sparktrain.model import schedules

WARM_COSINE = stock.CosineDecay(0.0, 9800, warmup_target=0.002, warmup_steps=200)


@pytest.mark.parametrize(
    ("curve", "end"),
    [
        (WARM_COSINE, 10_000),
        (stock.CosineDecay(0.01, 300, alpha=0.1), 300),
        (stock.PolynomialDecay(0.01, 5_000_000, 0.0), 5_000_000),
        (stock.PiecewiseConstantDecay([100, 6000], [0.1, 0.01, 0.001]), 6000),
        (stock.PiecewiseConstantDecay([100, 6000], [0.01, 0.1, 0.0]), 6000),
        (lambda step: min(step / 100, 1) * (1 + math.cos(math.pi * step / 10_000)), 10_000),
        (lambda step: 1 - step / 10_000, 10_000),
        (lambda step: [0.1, 0.01][step // 5000], 10_000),
        (lambda step: float(keras.ops.sqrt(1 - step / 10_000)), 10_000),
        (lambda step: min(step / 500, 1), 500),
    ],
)
def test_the_end_is_found_in_keras_schedules_and_in_ones_own(curve, end):
    assert schedules.end_of(curve) == pytest.approx(end, rel=0.12)


@pytest.mark.parametrize(
    "curve",
    [
        stock.ExponentialDecay(0.01, 1000, 0.9),
        stock.ExponentialDecay(0.01, 1000, 0.5, staircase=True),
        stock.ExponentialDecay(0.01, 10, 0.1),
        stock.InverseTimeDecay(0.01, 1000, 0.5, staircase=True),
        stock.CosineDecayRestarts(0.01, 1000),
        stock.CosineDecayRestarts(0.01, 1000, t_mul=1.0, m_mul=0.5),
        stock.PolynomialDecay(0.01, 1000, 0.0, cycle=True),
        lambda step: min(step**-0.5, step * 4000**-1.5),
        schedules.curve_of(lambda: 0.01),
    ],
)
def test_some_schedules_have_no_end(curve):
    assert schedules.end_of(curve) is None


def test_the_peak_is_after_the_warm_up():
    assert float(WARM_COSINE(schedules.peak_step(WARM_COSINE, 0, 10_000))) > 0.00199
    assert schedules.peak_step(WARM_COSINE, 5000, 10_000) == 5000


def test_a_schedule_gets_its_step_as_a_tensor_as_from_an_optimizer():
    class Own(stock.LearningRateSchedule):
        def __call__(self, step):
            assert keras.ops.is_tensor(step)
            return keras.ops.maximum(1 - keras.ops.cast(step, "float32") / 500, 0)

    assert schedules.end_of(schedules.curve_of(Own())) == pytest.approx(500, rel=0.12)


@pytest.mark.parametrize(("curve", "dies"), [(WARM_COSINE, True), (stock.CosineDecay(0.01, 300, alpha=0.01), False)])
def test_a_schedule_that_ends_above_zero_still_trains(curve, dies):
    assert schedules.dies_at(curve, schedules.end_of(curve)) == dies
