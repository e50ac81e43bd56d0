import numpy as np
import pytest

from sparktrain.state.merging.rate import RateFactor


def factors(losses, workers=32, noise=0.01, left=1.0):
    """After each of the groups with these mean losses."""
    rate, rng, found = RateFactor(), np.random.default_rng(0), []
    for loss in losses:
        rate.merged(rng.normal(loss, noise, workers).tolist(), share=1.0, workers=workers, left=left)
        found.append(rate.value)
    return found


def test_it_creeps_up_to_a_limit_also_on_a_plateau():
    found = factors([0.69] * 40)
    assert found[:2] == pytest.approx([1.1, 1.21])
    assert found[22:] == pytest.approx([8] * 18)


def test_a_lone_worker_keeps_the_models_rate():
    assert set(factors([1.0] * 20, workers=1)) == {1}


@pytest.mark.parametrize("offset", [0, -2])
def test_a_loss_that_rises_halves_it_and_it_then_recovers(offset):
    found = factors(np.array([1.0] * 30 + [1.2] + [1.0] * 9) + offset)
    assert [found[29], found[30], found[-1]] == pytest.approx([8, 4, 8])


def test_a_loss_that_creeps_up_is_noticed_too():
    assert max(factors(1.02 ** np.arange(60))) < 2


def test_noise_in_the_workers_losses_seldom_halves_it():
    assert np.mean(factors([1.0] * 200, workers=8, noise=0.5)[20:]) > 0.75 * 8**0.6


@pytest.mark.parametrize(("left", "factor"), [(0.25, 8), (0.125, 4.5), (0, 1)])
def test_it_returns_to_one_by_the_end(left, factor):
    assert factors([1.0] * 30, left=left)[-1] == pytest.approx(factor)
