import contextlib
import io
import tracemalloc

import numpy as np
import pytest

from sparktrain import optimizers
from sparktrain.embeddings.contents import Distribution
from sparktrain.embeddings.server import store
from sparktrain.embeddings.server.tables import gradient_slots
from sparktrain.state.snapshot import Snapshot
from tests.support.server import refused, through_bytes
from tests.support.tables import TableRun, entries, rows_of, with_tables

VECTOR_BYTES = 3 * 2 * 4 + 24


def test_a_vector_is_the_same_whoever_asks_first_and_is_stored_only_once_it_is_pushed():
    first, second = (TableRun(with_tables({"start": Distribution("normal", 0, 1)})) for _ in range(2))
    second.push_rows("a", rows_of([3, 9], 0))
    assert first.vectors([9, -4]) == second.vectors([9, -4]) != [0, 0]
    assert [run.state.tables.describe()["tables"][0]["rows"] for run in (first, second)] == [0, 2]
    assert {name: rows[0].tolist() for name, rows in second.fetch([9]).items() if name != "vectors"} == {
        "slots/momentum": [0, 0],
        "slots/accumulator": [0.5, 0.5],
    }


def test_a_vector_of_one_worker_moves_whole_among_eight_and_a_shared_one_decays_as_each_asks():
    run, workers = TableRun(workers=8), "abcdefgh"
    run.join(*workers, rows=100)
    for own, worker in enumerate(workers, 1):
        run.push_rows(worker, rows_of([0, own], 0.5 + 0.5 * 1, decays=0.5))  # Each has moved both from 1 to 1.5.
    assert run.vectors(range(1, 9)) == [1.5] * 8
    assert run.vectors([0]) == [2 - 0.5**8]


