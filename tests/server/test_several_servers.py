"""Real servers, each with a slice, against one that is given the same requests."""

from dataclasses import replace

import numpy as np
import pytest

from sparktrain import certificates
from sparktrain.driver.checkpointing import snapshots
from sparktrain.embeddings.protocol import PREFETCH
from sparktrain.embeddings.server.tables import TablePlan
from sparktrain.protocol import routes, spool
from sparktrain.protocol import tensors as wire
from sparktrain.protocol.claims import Claim, ShardsReady
from sparktrain.protocol.client import Client, UnreachableError, WrongServerError
from sparktrain.protocol.endings import Ending
from sparktrain.protocol.followers import After
from sparktrain.protocol.messages import Caller, EpochDecision, Failure, Join, Pull, Push, RowPush
from sparktrain.protocol.slicing import Slicing
from sparktrain.state.plan import BarrierPlan
from sparktrain.state.workload import Workload
from sparktrain.worker.compression import Compression
from tests.support.server import (
    ADAM,
    AVERAGE,
    TOKEN,
    Http,
    body_of,
    model,
    refused,
    several,
    start_follower,
    through_bytes,
    wait_until,
)
from tests.support.tables import SLOTS, rows_of, with_tables

SMALL = [(64, 80), (80,), (80, 70), (70,), (70, 66), (66,)]
LARGE = [(600, 500), (500,), (500, 3)]  # The first must be cut.


def random(shapes, seed, scale=1.0):
    rng = np.random.default_rng(seed)
    return [scale * rng.standard_normal(shape, np.float32) for shape in shapes]


def network(shapes=SMALL):
    return model(*random(shapes, 0), ("statistic", np.zeros(3, np.float32)), ("fixed", np.arange(3)))


class Worker:
    def __init__(self, leader, start, name="0", compression=None):
        self.client, self.seq, self.layout = leader.client(10), 1, start.layout
        self.caller = {"worker": name, "generation": self.client.join(Join(worker=name, attempt=0)).generation}
        self.compression = Compression(start.layout, compression, leader.plan.servers)
        self.pull()

    def pull(self):
        self.base = self.compression.received(self.client.pull(Pull(**self.caller, **self.compression.fields)))
        return self.base

    def delta(self, seed, scale=0.01):
        return dict(
            zip(self.layout.by_key, random([one.shape for one in self.layout.merged], seed, scale), strict=False)
        )

    def push(self, delta, **fields):
        usual = {**self.caller, "seq": self.seq, "base": self.base.version, "rows": 10}
        push = Push(**usual | self.compression.fields | fields)
        pulled = self.compression.received(self.client.push(push, self.compression.encode(delta), {}))
        self.compression.applied()
        self.base, self.seq = pulled or self.base, push.seq + 1
        return pulled


def snapshot_of(leader):
    return snapshots.fetch(leader.client(10))


def tensors_of(snapshot):
    return {name: np.asarray(tensor) for name, tensor in snapshot.tensors.items()}


def on_both(start, script, counts=(1, 3), **options):
    found = []
    for count in counts:
        with several(start, count, **options) as (leader, _):
            found.append(script(leader))
    return found


