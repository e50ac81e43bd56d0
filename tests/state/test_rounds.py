import math

import pytest

from sparktrain.protocol.messages import Beat, Push
from sparktrain.state import rounds
from sparktrain.state.rounds import RoundPlanner
from sparktrain.state.workload import Workload
from tests.support.server import Run

BATCH = 10


def steered(planned, drift_per_step, *, workers=8, step=0.0, exchange=0.0):
    """The lengths of a run's rounds, and its warnings. `step` and `exchange` are in seconds."""
    warnings, lengths = [], []
    chosen = RoundPlanner(Workload(BATCH, "auto"), workers, warnings.append)
    while (done := sum(lengths)) < planned:
        lengths.append(steps := min(chosen.steps, planned - done))
        push = Push(
            worker="0", seq=1, base=0, rows=steps * BATCH, train_seconds=steps * step, exchange_seconds=exchange
        )
        for _ in range(workers):
            chosen.pushed(push, drift=steps * drift_per_step, share=1 / workers, done=done + steps, planned=planned)
    assert (chosen.shortest, chosen.longest) == (min(lengths), max(lengths))
    return lengths, warnings


def test_rounds_start_short_and_double_until_they_drift_as_far_as_they_may():
    lengths, warnings = steered(100_000, rounds.DRIFT / 100)
    assert lengths[:4] == [4, 8, 16, 32]
    assert set(lengths[20:-1]) == {100}
    assert not warnings


def test_weights_that_move_fast_get_the_shortest_rounds_but_not_for_ever():
    lengths, _ = steered(10_000, 1.0)
    assert min(lengths[:8]) == rounds.FEWEST_STEPS
    assert lengths[-2] == rounds.AGE_STEPS


@pytest.mark.parametrize(("planned", "longest"), [(72, 8), (3200, 100), (1_000_000, 512)])
@pytest.mark.parametrize("drift", [0.0, 1e-7])
def test_weights_that_hardly_move_are_still_merged_many_times(planned, longest, drift):
    assert max(steered(planned, drift)[0]) == longest


def test_a_lone_worker_pushes_for_its_checkpoints_however_far_it_drifts():
    lengths, warnings = steered(3200, 1.0, workers=1)
    assert (lengths[0], max(lengths), warnings) == (64, 100, [])


def test_a_small_run_keeps_its_short_rounds_though_exchanges_take_most_of_its_few_seconds():
    assert steered(500, 0.05, step=0.0005, exchange=0.02) == steered(500, 0.05)


def test_a_slow_link_lengthens_rounds_after_the_first_ones():
    lengths, warnings = steered(100_000, rounds.DRIFT / 100, step=0.1, exchange=10)
    assert lengths[:4] == [4, 8, 16, 32]
    assert lengths[-2] == 200
    assert not warnings


def test_a_link_so_slow_that_accuracy_will_suffer_gets_one_warning_with_the_remedy():
    lengths, (warning,) = steered(100_000, rounds.DRIFT / 100, step=0.1, exchange=100)
    assert lengths[-2] == 2000
    assert "2000 steps where 100 would be right" in warning
    assert "faster link" in warning
    assert "frequency=100" in warning


@pytest.mark.parametrize("frequency", ["epoch", 1, 32])
def test_a_frequency_that_the_user_chose_is_left_alone(frequency):
    chosen = RoundPlanner(Workload(BATCH, frequency), 8, print)
    chosen.pushed(Push(worker="0", seq=1, base=0, rows=190), drift=0.1, share=0.5, done=19, planned=475)
    assert (chosen.steps, chosen.longest) == (None, 19)


@pytest.mark.parametrize(
    ("train", "exchanges"), [(0.1, [0.001, 100]), (0.1, [0.001] * 9 + [500]), (5e-324, [1e-9] * 9)]
)
def test_one_stalled_exchange_does_not_lengthen_rounds(train, exchanges):
    chosen = RoundPlanner(Workload(BATCH, "auto"), 2, print)
    for exchange in exchanges:
        push = Push(worker="0", seq=1, base=0, rows=4 * BATCH, train_seconds=train, exchange_seconds=exchange)
        chosen.pushed(push, drift=rounds.DRIFT, share=0.5, done=4, planned=10_000)
    assert chosen.steps == 4


@pytest.mark.parametrize("rows", [(80, 81), (160, 161, 160), (1000, 3000), (15, 900)])
def test_synchronous_workers_end_every_epoch_together_whatever_their_rows(rows):
    run = Run(workers=len(rows), epochs=5, synchronous=True, workload=Workload(BATCH, "auto"))
    for worker, count in enumerate(rows):
        run.join(str(worker), rows=count)
    positions = [record.progress for record in run.state.ledger.records.values()]
    while run.state.ledger.closed_epoch() < 5:
        for worker, position in enumerate(positions):
            taken = min(position.rows - position.offset, BATCH * run.state.guidance(str(worker)).round_steps)
            run.push(
                str(worker),
                0.01,
                rows=taken,
                epoch=position.epoch + 1,
                offset=(position.offset + taken) % position.rows,
            )
        assert len({position.epoch for position in positions}) == 1
    assert run.version > 5


def test_a_slow_worker_that_finishes_alone_keeps_its_share_but_a_later_wave_does_not():
    run = Run(workers=3, epochs=20)
    run.join("fast", "slow", rows=10)
    for epoch in range(1, 21):
        run.push("fast", 0, epoch=epoch)
    for epoch in range(1, 21):
        run.push("slow", 0.01, epoch=epoch)
    assert run.weights["0"] == pytest.approx(1.1)
    run.join("later", rows=10)
    run.push("later", 0.01, epoch=1)
    assert run.weights["0"] == pytest.approx(1.11)


def test_a_worse_merged_model_is_told_once_and_only_of_the_final_weights():
    run = Run(workers=2, epochs=1, workload=Workload(BATCH, "epoch"))
    for worker, told in [("0", 0), ("1", 1)]:
        run.join(worker, rows=10)
        run.push(worker, 0, epoch=1)
        for _ in range(2):
            run.state.beat(Beat(**run.caller(worker), loss=1.9, merged_loss=2.6))
        assert [event["kind"] for event in run.state.events] == ["worse_merged"] * told
    assert "2.6, against their 1.9" in run.state.events[0]["message"]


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
        chosen.joined(steps * BATCH, epochs)
    assert ['Use frequency="auto"' in one for one in warnings] == [True] * warns


@pytest.mark.parametrize(("drift", "count"), [(0.3, 0), (1.5, 1)])
def test_a_short_epoch_is_warned_of_if_it_rewrites_the_weights(drift, count):
    warnings = []
    chosen = RoundPlanner(Workload(BATCH, "epoch"), 2, warnings.append)
    chosen.pushed(Push(worker="0", seq=1, base=0, rows=190), drift=drift, share=0.5, done=19, planned=475)
    assert len(warnings) == count


def test_drift_is_defined_for_weights_at_zero():
    assert [rounds.drift_of(*one) for one in [(1, 4), (3, 0), (0, 0)]] == [0.5, 1, 0]
    assert math.isfinite(rounds.drift_of(1e15, 1e-30))
