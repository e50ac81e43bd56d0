from collections import Counter
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sparktrain.state.scheduling import division
from tests.support.shards import ShardRun


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=12).filter(sum), st.integers(1, 5))
def test_each_further_row_moves_one_shard_on_by_one_and_a_pass_ends_with_all(sizes, lanes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(division, "LANES", lanes)
        steps = [division.positions(sizes, 7, trained) for trained in range(2 * sum(sizes) + 1)]
    for before, after in pairwise(steps):
        assert sorted(new - old for old, new in zip(before, after, strict=True)) == [0] * (len(sizes) - 1) + [1]
    assert (steps[sum(sizes)], steps[-1]) == (sizes, [2 * size for size in sizes])


def test_a_small_window_on_many_shards_touches_one_of_each_lane_and_every_workers_part():
    found = division.positions([50_000] * 4096, 0, 256_000)
    assert sum(map(bool, found)) == division.LANES
    assert {sum(found[start : start + 64]) for start in range(0, 4096, 64)} == {4000}


def test_the_rule_that_checkpoints_count_in_stays_as_it_is(monkeypatch):
    monkeypatch.setattr(division, "LANES", 2)
    assert division.positions([5, 7, 6, 4], 3, 35) == [5, 14, 8, 8]


@pytest.mark.parametrize("speeds", [None, {"0": 400.0, "1": 100.0, "2": 100.0}])
def test_epochs_go_on_through_the_rows_and_into_the_next_pass(speeds):
    sizes = [130, 0, 170, 100]
    run = ShardRun(sizes, workers=3, epochs=5, epoch_rows=160, everywhere=False)
    run.finish(speeds)

    assert Counter(epoch for epoch, _, _ in run.trained.elements()) == dict.fromkeys(range(1, 6), 160)
    twice = [(shard, position) for shard, size in enumerate(sizes) for position in range(2 * size)]
    assert sorted(row[1:] for row in run.trained.elements()) == twice
    assert speeds or not run.fetches
