"""The routes through which a driver gives an epoch its results, and its callbacks' weights."""

import numpy as np
import pytest
import safetensors.numpy

from sparktrain.state.plan import BarrierPlan
from sparktrain.state.workload import Workload
from tests.support.server import body_of, floats, model, serving


@pytest.fixture
def http():
    start = model(floats(1, 1), ("fixed", floats(0)))
    with serving(
        start, workers=2, epochs=2, barrier_plan=BarrierPlan(lockstep=True), workload=Workload(10, "epoch")
    ) as http:
        yield http


def push(http, worker, epoch, state=None, **fields):
    tensors = {"0": floats(0, 0)}
    if state is not None:
        tensors |= {"metrics/state": state, "metrics/description": np.zeros(1, np.uint8)}
    body = safetensors.numpy.save(tensors, {"metrics": '{"hits": 3}'})
    return http.push(body, worker=worker, epoch=epoch, seq=epoch, **fields)


def test_states_are_summed_once_and_results_replace_the_means_unless_a_push_had_none(http):
    assert push(http, "a", 1, floats(3, 1)).error == (400, "wrong_tensors")
    for worker in "aab":
        push(http, worker, 1, np.array([3.0, 1.0]))
    push(http, "a", 2)
    push(http, "b", 2, np.array([3.0, 1.0]))
    assert http.get("/v1/epochs/1/metric-state").tensors["metrics/state"].tolist() == [6, 2]
    assert http.get("/v1/epochs/2/metric-state").tensors == {}

    results = safetensors.numpy.save({"hits": np.array(6.0), "f1": np.array([0.25, 0.75])})
    half_a_character = results.replace(b'"hits":{"dtype"', rb'"\ud83d":{"dtype"')
    half_a_character = (int.from_bytes(results[:8], "little") + 2).to_bytes(8, "little") + half_a_character[8:]
    assert "not valid Unicode" in http.post("/v1/epochs/1/metrics", half_a_character).json["message"]
    for epoch in (1, 2):
        assert http.post(f"/v1/epochs/{epoch}/metrics", results).status == 200
    assert [one["metrics"] for one in http.get("/v1/history").json["epochs"]] == [{"hits": 6, "f1": 0.5}, {"hits": 3}]


def test_callbacks_set_weights_once_and_a_fixed_one_is_then_in_every_pull(http):
    for worker in "ab":
        push(http, worker, 1)
    release = "/v1/epochs/1/review"
    assert http.post(release, body_of(floats(1, 2, 3))).error == (400, "wrong_tensors")
    assert http.post(release, body_of(floats(1, np.nan))).error == (422, "not_finite")
    assert http.post(release, body_of(metadata={"metrics": r'{"\ud83d": 1}'})).error == (400, "malformed")
    for _ in range(2):
        assert http.post(release, body_of(floats(5, 6), floats(7))).status == 200
    pulled = http.get("/v1/weights", worker="a", fixed=0)
    assert (pulled.version, pulled.tensors["0"].tolist(), pulled.tensors["1"].tolist()) == (3, [5, 6], [7])


def test_half_a_character_in_a_query_becomes_whole_text(http):
    failure = "/v1/workers/a/failure?base=0&epoch=1&reason=%ED%A0%BD&tensor=%ED%A0%BD&unused="
    assert http.post(failure).status == 200
    (event,) = http.status()["events"]
    assert b"lost a round" in (event["message"] + event["tensor"]).encode()
