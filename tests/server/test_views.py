"""Metrics, tensors and the page's data, from a real server."""

import json
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from sparktrain.monitoring import dashboard
from sparktrain.server import views
from sparktrain.state.history import History
from tests.support.server import NASTY, body_of, floats, model, serving

ROOT = Path(__file__).parents[2]
DELTA = floats(0.5, 0.5, 0.5, 0.5)
HALF_A_PAIR = "\ud800"


@pytest.fixture(scope="module")
def http():
    """Two epochs of one worker, a refusal and a checkpoint, with awkward text wherever a user can put any."""
    # No push can bring half a pair, but the checkpoint of an earlier release can.
    earlier = History({epoch: {HALF_A_PAIR: (4.0, 10)} for epoch in (1, 2)})
    with serving(replace(model(np.ones(4, np.float32), name=NASTY), history=earlier), epochs=4) as http:
        http.post("/v1/workers/a/join", rows=10, host=NASTY)
        for epoch in (1, 2):
            body = body_of(DELTA, metadata={"metrics": json.dumps({"loss": 1 / epoch, NASTY: 3})})
            assert http.push(body, generation=1, seq=epoch, epoch=epoch).status == 200
        http.push(body_of(DELTA * np.inf), generation=1, seq=3)
        http.post("/v1/checkpoints", version=2, epoch=2)
        yield http


def test_prometheus_reads_the_run_and_gets_users_text_back_as_it_was(http):
    reply = http.get("/metrics")
    assert reply.headers["Content-Type"].startswith("text/plain; version=0.0.4")
    families = list(text_string_to_metric_families(reply.body.decode()))
    found = {
        (one.name.removeprefix("sparktrain_"), *(value for _, value in sorted(one.labels.items()))): one.value
        for family in families
        for one in family.samples
    }
    expected = {
        ("version",): 2,
        ("progress_ratio",): 0.5,
        ("rows_total",): 20,
        ("pushes_total", "applied"): 2,
        ("pushes_total", "rejected"): 1,
        ("refusals_total", "not_finite"): 1,
        ("workers", "running"): 1,
        ("workers", "silent"): 0,
        ("worker_info", "", NASTY, "a"): 1,
        ("worker_staleness", "a"): 1,
        ("epoch_metric", "loss"): 0.5,
        ("epoch_metric", NASTY): 3,
        ("epoch_metric", "\\ud800"): 4,
        ("tensor_norm", f"{NASTY}/trainable_0", "0"): 4,
        ("push_staleness_bucket", "0.0"): 1,
        ("push_staleness_bucket", "1.0"): 2,
        ("apply_seconds_count",): 2,
    }
    assert {key: found.get(key) for key in expected} == expected
    assert 0 <= found["checkpoint_age_seconds",] <= found["elapsed_seconds",]

    documented = (ROOT / "docs/reference/http.md").read_text()
    for family in families:
        assert family.name.startswith("sparktrain_")
        assert f"`{family.name.removeprefix('sparktrain_')}{'_total' * (family.type == 'counter')}`" in documented


def test_the_tensors_route_is_exact_for_the_newest_version(http):
    figures = {"norm": 4, "largest": 2, "change": 1, "changed_version": 2}
    tensor = {"name": "0", "path": f"{NASTY}/trainable_0", "shape": [4], "dtype": "float32", "role": "trainable"}
    assert http.get("/v1/tensors").json == {"version": 2, "tensors": [tensor | figures]}


def test_users_text_cannot_leave_the_pages_data(http):
    html = http.get("/").body.decode()
    data = json.loads(html.partition('type="application/json">')[2].partition("<")[0])
    assert data["status"]["model"] == NASTY
    assert data["history"] == {"epoch": [1, 2], "metrics": {"loss": [1, 0.5], NASTY: [3, 3], HALF_A_PAIR: [4, 4]}}


def test_what_json_cannot_hold_becomes_null():
    assert dashboard.to_json({"a": [float("nan"), -float("inf"), 1.5], "b": "NaN"}) == '{"a":[null,null,1.5],"b":"NaN"}'


def test_a_long_history_is_drawn_from_few_epochs_and_loss_is_never_crowded_out():
    others = {f"class_{number}": 0.0 for number in range(100)}
    curves = dashboard.curves(range(1, 10_001), lambda epoch: others | {"val_loss": 0.0, "loss": epoch})
    assert dashboard.MAX_EPOCH_POINTS / 2 <= len(curves["epoch"]) <= dashboard.MAX_EPOCH_POINTS + 1
    assert (curves["epoch"][0], curves["epoch"][-1], curves["metrics"]["loss"]) == (1, 10_000, curves["epoch"])
    assert (list(curves["metrics"])[:2], len(curves["metrics"])) == (["loss", "val_loss"], dashboard.MAX_CURVES)


def test_costly_work_is_shared_until_it_has_been_paid_for():
    def work():
        until = time.process_time() + 0.01
        while time.process_time() < until:
            pass
        return object()

    rationed = views.Rationed(share=1e-4)
    first = rationed.get(work)
    assert (rationed.get(work), rationed.rest >= 100) == (first, True)
    assert rationed.get(work, fresh=True) is not first


def test_the_page_is_whole_when_the_package_is_in_a_zip(tmp_path):
    zipper = [sys.executable, ROOT / "scripts" / "lib" / "zip_package.py", ROOT / "sparktrain"]
    (archive := tmp_path / "package.zip").write_bytes(subprocess.run(zipper, capture_output=True, check=True).stdout)
    script = "from sparktrain.monitoring import dashboard as d; print(d.__file__); print(ascii(d.render('{}')))"
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env={"PYTHONPATH": str(archive)}, capture_output=True, text=True
    )
    assert done.stdout.splitlines() == [
        f"{archive}/sparktrain/monitoring/dashboard.py",
        ascii(dashboard.render("{}")),
    ], done.stderr
