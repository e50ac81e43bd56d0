import pytest

from sparktrain.state.workload import Workload
from tests.support.shards import ShardRun


def started(rows, counted="auto", start=0, end=1000, dies=True):
    run = ShardRun(rows, workers=len(rows), workload=Workload(10, "auto", counted, start, end, dies))
    for name in run.names:
        run.pull(name)
    return run.state


@pytest.mark.parametrize("end", [4000, 1060, None])
def test_a_schedule_counts_the_steps_of_the_run_wherever_it_ends(end):
    state = started([10_000] * 4, end=end, dies=end == 4000)
    assert (state.schedule.counts, list(state.events)) == ("run", [])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"end": 2000}, "50% of it learns nothing. Lengthen the schedule, or if it is sized for one worker, pass"),
        ({"start": 1000, "counted": "worker"}, "from step 1000 to 2000, so 100% of it learns nothing"),
    ],
)
def test_a_fit_that_would_train_at_a_rate_of_zero_is_warned_of(options, words):
    (event,) = started([10_000] * 4, **options).events
    assert words in event["message"]
    assert not started([10_000] * 4, **options, dies=False).events
