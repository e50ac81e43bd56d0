from typing import get_args

from hypothesis import given, settings
from hypothesis import strategies as st

from sparktrain.protocol.messages import from_query
from sparktrain.protocol.nodes import LeaseAction, LeaseRequest
from sparktrain.state.election import LEASE_SECONDS, Election
from tests.support.server import refused

ACTIONS = get_args(LeaseAction)


def ask(election, worker, now, action="acquire", lease=None, closed=False):
    return election.decide(LeaseRequest(worker=worker, action=action, lease=lease), now, closed=closed)


def granted(election, worker, now):
    assert ask(election, worker, now) == "granted"
    return election.current(now).id


def test_one_worker_holds_the_lease_for_as_long_as_it_renews():
    election = Election("run")
    lease = granted(election, "0", 0)
    for now in (LEASE_SECONDS - 1, 2 * LEASE_SECONDS - 2):
        assert ask(election, "1", now) == "held"
        assert ask(election, "0", now, lease=lease) == "renewed"
    assert ask(election, "0", now, "publish", lease) == "approved"
    assert ask(election, "1", now, "publish", lease) == "lost"
    assert ask(election, "0", now) == "held"  # Another process of the same worker.


def test_another_takes_over_from_a_silent_holder_who_can_then_neither_publish_nor_release():
    election = Election("run")
    old, new = granted(election, "0", 0), granted(election, "1", LEASE_SECONDS)
    answers = [ask(election, "0", LEASE_SECONDS, action, old) for action in ("publish", "release", "acquire")]
    assert answers == ["lost", "lost", "held"]
    assert ask(election, "1", LEASE_SECONDS, "publish", new) == "approved"


def test_a_released_lease_is_free_at_once():
    election = Election("run")
    assert ask(election, "0", 1, "release", granted(election, "0", 0)) == "released"
    granted(election, "1", 1)


def test_a_closed_run_approves_nothing():
    election = Election("run")
    lease = granted(election, "0", 0)
    assert {ask(election, "0", 1, action, lease, closed=True) for action in ACTIONS} == {"closed"}


def test_a_later_start_of_the_server_grants_other_ids():
    assert granted(Election("first"), "0", 0) != granted(Election("second"), "0", 0)


def test_an_unknown_action_is_refused():
    with refused("bad_field"):
        from_query(LeaseRequest, {"worker": "0", "action": "steal"})


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(st.sampled_from("012"), st.sampled_from(ACTIONS), st.floats(0, 20), st.integers(0, 3))))
def test_only_the_newest_lease_is_ever_approved_and_none_is_granted_twice(steps):
    election, now, leases = Election("run"), 0.0, []
    for worker, action, pause, age in steps:
        now += pause
        lease = leases[-1 - age] if age < len(leases) else None
        status = ask(election, worker, now, action, lease)
        if status == "granted":
            leases.append(election.current(now).id)
        assert status not in ("approved", "renewed", "released") or lease == leases[-1]
    assert len(set(leases)) == len(leases)
