import gevent
import pytest

from sparktrain.server import updates
from tests.support.server import refused


def test_permits_go_in_order_of_arrival_except_to_a_checkpoint():
    permits, order = updates.Permits(1 << 30), []

    def visit(name):
        with permits.take(first=name == "checkpoint"):
            order.append(name)
            gevent.sleep(0)

    gevent.joinall([gevent.spawn(visit, name) for name in [*"abcdef", "checkpoint"]], timeout=5, raise_error=True)
    assert order == [*"abcd", "checkpoint", *"ef"]


def test_a_job_that_fails_does_not_stop_the_queue():
    queue = updates.UpdateQueue()
    with pytest.raises(ZeroDivisionError):
        queue.submit(lambda: 1 / 0)
    assert queue.submit(lambda: "next") == "next"


def test_a_flush_that_cannot_finish_says_so(monkeypatch):
    monkeypatch.setattr(updates, "FLUSH_SECONDS", 0.01)
    queue = updates.UpdateQueue()
    with queue.arriving(), refused("busy"):
        queue.flush(lambda: None)
