import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from sparktrain.embeddings.server.columns import GrowingArray, Index

IDS = st.one_of(st.integers(-(2**63), 2**63 - 1), st.integers(-20, 20))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.lists(IDS, max_size=40), max_size=8))
def test_the_index_agrees_with_a_dict(batches):
    index, expected = Index(), {}
    for batch in batches:
        assert index.find(np.array(batch, np.int64)).tolist() == [expected.get(one, -1) for one in batch]
        new = [one for one in dict.fromkeys(batch) if one not in expected]
        index.add(np.array(new, np.int64))
        expected |= {one: len(expected) + number for number, one in enumerate(new)}
    assert index.find(np.array(list(expected), np.int64)).tolist() == list(range(len(expected)))


def test_the_index_holds_many_ids_that_differ_only_in_their_high_bits():
    index, ids = Index(), np.arange(300_000) << 40
    for part in np.array_split(ids, 7):
        index.add(part)
    np.testing.assert_array_equal(index.find(ids), np.arange(len(ids)))
    assert (index.find(ids + 1) == -1).all()


def test_an_index_with_a_bound_gives_the_same_answers_as_it_fills_up():
    index, ids = Index(1000), np.random.default_rng(0).permutation(1000)
    for end in range(50, 1001, 50):
        index.add(ids[end - 50 : end])
        assert index.find(ids).tolist() == [*range(end), *[-1] * (1000 - end)]


def test_a_growing_array_keeps_its_values_as_it_grows_also_while_a_view_is_held():
    column = GrowingArray(np.float32, (2,))
    column.array[0] = 7
    column.reserve(10_000)
    held = column.array
    column.reserve(100_000)
    assert len(column.array) >= 100_000
    assert (column.array[0].tolist(), column.array[1:].any(), held[0].tolist()) == ([7, 7], False, [7, 7])
