"""Rows that must stay together or in order: on Spark, where streams move whole, and on nodes, where they cannot."""

from collections import Counter

import pytest

from sparktrain.driver import resuming
from sparktrain.protocol.claims import MAX_SHARDS, ShardsReady
from sparktrain.protocol.messages import Beat
from sparktrain.state.ledger import ABSENT_SECONDS
from sparktrain.state.plan import BarrierPlan
from tests.support.server import Run, through_bytes
from tests.support.shards import BATCH, ShardRun

SIZES = [30, 20, 0, 40, 10, 10, 0, 0]  # Three streams of two shards each, and the room for a fourth.
STREAMS = {"0": (0, 1), "1": (2, 3), "2": (4, 5)}


def ordered(workers=3, **options):
    return ShardRun(SIZES, workers=workers, streams=3, shuffle=False, **options)


def rows_of(*shards, epoch=1):
    return [(epoch, shard, row) for shard in shards for row in range(SIZES[shard])]


def resumed(run, workers):
    return resuming.assigned_to(through_bytes(run.state.snapshot()), workers)


def warned(run):
    return [event["worker"] for event in run.state.events if event["kind"] == "rewound"]


def test_each_worker_trains_its_own_stream_in_order_whatever_its_speed():
    run = ordered(epochs=2)
    run.finish({"0": 1000, "1": 10, "2": 100})
    assert run.order == {name: rows_of(*shards) + rows_of(*shards, epoch=2) for name, shards in STREAMS.items()}


@pytest.mark.parametrize("everywhere", [True, False])
def test_a_lost_workers_rows_move_whole_and_in_order_to_one_other(everywhere):
    run = ordered(epochs=2, everywhere=everywhere)
    run.claim("0", 30), run.commit("0", 10)
    run.wait(ABSENT_SECONDS + 2, "12")
    run.finish({"1": 100, "2": 100})
    assert run.each_row_once(SIZES, 2)
    (heir,) = (rows for name, rows in run.order.items() if name != "0" and (1, 0, 10) in rows)
    assert [row for row in heir if row[1] < 2] == rows_of(0, 1)[10:] + rows_of(0, 1, epoch=2)


def test_with_fewer_slots_than_streams_epochs_still_close_in_order():
    run = ordered(slots=1, epochs=2, everywhere=False)
    run.finish({"0": 100})
    assert run.order["0"] == rows_of(*range(6)) + rows_of(*range(6), epoch=2)


@pytest.mark.parametrize("workers", [1, 2, 3, 5])
@pytest.mark.parametrize("epoch_rows", [None, 70])
def test_any_number_of_workers_goes_on_in_mid_epoch_with_whole_batches(workers, epoch_rows):
    whole, first = (ordered(epochs=3, epoch_rows=epoch_rows) for _ in range(2))
    whole.finish()
    for name in "01":
        first.claim(name, 20), first.commit(name, 10)
    second = ordered(workers, epochs=3, epoch_rows=epoch_rows, start=resumed(first, workers))
    second.finish()
    assert (first.trained + second.trained, warned(second)) == (whole.trained, [])
    assert all(rows and rows % BATCH == 0 for rows in second.rows_trained())


def test_short_epochs_take_equal_steps_of_each_stream_and_go_on_into_its_next_pass():
    run = ordered(epochs=3, epoch_rows=70)
    run.finish()
    assert run.rows_trained() == [90, 60, 60]
    assert [row[1:] for row in run.order["2"]] == [(s, 10 * n + r) for n in range(3) for s in (4, 5) for r in range(10)]


def test_rows_that_a_rollback_discards_go_back_to_their_own_stream_in_order():
    run = ordered()
    for name in "010":
        run.claim(name), run.commit(name, delta=0.125, base=0)
    run.fail("2", untouched=True)
    run.order.clear()
    run.finish()
    assert run.order == {name: rows_of(*shards) for name, shards in STREAMS.items()}


def test_a_worker_whose_rows_are_still_arriving_keeps_its_stream():
    run = ordered()
    run.claim("1", 40), run.commit("1")
    for second in range(1, 100):
        run.wait(1, "1")
        for name in "02":
            run.state.beat(Beat(**run.caller(name), startup_seconds=second))
        assert run.claim("1").state == "wait"


class Nodes(ShardRun):
    def __init__(self, workers, start=None, **plan):
        super().__init__(None, workers=workers, epochs=3, start=start, **plan)

    def come(self, name, rows=100, digest="rows"):
        self.state.set_shards(ShardsReady(digest=digest, node=name), [rows])
        self.claimed[name].clear()
        self.join(name)

    def train(self, name, rows):
        while rows:
            self.claim(name, min(rows, BATCH))
            rows -= len(self.claimed[name])
            self.commit(name)

    def positions(self):
        return [(one.epoch, one.offset) for one in self.status.workers]


