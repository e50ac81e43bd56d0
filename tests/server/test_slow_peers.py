"""Peers that stall, trickle or never read. The large model leaves the server only four permits."""

import contextlib
import select
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from sparktrain import certificates
from sparktrain.server.updates import Permits
from tests.support.server import body_of, ones, reply_on, serving

pytestmark = pytest.mark.slow

LARGE = 7 << 20
SMALL_PUSH = body_of(np.full(4, 0.5, np.float32))
PAST_HEADER = 1000


@pytest.fixture(scope="module")
def large_push():
    assert Permits(4 * LARGE).capacity == 4
    return body_of(np.full(LARGE, 0.5, np.float32))


@pytest.fixture(params=["plain", "TLS"])
def tls(request):
    return request.param == "TLS" and certificates.make([], "token")


@pytest.fixture
def closing():
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


def answered(connection, seconds=0.0):
    return bool(select.select([connection], [], [], seconds)[0])


def trickle(connection, data, size, until=lambda: False):
    """Sends `size` bytes ten times a second, until the server answers."""
    for start in range(0, len(data), size):
        if answered(connection, 0.1) or until():
            return
        with contextlib.suppress(ConnectionError, ssl.SSLEOFError):
            connection.sendall(data[start : start + size])


def test_stalled_requests_block_nobody(closing):
    with serving() as http:
        stalled = [closing(http.begin_push(SMALL_PUSH, sent, worker="s")) for sent in (0, 10, -1) * 10]
        closing(socket.create_connection(("127.0.0.1", http.port))).sendall(b"POST /v1/upd")
        http.wait_for_depth(30)
        assert http.push(SMALL_PUSH).version == 1
        assert not any(map(answered, stalled))


def test_uploads_that_never_get_going_take_no_permit(large_push, closing):
    with serving(ones(LARGE)) as http:
        stalled = [closing(http.begin_push(large_push, 10, worker="s")) for _ in range(20)]
        http.wait_for_depth(20)
        assert http.push(large_push).version == 1
        assert not any(map(answered, stalled))


def test_a_flush_waits_for_a_push_in_flight_and_a_final_one_admits_no_more():
    with serving() as http:
        arriving = http.begin_push(SMALL_PUSH, -1)
        http.wait_for_depth(1)
        flush = http.open("POST", "/v1/flush", final="true")
        assert not answered(flush, 0.2)
        assert http.push(SMALL_PUSH, worker="late").error == (409, "run_closed")
        arriving.sendall(SMALL_PUSH[-1:])
        assert reply_on(flush).json == {"version": 1}
        assert reply_on(arriving).status == 200
        assert http.get("/v1/weights").tensors["0"].tolist() == [1.5] * 4


def test_a_flush_waits_for_a_push_that_has_no_permit_yet(large_push):
    with serving(ones(LARGE)) as http:
        holders = [http.begin_push(large_push, PAST_HEADER, worker="s") for _ in range(4)]
        http.wait_for_depth(4)
        waiting = http.begin_push(large_push, PAST_HEADER)
        http.wait_for_depth(5)
        flush = http.open("POST", "/v1/flush", final="true")
        assert not answered(flush, 0.1)
        for holder in holders:
            holder.close()
        assert not answered(flush, 0.1)
        waiting.sendall(large_push[PAST_HEADER:])
        assert reply_on(flush).json == {"version": 1}
        assert reply_on(waiting).version == 1


def slow_peers_are_dropped_when_nobody_waits(large_push, tls):
    with (
        serving(ones(LARGE), tls=tls) as http,
        socket.create_connection(("127.0.0.1", http.port), timeout=40) as silent,
    ):
        reader = http.open("GET", "/v1/weights")
        stalled, trickling = (http.begin_push(large_push, PAST_HEADER) for _ in range(2))
        flush, started = http.open("POST", "/v1/flush"), time.monotonic()
        trickle(trickling, large_push[PAST_HEADER:], 2000)
        assert time.monotonic() - started > 5  # With permits to spare, there is no hurry.
        assert reply_on(trickling).error == reply_on(stalled).error == (408, "too_slow")
        assert reply_on(flush).json == {"version": 0}
        assert silent.recv(1) == b""
        time.sleep(3)  # The reader's time began when the sockets' buffers were full.
        with reader, reader.makefile("rb") as stream:
            assert len(stream.read()) < len(large_push)


def slow_peers_give_way_to_those_who_wait(large_push, tls):
    with serving(ones(LARGE), tls=tls) as http, ThreadPoolExecutor(4) as pool:
        # Each kind in turn holds every permit. At the usual deadline, the push behind them all would get 503.
        for seq, kind in enumerate(("stalled", "trickling", "never reading"), 1):
            if kind == "never reading":
                slow = [http.open("GET", "/v1/weights") for _ in range(12)]
            else:
                slow = [http.begin_push(large_push, PAST_HEADER, worker="s") for _ in range(4)]
                http.wait_for_depth(4)
            drips = [pool.submit(trickle, one, large_push[PAST_HEADER:], 1) for one in slow if kind == "trickling"]
            assert http.push(large_push, seq=seq).version == seq, kind
            for one in slow:
                one.shutdown(socket.SHUT_RD)
            for drip in drips:
                drip.result()
            for one in slow:
                one.close()
            http.wait_for_depth(0)


def a_long_wait_for_a_permit_ends_in_503(large_push, tls):
    with serving(ones(LARGE), tls=tls) as http, ThreadPoolExecutor(4) as pool:
        holders = [http.begin_push(large_push, PAST_HEADER, worker="s") for _ in range(4)]
        http.wait_for_depth(4)
        waiting = http.begin_push(large_push, PAST_HEADER)
        steady = [
            pool.submit(trickle, one, large_push[PAST_HEADER:], 50_000, lambda: answered(waiting)) for one in holders
        ]
        for one in steady:
            one.result()
        assert not any(map(answered, holders))
        busy = reply_on(waiting)
        assert (*busy.error, busy.headers["Retry-After"]) == (503, "busy", "1")
        assert http.status()["pushes"]["rejected"] == 0
        for one in holders:
            one.close()
        assert http.push(large_push).version == 1


def test_an_upload_that_ends_midway_changes_nothing(large_push, tls):
    with serving(ones(LARGE), tls=tls) as http:
        with http.begin_push(large_push, len(large_push) // 2):
            http.wait_for_depth(1)
        http.wait_for_depth(0)
        assert http.push(large_push).version == 1
        assert (http.get("/v1/weights").tensors["0"] == 1.5).all()


def test_every_deadline_is_kept(large_push, tls):
    """One test, so that the waits overlap."""
    scenarios = [
        slow_peers_are_dropped_when_nobody_waits,
        slow_peers_give_way_to_those_who_wait,
        a_long_wait_for_a_permit_ends_in_503,
    ]
    with ThreadPoolExecutor(len(scenarios)) as pool:
        for outcome in [pool.submit(scenario, large_push, tls) for scenario in scenarios]:
            outcome.result()
