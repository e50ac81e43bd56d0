import pickle

import pytest

from sparktrain.protocol.messages import Beat, Failure, Join, Pull, Push, Refusal, from_query, to_query
from tests.support.server import refused

PUSH = {"worker": "a", "seq": "1", "base": "0", "rows": "5"}


@pytest.mark.parametrize(
    "message",
    [
        Join(worker="0", attempt=3, takeover=True, rows=0, host="node-1"),
        Pull(worker="a.b-c_d", generation=2, run="f00d", base=0),
        Push(worker="7", seq=2**53 - 1, base=4, rows=64, epoch=2, offset=128, verified=True),
        Beat(worker="1", steps=9, device="GPU:0", train_seconds=1e-7),
        Failure(worker="1", base=0, epoch=1, reason="the loss turned nan", tensor="tensor 0 (é)", once="x"),
    ],
)
def test_a_message_survives_the_query_string(message):
    assert from_query(type(message), to_query(message)) == message


def test_unknown_fields_are_passed_over():
    assert from_query(Push, {**PUSH, "from_a_newer_client": "1"}) == Push(worker="a", seq=1, base=0, rows=5)


def test_long_text_is_cut_by_the_sender_and_not_refused():
    sent = to_query(Failure(worker="a", base=0, epoch=1, reason="x" * 5000))
    assert from_query(Failure, sent).reason == "x" * 200


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *[("seq", text) for text in ["", "-1", "1.5", "one", str(2**53), "9" * 5000]],
        *[("worker", text) for text in ["", "a/b", "a b", "a\n", "w" * 65]],
        ("verified", "yes"),
    ],
)
def test_a_bad_field_is_refused_by_name(name, text):
    with refused("bad_field") as caught:
        from_query(Push, {**PUSH, name: text})
    assert name in str(caught.value)


@pytest.mark.parametrize("text", ["nan", "inf", "-0.5"])
def test_seconds_must_be_fit_for_json(text):
    with refused("bad_field"):
        from_query(Beat, {"worker": "a", "train_seconds": text})


def test_a_missing_field_is_named():
    with pytest.raises(Refusal, match="base is missing"):
        from_query(Push, {"worker": "a", "seq": "1", "rows": "1"})


def test_a_refusal_can_travel_from_an_executor():
    copy = pickle.loads(pickle.dumps(Refusal("absurd", "too large", "tensor 0")))
    assert (copy.code, str(copy), copy.tensor) == ("absurd", "too large", "tensor 0")
