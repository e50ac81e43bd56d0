import re

import pytest

from sparktrain.protocol.messages import Beat, Push
from sparktrain.state.plan import BarrierPlan
from sparktrain.state.scheduling import rounds
from sparktrain.state.scheduling.rounds import RoundPlanner
from sparktrain.state.workload import Workload
from tests.support.server import Run
from tests.support.shards import ShardRun, synchronous

BATCH = 10


def steered(planned, *, workers=8, step=0.0, exchange=0.0):
    """The lengths of a run's rounds, and its warnings. `step` and `exchange` are in seconds."""
    warnings, lengths = [], []
    chosen = RoundPlanner(Workload(BATCH, "auto"), workers, warnings.append)
    while (done := sum(lengths)) < planned:
        lengths.append(steps := min(chosen.steps, planned - done))
        push = Push(
            worker="0", seq=1, base=0, rows=steps * BATCH, train_seconds=steps * step, exchange_seconds=exchange
        )
        for _ in range(workers):
            chosen.pushed(push, share=1 / workers, done=done + steps, planned=planned)
    assert (chosen.shortest, chosen.longest) == (min(lengths), max(lengths))
    return lengths, warnings


@pytest.mark.parametrize(("workers", "longest"), [(2, 100), (4, 50), (64, 50)])
def test_rounds_start_short_and_grow_with_the_root_of_the_steps(workers, longest):
    lengths, warnings = steered(10_050, workers=workers)
    assert (lengths[0], max(lengths), warnings) == (2, longest, [])
    assert lengths[:-1] == sorted(lengths[:-1])


def test_rounds_stop_growing():
    assert max(steered(2_000_000)[0]) == rounds.MOST_STEPS


def test_a_lone_worker_pushes_for_its_checkpoints_and_seldom():
    lengths, warnings = steered(2560, workers=1)
    assert (lengths[0], max(lengths), warnings) == (64, 98, [])
    assert max(steered(100_000, workers=1, step=0.002, exchange=0.02)[0]) == 2000  # As on a GPU.
    assert max(steered(100_000, workers=1, step=0.002, exchange=1)[0]) == 15_000


def test_a_small_run_keeps_its_short_rounds_though_exchanges_take_most_of_its_few_seconds():
    assert steered(500, step=0.0005, exchange=0.02) == steered(500)


def test_a_slow_link_lengthens_rounds_after_the_first_ones():
    lengths, warnings = steered(100_000, step=0.1, exchange=10)
    assert lengths[:50] == steered(100_000)[0][:50]
    assert lengths[-2] == 200
    assert not warnings


def test_a_link_so_slow_that_accuracy_will_suffer_gets_one_warning_with_the_remedy():
    lengths, (warning,) = steered(100_000, step=0.1, exchange=100)
    assert lengths[-2] == 2000
    assert re.search(r"2000 steps where (\d+) would be right.*frequency=\1", warning)
    assert "faster link" in warning


@pytest.mark.parametrize("frequency", ["epoch", 1, 32])
def test_a_frequency_that_the_user_chose_is_left_alone(frequency):
    chosen = RoundPlanner(Workload(BATCH, frequency), 8, print)
    chosen.pushed(Push(worker="0", seq=1, base=0, rows=190), share=0.5, done=19, planned=475)
    assert (chosen.steps, chosen.longest) == (None, 19)


@pytest.mark.parametrize(
    ("train", "exchanges"), [(0.1, [0.001, 100]), (0.1, [0.001] * 9 + [500]), (5e-324, [1e-9] * 9)]
)
def test_one_stalled_exchange_does_not_lengthen_rounds(train, exchanges):
    chosen = RoundPlanner(Workload(BATCH, "auto"), 2, print)
    for exchange in exchanges:
        push = Push(worker="0", seq=1, base=0, rows=4 * BATCH, train_seconds=train, exchange_seconds=exchange)
        chosen.pushed(push, share=0.5, done=4, planned=10_000)
    assert chosen.steps == 2


@pytest.mark.parametrize("rows", [(80, 81), (160, 161, 160), (1000, 3000), (15, 900)])
def test_synchronous_workers_end_every_epoch_together_whatever_their_rows(rows):
    run = synchronous(*rows, epochs=5)
    while run.ledger.closed_epoch() < 5:
        for name, count in zip(run.names, rows, strict=True):
            run.claim(name, count)
        for name in run.names:
            run.commit(name, BATCH * run.state.guidance(name).round_steps, delta=0.01)
        assert len({bool(left) for left in run.claimed.values()}) == 1
    assert run.version > 5


def test_a_slow_worker_that_finishes_its_stream_alone_keeps_its_share():
    run = ShardRun([100, 100], workers=2, streams=2)
    for name, delta in (("0", 0), ("1", 0.02)):
        for _ in range(10):
            run.claim(name), run.commit(name, delta=delta)
    assert run.weights["0"] == pytest.approx(1.1)


def test_a_worse_merged_model_fails_the_run_but_only_if_it_is_the_final_one():
    run = Run(workers=2, epochs=1, workload=Workload(BATCH, "epoch"))
    for worker, code in [("0", None), ("1", "worse_merged")]:
        run.join(worker, rows=10)
        run.push(worker, 0, epoch=1)
        run.state.beat(Beat(**run.caller(worker), loss=1.9, merged_loss=2.6))
        assert run.state.failure_code == code
    assert "2.6, against their 1.9" in str(run.status.error())


@pytest.mark.parametrize(
    ("first", "keeps_best", "fails"), [(0.1, False, True), (2.3, False, False), (0.1, True, False)]
)
def test_a_shortfall_is_judged_by_the_whole_runs_fall_and_only_if_the_last_weights_count(first, keeps_best, fails):
    run = Run(workers=1, epochs=1, barrier_plan=BarrierPlan(lockstep=False, keeps_best=keeps_best))
    run.join("0", rows=10)
    run.push("0", 0, epoch=1)
    run.state.history.add(1, {"loss": first}, 10**6)
    run.state.beat(Beat(**run.caller("0"), loss=0.001, merged_loss=0.02))
    assert bool(run.state.failure) == fails


@pytest.mark.parametrize(
    ("frequency", "workers", "steps", "epochs", "warns"),
    [
        ("epoch", 8, 3900, 1, True),
        ("epoch", 32, 977, 3, True),
        ("epoch", 8, 3900, 20, True),
        ("epoch", 2, 977, 20, False),
        ("epoch", 8, 117, 5, False),
        ("epoch", 1, 3900, 1, False),
        ("auto", 8, 3900, 1, False),
    ],
)
def test_long_epochs_are_warned_of_before_training(frequency, workers, steps, epochs, warns):
    warnings = []
    chosen = RoundPlanner(Workload(BATCH, frequency), workers, warnings.append)
    for _ in range(workers):
        chosen.check_length(steps * BATCH, epochs)
    assert ['Use frequency="auto"' in one for one in warnings] == [True] * warns
