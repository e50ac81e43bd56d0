"""The dashboard in Chromium, on a real server with scripted workers."""

import json
import re

import numpy as np
import pytest
import safetensors.numpy
from playwright.sync_api import expect

from sparktrain.client import view_token
from sparktrain.server import page as pages
from sparktrain.state import status
from sparktrain.state.monitor import Background
from sparktrain.state.tables import TablePlan
from sparktrain.wire.messages import Beat
from tests.support.browser import chromium, needs_chromium, prefixed, tab
from tests.support.server import NASTY, TOKEN, Run, body_of, floats, model, serving
from tests.support.tables import SLOTS, rows_of, with_tables

pytestmark = [pytest.mark.slow, needs_chromium]

VIEW = view_token(TOKEN)
DELTA = floats(0.5, 0.5, 0.5, 0.5)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def test_from_before_the_first_push_until_the_server_is_gone_users_text_stays_text(browser):
    background = Background(spark_ui="http://127.0.0.1:4040", checkpoint_dir=NASTY)
    start = model(np.ones(4, np.float32), name=NASTY)
    with tab(browser) as page, serving(start, epochs=2, background=background) as http:
        asked = []
        page.on("request", lambda request: asked.append(request.url.partition("?")[0]))
        page.goto(http.server.dashboard_url)
        expect(page.locator("#phase")).to_have_text("Starting")
        expect(page.get_by_text("No worker has joined yet.")).to_be_visible()
        expect(page.get_by_role("link", name="Spark UI")).to_have_attribute("href", background.spark_ui)
        expect(page).to_have_url(f"{http.server.address.url}/")
        page.reload()  # On the cookie alone.

        http.post("/v1/workers/a/join", rows=10, host=NASTY)
        http.post("/v1/workers/a/beat", generation=1, device=NASTY)
        metrics = {"loss": -0.5, NASTY: 1, "__proto__": 2}
        http.push(body_of(DELTA, metadata={"metrics": json.dumps(metrics)}), generation=1, epoch=1)
        http.post("/v1/workers/a/failure", generation=1, base=1, epoch=2, reason=NASTY, tensor=NASTY)
        http.post("/v1/checkpoints", version=1, epoch=1, error=NASTY)
        for part in ("h1", "#metric-name", "#workers tbody", "#events tbody", "#checkpoints tbody", "#tensors tbody"):
            expect(page.locator(part)).to_contain_text(NASTY)
        expect(page.locator("img")).to_have_count(0)
        page.select_option("#metric-name", "__proto__")
        expect(page.locator("#metric .key")).to_contain_text("training2.000")
        page.check("#log")  # Which has no place for a loss below zero.
        expect(page.locator("#loss .plot")).to_be_hidden()

        http.server.stop()
        expect(page.locator("#phase")).to_have_text("No contact")
        expect(page.locator("#tile-loss strong")).to_have_text("-0.5000")
        assert set(asked) == {f"{http.server.address.url}/{path}" for path in ("", "dashboard.json")}


def test_it_works_under_a_proxys_prefix_with_or_without_the_last_slash_or_cookies(browser):
    with serving() as http:
        for seq, (slash, cookies) in enumerate([("/", True), ("", False)], 1):
            with prefixed(http.port, "/user/ada/proxy/8000", cookies=cookies) as url, tab(browser) as page:
                page.goto(f"{url}{slash}?token={VIEW}")
                http.push(body_of(DELTA, metadata={"metrics": '{"loss": 2}'}), seq=seq)
                expect(page.locator("#tile-refused p")).to_have_text(f"{seq} applied")
                expect(page.locator("#loss .key")).to_contain_text("by time")
                expect(page.get_by_role("link", name="Prometheus")).to_have_attribute("href", f"{url}/metrics")
                assert (VIEW in page.url) != cookies


def test_among_200_workers_on_a_phone_the_silent_and_the_slow_come_first(browser, tmp_path):
    run = Run(workers=200, epochs=5)
    run.join(*map(str, range(200)), rows=1000, host="a-long-name.some-zone.example.internal")
    for second in range(0, 50, 2):
        run.now = second
        for number in (one for one in range(200) if one != 131 or second < 10):
            run.pull(str(number))
            run.state.beat(
                Beat(**run.caller(str(number)), steps=1, epochs_done=second / (400 if number == 77 else 100))
            )
    with serving() as http:  # A clock that tests move gives the workers; a real server gives the rest.
        data = http.get("/dashboard.json").json | {"status": status.describe(run.state)}
    (saved := tmp_path / "page.html").write_text(pages.render(pages.to_json(data)), encoding="utf-8")

    with tab(browser, viewport={"width": 360, "height": 740}, color_scheme="dark") as page:
        page.goto(saved.as_uri())
        rows = page.locator("#workers tbody tr")
        expect(page.locator("#tile-workers")).to_have_text(re.compile("200 workers1 silent, 1 slowworker 131"))
        expect(rows).to_have_count(200)
        assert [text.split()[:2] for text in rows.all_inner_texts()[:3]] == [
            ["131", "silent"],
            ["77", "slow"],
            ["0", "running"],
        ]
        page.get_by_role("button", name="Rows/s").click()
        expect(rows.first).to_contain_text("77")
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        expect(page.locator("body")).to_have_css("background-color", "rgb(15, 18, 24)")


def test_tables_are_shown_only_for_a_model_that_has_some_with_a_warning_near_the_cap(browser):
    start = with_tables({"name": NASTY}, {"input_dim": 5000, "trainable": False}, start=model())
    with tab(browser) as page:
        with serving() as http:
            page.goto(http.server.dashboard_url)
            expect(page.locator("#tensors")).to_be_visible()
            expect(page.locator("#tables")).to_be_hidden()
        with serving(start, tables=TablePlan(55_000, SLOTS)) as http:
            page.goto(http.server.dashboard_url)
            for values in (np.nan, 0.5):
                body = safetensors.numpy.save(rows_of(range(1000), values))
                http.post("/v1/tables/updates", body, worker="a", seq=1, rows=10)
            expect(page.locator("#tables .head span.warn")).to_contain_text("48 kB of 55 kB")
            first, second = (page.locator("#tables tbody tr").nth(n).locator("td").all_text_contents() for n in (0, 1))
            assert first == [
                "0",
                NASTY,
                "any id \N{MULTIPLICATION SIGN} 2",
                "momentum, accumulator",
                "1,000",
                "48 kB",
                "0",
                "1,000",
            ]
            assert second[3:6] == ["frozen", "0", "0 B"]
            expect(page.locator("#tile-refused strong")).to_have_text("1")
