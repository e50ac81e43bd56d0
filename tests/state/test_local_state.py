import numpy as np
import pytest

from sparktrain.protocol.messages import Failure, LocalState
from sparktrain.state.merging.local_state import MeanState
from sparktrain.state.plan import BarrierPlan
from tests.support.server import refused
from tests.support.shards import ShardRun


def sent(state, worker, value, **fields):
    state.add(LocalState(worker=worker, **fields), {"v": np.full(2, value, np.float32)})
    return state.tensors["v"][0]


def test_the_state_is_the_mean_by_steps_of_the_latest_that_workers_have_sent():
    state = MeanState({"v": np.full(2, 100, np.float32)})
    assert [sent(state, "a", 1, steps=30), sent(state, "b", 5, steps=10), sent(state, "a", 7)] == [1, 2, 7]
    assert [sent(state, name, value, final=True) for name, value in [("b", 3), ("a", 5), ("a", 5)]] == [3, 4, 4]
    with refused("not_finite"):
        sent(state, "c", np.inf, final=True)
    assert state.tensors["v"].tolist() == [4, 4]


@pytest.mark.parametrize("pushes", [3, 4], ids=["in mid-epoch", "at the end"])
def test_the_rows_of_rounds_that_are_rolled_back_are_trained_again(pushes):
    run = ShardRun([40], workers=1)
    for _ in range(pushes):
        run.claim("0")
        run.commit("0", delta=0.01)
    run.state.fail(Failure(**run.caller("0"), base=run.version, epoch=1, reason="NaN", untouched=True))
    lost = pushes - round((run.weights["0"][0] - 1) / 0.01)
    assert (run.status.epoch, lost > 0) == (0, True)
    run.finish()
    assert (run.status.epoch, len(run.trained), sum(run.trained.values())) == (1, 40, 40 + 10 * lost)


def test_an_epoch_that_a_rollback_reopens_is_validated_on_the_weights_that_close_it_again():
    run = ShardRun([40], workers=1, barrier_plan=BarrierPlan(lockstep=True))
    run.finish()
    run.state.fail(Failure(**run.caller("0"), base=run.version, epoch=1, reason="NaN", untouched=True))
    run.finish()
    assert run.state.epoch_barrier.weights(1).number == run.version
