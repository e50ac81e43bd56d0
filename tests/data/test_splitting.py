import numpy as np
import pytest

from sparktrain.data.splitting import Split


def held(split, partitions):
    pieces = [[(np.array(rows, [("0", "i4")]), 0)] for rows in partitions]
    return sorted(
        row for at, some in enumerate(pieces) for piece, _ in split.side(True, at, some) for row in piece["0"]
    )


def test_the_rows_that_are_held_out_depend_on_neither_order_nor_partitions():
    rows = np.random.default_rng(0).permutation(1000)
    assert held(Split(0.2), [np.arange(1000)]) == held(Split(0.2), np.split(rows, 8))
    assert len(held(Split(0.2), [rows])) == pytest.approx(200, abs=40)


def test_each_of_a_few_distinct_rows_is_split_in_proportion():
    assert np.bincount(held(Split(0.2), [np.arange(1000) % 4] * 2)) == pytest.approx([100] * 4, abs=8)


def test_a_salt_splits_copies_that_each_have_a_partition_to_themselves():
    assert not Split(0.2).is_fair(len(held(Split(0.2), [[7]] * 500)), 500)
    assert Split(0.2).is_fair(len(held(Split(0.2, 1), [[7]] * 500)), 500)


def test_rows_that_come_twice_stay_together():
    rows = np.arange(500)
    assert held(Split(0.2), [np.tile(rows, 2)]) == held(Split(0.2), [rows, rows])
