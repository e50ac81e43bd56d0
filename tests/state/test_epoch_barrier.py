import pytest

from sparktrain.protocol.messages import Beat, EpochDecision
from sparktrain.state.plan import BarrierPlan
from tests.support.server import Run, refused
from tests.support.shards import synchronous


def with_barrier(lockstep, **plan):
    run = Run(workers=2, epochs=9, barrier_plan=BarrierPlan(lockstep), **plan)
    run.join("a", "b", rows=10)
    return run


def test_an_epochs_weights_are_those_of_the_push_that_closed_it():
    run = with_barrier(False)
    run.push("a", 1, epoch=1)
    with refused("wrong_epoch"):
        run.state.epoch_barrier.weights(1)
    run.push("b", 1, epoch=1)
    closing = run.weights
    run.push("a", 1, epoch=2)
    assert run.state.epoch_barrier.weights(1).tensors is closing is not run.weights


@pytest.mark.parametrize("plan", [{}, {"max_staleness": 1}])
def test_in_lockstep_a_worker_waits_for_the_driver_and_holds_nobody_else_up(plan):
    run = with_barrier(True, **plan)
    run.push("a", 1, epoch=1)
    assert run.pull("a") is None
    assert run.pull("b") is not None
    run.push("b", 1, epoch=1)
    assert run.pull("a") is run.pull("b") is None
    assert [one.state for one in run.status.workers] == ["waiting"] * 2

    for _ in range(2):  # The second is a repeat, after a lost reply.
        run.state.release_epoch(1, EpochDecision(learning_rate=0.5), {"val_loss": 3.0})
    assert run.pull("a") is not None
    assert (run.state.epoch_barrier.learning_rate, run.state.history.means[1]) == (0.5, {"val_loss": (3.0, 1)})


def test_a_synchronous_round_does_not_wait_for_a_worker_that_waits_for_the_epoch():
    run = synchronous(10, 20, epochs=2, barrier_plan=BarrierPlan(lockstep=True))
    run.commit("0", delta=1), run.commit("1", 10, delta=1), run.commit("1", delta=1)
    assert run.state.epoch_barrier.weights(1).number == 2


def test_workers_pause_while_the_driver_is_two_epochs_behind():
    run = with_barrier(False)
    for epoch in (1, 2):
        assert run.pull("a") is not None
        run.push("a", 1, epoch=epoch)
        run.push("b", 1, epoch=epoch)
    assert run.pull("a") is None
    run.state.release_epoch(1, EpochDecision(), {})
    assert run.pull("a") is not None


def test_a_stop_closes_the_run_before_any_worker_gets_to_go_on():
    run = with_barrier(True)
    run.push("a", 1, epoch=1)
    run.push("b", 1, epoch=1)
    run.state.release_epoch(1, EpochDecision(stop=True), {})
    with refused("run_closed"):
        run.pull("a")


def test_the_time_left_follows_the_throughput_since_training_began():
    run = Run(workers=2, epochs=10)
    run.join("a", "b", rows=10)
    for run.now, done in [(100.0, 0.0), (200.0, 1.0), (210.0, 2.0)]:
        assert run.status.seconds_left is None
        run.state.beat(Beat(**run.caller("a"), epochs_done=done))
    assert (run.status.progress, run.status.seconds_left) == pytest.approx((0.1, 180.0))
