"""The sessions of nodes, as the ledger keeps them and the status shows them."""

import pytest

from sparktrain import __version__
from sparktrain.protocol.nodes import SessionRequest
from sparktrain.state.ledger import ABSENT_SECONDS
from tests.support.server import Run, refused


def renew(run, process, now, worker="0", **fields):
    run.now, ledger = now, run.state.ledger
    status = ledger.renew(SessionRequest(worker=worker, process=process, **{"version": __version__} | fields), now)
    return status, ledger.sessions.get(worker) and ledger.sessions.get(worker).attempt


def test_a_live_process_keeps_its_session_and_its_attempt():
    run = Run(workers=2)
    for now in range(0, 100, 5):
        assert renew(run, "first", now) == ("seated", 1)
        assert renew(run, "second", now + 1) == ("taken", 1)
    assert renew(run, "second", now, worker="1") == ("seated", 1)


def test_a_silent_process_is_replaced_by_a_higher_attempt_and_learns_so():
    run = Run()
    renew(run, "first", 0)
    assert renew(run, "second", ABSENT_SECONDS + 1) == ("seated", 2)
    assert renew(run, "first", ABSENT_SECONDS + 2) == ("taken", 2)


def test_silence_alone_costs_no_session():
    run = Run()
    renew(run, "first", 0)
    assert renew(run, "first", 100 * ABSENT_SECONDS) == ("seated", 1)


def test_leaving_ends_only_ones_own_session_and_for_good():
    run = Run()
    assert renew(run, "refused", 0, leaving=True) == ("left", None)
    renew(run, "first", 0)
    renew(run, "refused", 1, leaving=True)
    assert run.state.ledger.sessions.get("0").alive(1)
    renew(run, "first", 1, leaving=True)
    assert renew(run, "first", 1) == ("left", 1)
    assert renew(run, "second", 1) == ("seated", 2)


def test_only_the_planned_workers_have_sessions():
    with refused("bad_field"):
        renew(Run(workers=2), "first", 0, worker="2")


def test_the_status_follows_a_session_from_before_the_join_until_after_the_run_has_closed():
    run = Run(workers=2, epochs=1)

    def shown():
        return [(one.worker, one.state, one.session, one.silent_seconds) for one in run.status.workers]

    renew(run, "first", 0)
    run.now = 2
    assert shown() == [("0", "not_joined", "open", 2)]
    run.join("0", rows=10)
    run.push("0", 0, epoch=1)
    renew(run, "first", 5, done=True)
    assert (shown(), run.status.epoch) == ([("0", "finished", "done", 0)], 0)
    run.state.close()
    assert run.status.workers[0].session == "done"
    run.now += ABSENT_SECONDS + 1
    assert run.status.workers[0].session == "expired"
    renew(run, "first", run.now, leaving=True)
    assert run.status.workers[0].session == "left"


def test_no_epoch_waits_for_a_mere_session():
    run = Run(workers=1, epochs=2)
    renew(run, "first", 0)
    renew(run, "first", 1, leaving=True)
    run.join("a", rows=10)
    run.push("a", 0, epoch=1, rows=10)
    assert run.state.ledger.closed_epoch() == 1
    assert list(run.state.snapshot().progress) == ["a"]


@pytest.mark.parametrize(("version", "words"), [("0.0.1", "runs sparktrain 0.0.1"), (None, "an earlier sparktrain")])
def test_a_worker_of_another_version_is_refused_by_name(version, words):
    run = Run()
    with refused("wrong_version") as caught:
        renew(run, "first", 0, version=version)
    assert f"{words}, and the server {__version__}" in str(caught.value)
    with refused("wrong_version"):
        run.join("0", version="0.0.1")
