"""The curve of a run of one epoch: in Chromium while it runs, then in the saved page and in a notebook."""

import json
import re
import time
from xml.etree import ElementTree

import pytest
from playwright.sync_api import expect

from sparktrain.driver.checkpointing import checkpointer
from sparktrain.monitoring import status_monitor
from tests.monitoring.test_report import Scripted
from tests.support.browser import chromium, needs_chromium, tab
from tests.support.server import body_of, floats

pytestmark = [pytest.mark.slow, needs_chromium]


def test_the_curve_grows_within_an_epoch_and_outlasts_a_restore_and_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpointer, "INTERVAL_SECONDS", 0.0)
    monkeypatch.setattr(status_monitor, "COPY_SECONDS", 0.0)

    def push(seq):
        body = body_of(floats(*[0.1] * 4), metadata={"metrics": json.dumps({"loss": 1 / seq})})
        fields = {"worker": "0", "generation": run.generation, "seq": seq, "epoch": 1, "offset": 2 * seq % 10}
        assert run.http.push(body, rows=2, **fields).status == 200

    def has_points(count):
        expect(page.locator("#loss .plot")).to_have_attribute("aria-label", re.compile(f"live: {count} point"))

    def script():
        if run.launches == 1:
            page.goto(run.http.server.dashboard_url)
        for seq in (4, 5) if run.launches > 1 else (1, 2, 3):
            time.sleep(1)  # Pushes within the same second share a point.
            push(seq)
            has_points(seq)
            if seq == 3:
                expect(page.locator("#tile-time")).to_contain_text(re.compile(r"\d+ s.*60% · epoch 1 of 1"))
                while 3 not in [one.version for one in getattr(run.fit.status, "checkpoints", ())]:
                    yield
                yield from run.kill()

    with chromium() as browser, tab(browser) as page:
        (run := Scripted(tmp_path / "checkpoints", epochs=1)).run(script)
        run.report().to_html(saved := tmp_path / "report.html")
        page.goto(saved.as_uri())
        expect(page.locator("#phase")).to_have_text("Finished")
        has_points(5)
        expect(page.locator("#tile-loss p")).to_have_text("↓ from 1.00")

    chart = ElementTree.fromstring(run.report()._repr_html_().replace("<br>", "<br/>")).find("{*}svg")
    assert [len(line.get("points").split()) for line in chart.findall("{*}polyline")] == [5, 1]
