"""Workers that train on while their push is under way."""

import keras
import numpy as np
import pytest

from benchmarks.simulation import LateExchange
from sparktrain import settings
from sparktrain.framework.training import blended
from sparktrain.protocol.messages import Refusal
from sparktrain.worker import overlap
from sparktrain.worker.loop import Loop
from tests.support.server import model as snapshot_of
from tests.support.worker import Bench, accuracy, blobs, take_turns

X, Y = blobs(650)


@pytest.fixture(autouse=True)
def late(monkeypatch):
    monkeypatch.setattr(overlap, "SMALLEST_BYTES", 0)
    monkeypatch.setattr(Loop, "exchange", LateExchange)


def bench_of(**options):
    keras.utils.set_random_seed(0)
    layers = [
        keras.layers.Dense(8, use_bias=False),
        keras.layers.BatchNormalization(),
        keras.layers.Dense(3, "softmax"),
    ]
    model = keras.Sequential([keras.Input((4,)), *layers])
    model.compile(keras.optimizers.SGD(0.1, momentum=0.5), "sparse_categorical_crossentropy")
    return Bench(model, X, Y, **{"epochs": 2, "frequency": 10, "optimizer": "average", "jit_compile": False} | options)


def test_a_lone_worker_ends_with_the_weights_and_losses_that_it_has_when_it_waits(monkeypatch):
    def trained():
        worker = (bench := bench_of()).worker()
        steps = sum(worker.run())
        losses = [one["loss"][0] for one in bench.state.history.means.values()]
        return bench.merged().get_weights(), losses, steps, bool(worker._state.overlapped_seconds)

    weights, *rest = trained()
    monkeypatch.setattr(overlap, "SMALLEST_BYTES", 1 << 30)
    expected, losses, *waiting = trained()
    assert (rest, waiting) == ([pytest.approx(losses, rel=1e-4), 82, True], [82, False])
    for found, wanted in zip(weights, expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


@pytest.mark.parametrize("code", ["rolled_back", "absurd", "not_finite", "NaN ahead"])
def test_a_fault_in_mid_exchange_loses_no_row_and_counts_none_twice(code):
    bench = bench_of(workers=2)
    trainer = bench.trainer()
    first, second = bench.worker(0, trainer), bench.worker(1)
    push, struck = first._client.push, []

    def faulty(message, *rest):
        if not struck:
            struck.append(code)
            if code != "NaN ahead":
                raise Refusal(code, "injected")
            trainer.model.weights[0].assign(trainer.model.weights[0] * np.nan)
        return push(message, *rest)

    first._client.push = faulty
    take_turns(first.run(), second.run())
    assert struck
    assert len(bench.events("round_failed")) == (code in ("not_finite", "NaN ahead"))
    assert sum(one.progress.rows_trained for one in bench.state.ledger.records.values()) == 2 * len(X)
    assert accuracy(bench.merged(), X, Y) > 0.95


def test_a_blend_keeps_the_workers_own_move_and_no_variance_turns_negative():
    layout = snapshot_of(np.zeros(2, "float32"), ("variance", np.ones(2, "float32"))).layout
    merged, pushed, now = (
        {"0": np.float32(trained), "1": np.float32(variance)}
        for trained, variance in (([0.1, 5], [1, 1]), ([0.7, 1], [9, 2]), ([0.7, 3], [4, 3]))
    )
    found = {one.key: blended(one, merged[one.key], pushed[one.key], now[one.key], np) for one in layout.merged}
    assert (found["0"].tolist(), found["1"].tolist()) == ([np.float32(0.1), 7], [1, 2])


def test_rounds_that_must_begin_with_the_servers_weights_do_not_overlap():
    layout = snapshot_of(np.zeros(2, "float32")).layout
    found = [{}, {"mode": "synchronous"}, {"max_staleness": 2}]
    assert [overlap.overlaps(layout, settings.training(**one)) for one in found] == [True, False, False]


def test_the_real_exchange_raises_on_the_workers_thread():
    def requests():
        yield 0
        raise Refusal("superseded", "by a later attempt")

    with pytest.raises(Refusal, match="later attempt"):
        list(overlap.Exchange(requests()).wait())
