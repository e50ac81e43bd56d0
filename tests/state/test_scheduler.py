from dataclasses import replace

import pytest

from sparktrain.protocol.claims import Claim
from sparktrain.protocol.messages import Beat, EpochDecision
from sparktrain.state.ledger import ABSENT_SECONDS
from sparktrain.state.plan import BarrierPlan
from sparktrain.state.scheduling.scheduler import STUCK_FACTOR
from tests.support.server import refused, through_bytes
from tests.support.shards import ShardRun

SIZES = [700, 0, 1300, 1000, 990, 1010, 1000, 2000]
ROWS = sum(SIZES)


@pytest.mark.parametrize("everywhere", [True, False])
@pytest.mark.parametrize("frequency", ["auto", "epoch"])
@pytest.mark.parametrize("epochs", [1, 3])
def test_work_follows_speed_and_every_row_is_trained_once_an_epoch(epochs, frequency, everywhere):
    run = ShardRun(SIZES, workers=2, epochs=epochs, frequency=frequency, everywhere=everywhere)
    run.finish({"0": 400, "1": 100}, fetch_seconds=0.5)
    assert run.each_row_once(SIZES, epochs)
    assert run.rows_trained()[0] / ROWS / epochs == pytest.approx(0.8, abs=0.03)
    assert run.now < 1.1 * epochs * ROWS / 500
    assert run.fetches.total() <= (0 if everywhere else 2)
    assert [one.rows for one in run.status.workers] == pytest.approx([0.8 * ROWS, 0.2 * ROWS], abs=0.03 * ROWS)
    assert sum(one.rows for one in run.status.workers) == ROWS


@pytest.mark.parametrize("everywhere", [True, False])
def test_even_workers_keep_their_shards_and_push_once_an_epoch(everywhere):
    run = ShardRun(SIZES, workers=3, epochs=4, frequency="epoch", everywhere=everywhere)
    run.finish({"0": 100, "1": 115, "2": 90}, fetch_seconds=0.5)
    assert run.each_row_once(SIZES, 4)
    assert (run.pushes, run.fetches) == (dict.fromkeys("012", 4), {})


def test_a_worker_takes_rows_that_it_holds_before_any_that_it_would_have_to_fetch():
    run = ShardRun([1000] * 3, workers=2, everywhere=False)
    assert [run.state.scheduler.place(name) for name in "01"] == [[0, 1], [1, 2]]
    run.claim("1", rows_per_second=1)
    run.claim("0", 1500, rows_per_second=100)
    run.commit("0")
    assert {shard for shard, *_ in run.claim("0", 100).spans} == {1}


@pytest.mark.parametrize(("beats", "seconds"), [(False, ABSENT_SECONDS), (True, STUCK_FACTOR * ABSENT_SECONDS)])
def test_a_lost_or_stuck_worker_costs_its_round_and_cannot_push_it_later(beats, seconds):
    run = ShardRun(SIZES, workers=2)
    run.claim("1", 50)
    run.commit("1", 20)
    lost = run.caller("1")["generation"]
    run.claim("0", ROWS)
    run.commit("0")
    for more, state in ((seconds - 1, "wait"), (2, "train")):
        run.wait(more, "01" if beats else "0")
        assert run.claim("0").state == state
    with refused("superseded"):
        run.push("1", 0, rows=30, epoch=1, generation=lost)
    run.finish({"0": 100})
    assert run.each_row_once(SIZES, 1)
    assert [(event.kind, event.worker) for event in run.status.events] == [("taken_over", "1")]


def test_a_late_joiner_takes_no_worker_for_absent_whose_slow_steps_go_on():
    run = ShardRun(SIZES, workers=3, slots=2)
    run.claim("0", 2000), run.claim("1", 2000)
    for run.now in range(2, round(2 * STUCK_FACTOR * ABSENT_SECONDS), 2):
        run.state.beat(Beat(**run.caller("0"), steps=2 * run.now))
        run.state.beat(Beat(**run.caller("1"), steps=1))
    run.start("2"), run.claim("2")
    assert [(event.kind, event.worker) for event in run.status.events] == [("taken_over", "1")]
    run.commit("0")


def test_a_worker_that_was_only_slow_to_answer_gets_twice_as_long_next_time():
    run = ShardRun([100], workers=2, epochs=9, barrier_plan=BarrierPlan(lockstep=True))
    run.join("1", attempt=5)
    for epoch, enough in ((1, ABSENT_SECONDS + 1), (2, 2 * ABSENT_SECONDS + 1)):
        run.claim("1"), run.claim("0", 100), run.commit("0")
        run.wait(enough - 2, "0")
        assert run.claim("0").state == "wait"
        run.wait(2, "0")
        assert run.claim("0", 100).state == "train"
        run.commit("0")
        run.join("1", attempt=5)
        run.claimed["1"].clear()
        run.state.release_epoch(epoch, EpochDecision(), {})


def test_a_pause_of_the_server_makes_no_worker_absent():
    run = ShardRun(SIZES, workers=3)
    run.claim("1"), run.claim("2"), run.claim("0", ROWS), run.commit("0")
    run.now += 10 * ABSENT_SECONDS
    assert (run.claim("0").state, run.status.events) == ("wait", [])


