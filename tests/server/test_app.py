"""The routes of a real server, as an outside script meets them."""

import io
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy

from sparktrain.state.snapshot import Snapshot
from tests.support.server import TOKEN, body_of, floats, normalized, reply_on, serving
from tests.support.shards import serving_synchronously

KERNEL = np.full((2, 2), 0.5, np.float32)
PUSH = body_of(KERNEL, floats(3, 3), floats(2, 2))
DELTA = body_of(floats(0.5, 0.5, 0.5, 0.5))


@pytest.fixture(scope="module")
def shared():
    with serving(normalized()) as http:
        yield http


@pytest.fixture
def unchanged(shared):
    """A server whose weights the test must leave as they are."""
    before = shared.get("/v1/weights")
    yield shared
    after = shared.get("/v1/weights")
    assert (after.version, after.body) == (before.version, before.body)
    assert shared.status()["queue_depth"] == 0


def test_a_client_that_never_joins_pulls_pushes_and_flushes():
    with serving(normalized()) as http:
        pulled = http.get("/v1/weights")
        assert (pulled.status, pulled.version) == (200, 0)
        assert pulled.body == safetensors.numpy.save(normalized().weights)

        assert http.push(body_of(KERNEL * np.nan, floats(3, 3), floats(2, 2))).error == (422, "not_finite")
        applied, repeated = http.push(PUSH), http.push(PUSH)
        assert (applied.status, applied.version, repeated.status, repeated.version) == (200, 1, 200, 1)
        expected = {"0": [[1.5, 1.5], [1.5, 1.5]], "1": [3, 3], "2": [2, 2], "3": 7}
        assert {key: value.tolist() for key, value in applied.tensors.items()} == expected
        assert repeated.body == applied.body == http.get("/v1/weights").body

        with_frozen = body_of(KERNEL, floats(3, 3), floats(2, 2), np.array(0))
        assert sorted(http.push(with_frozen, seq=2, base=1, fixed="false").tensors) == ["0", "1", "2"]
        assert http.post("/v1/flush").json == {"version": 2}
        status = http.status()
        assert (status["version"], status["queue_depth"]) == (2, 0)
        assert status["pushes"] == {"applied": 2, "duplicate": 1, "rejected": 1, "clipped": 0}
        assert [(one["worker"], one["seq"]) for one in status["workers"]] == [("a", 2)]


def test_workers_join_report_and_are_fenced():
    with serving(epochs=2) as http:
        first = http.post("/v1/workers/a/join", rows=10).json
        assert first == {
            "generation": 1,
            "seq": 1,
            "epoch": 0,
            "offset": 0,
            "row_seq": 1,
            "row_epoch": 0,
            "row_offset": 0,
            "back_off": 1,
        }
        assert http.push(DELTA).error == (409, "superseded")
        metrics = {"metrics": '{"loss": 0.25, "precision": NaN}'}
        assert http.push(body_of(np.ones(4, np.float32), metadata=metrics), generation=1, epoch=1).status == 200
        assert http.get("/v1/history").json == {"epochs": [{"epoch": 1, "metrics": {"loss": 0.25}}]}
        assert http.get("/v1/history", after=1).json == {"epochs": []}

        assert http.post("/v1/workers/a/join").json == first | {"generation": 2, "seq": 2, "epoch": 1}
        assert http.push(DELTA, generation=1, seq=2).error == (409, "superseded")
        assert http.get("/v1/weights", worker="a", generation=2, base=1).status == 204
        assert http.post("/v1/workers/a/beat", generation=2, steps=12, device="CPU").status == 200
        assert http.status()["workers"][0]["steps"] == 12

        data = http.get("/v1/snapshot").body
        assert Snapshot.decode(io.BytesIO(data), len(data), checksum=False).weights["0"].tolist() == [2] * 4

        failure = {"generation": 2, "base": 1, "epoch": 2, "reason": "nan", "untouched": 1}
        assert http.post("/v1/workers/a/failure", **failure).status == 200
        assert http.push(DELTA, generation=2, seq=2, base=1).error == (409, "rolled_back")
        assert http.get("/v1/weights").tensors["0"].tolist() == [1] * 4


def test_pushes_from_many_clients_at_once_all_count_and_no_reply_shows_half_of_one():
    def work(worker):
        base = 0
        for seq in range(1, 11):
            reply = http.push(DELTA, worker=worker, seq=seq, base=http.get("/v1/weights").version)
            assert len(set(reply.tensors["0"])) == 1
            assert reply.version > base
            base = reply.version

    with serving(workers=8) as http, ThreadPoolExecutor(8) as pool:
        list(pool.map(work, "abcdefgh"))
        status = http.status()
        assert (status["version"], status["pushes"]["applied"], status["pushes"]["rejected"]) == (80, 80, 0)


def test_a_synchronous_worker_is_held_until_the_round_is_whole():
    with serving_synchronously() as http:
        first = http.push(DELTA, worker="0", generation=1, epoch=1, offset=1)
        assert (first.status, first.json) == (202, {"waiting": True})
        held = http.open("GET", "/v1/weights", worker="0", generation=1)
        second = http.push(body_of(np.zeros(4, np.float32)), worker="1", generation=1, epoch=1, offset=1)
        assert reply_on(held).tensors["0"].tolist() == second.tensors["0"].tolist() == [1.25] * 4


