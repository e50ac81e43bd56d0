"""From pieces of packed rows, through cells, to the rows that a worker reads."""

import functools
import operator
import pickle

import numpy as np
import pytest

from sparktrain.data import ragged, shards
from sparktrain.data.fingerprint import Fingerprint
from sparktrain.data.signature import Field, Signature
from sparktrain.errors import DataError
from sparktrain.settings import Schedule
from sparktrain.state.scheduling.spans import Span
from sparktrain.worker.rows import Rows

# With padding between the fields, which may hold anything.
PLAIN = Signature((Field("features", (), "int8"), Field("label", (), "int64")))
TEXTS = Signature((Field("features", (), "string"), Field("label", (), "int64")))


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 8192)


def packed(signature, labels):
    records = np.zeros(len(labels), signature.record)
    records["1"] = labels
    return ragged.join(records, {0: [b"x" * (label % 7) for label in labels]}) if signature.ragged else records


def cut(signature, partitions, parts=8):
    cells, censuses = [], [shards.Census() for _ in partitions]
    for source, labels in enumerate(partitions):
        pieces = [(packed(signature, labels[start : start + 300]), 1) for start in range(0, len(labels), 300)]
        cells += [cell for _, cell in shards.cells(source, pieces, parts, censuses[source])]
    return cells, functools.reduce(operator.add, censuses).manifest()


def held(signature, cells, manifest, which=None, budget=1 << 30):
    rows = Rows(signature, manifest, range(len(manifest.sizes)) if which is None else which, budget)
    rows.receive(cells)
    return rows


def labels_of(rows, manifest, epoch=1, seed=0):
    return rows.take(seed, epoch, [Span(shard, 0, size) for shard, size in enumerate(manifest.sizes)])[1].tolist()


@pytest.mark.parametrize("signature", [PLAIN, TEXTS], ids=["plain", "ragged"])
def test_shards_are_the_same_whatever_the_order_partitions_and_memory(signature):
    labels = np.append(np.arange(5000), np.arange(100))  # A few rows come twice.
    cells, manifest = cut(signature, [labels])
    other_cells, other = cut(signature, np.array_split(np.random.default_rng(0).permutation(labels), 7), parts=64)
    rows, spilled = held(signature, cells, manifest), held(signature, other_cells[::-1], other, budget=1 << 15)

    assert len(manifest.sizes) >= 8
    assert (rows.spilled, spilled.spilled, manifest.skipped) == (False, True, 17)
    assert manifest.digest(0, Schedule()) == other.digest(0, Schedule()) != other.digest(1, Schedule())
    assert manifest.fingerprint == Fingerprint.of(packed(signature, labels))
    first = labels_of(rows, manifest)
    assert first == labels_of(spilled, other)
    assert sorted(first) == sorted(labels_of(rows, manifest, epoch=2)) == sorted(labels)
    assert labels_of(rows, manifest, epoch=2) != first != labels_of(rows, manifest, seed=1)
    assert sorted(rows.sample(np.random.default_rng(0))(len(labels))[1]) == sorted(labels)


def test_the_keys_that_checkpoints_count_in_never_change():
    digests = [cut(signature, [np.arange(3000) % 500])[1].sums[:2] for signature in (PLAIN, TEXTS)]
    assert digests == [[9842750280550392161, 7703269875437727416], [3732533530948786598, 8115561635218422481]]


@pytest.mark.parametrize("labels", [np.arange(8000) // 2000, np.arange(8000) % 4], ids=["sorted", "in_turns"])
def test_rows_of_which_few_are_distinct_reach_every_shard_alike(labels):
    cells, manifest = cut(PLAIN, np.array_split(labels, 3))
    rows = held(PLAIN, cells, manifest)
    assert max(manifest.sizes) < 1.3 * min(manifest.sizes)
    for shard, size in enumerate(manifest.sizes):
        np.testing.assert_allclose(np.bincount(rows.take(0, 1, [Span(shard, 0, size)])[1]) / size, 0.25, atol=0.08)


def test_a_census_is_sent_in_a_size_that_follows_its_rows():
    sizes = []
    for rows in (0, 10, 5000):
        list(shards.cells(0, [(packed(PLAIN, np.arange(rows)), 2)], 1, census := shards.Census()))
        sizes.append(len(sent := pickle.dumps(census)))
        received = shards.Census() + pickle.loads(sent)
        assert (received.manifest(), received.is_clumped) == (census.manifest(), census.is_clumped)
    assert sizes[0] < sizes[1] < 1500


def test_a_worker_keeps_only_its_own_shards():
    cells, manifest = cut(PLAIN, [np.arange(5000)], parts=2)
    rows = held(PLAIN, cells, manifest, which=[3])
    assert rows.count == len(rows.sample(None)(rows.count)[1]) == manifest.sizes[3]
    assert list(rows._parts) == [3]


@pytest.mark.parametrize("again", [np.arange(4999), np.arange(1, 5001)], ids=["fewer", "others"])
def test_rows_that_differ_when_spark_reads_them_again_are_an_error(again):
    with pytest.raises(DataError, match="reading the data again gave other rows"):
        held(PLAIN, cut(PLAIN, [again])[0], cut(PLAIN, [np.arange(5000)])[1])
