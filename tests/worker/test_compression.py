"""A worker's `Compression` against the server's state, and through the real server."""

import numpy as np
import pytest

from benchmarks.simulation import DirectClient
from sparktrain.protocol.client import Client, Pulled
from sparktrain.protocol.messages import EpochDecision, Pull, Push
from sparktrain.state.merging.keyframes import KEYFRAME_ROUNDS
from sparktrain.state.plan import BarrierPlan
from sparktrain.worker.compression import SLOW_PULLS, Compression
from tests.support.server import Run, model, refused, serving

SHAPE = (64, 128)
# The most by which a worker's weights are off after moves of 0.01, and the share of the bytes in a reply.
ERROR, SHARE = {"int8": 1e-3, "int4": 4e-3}, {"int8": 0.258, "int4": 0.142}


@pytest.fixture(params=["int8", "int4"])
def codec(request):
    return request.param


def start(shape=SHAPE):
    """A kernel, a bias, and a moving variance that is as large as the kernel."""
    kernel = np.random.default_rng(0).normal(size=shape).astype("float32")
    return model(kernel, np.ones(128, "float32"), ("variance", np.full(SHAPE, 1e-9, "float32")))


class Worker:
    def __init__(self, client, codec, name="0"):
        self.client, self.name, self.seq, self.sizes = client, name, 0, []
        self.compression = Compression(start().layout, codec)

    def pull(self):
        return self._took(self.client.pull(Pull(worker=self.name, **self.compression.fields)))

    def push(self, delta):
        update = {"0": delta.astype("float32"), "1": np.full(128, 1e-3, "float32"), "2": self.base.tensors["2"].copy()}
        push = Push(
            worker=self.name,
            seq=self.seq + 1,
            base=self.base.version,
            rows=1,
            epoch=1,
            **self.compression.fields,
        )
        self._took(self.client.push(push, self.compression.encode(update), {}))
        self.compression.applied()
        self.seq += 1

    def _took(self, pulled):
        self.sizes.append(sum(one.nbytes for name, one in pulled.tensors.items() if name[0] == "0") / (4 * 64 * 128))
        self.base = self.compression.received(pulled)
        return self.base.tensors


def test_rounding_piles_up_neither_on_the_server_nor_on_a_worker(codec):
    run, rng, pushes = Run(start()), np.random.default_rng(1), 1000
    (worker := Worker(DirectClient(run.state), codec)).pull()
    steady = np.full(SHAPE, 1e-5)  # Beside the first column, each push would round this to nothing.
    expected = run.weights["0"].astype("float64")
    for _ in range(pushes):
        steady[:, 0] = rng.normal(0, 0.01, 64)
        worker.push(steady)
        expected += steady
        assert np.abs(worker.base.tensors["0"] - run.weights["0"]).max() < ERROR[codec]
    np.testing.assert_allclose(run.weights["0"], expected, atol=3e-4 if codec == "int8" else ERROR[codec])
    assert all(np.array_equal(worker.base.tensors[key], run.weights[key]) for key in "12")
    assert np.mean(worker.sizes) < SHARE[codec] + 0.002 + (codec == "int8") / KEYFRAME_ROUNDS


def test_what_rounding_lost_of_a_huge_push_does_not_come_back_after_it_was_clipped(codec):
    run, rng = Run(start()), np.random.default_rng(1)
    (worker := Worker(DirectClient(run.state), codec)).pull()
    for scale in (1e-3, 1e-3, 20, 1e-3):
        before = run.weights["0"]
        worker.push(rng.normal(0, scale, SHAPE))
    assert run.state.counters["clipped"] == 1
    assert np.std(run.weights["0"] - before) == pytest.approx(1e-3, rel=0.1)


def test_a_worker_that_has_missed_keyframes_catches_up(codec):
    run = Run(start(), workers=2)
    early, late = (Worker(DirectClient(run.state), codec, name) for name in "01")
    early.pull(), late.pull()
    for _ in range(3 * KEYFRAME_ROUNDS):
        early.push(np.random.default_rng(early.seq).normal(0, 0.01, SHAPE))
    np.testing.assert_allclose(late.pull()["0"], run.weights["0"], atol=ERROR[codec])
    for missed in range(1, 12):
        for _ in range(missed):
            early.push(np.random.default_rng(early.seq).normal(0, 0.01, SHAPE))
        np.testing.assert_array_equal(late.pull()["0"], early.base.tensors["0"])


def test_weights_that_a_callback_has_set_arrive_exactly(codec):
    run = Run(start(), epochs=2, barrier_plan=BarrierPlan(lockstep=False))
    (worker := Worker(DirectClient(run.state), codec)).pull()
    worker.push(np.ones(SHAPE))
    pruned = run.weights["0"] * (run.weights["0"] > 1)
    run.state.release_epoch(1, EpochDecision(), {}, {"0": pruned})
    assert np.array_equal(worker.pull()["0"], pruned)


def test_the_real_server_guards_few_bits_and_still_serves_float32(codec):
    with serving(start()) as http:
        (worker := Worker(client := Client(http.server.local, 30), codec)).pull()
        for code, value in (("not_finite", np.nan), ("not_finite", np.inf), ("absurd", 1e9)):
            with refused(code):
                worker.push(np.where(np.arange(128) == 5, value, np.zeros(SHAPE)))
        short = {"0": np.zeros(SHAPE, "int8"), "0/scales": np.zeros(63, "float32")}
        for wrong in (short, *({"0": np.ones(shape, "uint8")} for shape in (0, 5, 40, SHAPE))):
            with refused("wrong_tensors"):
                client.push(Push(worker="0", seq=1, base=0, rows=1), worker.base.tensors | wrong, {})
        worker.push(np.full(SHAPE, 0.21875))  # Both round it to itself.
        np.testing.assert_allclose(client.weights().tensors["0"], start().weights["0"] + 0.21875, atol=1e-6)
        np.testing.assert_allclose(worker.base.tensors["0"], start().weights["0"] + 0.21875, atol=1e-6)
        assert worker.sizes == pytest.approx([1, SHARE[codec]], abs=0.001)


@pytest.mark.parametrize(
    ("shape", "speeds", "on"),
    [
        ((1024, 1024), [1e8] * SLOW_PULLS, True),
        ((1024, 1024), [1e8, 1e9, *[1e8] * 9], False),
        (SHAPE, [1e6] * 9, False),
    ],
    ids=["slow link", "fast link, mostly busy", "small model"],
)
def test_auto_compresses_only_where_the_link_is_never_fast(shape, speeds, on):
    snapshot = start(shape)
    compression = Compression(snapshot.layout, "auto")
    for speed in speeds:
        assert not compression.on
        compression.received(Pulled(0, snapshot.weights, None, seconds=snapshot.layout.nbytes / speed))
    assert compression.on is on
