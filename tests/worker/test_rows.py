import tracemalloc

import numpy as np
import pytest

from sparktrain.data import records
from sparktrain.data.signature import Field, Signature
from sparktrain.errors import StorageError
from sparktrain.worker.ragged_rows import rows_for
from sparktrain.worker.rows import Passes, Rows

RECORD = Signature((Field("features", (50,), "float32"), Field("label", (), "int64"))).record
IN_MEMORY, ON_DISK = 1 << 30, 100_000
either_way = pytest.mark.parametrize("budget", [IN_MEMORY, ON_DISK])


def packed(first, end):
    records = np.zeros(end - first, RECORD)
    records["1"] = np.arange(first, end)
    records["0"] = records["1"][:, None]
    return records.tobytes()


def filled(budget, sources=(0, 1, 2), folder=None):
    rows = Rows(RECORD, budget, folder)
    for source in sources:
        for first in range(1000 * source, 1000 * source + 1000, 250):
            rows.add(source, packed(first, first + 250))
    return rows


def labels(rows, seed, skip=0, step=77):
    feed = rows.epoch(None if seed is None else np.random.default_rng(seed), skip)
    taken = [feed(min(step, rows.count - start)) for start in range(skip, rows.count, step)]
    x, y = (np.concatenate(column) for column in zip(*taken, strict=True))
    assert (x == y[:, None]).all()
    return y


@either_way
def test_each_epoch_has_every_row_once_in_a_new_order(budget):
    rows = filled(budget)
    assert rows.spilled == (budget == ON_DISK)
    first, second = labels(rows, 1), labels(rows, 2)
    assert sorted(first) == sorted(second) == list(range(3000))
    assert (first == second).mean() < 0.01


@either_way
def test_sorted_rows_come_out_mixed_from_the_first_batch_on(budget):
    order = labels(filled(budget), 1)
    assert set(order[:64] // 1000) == {0, 1, 2}
    assert abs(np.corrcoef(order, np.arange(3000))[0, 1]) < 0.15


@either_way
def test_a_retry_sees_the_same_order_however_the_sources_arrive(budget):
    assert (labels(filled(budget, (2, 0, 1)), 5, skip=1234) == labels(filled(budget), 5)[1234:]).all()


@either_way
def test_without_shuffling_rows_keep_their_order(budget):
    assert (labels(filled(budget, (1, 2, 0)), None) == np.arange(3000)).all()


@either_way
@pytest.mark.parametrize("seed", [None, 5])
def test_the_digests_are_the_same_exactly_when_the_order_is(budget, seed):
    rows = filled(budget)
    for other_seed in (None, 5, 6):
        for other in (filled(IN_MEMORY, (2, 0, 1)), filled(2 * IN_MEMORY), filled(ON_DISK), filled(2 * ON_DISK)):
            same = (labels(other, other_seed) == labels(rows, seed)).all()
            assert other.digests(other_seed)[0] == rows.digests(seed)[0]
            assert (other.digests(other_seed)[1] == rows.digests(seed)[1]) == same


def test_the_digest_of_the_rows_follows_their_values_and_not_their_chunks_or_padding():
    record = Signature((Field("features", (3,), "float32"), Field("label", (), "int64"))).record

    def digest(labels, padding=0, cut=0):
        data = bytearray([padding]) * (record.itemsize * len(labels))
        records, rows = np.frombuffer(data, record), Rows(record, IN_MEMORY)
        records["0"], records["1"] = 1, labels
        for part in (data[: cut * record.itemsize], data[cut * record.itemsize :]):
            rows.add(0, part)
        return rows.digests(0)[0]

    assert digest([1, 2, 3]) == digest([1, 2, 3], padding=7, cut=2)
    assert len({digest(labels) for labels in ([1, 2, 3], [1, 3, 2], [1, 2, 4], [1, 2])}) == 4


def test_a_partition_twenty_times_the_budget_stays_within_it():
    budget, rows_per_add = 1 << 20, 200
    tracemalloc.start()
    try:
        rows = Rows(RECORD, budget)
        for first in range(0, 20 * budget // RECORD.itemsize, rows_per_add):
            rows.add(0, packed(first, first + rows_per_add))
        feed = rows.epoch(np.random.default_rng(0))
        total = sum(int(feed(rows_per_add)[1].sum()) for _ in range(rows.count // rows_per_add))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert total == sum(range(rows.count))
    assert peak < budget


def test_spilling_leaves_no_file_behind_even_if_the_worker_is_killed(tmp_path):
    assert filled(ON_DISK, folder=str(tmp_path)).spilled
    assert not list(tmp_path.iterdir())


def test_a_disk_that_cannot_take_the_rows_names_the_remedy(tmp_path):
    with pytest.raises(StorageError, match=r"cannot spill.*missing.*\n.*memory_budget"):
        filled(ON_DISK, folder=str(tmp_path / "missing"))


def test_a_feed_goes_on_into_the_next_pass_and_pads_both_parts_alike():
    signature = Signature((Field("features", (None,), "int32"),))
    rows, sizes = rows_for(signature, 1 << 20), [3, 1, 2]
    part = records.Part("x", np.arange(1, 7), counts=np.array(sizes))
    rows.add(0, *records.as_bytes(records.pack(signature, [[part]], skip=False)[0]))

    assert Passes(rows, None, 4)(3)[0].tolist() == [[4, 0, 0], [5, 6, 0], [1, 2, 3]]
