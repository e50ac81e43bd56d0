import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from sparktrain.protocol.slicing import SLACK, SMALLEST_CUT, Slicing, union
from tests.support.server import model

SHAPES = st.sampled_from(
    [(), (0,), (7,), (300_000,), (1, 200_000), (400, 400), (3, 3, 128, 128), (50, 20), (70_000, 2)]
)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(SHAPES, min_size=1, max_size=6), st.integers(1, 9))
def test_every_value_is_on_one_server_and_the_slices_are_even(shapes, servers):
    start = model(*(np.arange(np.prod(shape), dtype=np.float32).reshape(shape) for shape in shapes))
    slicing = Slicing(start.layout, servers)
    parts = [slicing.cut(start.weights, server) for server in range(servers)]
    for part, dealt, layout in zip(parts, slicing.dealt(slicing.cut(start.weights)), slicing.layouts, strict=True):
        assert {key: one.shape for key, one in part.items()} == {one.key: one.shape for one in layout.weights}
        assert part.keys() == dealt.keys()
    np.testing.assert_equal(slicing.joined(union(parts)), start.weights)
    largest = max(one.nbytes for one in slicing.layouts)
    assert largest <= SLACK * start.layout.nbytes / servers + 4 * SMALLEST_CUT


def test_tensors_that_share_out_evenly_stay_whole():
    start = model(*(np.zeros((512, 512), np.float32) for _ in range(6)))
    assert Slicing(start.layout, 3).layout == start.layout


def test_the_leader_holds_whatever_a_push_could_overflow():
    large = np.zeros((512, 512), np.float32)
    start = model(large.astype(np.float16), ("statistic", large), ("counter", large), ("fixed", large), large)
    assert [one.key for one in Slicing(start.layout, 2).layouts[0].weights] == ["0", "1", "2", "3"]


def test_ids_in_any_pattern_spread_evenly():
    for ids in (np.arange(40_000), np.arange(40_000) * 1024, -np.arange(40_000)):
        rows = Slicing(model(np.zeros(1, np.float32)).layout, 4).rows_of(ids)
        assert sorted(np.concatenate(rows)) == list(range(len(ids)))
        assert max(map(len, rows)) < 10_400
