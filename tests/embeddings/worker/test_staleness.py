from collections import deque

import numpy as np
import pytest

from sparktrain.embeddings.worker.staleness import StalenessCompensation
from tests.support.tables import TableRun, rows_of

IDS = np.arange(50)


def errors_with(workers, fitted, windows):
    """Every row is in every batch, its best value is 0, and each window removes `fitted` of its error, with noise."""
    run, rng, errors = TableRun(slots={}), np.random.default_rng(0), []
    under_way = deque((str(name), StalenessCompensation(), run.fetch(IDS)["vectors"]) for name in range(workers))
    for _ in range(windows):
        name, fitting, before = under_way.popleft()
        deltas = (-fitted * before + rng.normal(0, 0.002, before.shape)).astype("float32")
        decays = fitting.shares(IDS, np.full(len(IDS), 32), before, deltas)
        run.push_rows(name, rows_of(IDS, deltas + decays[:, None] * before, decays=decays))
        under_way.append((name, fitting, rows := run.fetch(IDS)["vectors"]))
        errors.append(float(np.abs(rows).mean()))
    return errors


@pytest.mark.parametrize("workers", [2, 8, 32])
@pytest.mark.parametrize("fitted", [1.0, 0.5, 0.2])
def test_rows_that_every_worker_fits_settle_at_any_staleness(workers, fitted):
    errors = errors_with(workers, fitted, 20 * workers)
    assert max(errors) < 1
    assert errors[-1] < 0.02


def test_small_moves_from_many_workers_add_up_to_much_of_what_one_process_would_make():
    one_process, averaged = 0.995**160, 0.995**20
    assert one_process * 0.95 < errors_with(8, 0.005, 160)[-1] < (one_process + averaged) / 2


def test_a_lone_workers_moves_are_applied_as_they_are():
    assert errors_with(1, 0.3, 4) == pytest.approx([0.7**n for n in range(1, 5)], abs=1e-3)
