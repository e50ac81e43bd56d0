import contextlib
import email.utils
import socket
import socketserver
import threading
import time
from unittest.mock import Mock

import ml_dtypes
import numpy as np
import pytest

from sparktrain.protocol.client import Address, Client, UnreachableError, WrongServerError
from sparktrain.protocol.messages import Failure, Join, Pull, Push
from tests.support.server import TOKEN, model, refused, serving


@contextlib.contextmanager
def mock(*replies, patience=10.0):
    """A client of a server that gives each connection to the next function, and all later ones to the last."""
    left, requests = list(replies), []

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            head = b"".join(iter(self.rfile.readline, b"\r\n"))
            length = int(head.partition(b"Content-Length: ")[2].partition(b"\r")[0] or 0)
            requests.append(head + b"\r\n" + self.rfile.read(length))
            (left.pop(0) if len(left) > 1 else left[0])(self.connection, requests[-1])

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield Client(Address(*server.server_address, TOKEN), patience), requests
        finally:
            server.shutdown()


def say(status, body, retry_after=None):
    wait = f"Retry-After: {retry_after}\r\n".encode() if retry_after else b""
    head = b"HTTP/1.1 %d X\r\n%sContent-Length: %d\r\n\r\n" % (status, wait, len(body))
    return lambda connection, _: connection.sendall(head + body)


def relay(port, keep=None):
    """Passes the request on to a real server, and only the first `keep` bytes of its reply back."""

    def reply(connection, request):
        with socket.create_connection(("127.0.0.1", port)) as real, real.makefile("rb") as stream:
            real.sendall(request)
            connection.sendall(stream.read()[:keep])

    return reply


@pytest.fixture(scope="module")
def http():
    with serving(model(np.ones(4, ml_dtypes.bfloat16), ("fixed", np.array(7)))) as http:
        yield http


def push(client, worker, **fields):
    message = Push(**{"worker": worker, "seq": 1, "base": client.status().version, "rows": 1} | fields)
    return client.push(message, {"0": np.full(4, 0.5, ml_dtypes.bfloat16)}, {"loss": 1.0})


