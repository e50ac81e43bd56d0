import numpy as np
import pytest

from sparktrain import optimizers
from sparktrain.state import gain
from tests.support.server import Run, model


def amplified(matrix, most):
    flat = np.array(matrix).reshape(-1)
    gain.amplify(flat, np.shape(matrix), 1.0, most)
    return flat.reshape(np.shape(matrix))


@pytest.mark.parametrize("shape", [(3, 50), (50, 3), (5, 5, 2, 3)])
def test_each_singular_value_is_multiplied_by_its_own_factor(shape):
    rng, values = np.random.default_rng(0), np.array([4.0, 1.0, 0.01])
    left, _, right = np.linalg.svd(rng.normal(size=shape).reshape(-1, shape[-1]), full_matrices=False)
    factors = 6 / (1 + 5 * values**2 / np.linalg.norm(values**2))
    assert factors == pytest.approx([1.0, 4.57, 6.0], abs=0.01)
    found = amplified(((left * values) @ right).reshape(shape), 6)
    np.testing.assert_allclose(found.reshape(-1, shape[-1]), (left * values * factors) @ right, atol=1e-9)


@pytest.mark.parametrize("shape", [(70, 100), (100, 70), (1, 9), (9, 1)])
def test_a_move_that_all_goes_one_way_gets_no_gain(shape):
    rng = np.random.default_rng(0)
    delta = np.outer(rng.normal(size=shape[0]), rng.normal(size=shape[1])).astype(np.float32)
    np.testing.assert_allclose(amplified(delta, 6), delta, atol=1e-4)


def test_entries_of_an_embedding_that_no_row_used_stay_still():
    delta = np.random.default_rng(0).normal(size=(200, 40)).astype(np.float32)
    delta[::2] = 0
    found = amplified(delta, 6)
    assert not found[::2].any()
    assert 2 < np.linalg.norm(found) / np.linalg.norm(delta) < 6


@pytest.mark.parametrize("size", [0.0, 1e-30, 1e19])
def test_extreme_values_stay_finite(size):
    with np.errstate(all="ignore"):
        assert np.isfinite(amplified(size * np.eye(40, dtype=np.float32), 6)).all()


@pytest.mark.parametrize(("rate", "strong", "weak"), [(None, 0.891, 4.0), (1.0, 1.0, 1.0)])
def test_the_server_applies_it_unless_the_optimizer_has_a_rate(rate, strong, weak):
    run = Run(model(np.ones((2, 2), np.float32)), workers=8, optimizer=optimizers.Average(learning_rate=rate))
    run.join(*"01234567")
    run.push("0", np.diag([0.8, 0.008]))
    np.testing.assert_allclose(run.weights["0"] - 1, np.diag([0.1 * strong, 0.001 * weak]), atol=2e-5)
