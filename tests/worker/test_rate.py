import math

import pytest

from sparktrain.worker.rate import POWER, RECOVERY_PERIODS, Rate, Trial


def probed(total, workers, best=100.0, drift=0.0, epochs=1):
    """A rate for a model whose loss, in a short trial, is lowest at `best` times its own rate."""
    rate = Rate(total // epochs, epochs, scale=True)
    rate.probe(workers, lambda factor: Trial(abs(math.log(factor / best)), drift * factor))
    return rate


def factors(rate, workers, start, end):
    found = []
    while start + len(found) < end:
        factor, steps = rate.at(start + len(found), workers)
        found += [factor] * steps
    return found[: end - start]


def test_the_boost_warms_up_holds_and_fades_back_to_the_models_own_rate():
    found = factors(probed(4000, 16), 16, 0, 4000)
    assert found[0] < 1.3
    assert found[:100] == sorted(found[:100])
    assert set(found[100:3200]) == {16**POWER}
    assert found[3200:] == sorted(found[3200:], reverse=True)
    assert 1 <= found[-1] < 1.4


@pytest.mark.parametrize(("scale", "workers"), [(False, 16), (True, 1), (True, 0)])
def test_a_lone_or_unscaled_worker_keeps_the_models_rate(scale, workers):
    rate = Rate(500, 1, scale=scale)
    rate.probe(workers, lambda factor: pytest.fail("spent steps on a trial"))
    assert set(factors(rate, workers, 0, 500)) == {1.0}


@pytest.mark.parametrize(
    ("best", "expected"), [(0.5, 1), (1, 1), (1.9, 1), (2.5, 2), (4, 4), (8, 8), (1000, 32**POWER)]
)
def test_the_rate_rises_while_that_helps_and_twice_as_much_beats_the_models_own(best, expected):
    assert factors(probed(4000, 32, best), 32, 0, 200)[-1] == pytest.approx(expected)


def test_a_trial_that_diverges_allows_no_rise_and_is_not_repeated():
    rate = Rate(4000, 1, scale=True)
    rate.probe(8, lambda factor: Trial(math.inf, math.inf))
    rate.probe(16, lambda factor: pytest.fail("tried again"))
    assert set(factors(rate, 16, 0, 200)) == {1.0}


def test_the_boost_follows_the_workers_that_are_running():
    rate = probed(4000, 2)
    factors(rate, 2, 0, 200)
    assert rate.at(200, 2)[0] == pytest.approx(2**POWER)
    assert rate.at(200, 9)[0] == 2  # No more has been tried.
    rate.probe(9, lambda factor: Trial(1 / factor, 0.0))
    assert rate.at(300, 9)[0] == pytest.approx(9**POWER)


def test_a_retried_worker_warms_up_again_since_its_optimizer_is_new():
    assert factors(probed(4000, 16), 16, 1000, 1001)[0] < 1.3


def test_each_failure_halves_the_rate_and_clean_epochs_restore_it():
    rate = Rate(5, 20, scale=False)
    rate.failed()
    rate.failed()
    seen = []
    for _ in range(3 * RECOVERY_PERIODS):
        seen.append(rate.at(0, 4)[0])
        rate.round_done(1.0, 5)
    assert seen == [0.25] * RECOVERY_PERIODS + [0.5] * RECOVERY_PERIODS + [1.0] * RECOVERY_PERIODS


@pytest.mark.parametrize("epochs", [1, 20])
def test_a_loss_that_jumps_halves_the_boost(epochs):
    rate = probed(4000, 9, best=4, epochs=epochs)
    factors(rate, 9, 0, 200)
    for loss in (1.0, 0.9, 0.95):
        rate.round_done(loss, 256)
    assert rate.at(200, 9)[0] == 4.0
    rate.round_done(2.0, 256)
    assert rate.at(200, 9)[0] == 2.5


@pytest.mark.parametrize(("drift", "expected"), [(2.0, 1), (0.5, 2), (0.2, 4)])
def test_a_rate_is_not_raised_to_where_a_trial_rewrites_the_weights(drift, expected):
    assert factors(probed(4000, 32, drift=drift), 32, 0, 200)[-1] == expected


def test_a_short_run_has_its_boost_for_most_of_its_steps():
    assert factors(probed(72, 2), 2, 0, 72).count(2**POWER) > 36


def test_one_long_epoch_recovers_from_a_failure():
    rate = Rate(100_000, 1, scale=False)
    rate.failed()
    for _ in range(400):
        rate.round_done(1.0, 100)
    assert rate.at(40_000, 4)[0] == 1


def test_the_rest_of_an_epoch_after_a_retry_is_no_setback():
    rate = probed(4000, 9, best=4, epochs=20)
    factors(rate, 9, 0, 200)
    for steps in (30, 200, 200):
        rate.round_done(1.0, steps)
    assert rate.at(500, 9)[0] == 4
