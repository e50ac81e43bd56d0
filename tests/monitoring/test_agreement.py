"""The page, the bar, `sparktrain status`, the saved report and the notebook give the same figures for one fit."""

import json
import math
import re

import pytest
from playwright.sync_api import expect

from sparktrain import cli
from sparktrain.driver.checkpointing import checkpointer
from sparktrain.monitoring import progress
from tests.monitoring.test_report import Scripted
from tests.support.browser import chromium, needs_chromium, tab
from tests.support.server import body_of, floats

pytestmark = [pytest.mark.slow, needs_chromium]


def test_a_fit_from_epoch_6_to_9_with_a_refused_push_and_a_restore(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(checkpointer, "INTERVAL_SECONDS", 0.0)
    monkeypatch.setattr(progress, "REDRAW_SECONDS", 0.0)

    def push(seq, loss, value=0.1):
        """Half an epoch."""
        body = body_of(floats(*[value] * 4), metadata={"metrics": json.dumps({"loss": loss})})
        fields = {"worker": "0", "generation": run.generation, "seq": seq, "epoch": (seq + 1) // 2}
        run.http.push(body, rows=5, offset=5 * (seq % 2), **fields)

    def all_say(epoch, percent, loss, refused):
        capsys.readouterr()
        yield  # The driver looks, and draws its bar.
        assert re.search(rf"Epoch {epoch}/9 +{percent}%.*loss: {loss:.4f}", capsys.readouterr().out)
        cli.main(["status", run.http.server.dashboard_url])
        said = capsys.readouterr().out
        assert re.search(rf"training, .* epoch {epoch} of 9 \({percent}%\).*live loss {loss}\n", said)
        assert ("1 refused" in said) == bool(refused)
        expect(page.locator("#tile-time p")).to_contain_text(f"{percent}% · epoch {epoch} of 9")
        expect(page.locator("#tile-loss")).to_contain_text(f"Live loss{loss:.4f}")
        expect(page.locator("#loss .key")).to_contain_text(f"live{loss:.4f}")
        expect(page.locator("#tile-refused strong")).to_have_text(str(refused))
        expect(page.locator("#events .pill", has_text="not_finite")).to_have_count(refused)

    def script():
        if run.launches == 1:
            page.goto(run.http.server.dashboard_url)
            push(1, 0.9)
            yield from all_say(6, 12, 0.9, 0)
            expect(page.locator("#workers td.bar")).to_have_text("5.5 of 9")
            push(2, 0.7), push(3, 0.7), push(4, 0.7), push(5, 0.3)
            yield from all_say(8, 62, 0.5125, 0)  # The moving mean, and not the 0.7 of epoch 7.
            while 5 not in [one.version for one in run.fit.status.checkpoints]:
                yield
            push(6, 0.1, math.nan)
            yield
            yield from run.kill()
        push(6, 0.25)
        yield from all_say(9, 75, 0.25, 1)
        run.http.post("/v1/workers/0/failure", generation=run.generation, base=6, epoch=4, reason="nan")
        push(7, 0.25), push(8, 0.25)

    def shows_the_end():
        expect(page.locator("#tile-time p")).to_have_text("9 of 9 epochs done")
        expect(page.locator("#tile-refused")).to_have_text("Refused pushes18 applied · 1 lost round")
        expect(page.locator("#events tbody")).to_contain_text("it lost a round of epoch 9")
        expect(page.locator("#checkpoints td:nth-child(2)").first).to_have_text("9")
        page.locator("#loss").get_by_role("button", name="Zoom in").click()
        expect(page.locator("#loss .tools")).to_contain_text("epoch 7.00 to 9.00")

    with chromium() as browser, tab(browser) as page:
        (run := Scripted(tmp_path / "checkpoints", epochs=9, initial_epoch=5, verbose=1)).run(script)
        shows_the_end()
        run.report().to_html(saved := tmp_path / "report.html")
        page.goto(saved.as_uri())
        shows_the_end()
        page.goto("about:blank")
        page.set_content(run.report()._repr_html_())
        expect(page.locator("p").first).to_contain_text(
            "9 of 9 epochs done.Pushes: 8 applied, 1 refused, 1 lost round."
        )
        expect(page.locator("svg").first).to_contain_text("epoch 6epoch 9")
    assert (run.report().pushes_rejected, run.report().restores) == (1, 1)
