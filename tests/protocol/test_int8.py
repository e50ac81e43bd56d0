import numpy as np
import pytest

from sparktrain.protocol import int8


def round_trip(values, **options):
    return int8.decode("k", int8.encode("k", values, **options), plus=options.get("minus"))


@pytest.mark.parametrize("shape", [(1, 1), (3, 128), (37, 111), (300, 301)])
def test_each_value_is_within_a_254th_of_its_own_blocks_largest(shape):
    rng, size = np.random.default_rng(0), np.prod(shape)
    scales = 10.0 ** rng.integers(-20, 20, int8.blocks_in(size)).repeat(int8.BLOCK)[:size]
    values = (rng.uniform(-1, 1, size) * scales).astype("float32").reshape(shape)
    assert (np.abs(round_trip(values) - values).reshape(-1) <= scales / 253).all()
    assert sum(one.nbytes for one in int8.encode("k", values).values()) == size + 4 * int8.blocks_in(size)


def test_zeros_stay_zero_and_a_difference_is_rounded_by_its_own_size():
    base = np.random.default_rng(0).normal(size=(8, 128)).astype("float32")
    moved = base.copy()
    moved[3] += 1e-4
    assert np.array_equal(round_trip(moved, minus=base)[4:], base[4:])
    np.testing.assert_allclose(round_trip(moved, minus=base), moved, atol=1e-6, rtol=0)
    assert not round_trip(np.zeros((2, 200), "float32")).any()


@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf])
def test_what_is_not_finite_does_not_become_finite(bad):
    values = np.ones((2, 150), "float32")
    values[1, 140] = bad
    assert not np.isfinite(round_trip(values)[1, 140])


def test_the_error_that_is_left_is_what_was_not_sent():
    values = np.random.default_rng(0).normal(size=(5, 77)).astype("float32")
    np.testing.assert_allclose(round_trip(left := values.copy(), leave_error=True) + left, values, atol=1e-6)