def test_each_vector_keeps_the_state_of_its_last_push():
    run = TableRun()
    run.push_rows("a", rows_of([1, 2], 0, momentum=-3, accumulator=4))
    run.push_rows("b", rows_of([2], 0, momentum=5, accumulator=6))
    run.push_rows("b", rows_of([1], 0))
    found = run.fetch([1, 2, 3])
    assert (found["slots/momentum"][:, 0].tolist(), found["slots/accumulator"][:, 0].tolist()) == (
        [-3, 5, 0],
        [4, 6, 0.5],
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Adam", "Adagrad"])
def test_the_servers_own_rules_on_a_vector_are_those_of_keras(name):
    import keras

    ours, theirs = getattr(optimizers, f"Gradient{name}"), getattr(keras.optimizers, name)
    run = TableRun(optimizer=(optimizer := ours(learning_rate=0.1)), slots=gradient_slots(optimizer))
    variable, reference = keras.Variable(np.ones((1, 2), np.float32)), theirs(0.1)
    for gradient in np.random.default_rng(0).normal(size=(4, 1, 2)).astype(np.float32):
        run.push_rows("a", rows_of([5], gradient))
        reference.apply([keras.ops.convert_to_tensor(gradient)], [variable])
    np.testing.assert_allclose(run.fetch([5])["vectors"], variable.numpy(), rtol=1e-4)


def test_a_push_of_vectors_counts_once_in_a_sequence_of_its_own_and_is_fenced():
    run = TableRun()
    run.join("a", attempt=1)
    run.push("a", 0.0)
    for _ in range(2):
        run.push_rows("a", rows_of([1], 0.5), seq=1, epoch=2, offset=64)
    with refused("wrong_seq"):
        run.push_rows("a", rows_of([1], 0.5), seq=3)
    run.join("a", attempt=2)
    with refused("superseded"):
        run.push_rows("a", rows_of([1], 0.5), generation=1)
    assert (run.vectors([1]), run.version) == ([1.5], 1)
    assert run.state.tables.pushes == {"applied": 1, "duplicate": 1, "rejected": 0, "clipped": 0}
    place = run.state.ledger.records["a"].resume_position()
    assert [getattr(place, name) for name in ("seq", "row_seq", "row_epoch", "row_offset")] == [2, 2, 1, 64]


@pytest.mark.parametrize(
    ("code", "bad", "words"),
    [
        ("not_finite", rows_of([1, 4], [[0], [np.nan]], "1"), "NaN or infinity as the deltas of id 4"),
        ("not_finite", rows_of([1], 0, "1", momentum=np.inf, accumulator=1), "as the slots/momentum of id 1"),
        ("negative_variance", rows_of([1], 0, "1", momentum=0, accumulator=-1), "a negative value"),
        ("absurd", rows_of([1, 2], [[0], [1e4]], "1"), "1e+04"),
        ("absurd", rows_of([1], 3e38, "1"), "3e+38"),
        ("wrong_id", rows_of([1, 10], 0, "1"), "the id 10, but its ids are 0 to 9"),
        ("wrong_id", rows_of([2, 2], 0, "1"), "each once"),
        ("wrong_tensors", rows_of([1], 0, "1", decays=1.5), "no number from 0 to 1"),
        ("wrong_tensors", rows_of([1], 0, "1", width=3), "needs deltas as float32[1, 2], not float32[1, 3]"),
        ("wrong_tensors", rows_of([1], 0, "1", momentum=0), "needs 1/slots/accumulator"),
        ("wrong_tensors", rows_of([1], 0, "1", vectors=0), "takes no 'vectors'"),
        ("wrong_tensors", {"1/ids": np.array([1])}, "needs 1/deltas"),
        ("wrong_tensors", {"1/ids": np.array(1)}, "one dimension"),
        ("wrong_tensors", rows_of([1], 0, "2"), "is frozen"),
        ("wrong_tensors", rows_of([1], 0, "3"), "names no table"),
    ],
)
def test_a_refused_push_changes_no_table(code, bad, words):
    run = TableRun(with_tables({}, {"input_dim": 10}, {"trainable": False}))
    run.push_rows("a", rows_of([1], 0.5) | rows_of([1], 0.5, "1"))
    before = run.frozen()
    with refused(code) as caught:
        run.push_rows("a", rows_of([1, 2], 0.5) | bad)
    assert words in str(caught.value)
    assert run.frozen() == before


def test_a_huge_push_is_taken_if_verified_and_an_unusual_one_is_clipped():
    run = TableRun()
    run.push_rows("a", rows_of([1], 0.02))
    run.push_rows("a", rows_of([2], 20))
    run.push_rows("a", rows_of([3], 1e4), verified=True)
    assert run.vectors([2, 3]) == pytest.approx([1.2, 10_001])
    assert [event["kind"] for event in run.state.events] == ["clipped"]


def test_at_the_cap_the_run_ends_with_the_reason_and_every_vector_intact():
    run = TableRun(memory=3 * VECTOR_BYTES)
    run.push_rows("a", rows_of([1, 2, 3], 0.5))
    run.push_rows("a", rows_of([1], 0.5))  # No new vector.
    before = run.frozen()
    with refused("tables_full") as caught:
        run.push_rows("a", rows_of([1, 4], 0.5))
    assert f"'items', has 3 vectors of {VECTOR_BYTES} bytes" in str(caught.value)
    assert (run.frozen(), run.state.failure_code, run.state.closed) == (before, "tables_full", True)


def test_prefetches_share_no_memory_with_each_other_or_the_table():
    run = TableRun()
    run.push_rows("a", rows_of([1], 0.5))
    first, second = run.fetch([1]), run.fetch([1])
    for rows in first.values():
        rows += 1
    run.push_rows("a", rows_of([1], 0.5))
    assert (second["vectors"][0, 0], run.vectors([1])) == (1.5, [2])


def test_a_prefetch_whose_reply_would_be_huge_is_refused_from_its_header():
    with refused("too_large"):
        TableRun().state.tables.check_prefetch(entries({"0/ids": np.broadcast_to(np.int64(0), (10**8,))}))


def test_a_push_allocates_for_its_own_vectors_and_not_for_the_table():
    run = TableRun()
    run.push_rows("a", rows_of(np.arange(200_000), 0.5))
    tracemalloc.start()
    run.push_rows("a", rows_of([5, 6], 0.5))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000
    assert run.vectors([4, 5]) == [1.5, 2]


def test_a_snapshot_that_is_read_while_vectors_change_has_those_of_its_own_moment():
    run, ids = TableRun(), np.arange(300_000)
    run.push_rows("a", rows_of(ids, 0.5, momentum=1, accumulator=2))
    with contextlib.ExitStack() as held:
        pieces = []
        for number, piece in enumerate(run.state.snapshot(held).encode(checksum=False).pieces):
            pieces.append(bytes(piece))
            run.push_rows("a", rows_of(np.arange(number, 500_000, 7), 0.25, momentum=3, accumulator=4))
    assert len(pieces) > 10
    data = b"".join(pieces)
    found = Snapshot.decode(io.BytesIO(data), len(data), checksum=False)
    assert (found.table_version, found.progress["a"].row_seq) == (1, 1)
    np.testing.assert_array_equal(found.tables["0"].ids, ids)
    values = {name: np.unique(rows).tolist() for name, rows in found.tables["0"].tensors.items() if name != "ids"}
    assert values == {"vectors": [1.5], "slots/momentum": [1], "slots/accumulator": [2]}


def test_pushes_wait_rather_than_let_a_slow_snapshot_double_the_table(monkeypatch):
    monkeypatch.setattr(store, "KEPT_BYTES", 0)
    run = TableRun()
    run.push_rows("a", rows_of(np.arange(100), 0.5))
    with contextlib.ExitStack() as held:
        run.state.snapshot(held)
        run.push_rows("a", rows_of(np.arange(30), 0.5))
        with refused("busy"):
            run.push_rows("a", rows_of([99], 0.5))
    run.push_rows("a", rows_of([99], 0.5))
    assert run.vectors([0, 98, 99]) == [2, 1.5, 2]


def test_a_checkpoint_brings_back_vectors_state_and_count_and_drops_another_optimizers_state():
    run = TableRun()
    run.push_rows("a", rows_of([-5, 8], 0.5, momentum=2, accumulator=3))
    saved = through_bytes(run.state.snapshot())
    again = TableRun(saved)
    again.push_rows("a", rows_of([8], 0.5), seq=1)
    assert (again.vectors([-5, 8, 9]), again.fetch([8])["slots/momentum"][0, 0]) == ([1.5, 1.5, 1], 2)
    assert TableRun(saved, slots={"momentum": 0.0}).fetch([8])["slots/momentum"][0, 0] == 0
