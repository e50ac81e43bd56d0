import pytest

from sparktrain.worker.learning_rate import BackOff


@pytest.mark.parametrize(("epoch_steps", "epochs"), [(1000, 100), (16_000, 1)])
def test_each_failure_halves_the_rate_and_clean_steps_restore_it(epoch_steps, epochs):
    back_off, seen = BackOff(epoch_steps, epochs), []
    back_off.failed()
    back_off.failed()
    for _ in range(20):
        seen.append(back_off.factor)
        back_off.pushed(1000)
    assert seen == [0.25] * 5 + [0.5] * 5 + [1.0] * 10
