import random

import numpy as np
import pytest

from sparktrain.protocol.claims import ShardsReady
from sparktrain.state.ledger import ABSENT_SECONDS, SILENT_SECONDS
from tests.support.server import Run, model, refused, through_bytes
from tests.support.shards import ShardRun, synchronous


def test_a_round_commits_once_as_the_mean_by_rows():
    run = synchronous(40, 40)
    run.push("0", 1, rows=30, epoch=1, offset=1)
    assert (run.version, run.pull("0")) == (0, None)
    run.push("1", -1, rows=10, epoch=1, offset=1)
    assert run.pull("0").number == 1
    assert run.weights["0"].tolist() == [1.5] * 4


def test_a_worker_is_in_a_round_once_even_if_its_task_is_retried():
    run = synchronous(40, 40)
    run.push("0", 1, epoch=1, offset=1)
    run.push("0", 1, seq=1, epoch=1, offset=1)
    run.start("0"), run.claim("0")
    assert run.pull("0") is None
    with refused("wrong_seq"):
        run.push("0", 1, epoch=1, offset=1)
    run.push("1", 0, epoch=1, offset=1)
    assert run.weights["0"].tolist() == [1.5] * 4


def test_a_refused_push_leaves_the_open_round_as_it_was():
    run = synchronous(40, 40)
    run.push("0", 1, epoch=1, offset=1)
    with refused("not_finite"):
        run.push("1", np.nan, epoch=1, offset=1)
    run.push("1", 0, epoch=1, offset=1)
    assert run.weights["0"].tolist() == [1.5] * 4


def test_a_round_waits_for_a_late_node_until_it_turns_out_to_have_no_rows():
    run = ShardRun(None, workers=2, synchronous=True)
    run.state.set_shards(ShardsReady(digest="", node="0"), [20])
    run.join("0"), run.claim("0"), run.commit("0", delta=1)
    assert run.pull("0") is None
    run.state.set_shards(ShardsReady(digest="", node="1"), [0])
    run.state.close_group_if_due()
    assert run.pull("0").tensors["0"].tolist() == [2] * 4


def test_rounds_do_not_wait_for_a_worker_that_has_no_rows_left_and_it_starts_no_epoch_early():
    run = synchronous(10, 20, epochs=2)
    run.commit("0", delta=1), run.commit("1", 10, delta=1)
    assert (run.version, run.claim("0").state) == (1, "wait")
    run.commit("1", delta=1)
    assert (run.version, run.weights["0"][0], run.claim("0").epoch) == (2, 2.5, 2)


def test_a_round_waits_neither_for_a_worker_with_no_slot_nor_for_long_for_a_lost_one():
    run = ShardRun([60], workers=3, slots=2, synchronous=True)
    for name in "01":
        run.claim(name), run.commit(name)
    run.claim("1"), run.claim("0"), run.commit("0")
    assert (run.version, run.pull("0")) == (1, None)
    run.wait(ABSENT_SECONDS + 2, "0")
    run.pull("0"), run.state.close_group_if_due()
    assert run.pull("0").number == 2
    run.finish({"0": 100})
    assert run.each_row_once([60], 1)


def test_an_open_round_is_in_a_checkpoint_and_in_the_final_weights():
    run = synchronous(40, 40)
    run.push("0", 1, epoch=1, offset=1)
    saved = through_bytes(run.state.snapshot())
    assert (saved.progress["0"].seq, saved.weights["0"][0]) == (1, 1.5)
    assert run.weights["0"][0] == 1
    run.state.close()
    assert run.weights["0"][0] == 1.5


def test_a_checkpoint_of_half_a_round_does_not_pass_for_one_of_the_whole_round():
    run = synchronous(40, 40)
    run.push("0", 1, epoch=1, offset=1)
    half = run.state.snapshot()
    run.push("1", 1, epoch=1, offset=1)
    assert half.version < run.state.snapshot().version


def test_an_open_round_that_would_overflow_stops_neither_a_checkpoint_nor_the_end_of_the_run():
    run = synchronous(40, 40, start=model(np.full(2, 60_000, np.float16)))
    run.push("0", 60_000, epoch=1, offset=1)
    assert run.state.snapshot().weights["0"].tolist() == [60_000] * 2
    run.state.close()
    assert run.weights["0"].tolist() == [60_000] * 2
    assert run.state.events[-1]["kind"] == "not_finite"


def test_a_rollback_empties_the_open_round():
    run = synchronous(40, 40)
    run.push("0", 1, epoch=1, offset=1)
    run.push("1", 1, epoch=1, offset=1)
    run.push("0", 1, base=0, epoch=1, offset=1)
    run.fail("1", untouched=True)
    assert run.pull("0").tensors["0"].tolist() == [1] * 4


def test_a_push_beyond_the_staleness_bound_is_refused():
    run = Run(max_staleness=1)
    run.push("a", 0)
    run.push("a", 0, base=0)
    with refused("too_stale"):
        run.push("a", 0, base=0)


@pytest.mark.parametrize("bound", [0, 1, 2, 5])
def test_under_a_bound_no_work_is_wasted_and_every_worker_gets_its_turns(bound):
    workers, rng = "abcd", random.Random(bound)
    run = Run(workers=4, max_staleness=bound)
    run.join(*workers, rows=10)
    training, most_at_once = {}, 0
    order = list(workers)
    for _ in range(200):
        for worker in order:
            if worker not in training and (version := run.pull(worker)):
                training[worker] = version.number
        most_at_once = max(most_at_once, len(training))
        done = rng.choice(sorted(training))
        run.push(done, 0, base=training.pop(done))  # Raises if it is too stale.
        order = [done, *rng.sample(workers, 4)]  # The reply to a push is always the first pull after it.
    assert most_at_once == min(4, bound + 1)
    assert min(record.progress.seq for record in run.state.ledger.records.values()) >= 30


def test_a_worker_that_has_been_let_in_may_pull_again():
    run = Run(workers=2, max_staleness=0)
    run.join("a", "b")
    assert [run.pull(worker) is not None for worker in "aba"] == [True, False, True]


def test_a_dead_worker_holds_the_others_back_only_until_it_counts_as_silent():
    run = Run(workers=3, max_staleness=0)
    run.join("training", "waiting", "alive")
    assert [run.pull(worker) is not None for worker in ("training", "waiting", "alive")] == [True, False, False]
    run.now += SILENT_SECONDS + 1
    assert run.pull("alive") is not None
