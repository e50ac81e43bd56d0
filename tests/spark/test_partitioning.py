import numpy as np
import pytest

from sparktrain.spark.partitioning import Partitioner

RECORD = np.dtype([("0", "int64")])


def partition(partitioner, sizes, batch=100, skipped=0):
    """Row numbers per worker, from source partitions of these sizes, and the count of rows skipped."""
    shards, total, first = [[] for _ in range(partitioner.workers)], 0, 0
    for source, size in enumerate(sizes):
        rows = np.arange(first, first := first + size).view(RECORD)
        batches = [(rows[start : start + batch], skipped) for start in range(0, max(size, 1), batch)]
        for worker, records, count in partitioner.partition(source, batches):
            shards[worker] += np.frombuffer(records, "int64").tolist()
            total += count
    return shards, total


@pytest.mark.parametrize("workers", [1, 3, 16])
@pytest.mark.parametrize("sizes", [[1001], [0, 950, 7], [1] * 48])
def test_every_row_goes_to_one_worker_evenly_and_in_its_order(workers, sizes):
    shards, _ = partition(Partitioner(workers, 0, keep_partitions=False), sizes, batch=7)
    assert sorted(row for shard in shards for row in shard) == list(range(sum(sizes)))
    assert max(map(len, shards)) - min(map(len, shards)) <= (1 if len(set(sizes)) == 1 else len(sizes))
    assert all(shard == sorted(shard) for shard in shards)


def test_labels_that_are_sorted_or_take_turns_reach_every_worker_alike():
    shards, _ = partition(Partitioner(4, 0, keep_partitions=False), [4000, 4000])
    for shard in map(np.array, shards):
        for labels in (shard % 4, shard // 2000):
            np.testing.assert_allclose(np.bincount(labels) / len(shard), 0.25, atol=0.04)


def test_a_seed_gives_the_same_shards_again_and_another_seed_does_not():
    first, again, other = (partition(Partitioner(3, seed, keep_partitions=False), [300, 50]) for seed in (1, 1, 2))
    assert first == again != other


def test_kept_partitions_stay_as_they_are():
    assert partition(Partitioner(3, 0, keep_partitions=True), [2, 0, 3])[0] == [[0, 1], [], [2, 3, 4]]


def test_skipped_rows_count_once_even_where_no_row_is_left():
    assert partition(Partitioner(4, 0, keep_partitions=False), [0, 200], skipped=5)[1] == 3 * 5
