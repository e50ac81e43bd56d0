import pytest

from sparktrain.protocol.messages import Beat
from sparktrain.state import ledger
from sparktrain.state.snapshot import WorkerProgress
from tests.support.server import Run, refused, through_bytes

SILENT = ledger.SILENT_SECONDS + 1


def moved_by(run, worker, **fields):
    """The share of a push that reaches the weights."""
    before = run.weights["0"][0]
    run.push(worker, 0.125, **fields)
    return pytest.approx((run.weights["0"][0] - before) / 0.125, abs=1e-5)


def test_a_repeated_push_counts_once_however_late_it_comes():
    run = Run()
    for seq in (1, 1, 2, 1, 2):
        run.push("a", 0.5, seq=seq, base=0, epoch=seq, metrics={"loss": 1.0})
    assert run.weights["0"].tolist() == [2] * 4
    assert (run.version, run.state.counters["applied"], run.state.counters["duplicate"]) == (2, 2, 3)
    assert run.state.history.means == {1: {"loss": (1.0, 10)}, 2: {"loss": (1.0, 10)}}


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"seq": 0}, "wrong_seq"),
        ({"seq": 2}, "wrong_seq"),
        ({"base": 1}, "wrong_base"),
        ({"rows": 0}, "bad_field"),
        ({"generation": 1}, "superseded"),
        ({"run": "another"}, "wrong_run"),
    ],
)
def test_a_push_out_of_turn_leaves_no_trace_and_uses_up_no_seq(fields, code):
    run = Run()
    before = run.frozen()
    with refused(code):
        run.push("a", 0.5, **fields)
    assert run.frozen() == before
    run.push("a", 0.5, seq=1)
    assert run.version == 1


def test_a_retried_task_goes_on_from_its_position_and_its_zombie_changes_nothing():
    run = Run(epochs=3)
    zombie = run.join("a", attempt=1, rows=100)
    run.push("a", 0.5, epoch=1)
    run.push("a", 0.5, epoch=2, offset=40)
    assert run.join("a", attempt=2, rows=100) == zombie + 1
    assert run.state.ledger.records["a"].progress == WorkerProgress(
        seq=2, epoch=1, offset=40, rows=100, rows_trained=20
    )

    before = run.frozen()
    for act in (
        lambda: run.push("a", 0.5, generation=zombie),
        lambda: run.push("a", 0.5, generation=None),
        lambda: run.pull("a", generation=zombie),
        lambda: run.fail("a", generation=zombie, untouched=True),
        lambda: run.state.beat(Beat(worker="a", generation=zombie)),
        lambda: run.join("a", attempt=1),
    ):
        with refused("superseded"):
            act()
    assert run.frozen() == before


def test_a_repeated_join_keeps_its_generation_only_if_it_names_its_attempt():
    run = Run()
    assert [run.join("a", attempt=4), run.join("a", attempt=4), run.join("a"), run.join("a")] == [1, 1, 2, 3]


def test_an_earlier_attempt_takes_over_only_from_a_silent_one():
    run = Run()
    run.join("a", attempt=1)
    later = run.join("a", attempt=2)
    run.now += SILENT
    run.state.beat(Beat(worker="a", generation=later))
    with refused("superseded"):
        run.join("a", attempt=1, takeover=True)
    run.now += SILENT
    with refused("superseded"):
        run.join("a", attempt=1)
    assert run.join("a", attempt=1, takeover=True) == later + 1
    with refused("superseded"):
        run.push("a", 0.5, generation=later)


def test_a_worker_of_another_run_cannot_join():
    run = Run()
    with refused("wrong_run"):
        run.join("a", run="another")
    assert not run.state.ledger.records


def test_the_number_of_workers_is_bounded(monkeypatch):
    monkeypatch.setattr(ledger, "MAX_WORKERS", 2)
    run = Run()
    run.join("a", "b", "a")
    with refused("too_many_workers"):
        run.push("c", 0.5)


def test_shares_follow_rows():
    run = Run(workers=3)
    for worker, rows in {"a": 300, "b": 100, "empty": 0}.items():
        run.join(worker, rows=rows)
    assert (moved_by(run, "a", rows=300), moved_by(run, "b", rows=100)) == (0.75, 0.25)


def test_clients_that_never_join_share_by_the_announced_number():
    run = Run(workers=4)
    assert [moved_by(run, worker) for worker in "abcda"] == [0.25] * 5


def test_shares_follow_the_workers_that_are_really_running():
    run = Run(workers=8)
    run.join("a", rows=10)
    assert moved_by(run, "a") == 1
    run.join("late", rows=10)
    assert moved_by(run, "a") == 0.5
    run.now += SILENT
    assert moved_by(run, "a") == 1


def test_the_last_push_of_a_client_is_shared_and_those_that_come_later_are_on_their_own():
    run = Run(workers=4, epochs=1)
    shares = []
    for pair in ("ab", "cd"):
        run.join(*pair, rows=10)
        shares += [moved_by(run, worker, epoch=1) for worker in pair]
    assert shares == [0.5] * 4


def test_an_epoch_closes_when_every_worker_with_rows_has_pushed_all_of_it():
    run = Run(workers=3, epochs=2)
    closed = run.state.ledger.closed_epoch
    run.join("a", "b", rows=30)
    run.push("a", 0, epoch=1, rows=30, metrics={"loss": 1.0})
    run.push("b", 0, epoch=1, rows=10, metrics={"loss": 5.0})
    assert closed() == 0
    run.join("empty", rows=0)
    assert closed() == 1
    run.push("a", 0, epoch=2)
    run.push("b", 0, epoch=2, offset=10)
    assert closed() == 1
    assert run.state.history.between(0, 1) == [{"epoch": 1, "metrics": {"loss": 2.0}}]


def test_an_outside_client_that_names_no_epoch_neither_closes_one_nor_holds_one_open():
    run = Run(workers=2, epochs=2)
    run.join("a", rows=10)
    run.push("outsider", 0)
    run.pull("onlooker")
    run.push("a", 0, epoch=1)
    assert run.state.ledger.closed_epoch() == 0
    run.join("b", rows=10)
    run.push("b", 0, epoch=1)
    assert run.state.ledger.closed_epoch() == 1
    assert Run(through_bytes(run.state.snapshot()), workers=2).state.ledger.records["outsider"].guest


def test_status_tells_the_workers_apart():
    run = Run(workers=5, epochs=1, max_staleness=0)
    run.join("silent")
    run.now += SILENT
    run.join("finished", "running", "waiting")
    run.push("finished", 0, epoch=1)
    run.push("not_joined", 0)
    run.pull("running")
    run.pull("waiting")
    workers = run.status.workers
    assert len(workers) == 5
    assert [one.state for one in workers] == [one.worker for one in workers]