def under_way():
    """Epoch 1 is closed. Node 0 is in epoch 2, node 1 in epoch 3, and node 2 has finished."""
    run = Nodes(3)
    for name in "012":
        run.come(name), run.train(name, 100)
    for name, rows in {"0": 40, "1": 120, "2": 200}.items():
        run.train(name, rows)
    return run


def test_a_node_trains_alone_until_the_others_come_and_no_epoch_closes_without_them():
    run = Nodes(3)
    run.come("0"), run.train("0", 200)
    run.wait(10 * ABSENT_SECONDS, "0")
    assert (run.claim("0").state, run.status.epoch, run.status.progress) == ("wait", 0, pytest.approx(2 / 9))
    run.come("1", 30), run.come("2", 0)
    run.finish()
    assert (run.rows_trained(), max(run.trained.values())) == ([300, 90, 0], 1)


def test_the_driver_gets_an_epoch_with_its_last_group_though_a_node_with_no_rows_closes_it():
    run = Nodes(2, synchronous=True, barrier_plan=BarrierPlan(lockstep=True))
    run.come("0", 10), run.claim("0"), run.commit("0", delta=1), run.come("1", 0)
    assert run.state.epoch_barrier.weights(1).tensors["0"][0] == 2


def test_the_driver_gets_an_epoch_that_has_no_rows_at_all():
    run = Nodes(1, barrier_plan=BarrierPlan(lockstep=True))
    run.come("0", 0), run.claim("0")
    assert run.state.epoch_barrier.weights(1).number == 0


def test_nobody_takes_a_lost_nodes_rows():
    run = under_way()
    run.wait(10 * ABSENT_SECONDS, "12")
    assert (run.claim("2").state, list(run.state.events)) == ("wait", [])


def test_nodes_with_the_same_rows_go_on_from_where_they_were_also_after_a_second_checkpoint():
    first = under_way()
    second = Nodes(3, resumed(first, 3))
    assert second.status.progress == pytest.approx((1.4 + 2.2 + 3) / 9)
    second.come("1")
    third = Nodes(3, resumed(second, 3))
    for name in "012":
        third.come(name)
    assert (third.positions(), warned(third)) == ([(1, 40), (2, 20), (3, 0)], [])
    third.finish()
    rows = ((epoch, node * MAX_SHARDS, row) for epoch in (1, 2, 3) for node in range(3) for row in range(100))
    assert first.trained + third.trained == Counter(rows)


def test_a_node_with_other_rows_starts_the_open_epochs_again_even_if_it_had_finished():
    run = Nodes(3, resumed(under_way(), 3))
    run.come("0"), run.come("1"), run.train("0", 60)
    assert run.status.epoch == 1
    for _ in range(2):  # The repeat changes nothing.
        run.come("2", 50, "other")
    run.finish()
    assert (run.rows_trained(), warned(run)) == ([160, 80, 100], ["2"])


@pytest.mark.parametrize(("nodes", "rows"), [(2, [160, 80]), (4, [160, 80, 0, 200])])
def test_another_number_of_nodes_goes_on_in_mid_epoch(nodes, rows):
    run = Nodes(nodes, resumed(under_way(), nodes))
    for name in run.names:
        run.come(name)
    run.finish()
    assert run.rows_trained() == rows


def test_the_time_left_comes_back_soon_after_a_rewind():
    run = Nodes(3, resumed(under_way(), 3))
    for name in "012":
        run.come(name, digest="other")
    for _ in range(3):
        run.now += 1
        for name in "012":
            run.train(name, 10)
    assert run.status.seconds_left == pytest.approx(17, rel=0.35)


def test_a_plain_client_that_comes_back_with_other_rows_goes_back_to_the_closed_epoch():
    run = Run()
    for digest, offset in (("rows", 0), ("rows", 40), ("other", 0)):
        run.join("a", rows=100, rows_digest=digest)
        assert run.state.ledger.records["a"].progress.offset == offset
        run.push("a", 0, epoch=1, offset=40)
    assert warned(run) == ["a"]


@pytest.mark.parametrize(
    ("rows", "words"), [(30, "from 30% of epoch 1"), (100, "after epoch 1"), (110, "from 10% of epoch 2")]
)
def test_messages_name_the_position_within_an_epoch(rows, words):
    run = Nodes(1)
    run.come("0"), run.train("0", rows)
    assert resuming.position(run.state.snapshot()) == words
