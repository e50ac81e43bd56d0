"""Attempts against a real server."""

import contextlib
import threading
from dataclasses import replace

import keras
import pytest

from sparktrain.driver.server_process import ServerProcess
from sparktrain.errors import ServerError
from sparktrain.model import weights
from sparktrain.protocol.claims import ShardsReady
from sparktrain.protocol.client import Client
from sparktrain.protocol.messages import Caller, Join
from sparktrain.settings import Listen
from sparktrain.worker import attempt, device
from tests.support.worker import Bench, accuracy, blobs

pytestmark = pytest.mark.slow
X, Y = blobs(320)


@pytest.fixture
def bench():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, "softmax")])
    model.compile(keras.optimizers.Adam(0.05), "sparse_categorical_crossentropy")
    bench = Bench(model, X, Y, epochs=5)
    server = ServerProcess(Listen(host="127.0.0.1", token="secret"), bench.plan, bench.start)
    with contextlib.ExitStack() as stack:
        stack.callback(server.stop)
        bench.config, bench.client = replace(bench.config, address=server.address), Client(server.address, 10)
        bench.client.set_shards(ShardsReady(digest="", everywhere=True), bench.cut()[0].sizes)
        bench.client.place(Caller(worker="0"))
        yield bench


def run(bench, number, serialized=None, **changes):
    one = attempt.Attempt(0, number, replace(bench.config, **changes), bench.rows())
    one.run(device.Assignment("auto", None), serialized or (lambda: bench.serialized), bench.signature, started=0.0)


def test_a_superseded_attempt_changes_nothing_and_ends_only_when_the_work_is_done(bench, monkeypatch):
    monkeypatch.setattr(attempt, "STANDBY_SECONDS", 0.02)
    standing_by, worker = threading.Event(), Client.worker
    monkeypatch.setattr(Client, "worker", lambda *passed: standing_by.set() or worker(*passed))

    def overtaken():
        bench.client.join(Join(worker="0", attempt=2, rows=len(X)))
        return bench.serialized

    first = threading.Thread(target=run, args=(bench, 1, overtaken), daemon=True)
    first.start()
    assert standing_by.wait(60)
    assert bench.client.status().version == 0
    assert first.is_alive()

    run(bench, 2)
    first.join(60)
    assert not first.is_alive()
    final = bench.client.status()
    assert final.pushes.applied == 5
    assert (final.workers[0].steps, final.workers[0].device) == (100, "cpu")
    weights.write(bench.model, bench.client.weights().tensors)
    assert accuracy(bench.model, X, Y) > 0.95


def test_a_retry_of_a_finished_worker_builds_no_model_and_pushes_nothing(bench):
    run(bench, 1)
    run(bench, 2, serialized=lambda: pytest.fail("built a model"))
    assert bench.client.status().version == 5


def test_a_worker_of_another_run_is_turned_away(bench):
    with pytest.raises(ServerError, match="another run"):
        run(bench, 1, run="earlier")
    assert bench.client.status().workers[0].generation == 0