def test_a_claim_that_the_server_holds_through_a_network_outage_takes_over_nothing():
    run = ShardRun(SIZES, workers=2)
    run.claim("1"), run.claim("0", ROWS), run.commit("0")
    for run.now in range(40):
        assert run.state.claim(Claim(**run.caller("0")), again=run.now > 0).state == "wait"
    assert run.claim("0").state == "wait"


def test_a_hung_worker_does_not_keep_its_turn_under_a_staleness_bound():
    run = ShardRun(SIZES, workers=2, max_staleness=0)
    run.claim("1"), run.pull("1"), run.claim("0")
    assert run.pull("0") is None
    run.wait(STUCK_FACTOR * ABSENT_SECONDS + 1, "01")
    assert run.pull("0") or run.pull("0")


def test_a_retried_task_goes_on_with_the_rows_that_were_not_pushed():
    run = ShardRun(SIZES, workers=2)
    run.claim("0", 50)
    run.commit("0", 20)
    unpushed = list(run.claimed["0"])
    run.start("0")
    run.claim("0", 30)
    assert run.claimed["0"] == unpushed


def test_a_repeated_claim_grants_nothing_more_and_a_push_needs_one():
    run = ShardRun(SIZES, workers=1)
    with refused("bad_field"):
        run.push("0", 0, rows=10, epoch=1)
    claim = Claim(**run.caller("0"), rows=20)
    assert run.state.claim(claim).spans == run.state.claim(claim).spans
    before = run.frozen()
    with refused("bad_field"):
        run.push("0", 0, rows=21, epoch=1)
    with refused("not_finite"):
        run.push("0", float("nan"), rows=20, epoch=1)
    assert run.frozen() == before


@pytest.mark.parametrize("frequency", ["auto", "epoch"])
def test_a_late_worker_gets_work_within_the_epoch(frequency):
    run = ShardRun(SIZES, workers=3, slots=1, everywhere=False, frequency=frequency)
    run.claim("0", 2000, rows_per_second=100)
    assert (run.start("2"), run.status.workers[1].state) == ([], "not_joined")
    run.finish({"0": 100, "2": 100}, fetch_seconds=0.5)
    assert run.each_row_once(SIZES, 1)
    assert run.rows_trained() == pytest.approx([5000, 0, 3000], abs=300)


def test_workers_that_get_no_slot_hold_up_no_epoch_and_lockstep_holds():
    run = ShardRun([100], workers=8, slots=2, epochs=2, barrier_plan=BarrierPlan(lockstep=True))
    for name in "01":
        run.claim(name, 100), run.commit(name)
    assert (run.status.epoch, run.status.count("running")) == (1, 0)
    assert [run.claim(name).state for name in "01"] == ["wait", "wait"]
    run.state.release_epoch(1, EpochDecision(), {})
    assert run.claim("0").pull
    run.finish({"0": 10, "1": 10})
    assert run.each_row_once([100], 2)


def test_a_worker_that_spark_never_starts_is_not_waited_for():
    run = ShardRun(SIZES, workers=2)
    run.ledger.records["1"].generation = 0
    run.finish({"0": 1000})
    assert run.each_row_once(SIZES, 1)
    assert "Spark has not started it" in run.status.events[0].message


def test_no_worker_runs_more_than_an_epoch_ahead():
    run = ShardRun([100], workers=2, epochs=5)
    run.claim("1")
    while run.claim("0", 100).state == "train":
        run.commit("0")
    assert {epoch for epoch, *_ in run.trained} == {1, 2}


@pytest.mark.parametrize(("frequency", "moved"), [("auto", 0.8), ("epoch", 0.1), (16, 0.5)])
def test_a_push_weighs_as_its_rows(frequency, moved):
    run = ShardRun(SIZES, workers=2, frequency=frequency)
    run.claim("1", rows_per_second=100), run.claim("0", 800, rows_per_second=400), run.claim("1")
    run.commit("0", 800, delta=0.5)
    assert run.weights["0"] == pytest.approx(1 + 0.5 * moved)
    assert [run.state.guidance(name).round_steps for name in "01"] == ([25, 7] if frequency == "auto" else [None] * 2)


@pytest.mark.parametrize("workers", [1, 2, 5])
def test_a_checkpoint_resumes_with_any_number_of_workers_and_trains_no_row_again(workers):
    first = ShardRun(SIZES, workers=2, epochs=2)
    first.claim("0", 4000), first.commit("0"), first.claim("0", 700), first.commit("0", 333)
    first.claim("1", 1500), first.commit("1", 1200)
    second = ShardRun(
        SIZES, workers=workers, epochs=2, start=replace(through_bytes(first.state.snapshot()), progress={})
    )
    assert second.status.progress == pytest.approx((4000 + 333 + 1200) / ROWS / 2)
    second.finish()
    second.trained += first.trained
    assert second.each_row_once(SIZES, 2)


def test_other_shards_than_the_checkpoints_start_the_open_epoch_again():
    first = ShardRun(SIZES, workers=1)
    first.claim("0", 500), first.commit("0")
    second = ShardRun(SIZES, workers=1, start=first.state.snapshot(), digest="another")
    assert (second.status.events[0].kind, second.state.history.means) == ("rewound", {})
    second.finish()
    assert second.each_row_once(SIZES, 1)
