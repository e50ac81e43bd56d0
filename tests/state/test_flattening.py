import numpy as np
import pytest

from sparktrain.state.merging.flattening import flatten


def flattened(matrix, gain, most):
    flat = np.array(matrix).reshape(-1)
    flatten(flat, np.shape(matrix), gain, most)
    return flat.reshape(np.shape(matrix))


@pytest.mark.parametrize("shape", [(3, 50), (50, 3), (5, 5, 2, 3)])
def test_singular_values_grow_by_the_most_and_are_clipped_to_the_norm(shape):
    left, _, right = np.linalg.svd(np.random.default_rng(0).normal(size=shape).reshape(-1, shape[-1]), False)
    # The squared norm goes from 17.01 to 4 times that. The weakest takes 0.64, and the others share the rest.
    level = np.sqrt((4 * 17.01 - 0.64) / 2)
    found = flattened(((left * [4, 1, 0.1]) @ right).reshape(shape), 2, 8)
    np.testing.assert_allclose(found.reshape(-1, shape[-1]), (left * [level, level, 0.8]) @ right, atol=1e-9)


@pytest.mark.parametrize("shape", [(70, 100), (100, 70), (1, 9), (9, 1)])
def test_a_move_that_all_goes_one_way_keeps_its_direction(shape):
    rng = np.random.default_rng(0)
    delta = np.outer(rng.normal(size=shape[0]), rng.normal(size=shape[1])).astype(np.float32)
    np.testing.assert_allclose(flattened(delta, 1.5, 8), 1.5 * delta, atol=1e-3)


def test_entries_of_an_embedding_that_no_row_used_stay_still():
    delta = np.random.default_rng(0).normal(size=(200, 40)).astype(np.float32)
    delta[::2] = 0
    found = flattened(delta, 2, 8)
    assert not found[::2].any()
    assert np.linalg.norm(found) == pytest.approx(2 * np.linalg.norm(delta))


@pytest.mark.parametrize("size", [0.0, 1e-30, 1e19])
def test_extreme_values_stay_finite(size):
    with np.errstate(all="ignore"):
        assert np.isfinite(flattened(size * np.eye(40, dtype=np.float32), 2, 8)).all()