@pytest.mark.parametrize("compression", [None, "int8", "int4"])
def test_three_servers_give_one_servers_bits_through_groups_a_clip_a_repeat_and_a_rollback(compression):
    start = network()

    def script(leader):
        seen, first, second = [], *(Worker(leader, start, name, compression) for name in "01")
        for number in range(8):
            for worker, rows in ((first, 30), (second, 10)):
                worker.client.claim(Claim(**worker.caller, rows=rows))
            scale = 1.0 if number == 6 else 0.001
            assert first.push(first.delta(number, scale), rows=30, epoch=1, offset=1) is None
            seen.append(tensors_of(snapshot_of(leader)))  # With half a group.
            seen += [second.push(second.delta(100 + number, 0.001), epoch=1, offset=1).tensors, first.pull().tensors]
        second.push(second.delta(1), seq=second.seq - 1)
        leader.client(10).fail(Failure(**first.caller, base=first.base.version, epoch=1, reason="nan", untouched=True))
        status = leader.client(10).status()
        assert (status.pushes.clipped, status.pushes.duplicate, status.rollbacks) == (1, 1, 1)
        return [*seen, first.pull().tensors, tensors_of(snapshot_of(leader))]

    def in_groups(leader):
        leader.client(10).set_shards(ShardsReady(digest="same", slots=2, streams=2), [1000, 1000])
        for name in "01":
            leader.client(10).place(Caller(worker=name))
        return script(leader)

    np.testing.assert_equal(
        *on_both(start, in_groups, workers=2, optimizer=ADAM, synchronous=True, epochs=1, workload=Workload(10, 1))
    )


@pytest.fixture(scope="module")
def three():
    start = network(LARGE)
    with several(start, 3, workers=9, optimizer=AVERAGE, tls=certificates.make([], TOKEN)) as (leader, processes):
        yield leader, start, processes


@pytest.mark.parametrize(("value", "code"), [(np.nan, "not_finite"), (1e9, "absurd")])
@pytest.mark.parametrize("row", [0, 300, 599])
def test_a_bad_value_in_any_slice_refuses_the_whole_push(three, row, value, code):
    leader, start, _ = three
    worker, before = Worker(leader, start, f"bad-{row}-{code}"), tensors_of(snapshot_of(leader))
    (delta := worker.delta(1))["0"][row, 0] = value
    with refused(code) as caught:
        worker.push(delta)
    assert "tiny/trainable_0" in caught.value.tensor
    np.testing.assert_equal(tensors_of(snapshot_of(leader)), before)


@pytest.mark.parametrize("route", [routes.UPLOAD, routes.DOWNLOAD])
def test_a_push_counts_once_when_a_followers_part_breaks_off(three, monkeypatch, route):
    leader, start, _ = three
    worker, attempt, faults = Worker(leader, start, route.name), Client._attempt, [route.path]

    def flaky(client, method, target, read, body):
        if client.address == leader.address.followers[1] and target.startswith(tuple(faults)) and faults.pop():
            if body:
                with _opened(client, method, target, body.size) as sock:
                    sock.sendall(bytes(body)[:5000])
            raise ConnectionResetError
        return attempt(client, method, target, read, body)

    monkeypatch.setattr(Client, "_attempt", flaky)
    before, delta = worker.base, worker.delta(2)
    after = worker.push({key: value.copy() for key, value in delta.items()})
    assert (faults, after.version) == ([], before.version + 1)
    moved = after.tensors["0"] - before.tensors["0"]
    np.testing.assert_allclose(moved, delta["0"] * (moved.sum() / delta["0"].sum()), atol=1e-5)
    assert 0 < moved.std() < 1.01 * delta["0"].std()


def _opened(client, method, target, size):
    (connection := client.address.connection(5)).putrequest(method, target)
    connection.putheader("Authorization", f"Bearer {TOKEN}")
    connection.putheader("Content-Length", str(size))
    connection.endheaders()
    return connection.sock


def test_a_plain_client_gets_whole_weights_and_snapshots_from_the_driver_and_cannot_push(three):
    leader, start, _ = three
    worker, http = Worker(leader, start, "plain"), Http(leader.address.port, leader)
    weights = worker.push(worker.delta(3)).tensors
    np.testing.assert_equal(http.get("/v1/weights").tensors, weights | {"4": np.arange(3)})
    np.testing.assert_equal(http.get("/v1/snapshot", fixed=0).tensors, tensors_of(snapshot_of(leader)))
    tensors = http.get("/v1/tensors").json["tensors"]
    assert [one["shape"] for one in tensors] == [list(one.shape) for one in start.layout.weights]
    assert tensors[0]["norm"] == pytest.approx(np.linalg.norm(weights["0"].astype(float)), 1e-4)
    assert tensors[0]["largest"] == np.abs(weights["0"]).max()
    reply = http.push(body_of(*worker.delta(4).values()))
    assert (reply.error, "several servers" in reply.json["message"]) == ((400, "bad_field"), True)


