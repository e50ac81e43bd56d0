import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from sparktrain.protocol.client import Client
from sparktrain.protocol.messages import Join, Pull, Push
from tests.support.relay import wait_until
from tests.support.server import serving
from tests.support.shards import serving_synchronously


def test_a_held_pull_is_a_sign_of_life_and_is_answered_when_the_round_closes():
    with serving_synchronously() as http, ThreadPoolExecutor(1) as pool:
        waiter, other = (Client(http.server.local, 300) for _ in range(2))
        first, second = ({"worker": name, "generation": 1} for name in "01")
        delta = {"0": np.ones(4, "float32")}
        assert waiter.push(Push(**first, seq=1, base=0, rows=1, epoch=1, offset=1), delta, {}) is None
        pulled = pool.submit(wait_until, lambda: waiter.pull(Pull(**first)))
        wait_until(lambda: waiter.held)
        time.sleep(1)
        wait_until(lambda: other.worker("0").silent_seconds < 0.5, seconds=20)
        assert not pulled.done()
        other.push(Push(**second, seq=1, base=0, rows=1, epoch=1, offset=1), delta, {})
        assert (pulled.result(30).version, waiter.held) == (1, False)


def test_a_worker_that_hangs_up_while_it_waits_is_no_longer_taken_for_alive():
    with serving_synchronously() as http:
        client = Client(http.server.local, 0.5)
        client.push(
            Push(worker="0", generation=1, seq=1, base=0, rows=1, epoch=1, offset=1), {"0": np.ones(4, "float32")}, {}
        )
        with http.open("GET", "/v1/weights", worker="0", generation=1, hold_seconds=50):
            time.sleep(0.5)

        def is_silent():
            http.post("/v1/workers/1/beat", generation=1)  # Or the hold would end because nobody is heard.
            return Client(http.server.local, 30).worker("0").silent_seconds > 2

        wait_until(is_silent, seconds=20)


def test_a_group_that_waits_for_a_lost_worker_is_closed_by_the_servers_own_clock():
    with serving(workers=2) as http:
        client = Client(http.server.local, 300)
        alive, lost = ({"worker": name, "generation": client.join(Join(worker=name)).generation} for name in "01")
        client.pull(Pull(**alive)), client.pull(Pull(**lost))
        time.sleep(1)
        push = Push(**alive, seq=1, base=0, rows=1, train_seconds=1.0)
        assert client.push(push, {"0": np.ones(4, "float32")}, {}) is None
        assert client.pull(Pull(**alive)).tensors["0"].tolist() == [1.5] * 4
