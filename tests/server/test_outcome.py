"""The driver tells the server how the run has ended, and the server tells those who watch."""

import socket

import pytest

from sparktrain.certificates import view_token
from sparktrain.monitoring.watchers import MAX_HELD_PER_BROWSER
from sparktrain.protocol.client import Client
from sparktrain.protocol.endings import MAX_REASON_BYTES, Ending, bounded
from sparktrain.state.ledger import SILENT_SECONDS
from tests.support.server import NASTY, TOKEN, Run, reply_on, serving


def held(http, name):
    """A request for the ending, once the server has begun to answer it."""
    connection = http.open("GET", "/dashboard.json", hold=1, headers=[f"Sparktrain-Watching: {name}"])
    assert connection.recv(1, socket.MSG_PEEK)
    return connection


@pytest.mark.slow
def test_an_ending_closes_the_run_stops_its_workers_and_reaches_every_watcher():
    with serving(epochs=2) as http:
        http.post("/v1/workers/a/join", rows=10)
        oldest, *tabs = (held(http, number) for number in range(MAX_HELD_PER_BROWSER + 1))
        assert reply_on(oldest).json["ending"] is None
        assert http.post("/v1/outcome", token=view_token(TOKEN)).error == (403, "view_only")
        assert http.post("/v1/outcome", outcome="done").error == (400, "bad_field")
        assert http.post("/v1/outcome", b"x" * (MAX_REASON_BYTES + 1)).error == (413, "too_large")
        assert (http.status()["ending"], http.status()["closed"]) == (None, False)

        Client(http.server.local, 30).outcome(Ending("failed", NASTY))
        assert [reply_on(tab).json["ending"]["reason"] for tab in tabs] == [NASTY] * MAX_HELD_PER_BROWSER
        ended = http.status()
        assert (ended["ending"]["outcome"], ended["closed"], ended["workers"][0]["state"]) == (
            "failed",
            True,
            "stopped",
        )
        Client(http.server.local, 30).outcome(Ending("failed", NASTY), wait=True)
        assert http.status() == ended
        assert not http.get("/dashboard.json").json["watched"]


def test_a_worker_does_not_fall_silent_while_the_model_is_saved():
    run = Run(workers=2, epochs=2)
    run.join("lost", rows=10)
    run.now += 2 * SILENT_SECONDS
    run.join("busy", rows=10)
    run.state.close()
    for _ in range(2):
        assert [one.state for one in run.status.workers] == ["silent", "stopped"]
        run.now += 2 * SILENT_SECONDS


def test_a_long_reason_keeps_its_cause_and_its_remedy():
    reason = bounded(f"The cause \ud83d.\n{'é' * MAX_REASON_BYTES}\nThe remedy.")
    assert reason.startswith("The cause \\ud83d.\né")
    assert reason.endswith("é\nThe remedy.")
    assert MAX_REASON_BYTES - 4 <= len(reason.encode()) <= MAX_REASON_BYTES
