from dataclasses import replace

import pytest

from sparktrain import settings
from sparktrain.driver.following.choices import Choices
from sparktrain.driver.launcher import Setup
from sparktrain.server.load import METER
from tests.support.server import Run


@pytest.mark.parametrize(
    ("workers", "loads", "handshake", "advice"),
    [
        (2, [2.0], None, None),  # One transfer in each direction.
        (64, [5.0], None, None),
        (20, [10.0], None, "The weight server is the limit: on average, 10.0 of 20 workers"),
        (20, [10.0], None, "Use num_servers=4,"),
        (20, [10.0, 3.0], {"seed": 0}, "List 8 hosts in ps,"),
        (4, [4.0], None, "Use num_servers=4,"),  # More servers than workers could not help.
        (4, [4.0] * 4, None, None),
    ],
)
def test_a_fit_whose_workers_queue_at_the_servers_names_once_how_many_to_use(caplog, workers, loads, handshake, advice):
    (run := Run(workers=workers)).join(*map(str, range(workers)))
    status = replace(run.status, servers=[replace(METER.status(at, 0), load=load) for at, load in enumerate(loads)])
    setup = Setup(workers, handshake=handshake)
    choices = Choices(setup, settings.Training(), settings.Schedule(), None, None, scales=False)
    for _ in range(2):
        choices.warn_of_load(status)
    assert [advice in message for message in caplog.messages] == [True] * bool(advice)