def test_the_status_and_the_metrics_show_each_servers_load(three):
    leader, start, _ = three
    worker = Worker(leader, start, "shown")
    worker.push(worker.delta(5))
    wait_until(lambda: all(one.sent_bytes > one.weight_bytes for one in leader.client(10).status().servers))
    servers = leader.client(10).status().servers
    assert [(one.server, one.port) for one in servers[1:]] == list(
        enumerate((one.port for one in leader.address.followers), 1)
    )
    assert sum(one.weight_bytes for one in servers) == start.layout.nbytes
    assert all(one.load > 0 and one.received_bytes > start.layout.nbytes / 4 for one in servers)
    assert (
        f'sparktrain_server_weight_bytes{{server="2"}} {servers[2].weight_bytes}.0'
        in Http(leader.address.port, leader).get("/metrics").body.decode()
    )


def test_a_follower_wants_the_token_and_tls(three):
    follower = three[0].address.followers[0]
    with refused("unauthorized"):
        Client(replace(follower, token="another"), 2).call(routes.TENSORS)
    with pytest.raises(WrongServerError, match="takes only TLS"):
        Client(replace(follower, certificate=None), 2).health()


def test_a_checkpoint_goes_from_any_number_of_servers_to_any_other():
    def trained(start, count, first, pushes):
        with several(start, count, optimizer=ADAM) as (leader, _):
            worker = Worker(leader, start)
            worker.seq = first + 1
            for number in range(first, first + pushes):
                worker.push(worker.delta(number))
            found = snapshot_of(leader)
            return through_bytes(replace(found, weights=start.weights | found.weights))

    start = network(LARGE)
    alone, sliced = trained(start, 1, 0, 6), trained(start, 3, 0, 3)
    assert {name: one.shape for name, one in sliced.tensors.items()} == {
        name: one.shape for name, one in alone.tensors.items()
    }
    for name, tensor in trained(sliced, 2, 3, 0).tensors.items():
        np.testing.assert_allclose(tensor, sliced.tensors[name], rtol=1e-5)
    resumed = trained(trained(sliced, 2, 3, 2), 1, 5, 1)
    # Each piece of a tensor that is cut has its own scale in the server's Adam.
    error, move = (np.linalg.norm(one.weights["0"] - alone.weights["0"]) for one in (resumed, start))
    assert error < 1e-3 * move
    np.testing.assert_array_equal(resumed.weights["2"], alone.weights["2"])


def test_an_epochs_weights_and_a_callbacks_are_whole():
    start = network(LARGE)

    def script(leader):
        worker, driver = Worker(leader, start), leader.client(10)
        closing = worker.push(worker.delta(0), epoch=1).tensors
        worker.push(worker.delta(1), epoch=2, offset=10)
        np.testing.assert_equal(driver.epoch_weights(1).tensors, closing)
        (broken := np.zeros((600, 500), np.float32))[-1, -1] = np.inf
        with refused("not_finite"):
            driver.release_epoch(1, EpochDecision(), {}, {"0": broken, "1": np.ones(500, np.float32)})
        driver.release_epoch(1, EpochDecision(), {}, {"0": start.weights["0"] * 2})
        return worker.pull().tensors

    one, sliced = on_both(start, script, epochs=3, barrier_plan=BarrierPlan(lockstep=False))
    np.testing.assert_equal(sliced, one)
    np.testing.assert_array_equal(sliced["0"], start.weights["0"] * 2)


def by_id(contents):
    return {name: tensor[np.argsort(contents.ids)] for name, tensor in contents.tensors.items()}


