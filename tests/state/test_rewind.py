"""A worker that comes back with other rows, or with its rows in another order, leaves none of them out."""

import pytest

from sparktrain.driver import resuming
from sparktrain.embeddings.server import pushes
from sparktrain.protocol.messages import RowPush
from tests.support.server import Run, through_bytes

SAME = {"rows": 100, "rows_digest": "rows", "order_digest": "order"}


def under_way(**fields):
    """Epoch 1 is closed. Worker 0 is in epoch 2, worker 1 in epoch 3, and worker 2 has finished."""
    run = Run(workers=3, epochs=3)
    run.join(*"012", **fields or SAME)
    for worker, epoch, offset in (("0", 2, 40), ("1", 3, 20), ("2", 3, 0)):
        run.push(worker, 0.125, epoch=epoch, offset=offset)
        pushes.apply(run.state, RowPush(**run.caller(worker), seq=1, rows=1, epoch=epoch, offset=offset), {})
    return run


def resumed(run, workers=3):
    return Run(resuming.assigned_to(through_bytes(run.state.snapshot()), workers, 3), workers=workers, epochs=3)


def positions(run):
    done = [record.progress for record in run.state.ledger.records.values()]
    assert [(one.row_epoch, one.row_offset) for one in done] == [(one.epoch, one.offset) for one in done]
    return [(one.epoch, one.offset) for one in done]


def warned(run):
    return [event["worker"] for event in run.state.events if event["kind"] == "rewound"]


def test_the_same_rows_go_on_from_where_they_were_and_the_bar_starts_there():
    run = resumed(under_way())
    assert run.status.progress == pytest.approx((1.4 + 2.2 + 3) / 9)
    run.join(*"012", **SAME)
    assert (positions(run), warned(run)) == ([(1, 40), (2, 20), (3, 0)], [])


def test_another_order_begins_each_workers_own_epoch_again():
    run = resumed(under_way())
    run.join(*"012", **SAME | {"order_digest": "other"})
    assert (positions(run), warned(run)) == ([(1, 0), (2, 0), (3, 0)], ["0", "1"])


def test_other_rows_take_all_back_to_the_closed_epoch_before_it_can_close_without_them():
    before = under_way()
    run = resumed(before)
    run.join("0", **SAME | {"rows_digest": "other"})
    assert positions(run) == [(1, 0)] * 3
    assert (run.weights["0"] == before.weights["0"]).all()
    run.push("0", 0, epoch=2)
    assert run.state.ledger.closed_epoch() == 1
    run.join(*"12", **SAME | {"rows_digest": "other"})
    assert warned(run) == ["0"]


def test_a_worker_of_a_later_wave_is_rewound_though_its_epoch_has_closed_meanwhile():
    run = Run(workers=2, epochs=3)
    run.join("0", **SAME)
    run.push("0", 0.125, epoch=3)
    run = resumed(run, workers=2)
    run.join("1", **SAME)
    run.push("1", 0, epoch=1)
    run.join("0", **SAME | {"rows_digest": "other"})
    assert [record.progress.epoch for record in run.state.ledger.records.values()] == [0, 1]


def test_a_retry_with_other_rows_goes_back_alone_and_a_repeat_of_its_join_changes_nothing():
    run, other = under_way(), SAME | {"rows_digest": "other", "attempt": 2}
    run.join("1", **other)
    assert positions(run) == [(1, 40), (1, 0), (3, 0)]
    run.push("1", 0, epoch=2, offset=10)
    run.join("1", **other)
    assert (run.state.ledger.records["1"].progress.offset, warned(run)) == (10, ["1"])


@pytest.mark.parametrize(("rows", "position"), [(100, (1, 40)), (99, (1, 0))])
def test_a_checkpoint_without_digests_is_judged_by_its_count_of_rows(rows, position):
    run = resumed(under_way(rows=100))
    run.join("0", **SAME | {"rows": rows})
    assert positions(run)[0] == position


def test_the_time_left_comes_back_soon_after_a_rewind():
    run = resumed(under_way())
    run.join(*"012", **SAME | {"rows_digest": "other"})
    for offset in (10, 20, 30):
        run.now += 1
        for worker in "012":
            run.push(worker, 0, epoch=2, offset=offset)
    assert run.status.seconds_left == pytest.approx(17, rel=0.35)


def test_another_number_of_workers_goes_back_to_the_closed_epoch_and_says_so(caplog):
    run = resumed(under_way(), workers=2)
    assert [(one.progress.epoch, one.progress.offset) for one in run.state.ledger.records.values()] == [(1, 0)] * 2
    assert "from 3 to 2, so training goes back to the start of epoch 2" in caplog.text
    assert "would go on from 20% of epoch 3" in caplog.text


@pytest.mark.parametrize(
    ("epoch", "offset", "words"),
    [(1, 29, "from 29% of epoch 1"), (1, 0, "after epoch 1"), (2, 5, "from 5% of epoch 2")],
)
def test_messages_name_the_position_within_an_epoch(epoch, offset, words):
    run = Run(workers=2, epochs=3)
    run.join("0", **SAME)
    run.join("1", rows=0)
    run.push("0", 0, epoch=epoch, offset=offset)
    assert resuming.position(run.state.snapshot()) == words
