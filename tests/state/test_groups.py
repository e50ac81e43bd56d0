"""Asynchronous groups, on a clock that the tests move."""

import heapq
import random
from collections import Counter

import numpy as np
import pytest

from sparktrain import optimizers
from sparktrain.protocol.messages import Failure
from sparktrain.state.plan import BarrierPlan
from tests.support.server import Run, model, normalized, refused, through_bytes


def training(workers, start=None, **plan):
    """All have pulled at time 0."""
    run = Run(start, workers=len(workers), **plan)
    run.join(*workers, rows=40)
    for worker in workers:
        run.pull(worker)
    return run


def push_at(run, seconds, worker, *values, **fields):
    """Returns the version in its reply, or None if it must wait."""
    run.now = seconds
    run.push(worker, *values, **{"train_seconds": 1.0, "base": run.state.ledger.records[worker].base} | fields)
    return pull_at(run, seconds, worker)


def pull_at(run, seconds, worker):
    run.now = seconds
    run.state.close_group_if_due()
    return (version := run.pull(worker)) and version.number


def play(run, paces, seconds):
    """Each worker pushes a round's time after it gets weights. Returns the pushes of each, and each group's size."""
    turns, pushes, sizes = sorted((pace, name) for name, pace in paces.items()), Counter(), Counter()
    waiting = []
    while run.now < seconds:
        if waiting and (not turns or run.state.merger.deadline < turns[0][0]):
            run.now = min(run.state.merger.deadline, turns[0][0] if turns else np.inf)
            run.state.close_group_if_due()
        else:
            run.now, name = heapq.heappop(turns)
            run.push(name, 0, train_seconds=1.0, base=run.state.ledger.records[name].base)
            pushes[name] += 1
            waiting.append(name)
        for name in [name for name in waiting if run.pull(name)]:
            waiting.remove(name)
            sizes[run.version] += 1
            heapq.heappush(turns, (run.now + paces[name], name))
    return pushes, list(sizes.values())


def test_pushes_that_come_together_are_one_update_by_rows():
    run = training("abc")
    assert [push_at(run, 1.0, "a", 1, rows=20), push_at(run, 1.2, "b", -1)] == [None, None]
    assert run.status.count("running") == 3
    assert [push_at(run, 1.4, "c", 3), pull_at(run, 1.4, "a")] == [1, 1]
    assert run.weights["0"].tolist() == [2] * 4


def test_a_lost_worker_costs_one_grace_and_its_late_push_joins_the_next_group():
    run = training("abc")
    push_at(run, 1.0, "a", 3), push_at(run, 1.0, "b", 3)
    assert [pull_at(run, 1.49, "a"), pull_at(run, 1.5, "a"), pull_at(run, 1.5, "b")] == [None, 1, 1]
    assert run.weights["0"] == pytest.approx(1 + 3 * 2 / 3)
    assert [push_at(run, 2.5, "a", 0), push_at(run, 2.5, "b", 0), pull_at(run, 2.5, "a")] == [None, 2, 2]
    assert [push_at(run, 3, "c", 3), push_at(run, 3.5, "a", 0), push_at(run, 3.5, "b", 0)] == [None, None, 3]
    assert run.weights["0"] == pytest.approx(4)


def test_a_group_does_not_wait_on_for_a_worker_that_has_lost_its_round():
    run = training("ab")
    assert push_at(run, 10, "a", 1) is None
    run.state.fail(Failure(**run.caller("b"), base=0, epoch=1, reason="its loss is NaN"))
    assert pull_at(run, 10.1, "a") == 1


@pytest.mark.parametrize("paces", [(1, 3), (1, 1, 1, 3), (1, 1, 2, 50), (1, 1, 1e9, 1e9, 1e9)])
def test_slow_and_lost_workers_hold_nobody_up(paces):
    run = training(names := "abcde"[: len(paces)])
    pushes, _ = play(run, {name: pace / 10 for name, pace in zip(names, paces, strict=True)}, 10)
    assert pushes["a"] >= 99