def test_a_worker_is_sent_only_the_weights_it_lacks(http, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")  # It must be ignored.
    client = Client(http.server.local, 10)
    caller = {"worker": "lacks", "generation": client.join(Join(worker="lacks", rows=0)).generation}
    pulled = client.pull(Pull(**caller))
    assert (list(pulled.tensors), sorted(client.weights().tensors)) == (["0"], ["0", "1"])
    assert client.pull(Pull(**caller, base=pulled.version)).tensors == {}


def test_a_push_whose_replies_are_lost_counts_once(http):
    whole, before = relay(http.port), http.status()["pushes"]
    with mock(whole, relay(http.port, 0), relay(http.port, 30), relay(http.port, -3), whole) as (client, _):
        pulled = push(client, "lost")
    after = http.status()["pushes"]
    assert (after["applied"] - before["applied"], after["duplicate"] - before["duplicate"]) == (1, 3)
    assert pulled.tensors["0"].tolist() == Client(http.server.local, 10).weights().tensors["0"].tolist() != [1] * 4


def test_a_failure_whose_reply_is_lost_counts_once(http):
    with mock(relay(http.port, 0), relay(http.port)) as (client, requests):
        for _ in range(2):
            client.fail(Failure(worker="failing", base=0, epoch=1, reason="nan"))
    assert len(requests) == 3
    assert [event["kind"] for event in http.status()["events"]].count("round_failed") == 2


def test_a_refusal_is_raised_at_once_even_if_the_body_was_not_read(http):
    client = Client(Address("127.0.0.1", http.port, "wrong"), 10)
    with refused("unauthorized"):
        client.push(Push(worker="a", seq=1, base=0, rows=1), {"0": np.zeros(5 << 20, np.float32)}, {})
    with mock(say(409, b'{"code": "superseded", "message": "no"}')) as (client, requests), refused("superseded"):
        client.status()
    assert len(requests) == 1


def test_passing_faults_are_retried():
    faults = [say(502, b"<html>"), say(408, b'{"code": "too_slow", "message": ""}'), say(200, b"{")]
    with mock(*faults, say(200, b'{"version": 3}')) as (client, _):
        assert client.flush(final=False) == 3


@pytest.mark.parametrize("status", [301, 403, 404, 405, 501])
def test_a_status_that_will_not_pass_is_an_error_at_once(status):
    with mock(say(status, b"<h1>No\nsuch page</h1>")) as (client, requests):
        with pytest.raises(WrongServerError, match=rf"GET /v1/status with HTTP {status} X: <h1>No such page"):
            client.status()
        assert len(requests) == 1


def test_a_route_that_the_server_lacks_is_an_error_at_once(http):
    with pytest.raises(WrongServerError, match="HTTP 404"):
        Client(http.server.local, 10).epoch_weights(-1)


def test_a_status_that_does_not_pass_is_named_at_the_deadline():
    with mock(say(502, b""), patience=0.3) as (client, _), pytest.raises(UnreachableError, match=r"errors.*HTTP 502"):
        client.status()


def test_the_wait_that_a_server_asks_for_is_kept(monkeypatch):
    slept, date = [], email.utils.formatdate(time.time() + 500, usegmt=True)
    monkeypatch.setattr("sparktrain.protocol.client.time", Mock(wraps=time, sleep=slept.append))
    replies = [say(429, b"", 7), say(503, b"", date), say(504, b"", "soon"), say(200, b'{"version": 3}')]
    with mock(*replies, patience=1000) as (client, _):
        assert client.flush(final=False) == 3
    assert slept == [pytest.approx(7.5, abs=0.5), pytest.approx(450, abs=51), pytest.approx(0.5, abs=0.5)]


def test_a_wait_beyond_the_deadline_is_not_begun():
    with mock(say(429, b"", 3600)) as (client, requests), pytest.raises(UnreachableError, match=r"3600 s.*HTTP 429"):
        client.status()
    assert len(requests) == 1


def test_a_server_that_is_known_to_be_dead_is_not_waited_for():
    with mock(lambda *_: None) as (client, requests):
        with pytest.raises(UnreachableError, match="has died"):
            Client(client.address, 60, alive=lambda: len(requests) < 2).status()
        assert len(requests) == 2


def test_a_busy_server_is_given_longer_than_a_silent_one():
    with mock(*[say(503, b'{"code": "busy", "message": ""}')] * 4, say(200, b'{"version": 3}'), patience=0.3) as (
        client,
        _,
    ):
        assert client.flush(final=False) == 3


def test_a_server_that_takes_a_push_and_never_answers_is_given_up_on():
    with mock(lambda connection, _: connection.recv(1), patience=0.2) as (client, _):
        with pytest.raises(UnreachableError, match=rf"{client.address.url} gave no answer.*timed out") as caught:
            client.push(Push(worker="a", seq=1, base=0, rows=1), {"0": np.zeros(4)}, {})
        assert TOKEN not in str(caught.value)


def test_a_server_that_never_reads_is_given_up_on():
    with socket.create_server(("127.0.0.1", 0)) as deaf, pytest.raises(UnreachableError, match="timed out"):
        Client(Address(*deaf.getsockname(), TOKEN), 0.2).push(
            Push(worker="a", seq=1, base=0, rows=1), {"0": np.zeros(5 << 20)}, {}
        )


def test_a_port_where_nobody_listens_is_named():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        host, port = bound.getsockname()
        with pytest.raises(UnreachableError, match=rf"{host}:{port} .*refused"):
            Client(Address(host, port, TOKEN), 0.1).health()


def test_an_ipv6_address_is_bracketed():
    assert Address("::1", 80, TOKEN).url == "http://[::1]:80"
