"""One real run with a slow, a killed and a late executor, on rows from a join that no worker holds all of."""

import pytest

from benchmarks import uneven

pytestmark = pytest.mark.slow

CASE, ROWS = "slow, killed and late", 10_000


def test_every_row_is_trained_in_each_epoch_by_processes_that_last_and_the_model_is_as_good():
    arguments = ["--rows", str(ROWS), "--padding", "900", "--batch-seconds", "0.06"]
    result = uneven.submit([CASE], arguments, dynamic=True)[CASE]
    assert result["least"] == uneven.EPOCHS
    assert result["mean"] < uneven.EPOCHS + 0.2
    assert sum(result["reported"]) == uneven.EPOCHS * ROWS

    executors = [name.partition("-")[0] for name in result["shares"]]
    assert len(executors) == len(set(executors)) >= 3  # One process on each, and more executors than at the start.
    assert result["killed"] in executors

    alone = uneven.classifier()
    alone.fit(*uneven.task(ROWS, 1), epochs=uneven.EPOCHS, batch_size=uneven.BATCH, verbose=0)
    assert result["accuracy"] > uneven.accuracy(alone) - 2