def test_tables_are_sliced_by_id_and_give_one_servers_vectors(monkeypatch):
    monkeypatch.setattr(spool, "MAPPED_BYTES", 0)
    rng, plan = np.random.default_rng(0), TablePlan(slots=SLOTS)
    windows = [np.unique(rng.integers(-500, 500, size)) for size in (300, 1, 300, 200)]

    def script(leader):
        client, seen = leader.client(10), []
        for seq, ids in enumerate(windows, 1):
            deltas = random([(len(ids), 2)], seq, 4.0 if seq == 4 else 0.01)[0]
            client.push_rows(
                RowPush(worker="0", seq=seq, rows=9), rows_of(ids, deltas, decays=0.001, momentum=seq, accumulator=1)
            )
            seen.append(client.prefetch({"0/ids": np.arange(500, -500, -7)}, slots=True))
        for at in range(6):
            (deltas := np.zeros((6, 2)))[at] = np.nan
            with refused("not_finite"):
                client.push_rows(RowPush(worker="0", seq=5, rows=9), rows_of(range(6), 0.01 + deltas))
        wait_until(lambda: client.status().tables[0].rows == len(np.unique(np.concatenate(windows))))
        assert client.status().row_pushes.clipped == 1
        return seen, snapshot_of(leader)

    (seen, one), (seen_sliced, sliced) = on_both(with_tables(), script, tables=plan)
    for first, second in zip([*seen, by_id(one.tables["0"])], [*seen_sliced, by_id(sliced.tables["0"])], strict=True):
        assert first.keys() == second.keys()
        for name in first:
            np.testing.assert_allclose(second[name], first[name], rtol=1e-6)
    with several(through_bytes(sliced), 2, tables=plan) as (leader, _):
        np.testing.assert_equal(by_id(snapshot_of(leader).tables["0"]), by_id(sliced.tables["0"]))


def test_each_server_has_table_memory_of_its_own_and_one_that_is_full_refuses_the_whole_push():
    start, ids = with_tables(), np.arange(3000)
    rows = Slicing(start.layout, 3).rows_of(ids)
    with several(start, 3, tables=TablePlan(32 * 1200)) as (leader, _):  # A vector takes 32 bytes.
        (client := leader.client(10)).push_rows(RowPush(worker="0", seq=1, rows=1), rows_of(ids, 0.01))
        more = np.union1d(rows[0], 3000 + Slicing(start.layout, 3).rows_of(ids + 3000)[2])
        with refused("tables_full"):
            client.push_rows(RowPush(worker="0", seq=2, rows=1), rows_of(more, 0.01))
        assert set(snapshot_of(leader).tables["0"].vectors.ravel()) == {np.float32(1.01)}


@pytest.mark.parametrize("how", ["was replaced", "stopped answering"])
def test_the_leader_ends_when_a_slice_is_lost(how):
    with several(network(), 2, follower_seconds=3 if how == "stopped answering" else 60) as (leader, [follower]):
        follower.stop()
        follower = (
            start_follower(replace(leader.address, followers=()), 1, 2, attempt=1)
            if how == "was replaced"
            else follower
        )
        try:
            with pytest.raises(UnreachableError, match="has died"):
                wait_until(lambda: not leader.client(10).status())
        finally:
            follower.stop()
        assert f"server 1 on 127.0.0.1 {how}" in leader.last_words()


def test_a_prefetch_of_an_earlier_run_is_refused_and_does_not_wait_for_its_decisions():
    with several(with_tables(), 2) as (leader, _), refused("wrong_run"):
        Client(leader.address.followers[0], 2).call(PREFETCH, After(99, "earlier"), body=wire.encode({}))


def test_followers_hear_the_ending_before_the_leader_is_stopped():
    with several(network(), 3) as (leader, processes):
        leader.client(10).outcome(Ending("failed", "a reason"))
        leader.stop()
        for process in processes:
            wait_until(lambda: process.client(10).call(routes.SLICE_ENDED).outcome == "failed")  # noqa: B023
