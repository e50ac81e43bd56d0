import keras
import numpy as np
import pytest

from sparktrain.protocol.messages import Guidance
from sparktrain.worker.learning_rate import SchedulePosition
from tests.support.worker import Bench, take_turns

WORKERS, RUN_STEPS = 4, 800


def warm_cosine(steps):
    return keras.optimizers.schedules.CosineDecay(0.0, steps * 9 // 10, warmup_target=0.01, warmup_steps=steps // 10)


def climbing(schedule, **options):
    """One weight with a gradient of -1, so that it gains the learning rate in each step."""
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer=keras.initializers.Constant(10))
    model = keras.Sequential([keras.Input((1,)), dense])
    model.compile(keras.optimizers.SGD(schedule), "mae")
    x = np.ones((RUN_STEPS, 1), "float32")
    return Bench(model, x, 1000 * x, workers=WORKERS, batch_size=1, optimizer="average", **options)


def area(schedule, steps):
    return sum(float(schedule(step)) for step in range(steps))


def climbed(bench):
    return bench.merged().get_weights()[0].item() - 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sized_for", "options", "counts", "reached"),
    [
        (RUN_STEPS, {}, "run", RUN_STEPS),
        (RUN_STEPS, {"frequency": "epoch"}, "run", RUN_STEPS),
        (RUN_STEPS, {"mode": "synchronous"}, "run", RUN_STEPS),
        (RUN_STEPS // WORKERS, {"schedule_steps": "worker"}, "worker", RUN_STEPS // WORKERS),
        (RUN_STEPS, {"schedule_steps": "worker"}, "worker", RUN_STEPS // WORKERS),
        (RUN_STEPS // WORKERS, {}, "run", RUN_STEPS),
    ],
    ids=str,
)
def test_workers_follow_a_schedule_to_where_its_count_takes_it(sized_for, options, counts, reached):
    bench = climbing(warm_cosine(sized_for), scale_learning_rate=False, **options)
    take_turns(*map(bench.loop, range(WORKERS)))
    assert bench.state.schedule.counts == counts
    mean_rate = area(warm_cosine(sized_for), reached) / reached
    assert climbed(bench) == pytest.approx(mean_rate * RUN_STEPS / WORKERS, rel=0.05)


@pytest.mark.slow
def test_a_worker_that_alone_gets_a_slot_goes_through_the_schedule_once():
    bench, schedule = climbing(warm_cosine(RUN_STEPS), slots=1), warm_cosine(RUN_STEPS)
    take_turns(bench.loop())
    assert climbed(bench) == pytest.approx(area(schedule, RUN_STEPS), rel=0.01)


@pytest.mark.slow
def test_the_peak_rises_with_the_workers_although_the_warm_up_starts_at_zero():
    bench = climbing(warm_cosine(RUN_STEPS))
    trainer, rates = bench.trainer(), []
    loops = [bench.loop(0, trainer), *map(bench.loop, range(1, WORKERS))]
    while loops := [loop for loop in loops if next(loop, None) is not None]:
        rates.append(float(trainer.model.optimizer.learning_rate))
    assert max(rates) == pytest.approx(0.01 * WORKERS**0.6, rel=0.05)
    assert rates[-1] < 1e-4


def test_a_fast_worker_does_not_run_ahead_of_the_run_and_a_slow_one_catches_up():
    def position_after_ten_rounds(others_steps_a_round):
        position = SchedulePosition()
        for done in range(11):
            pushed = done * (10 + others_steps_a_round)
            position.align(Guidance(running=4, schedule_step=pushed, schedule_tick=1.0), 10 * done)
        return position.at(100) - pushed

    assert 0 <= position_after_ten_rounds(5) <= 30
    assert position_after_ten_rounds(90) == 0
