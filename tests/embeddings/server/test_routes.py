"""The tables' routes on a real server."""

from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
from prometheus_client.parser import text_string_to_metric_families

from sparktrain.certificates import view_token
from sparktrain.embeddings.contents import Contents
from sparktrain.embeddings.server.tables import TablePlan
from sparktrain.protocol.client import Client
from sparktrain.protocol.messages import RowPush
from tests.support.server import TOKEN, reply_on, serving
from tests.support.tables import SLOTS, rows_of, with_tables

PLAN = TablePlan(1 << 30, SLOTS)
FIELDS = {"worker": "a", "seq": 1, "rows": 10}


def ids_body(*ids):
    return safetensors.numpy.save({"0/ids": np.array(ids, np.int64)})


def test_an_outside_client_prefetches_pushes_and_is_told_what_is_wrong(monkeypatch):
    monkeypatch.setattr("sparktrain.server.start.PIECE_BYTES", 1000)
    held = Contents(7, np.arange(500)[::-1].copy(), np.arange(1000, dtype=np.float32).reshape(500, 2))
    with serving(replace(with_tables({"input_dim": 600}), tables={"0": held}), tables=PLAN) as http:
        body = safetensors.numpy.save(rows_of([0, 550], 0.5))
        assert [http.post("/v1/tables/updates", body, **FIELDS).json for _ in range(2)] == [{"table_version": 1}] * 2
        found = http.post("/v1/tables/prefetch", ids_body(550, 499, 0, 599, 0), slots=False).tensors
        assert sorted(found) == ["0/vectors"]
        assert found["0/vectors"][:, 0].tolist() == [1.5, 0, 998.5, 1, 998.5]
        assert http.post("/v1/tables/prefetch", ids_body()).tensors["0/slots/momentum"].shape == (0, 2)

        refusal = http.post("/v1/tables/prefetch", ids_body(600))
        assert (refusal.error, "the id 600" in refusal.json["message"]) == ((400, "wrong_id"), True)
        assert http.post("/v1/tables/prefetch", ids_body(1), token=view_token(TOKEN)).error == (403, "view_only")
        assert http.post("/v1/tables/updates", b"junk" * 9, **FIELDS).error == (400, "malformed")
        bad = safetensors.numpy.save(rows_of([1], np.nan))
        assert http.post("/v1/tables/updates", bad, **FIELDS | {"seq": 2}).error == (422, "not_finite")

        status = http.status()
        assert status["row_pushes"] == {"applied": 1, "duplicate": 1, "rejected": 2, "clipped": 0}
        assert (status["tables"][0]["rows"], status["table_bytes"], status["pushes"]["rejected"]) == (501, 501 * 48, 0)
        families = text_string_to_metric_families(http.get("/metrics").body.decode())
        samples = {one.name: one.value for family in families for one in family.samples if "outcome" not in one.labels}
        names = ["rows", "bytes", "rows_prefetched_total", "rows_pushed_total", "memory_bytes"]
        assert [samples[f"sparktrain_table_{name}"] for name in names] == [501, 501 * 48, 5, 2, 1 << 30]


@pytest.mark.slow
def test_a_flush_waits_for_a_push_of_vectors_that_is_arriving():
    with serving(with_tables(), tables=PLAN) as http, ThreadPoolExecutor() as pool:
        body = safetensors.numpy.save(rows_of([1], 0.5))
        connection = http.open("POST", "/v1/tables/updates", len(body), **FIELDS)
        connection.sendall(body[:-4])
        http.wait_for_depth(1)
        flushed = pool.submit(http.post, "/v1/flush", final=True)
        assert not wait([flushed], 0.3).done
        connection.sendall(body[-4:])
        assert (reply_on(connection).status, flushed.result().status) == (200, 200)
        assert http.get("/v1/snapshot").tensors["tables/0/vectors"].tolist() == [[1.5, 1.5]]
        assert http.post("/v1/tables/updates", body, **FIELDS | {"seq": 2}).error == (409, "run_closed")


@pytest.mark.slow
def test_prefetches_and_snapshots_among_pushes_see_each_push_whole_or_not_at_all():
    ids, pushes = np.arange(40_000), 15  # Several MB, so that replies are sent in turns with other requests.
    with serving(with_tables({"output_dim": 16}), tables=PLAN) as http, ThreadPoolExecutor() as pool:
        client = Client(http.server.address, 30)

        def push(worker):
            for seq in range(1, pushes + 1):
                client.push_rows(RowPush(worker=worker, seq=seq, rows=1), rows_of(ids, 1, width=16))

        def look(fetch):
            seen = set()
            while not all(one.done() for one in pushers):
                values = np.unique(fetch())
                assert len(values) <= 1
                seen.update(values)
            return seen

        pushers = [pool.submit(push, worker) for worker in "ab"]
        lookers = [pool.submit(look, lambda: client.prefetch({"0/ids": ids}, slots=True)["0/vectors"]) for _ in "ab"]
        lookers.append(pool.submit(look, lambda: http.get("/v1/snapshot").tensors["tables/0/vectors"]))
        assert len(set().union(*(one.result() for one in lookers))) > 3
        assert client.prefetch({"0/ids": ids[:1]}, slots=False)["0/vectors"][0, 0] == 1 + 2 * pushes