@pytest.mark.parametrize("token", [None, "", "wrong", TOKEN[:-1], TOKEN + "x", "tökén"])
def test_only_health_answers_without_the_token(unchanged, token):
    assert unchanged.get("/health", token=token).json == {"status": "ok"}
    replies = [
        *(unchanged.get(f"/v1/{path}", token=token) for path in ("status", "weights", "history", "snapshot", "no")),
        *(unchanged.post(f"/v1/workers/a/{action}", token=token) for action in ("join", "beat", "failure")),
        unchanged.post("/v1/flush", token=token, final=1),
        unchanged.push(PUSH, token=token),
    ]
    assert {(*reply.error, reply.headers["WWW-Authenticate"]) for reply in replies} == {(401, "unauthorized", "Bearer")}


def with_metrics(text):
    return body_of(KERNEL, floats(3, 3), floats(2, 2), metadata={"metrics": text})


@pytest.mark.parametrize(
    ("body", "error"),
    [
        pytest.param(b"", (400, "malformed"), id="empty"),
        pytest.param(pickle.dumps([KERNEL]), (400, "malformed"), id="pickle"),
        pytest.param(json.dumps({"0": KERNEL.tolist()}).encode(), (400, "malformed"), id="json"),
        pytest.param(PUSH[:-1], (400, "malformed"), id="short"),
        pytest.param(PUSH + b"\0", (400, "malformed"), id="long"),
        pytest.param(body_of(KERNEL), (400, "wrong_tensors"), id="missing tensor"),
        pytest.param(body_of(KERNEL.ravel(), floats(3, 3), floats(2, 2)), (400, "wrong_tensors"), id="shape"),
        pytest.param(body_of(np.ones((2, 2)), floats(3, 3), floats(2, 2)), (400, "wrong_tensors"), id="type"),
        pytest.param(body_of(KERNEL * 1e30, floats(3, 3), floats(2, 2)), (422, "absurd"), id="1e30"),
        pytest.param(body_of(KERNEL, floats(3, 3), floats(2, -2)), (422, "negative_variance"), id="variance"),
        pytest.param(with_metrics("[1]"), (400, "malformed"), id="metrics not an object"),
        pytest.param(with_metrics('{"loss": null}'), (400, "malformed"), id="metrics not numbers"),
        pytest.param(with_metrics(r'{"\ud83d": 1}'), (400, "malformed"), id="half a character"),
        pytest.param(with_metrics('{"loss": NaN}'), (422, "not_finite"), id="loss"),
        pytest.param(bytes(20 << 20), (413, "too_large"), id="oversized"),
    ],
)
def test_a_bad_body_gets_a_named_error(unchanged, body, error):
    rejected = unchanged.status()["pushes"]["rejected"]
    assert unchanged.push(body).error == error
    assert unchanged.status()["pushes"]["rejected"] == rejected + 1


def test_a_bad_request_gets_a_named_error(unchanged):
    assert unchanged.post("/v1/updates", PUSH).error == (400, "bad_field")
    assert unchanged.push(PUSH, seq="first").error == (400, "bad_field")
    assert unchanged.push(PUSH, seq=5).error == (409, "wrong_seq")
    assert unchanged.push(PUSH, base=5).error == (409, "wrong_base")
    assert unchanged.push(PUSH, run="another").error == (409, "wrong_run")
    assert unchanged.post("/v1/workers/a%20b/join").error == (400, "bad_field")
    assert unchanged.get("/v1/history", after="-1").error == (400, "bad_field")
    assert unchanged.get("/v1/nothing").error == (404, "not_found")
    wrong_method = unchanged.get("/v1/updates")
    assert wrong_method.error == (405, "method_not_allowed")
    assert "POST" in wrong_method.headers["Allow"]


def test_an_oversized_push_is_refused_before_its_body_is_sent(unchanged):
    connection = unchanged.open("POST", "/v1/updates", 1 << 40, worker="a", seq=1, base=0, rows=1)
    assert reply_on(connection).error == (413, "too_large")


def test_a_chunked_push_is_told_to_give_its_length(unchanged):
    fields = {"worker": "a", "seq": 1, "base": 0, "rows": 1}
    connection = unchanged.open("POST", "/v1/updates", None, headers=["Transfer-Encoding: chunked"], **fields)
    connection.sendall(b"%x\r\n%b\r\n0\r\n\r\n" % (20 << 20, bytes(20 << 20)))
    assert reply_on(connection).error == (411, "length_required")


@pytest.mark.parametrize("sent", [0, 20, -1])
def test_a_push_that_is_cut_off_is_not_applied(unchanged, sent):
    connection = unchanged.begin_push(PUSH, sent)
    connection.shutdown(1)
    assert reply_on(connection).error == (400, "truncated")


def test_no_kind_of_reply_keeps_its_permit(unchanged):
    for _ in range(70):  # More than there are permits.
        unchanged.begin_push(PUSH, -1).close()
        assert unchanged.push(PUSH, seq=5).status == 409
        with unchanged.open("HEAD", "/v1/weights") as connection:
            assert connection.recv(12) == b"HTTP/1.1 200"
    unchanged.wait_for_depth(0)