def test_workers_that_are_out_of_step_fall_into_one_group():
    run, rng = Run(workers=8), random.Random(0)
    run.join(*(names := "abcdefgh"), rows=40)
    for name in names:
        run.now -= rng.uniform(0, 0.01)
        run.pull(name)
    _, sizes = play(run, {name: rng.uniform(0.085, 0.115) for name in names}, 2)
    assert set(sizes[3:]) == {8}


def test_a_worker_that_has_yet_to_pull_after_the_last_group_is_waited_for():
    run = training("ab")
    push_at(run, 1, "a", 0), push_at(run, 1, "b", 0)
    assert push_at(run, 2, "b", 0) is None


@pytest.mark.parametrize("options", [{"train_seconds": 0.0}, {"optimizer": optimizers.GradientAdam()}])
def test_raw_gradients_and_pushes_that_are_not_timed_never_wait(options):
    run = training("ab", **{name: value for name, value in options.items() if name == "optimizer"})
    assert push_at(run, 1, "a", 0.1, train_seconds=options.get("train_seconds", 1.0)) == 1


def test_a_push_counts_once_and_is_judged_by_itself():
    run = training("abc", normalized())
    push_at(run, 1, "a", 3, 6, 4)
    run.push("a", 3, 6, 4, seq=1)
    for poison, code in ((np.nan, "not_finite"), (1e6, "absurd")):
        with refused(code):
            push_at(run, 1, "b", poison, 0, 1)
    push_at(run, 1, "b", 0, 0, 1), push_at(run, 1, "c", 0, 0, 1)
    assert [run.weights[key].ravel()[0] for key in "012"] == [2, 2, 2]


@pytest.mark.parametrize("ending", ["snapshot", "flush", "close"])
def test_no_push_is_left_behind_in_an_open_group(ending):
    run = training("ab")
    push_at(run, 1, "a", 1)
    getattr(run.state, ending)()
    assert run.weights["0"].tolist() == [1.5] * 4
    saved = through_bytes(run.state.snapshot())
    assert (saved.version, saved.progress["a"].seq, saved.weights["0"][0]) == (1, 1, 1.5)


def test_the_weights_of_a_closed_epoch_hold_all_its_pushes():
    run = training("ab", epochs=3, barrier_plan=BarrierPlan(lockstep=False))
    push_at(run, 1, "a", 1, epoch=1), push_at(run, 1, "b", 1, epoch=1, offset=10), pull_at(run, 1, "a")
    push_at(run, 2, "b", 1, epoch=1)  # It would wait for the round that a has begun in epoch 2.
    assert run.state.epoch_barrier.weights(1).tensors["0"].tolist() == [2.5] * 4


@pytest.mark.parametrize("bound", [2, 3, 4])
def test_groups_keep_to_a_staleness_bound(bound):
    run, rng = training("abcde", max_staleness=bound), random.Random(bound)
    for _ in range(300):
        records = run.state.ledger.records
        run.now += rng.uniform(0, 0.1)
        run.state.close_group_if_due()
        if busy := [name for name in rng.sample("abcde", 5) if records[name].base is not None or run.pull(name)]:
            push_at(run, run.now, busy[0], 0)  # Raises if it is too stale.
    assert run.version < run.state.counters["applied"]


@pytest.mark.parametrize(
    ("deltas", "options", "moved"),
    [
        (np.eye(4), {}, [0.5] * 4),  # Independent, so the mean is lengthened to a worker's delta.
        (np.ones((4, 4)), {}, [1] * 4),
        ([[3] * 4, [-1] * 4] * 2, {}, [2] * 4),  # They are opposed, and the gain stops at the root of their number.
        (np.eye(4), {"learning_rate": 1.0}, [0.25] * 4),
        (np.eye(4), {"last": True}, [0.25] * 4),
    ],
)
def test_the_gain_follows_how_far_the_workers_agree(deltas, options, moved):
    optimizer = optimizers.Average(learning_rate=options.get("learning_rate"))
    run = training("abcd", model(np.ones(4, np.float32)), optimizer=optimizer, epochs=1)
    for worker, delta in zip("abcd", deltas, strict=True):
        push_at(run, 1, worker, delta, epoch=1, offset=0 if options.get("last") else 10)
    np.testing.assert_allclose(run.weights["0"] - 1, moved, atol=1e-6)
