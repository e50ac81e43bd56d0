from sparktrain.protocol.nodes import SessionRequest
from sparktrain.state.membership import SESSION_SECONDS, Membership
from tests.support.server import refused


def attend(seats, process, now, worker="0", **fields):
    status = seats.attend(SessionRequest(worker=worker, process=process, **fields), now)
    return status, seats.by_worker[worker] and seats.by_worker[worker].attempt


def test_a_live_process_keeps_its_seat_and_its_attempt():
    seats = Membership(2)
    for now in range(0, 100, 5):
        assert attend(seats, "first", now) == ("seated", 1)
        assert attend(seats, "second", now + 1) == ("taken", 1)
    assert attend(seats, "second", now, worker="1") == ("seated", 1)


def test_a_silent_process_is_replaced_by_a_higher_attempt_and_learns_so():
    seats = Membership(1)
    attend(seats, "first", 0)
    assert attend(seats, "second", SESSION_SECONDS + 1) == ("seated", 2)
    assert attend(seats, "first", SESSION_SECONDS + 2) == ("taken", 2)


def test_silence_alone_costs_no_seat():
    seats = Membership(1)
    attend(seats, "first", 0)
    assert attend(seats, "first", 100 * SESSION_SECONDS) == ("seated", 1)


def test_leaving_frees_only_ones_own_seat_and_for_good():
    seats = Membership(1)
    assert attend(seats, "refused", 0, leaving=True) == ("left", None)
    attend(seats, "first", 0)
    attend(seats, "refused", 1, leaving=True)
    assert seats.by_worker["0"].occupied(1)
    attend(seats, "first", 1, leaving=True)
    assert attend(seats, "first", 1) == ("left", 1)
    assert attend(seats, "second", 1) == ("seated", 2)


def test_there_are_only_the_planned_seats():
    with refused("bad_field"):
        attend(Membership(2), "first", 0, worker="2")
