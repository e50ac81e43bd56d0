"""Which faults cost one executor, and which end the work."""

import pytest

from sparktrain.errors import ClusterError, DataError, StorageError
from sparktrain.spark.failures import ExecutorTraceback
from sparktrain.spark.fitting.triage import Fault, Triage


class Executors:
    def __init__(self, count):
        self.all, self.excluded = set(map(str, range(count))), set()
        self.exclude, self.is_excluded = self.excluded.add, self.excluded.__contains__

    def usable(self):
        return self.all - self.excluded


def fault(executor, host=None, kind=DataError):
    return Fault(kind("It broke."), host or f"host{executor}", str(executor))


def test_an_executor_is_given_up_once_with_its_host_and_cause_but_never_the_last(caplog):
    triage, first = Triage(executors := Executors(2)), fault(1, "10.0.0.1")
    first.error.__cause__ = ExecutorTraceback("", "node-a")
    assert [triage.judge(first), triage.judge(first)] == [True, True]
    assert caplog.messages == ["Giving up executor 1 on node-a (10.0.0.1), and going on with the others. It broke."]
    with pytest.raises(DataError, match="It broke"):
        triage.judge(fault(0), others_work=True)
    assert executors.excluded == {"1"}


def test_an_error_that_follows_the_work_ends_it_on_the_third_host_of_a_hundred():
    triage = Triage(Executors(100))
    for executor in range(8):  # Two hosts, of four executors each.
        assert triage.judge(fault(executor, f"host{executor // 4}"))
    with pytest.raises(DataError):
        triage.judge(fault(8))


def test_full_disks_and_faults_that_are_far_apart_do_not_add_up():
    now = [0.0]
    triage = Triage(executors := Executors(20), 600, lambda: now[0])
    for executor in range(5):
        triage.judge(fault(executor, kind=StorageError))
    for executor in range(5, 10):
        now[0] += 301
        triage.judge(fault(executor))
    assert len(executors.excluded) == 10


@pytest.mark.parametrize("executor", [None, "lost"])
def test_an_executor_that_cannot_be_excluded_costs_its_worker_while_others_work(executor, caplog):
    triage, failure = Triage(executors := Executors(2)), Fault(ClusterError("It died."), "node-b", executor)
    assert not triage.judge(failure, others_work=True)
    assert "node-b, so the others take its rows. It died." in caplog.text
    with pytest.raises(ClusterError):
        triage.judge(failure)
    assert not executors.excluded
