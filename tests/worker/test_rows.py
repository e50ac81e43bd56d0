import functools
import operator
import tracemalloc

import numpy as np
import pytest

from sparktrain.data import records, shards
from sparktrain.data.signature import Field, Signature
from sparktrain.errors import StorageError
from sparktrain.settings import Schedule
from sparktrain.state.scheduling.spans import Span, whole
from sparktrain.worker.rows import Rows

SIGNATURE = Signature((Field("features", (50,), "float32"), Field("label", (), "int64")))
IN_MEMORY, ON_DISK = 1 << 30, 100_000
SOURCES = {0: range(1000), 1: range(1000, 1100), 2: range(1100, 3000)}
COUNTS = {source: len(labels) for source, labels in SOURCES.items()}
either_way = pytest.mark.parametrize("budget", [IN_MEMORY, ON_DISK])


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 1 << 16)


def pieces(labels):
    for first in range(0, len(labels), 250):
        packed = np.zeros(len(some := labels[first : first + 250]), SIGNATURE.record)
        packed["0"], packed["1"] = np.array(some)[:, None], some
        yield packed, 0


def cut(arrangement, sources=SOURCES):
    censuses = {source: shards.Census() for source in sources}
    cells = [
        cell
        for source, labels in sources.items()
        for _, cell in shards.cells(source, pieces(labels), 8, censuses[source], arrangement, cell_bytes=5000)
    ]
    return functools.reduce(operator.add, censuses.values()).manifest(arrangement.streams), cells


def streams(arrangement, budget=IN_MEMORY, seed=None, epoch=1, folder=None):
    """The labels of each stream. The cells arrive in reverse."""
    manifest, cells = cut(arrangement)
    rows = Rows(SIGNATURE, manifest, range(len(manifest.sizes)), budget, folder)
    rows.receive(cells[::-1])
    assert rows.spilled == (budget == ON_DISK)
    x, y = rows.take(seed, epoch, whole(manifest.sizes))
    assert (x == y[:, None]).all()
    return [part.tolist() for part in np.split(y, np.cumsum(manifest.stream_rows))[: arrangement.streams]]


@either_way
def test_partitions_that_stay_together_keep_their_order_without_shuffling(budget):
    assert streams(shards.Arrangement(3, COUNTS), budget) == [list(labels) for labels in SOURCES.values()]


@either_way
def test_with_shuffling_each_is_mixed_from_the_first_batch_on_and_anew_each_epoch(budget):
    first, second = (streams(shards.Arrangement(3), budget, 0, epoch) for epoch in (1, 2))
    assert list(map(sorted, first)) == list(map(sorted, second)) == [list(labels) for labels in SOURCES.values()]
    assert np.ptp(first[2][:32]) > 1500
    assert np.mean(np.equal(first[2], second[2])) < 0.02


@pytest.mark.parametrize("count", [1, 2, 7])
def test_ordered_rows_are_dealt_evenly_so_that_all_workers_go_through_them_together(count):
    found = streams(shards.Arrangement(count, COUNTS, dealt=True))
    assert sorted(np.concatenate(found)) == list(range(3000))
    for labels in found:
        assert [label // count for label in labels] == list(range(len(labels)))
        assert np.mean(np.array(labels) % 2) == pytest.approx(0.5, abs=0.08)


def test_the_digest_of_ordered_rows_follows_their_order_and_not_their_partitions():
    def digest(*parts):
        arrangement = shards.Arrangement(2, {n: len(part) for n, part in enumerate(parts)}, dealt=True)
        return cut(arrangement, dict(enumerate(parts)))[0].digest(0, Schedule(shuffle=False))

    assert digest([1, 2, 3, 4]) == digest([1], [2, 3, 4])
    assert len({digest(labels) for labels in ([1, 2, 3, 4], [3, 2, 1, 4], [1, 2, 3, 5], [1, 2, 3])}) == 4


def test_streams_divide_a_short_epoch_by_steps_so_their_digest_has_the_batch_size():
    for arrangement, count in ((shards.POOL, 1), (shards.Arrangement(3), 2)):
        schedules = (Schedule(batch_size=batch, steps_per_epoch=3200 // batch) for batch in (32, 64))
        assert len({cut(arrangement)[0].digest(0, one) for one in schedules}) == count


def test_a_stream_twenty_times_the_budget_stays_within_it():
    budget, count = 1 << 20, (20 << 20) // SIGNATURE.record.itemsize
    manifest, cells = cut(shards.Arrangement(1, {0: count}), {0: range(count)})
    tracemalloc.start()
    try:
        rows = Rows(SIGNATURE, manifest, range(len(manifest.sizes)), budget)
        rows.receive(cells)
        total = sum(int(rows.take(None, 1, [span])[1].sum()) for span in whole(manifest.sizes))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert total == sum(range(count))
    assert peak < budget


def test_spilling_leaves_no_file_behind_even_if_the_worker_is_killed(tmp_path):
    manifest, cells = cut(shards.POOL)
    (rows := Rows(SIGNATURE, manifest, range(len(manifest.sizes)), ON_DISK, str(tmp_path))).receive(cells)
    assert rows.spilled
    assert not list(tmp_path.iterdir())


def test_a_disk_that_cannot_take_the_rows_names_the_remedy(tmp_path):
    with pytest.raises(StorageError, match=r"cannot spill.*missing.*\n.*memory_budget"):
        streams(shards.Arrangement(3), ON_DISK, folder=str(tmp_path / "missing"))


def test_a_span_goes_on_into_the_next_pass_and_both_parts_are_padded_alike():
    signature = Signature((Field("features", (None,), "int32"),))
    packed = records.pack(signature, [[records.Part("x", np.arange(1, 7), counts=np.array([3, 1, 2]))]], skip=False)
    manifest, cells = shards.in_one_stream(lambda: iter([packed]), shuffle=False)
    (rows := Rows(signature, manifest, [0], 1 << 20)).receive(cells)
    assert rows.take(None, 1, [Span(0, 4, 7)])[0].tolist() == [[4, 0, 0], [5, 6, 0], [1, 2, 3]]
