import numpy as np
import pytest

from sparktrain.protocol.quantization import CODECS

each_codec = pytest.mark.parametrize("codec", CODECS.values(), ids=CODECS)


def round_trip(codec, values, **options):
    return codec.decode("k", codec.encode("k", values, **options), values.shape, plus=options.get("minus"))


def share_sent(codec, values):
    return sum(one.nbytes for one in codec.encode("k", values).values()) / values.nbytes


@each_codec
@pytest.mark.parametrize("shape", [(1, 1), (3, 128), (37, 111), (300, 301)])
def test_each_value_is_within_half_a_step_of_its_own_blocks_scale(codec, shape):
    rng, size = np.random.default_rng(0), np.prod(shape)
    scales = 10.0 ** rng.integers(-20, 20, codec.blocks_in(size)).repeat(codec.block)[:size]
    values = (rng.uniform(-1, 1, size) * scales).astype("float32").reshape(shape)
    assert (np.abs(round_trip(codec, values) - values).reshape(-1) <= 0.503 * scales / codec.largest_code).all()


def test_the_bytes_are_a_quarter_or_a_seventh_and_in_4_bits_only_rows_that_changed_count():
    table = np.random.default_rng(0).normal(size=(1000, 64)).astype("float32")
    assert [share_sent(one, table) for one in CODECS.values()] == pytest.approx([0.258, 0.142], abs=0.001)
    table[np.arange(1000) % 50 > 0] = 0
    assert share_sent(CODECS["int4"], table) == pytest.approx(0.142 / 50 + 0.001, abs=0.0002)
    assert np.array_equal(round_trip(CODECS["int4"], table).any(axis=1), table.any(axis=1))


@each_codec
def test_zeros_stay_zero_and_a_difference_is_rounded_by_its_own_size(codec):
    base = np.random.default_rng(0).normal(size=(8, 128)).astype("float32")
    moved = base.copy()
    moved[3] += 1e-4
    assert np.array_equal(round_trip(codec, moved, minus=base)[4:], base[4:])
    np.testing.assert_allclose(round_trip(codec, moved, minus=base), moved, atol=1e-6, rtol=0)
    assert not round_trip(codec, np.zeros((2, 200), "float32")).any()


@each_codec
@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf])
def test_what_is_not_finite_does_not_become_finite(codec, bad):
    values = np.ones((2, 150), "float32")
    values[1, 140] = bad
    assert not np.isfinite(round_trip(codec, values)[1, 140])


@each_codec
def test_the_error_that_is_left_is_what_was_not_sent(codec):
    values = np.random.default_rng(0).normal(size=(5, 77)).astype("float32")
    np.testing.assert_allclose(round_trip(codec, left := values.copy(), leave_error=True) + left, values, atol=1e-6)
