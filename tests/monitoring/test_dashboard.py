"""The dashboard in Chromium, on a real server with scripted workers."""

import itertools
import json
import re
import time
from dataclasses import replace

import numpy as np
import psutil
import pytest
import safetensors.numpy
from playwright.sync_api import Error, expect

from sparktrain import settings
from sparktrain.certificates import view_token
from sparktrain.driver import run as driver
from sparktrain.embeddings.server.tables import TablePlan
from sparktrain.model.frameworks import handle_of
from sparktrain.monitoring import dashboard as pages
from sparktrain.monitoring import summary
from sparktrain.protocol.claims import Claim, ShardsReady
from sparktrain.protocol.client import Client
from sparktrain.protocol.messages import Beat, Caller, Join
from sparktrain.state.plan import Background
from sparktrain.state.workload import Workload
from tests.support import task
from tests.support.browser import PHONE, chromium, needs_chromium, prefixed, swipe, tab
from tests.support.scripted import Job, Scripted, Worker
from tests.support.server import NASTY, TOKEN, Run, body_of, floats, model, serving, several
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
        expect(page.locator("#phase")).to_have_text("Reading rows")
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

        http.server.stop()
        expect(page.locator("#phase")).to_have_text("No contact")
        expect(page.locator("#workers tbody .pill")).to_have_text("unknown")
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


def test_under_tls_the_browser_warns_of_the_issuer_and_then_follows_the_run_to_its_end(browser, capsys):
    def script(config):
        link = re.search(r"Dashboard: (https://\S+\?token=\S+)", capsys.readouterr().out)[1]
        with tab(browser) as wary, pytest.raises(Error, match="ERR_CERT_AUTHORITY_INVALID"):
            wary.goto(link)
        assert page.goto(link).security_details()["protocol"] == "TLS 1.3"
        expect(page).to_have_url(link.partition("?")[0])
        assert [(one["secure"], one["httpOnly"]) for one in page.context.cookies()] == [(True, True)]
        assert page.reload().status == 200  # On the cookie alone.
        worker = Worker(config)
        for epoch in (1, 2):
            worker.push(epoch)
            expect(page.locator("#tile-refused p")).to_have_text(f"{epoch} applied")
            yield
        page.get_by_role("link", name="Prometheus").click()
        assert "sparktrain_version 2" in page.content()
        page.go_back()
        expect(page.locator("#tile-refused p")).to_have_text("2 applied")

    launcher = Scripted(lambda config, _server: Job(script(config)))
    training, listen = settings.training(optimizer="average"), settings.Listen(host="127.0.0.1", tls=True)
    fit = driver.Run(handle_of(task.classifier()), launcher, training, settings.Schedule(epochs=2), listen, verbose=2)
    with tab(browser, ignore_https_errors=True) as page:
        fit.fit(None)
        expect(page.locator("#phase")).to_have_text("Finished")


def test_the_page_names_each_phase_before_the_first_push_and_gives_an_absent_worker_no_progress(browser):
    with tab(browser) as page, serving(workers=2, epochs=30, workload=Workload(10, "auto")) as http:
        client = Client(http.server.local, 30)
        page.goto(http.server.dashboard_url)
        expect(page).to_have_title("Reading rows · tiny · sparktrain")
        client.set_shards(ShardsReady(digest="", slots=1, everywhere=True), [10])
        expect(page.locator("#phase")).to_have_text("Waiting for executors")
        client.place(Caller(worker="0"))
        client.join(Join(worker="0"))
        expect(page.locator("#phase")).to_have_text("Compiling the model")
        for epoch in (1, 2, 3):
            client.claim(Claim(worker="0", generation=1))
            push(http, epoch, 1, worker="0", epoch=epoch)
        expect(page.locator("#phase")).to_have_text("Training")
        expect(page.locator("#workers td.bar")).to_have_text(["3.0 of 30", "\N{EN DASH}"])
        expect(page.locator("#workers tbody .pill")).to_have_text(["running", "not joined"])


def test_there_is_no_time_left_while_the_run_stands_still_or_its_server_is_frozen(browser):
    left, seqs = "#tile-time strong", itertools.count(1)

    def train_until_there_is_an_estimate():
        while page.locator(left).text_content() == "\N{EN DASH}":
            push(http, (seq := next(seqs)), 1, epoch=1, offset=seq)
            page.wait_for_timeout(250)

    with tab(browser) as page, serving(epochs=1) as http:
        http.post("/v1/workers/a/join", rows=400)
        page.goto(http.server.dashboard_url)
        train_until_there_is_an_estimate()
        expect(page.locator(left)).to_have_text("\N{EN DASH}", timeout=15_000)
        expect(page.locator("#phase")).to_have_text("Training")
        train_until_there_is_an_estimate()
        (server,) = psutil.Process(http.server.pid).children()
        server.suspend()
        try:
            expect(page.locator("#phase")).to_have_text("No contact", timeout=15_000)
            assert page.locator(left).text_content() == "\N{EN DASH}"
        finally:
            server.resume()
        expect(page.locator("#phase")).to_have_text("Training")


@pytest.mark.parametrize("screen", [{}, PHONE], ids=["desktop", "phone"])
def test_the_ends_of_long_names_can_be_read(browser, screen):
    name, host = "m" * 76, "an-application-with-a-name-as-long-as-kubernetes-allows-0f6c2b9d41-exec-17"
    last_letters_show = """spans => spans.map((span) => {
        const [range, cell] = [new Range(), span.closest("td").getBoundingClientRect()];
        range.setStart(span.firstChild, span.textContent.length - 1);
        range.setEnd(span.firstChild, span.textContent.length);
        return range.getBoundingClientRect().right <= cell.right && cell.width < innerWidth;
    })"""
    start = model(DELTA, DELTA, name=name)
    paths = [f"{name}/dense/kernel", f"{name}/{'block_' * 20}/dense_1/bias"]
    weights = tuple(replace(one, path=path) for one, path in zip(start.layout.weights, paths, strict=True))
    with tab(browser, **screen) as page, serving(replace(start, layout=replace(start.layout, weights=weights))) as http:
        http.post("/v1/workers/a/join", host=host)
        page.goto(http.server.dashboard_url)
        shown = page.locator("#tensors td:nth-child(2) span")
        expect(shown).to_have_text([path.partition("/")[2] for path in paths])
        expect(page.locator("#tensors .head")).to_contain_text(f"in {name}/")
        assert shown.or_(page.get_by_text(host)).evaluate_all(last_letters_show) == [True] * 3
        assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]


def test_among_200_workers_on_a_phone_the_silent_and_the_slow_come_first(browser):
    run = Run(workers=200, epochs=5)
    run.join(*map(str, range(200)), rows=1000, host="a-long-name.some-zone.example.internal")
    for second in range(0, 50, 2):
        run.now = second
        for number in (one for one in range(200) if one != 131 or second < 10):
            run.pull(str(number))
            run.state.beat(
                Beat(**run.caller(str(number)), steps=1, epochs_done=second / (400 if number == 77 else 100))
            )

    with tab(browser, viewport={"width": 360, "height": 740}, color_scheme="dark") as page, serving() as http:
        # A clock that tests move gives the workers; a real server gives the rest.
        data = http.get("/dashboard.json").json | {"status": run.status, "summary": summary.for_page(run.status)}
        page.route("**/dashboard.json*", lambda route: route.fulfill(body=pages.to_json(data)))
        page.goto(http.server.dashboard_url)
        rows = page.locator("#workers tbody tr")
        expect(page.locator("#tile-workers")).to_have_text(re.compile("200 workers1 silent, 1 slowworker 131"))
        expect(rows).to_have_count(200)
        assert [text.split()[:2] for text in rows.all_inner_texts()[:3]] == [
            ["131", "silent"],
            ["77", "slow"],
            ["0", "running"],
        ]
        usual = ("Worker", "silent and slow ones first", "131")
        for column, caption, first in (("Rows/s", "", "77"), ("Worker", "", "0"), ("Worker", "", "199"), usual):
            page.locator("#workers").get_by_role("button", name=column).click()
            expect(rows.first.locator("td").first).to_have_text(first)
            expect(page.locator("#workers .head span")).to_have_text(caption)
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        expect(page.locator("body")).to_have_css("background-color", "rgb(15, 18, 24)")


def push(http, seq, loss, **fields):
    body = body_of(DELTA, metadata={"metrics": json.dumps({"loss": loss})})
    assert http.push(body, seq=seq, generation=1, **fields).status == 200


def test_a_slip_is_no_zoom_and_a_zoom_outlasts_a_new_line_and_the_log_scale_until_a_double_click(browser):
    def epochs_on_show():
        """As the key reads them out, with the pointer at either end of the chart."""
        box, found = page.locator("#loss .u-over").bounding_box(), []
        for x in (box["x"] + 2, box["x"] + box["width"] - 2):
            page.mouse.move(x, box["y"] + 50)
            found.append(float(re.search(r"at epoch ([\d.]+)", page.locator("#loss .key").text_content())[1]))
        return found

    with tab(browser) as page, serving(epochs=2) as http:
        http.post("/v1/workers/a/join", rows=10)
        push(http, 1, 3, epoch=1, offset=3)
        time.sleep(1)  # Pushes within the same second share a point.
        push(http, 2, 2, epoch=1, offset=6)
        page.goto(http.server.dashboard_url)
        assert epochs_on_show() == pytest.approx([0, 1], abs=0.03)
        box = page.locator("#loss .u-over").bounding_box()
        for pixels, expected in ((3, [0, 1]), (box["width"] / 2, [0.25, 0.75])):
            page.mouse.move(box["x"] + box["width"] / 4, box["y"] + 50)
            page.mouse.down()
            page.mouse.move(box["x"] + box["width"] / 4 + pixels, box["y"] + 50, steps=3)
            page.mouse.up()
            assert epochs_on_show() == pytest.approx(expected, abs=0.03)
            expect(page.get_by_role("button", name="Show all")).to_have_count(int(pixels > 3))

        push(http, 3, 1, epoch=1)
        expect(page.locator("#loss .key")).to_contain_text("training")
        assert epochs_on_show() == pytest.approx([0.25, 0.75], abs=0.03)
        page.check("#log")
        assert epochs_on_show() == pytest.approx([0.25, 0.75], abs=0.03)
        page.dblclick("#loss .u-over")
        assert epochs_on_show() == pytest.approx([0, 2], abs=0.03)


def test_on_a_phone_buttons_and_a_finger_zoom_in_and_out(browser):
    with tab(browser, **PHONE) as page, serving(epochs=4) as http:
        http.post("/v1/workers/a/join", rows=10)
        for epoch in (1, 2, 3, 4):
            push(http, epoch, 1 / epoch, epoch=epoch)
        page.goto(http.server.dashboard_url)
        tools, box = page.locator("#loss .tools"), page.locator("#loss .u-over").bounding_box()
        for pixels, shown in ((3, "(by|at) epoch"), (box["width"] / 2, r"epoch (1.0|0.9). to (3.0|2.9).")):
            swipe(page, box["x"] + box["width"] / 4, box["y"] + 50, pixels)
            expect(tools).to_have_text(re.compile(shown))
            expect(tools.get_by_role("button", name="Show all")).to_have_count(int(pixels > 3))
        tools.get_by_role("button", name="Show all").tap()
        expect(tools).to_contain_text("by epoch")
        tools.get_by_role("button", name="Zoom in").tap()
        expect(tools).to_contain_text("epoch 2.00 to 4.00")


def test_a_log_scale_says_why_it_leaves_a_loss_out(browser):
    with tab(browser) as page, serving(epochs=2) as http:
        http.post("/v1/workers/a/join", rows=10)
        push(http, 1, -0.5, epoch=1)
        page.goto(http.server.dashboard_url)
        page.check("#log")
        expect(page.locator("#loss .empty")).to_have_text("A log scale cannot show these values: none is above zero.")
        push(http, 2, 0.5, epoch=2)
        expect(page.locator("#loss .note")).to_contain_text("Values of zero or less are left out")
        expect(page.locator("#loss .plot")).to_have_attribute("aria-label", re.compile("training: 1 point"))
        page.uncheck("#log")
        expect(page.locator("#loss .note")).to_be_empty()
        expect(page.locator("#loss .plot")).to_have_attribute("aria-label", re.compile("training: 2 points"))


def test_the_percentage_goes_by_a_slow_worker(browser):
    with tab(browser) as page, serving(workers=3, epochs=30) as http:
        for name in "abc":
            http.post(f"/v1/workers/{name}/join", rows=10)
        for name, epoch in zip("abc", (30, 30, 15), strict=True):
            push(http, 1, 1, worker=name, epoch=epoch)
        page.goto(http.server.dashboard_url)
        expect(page.locator("#tile-time p")).to_have_text("50% · epoch 16 of 30")
        expect(page.locator("progress")).to_have_js_property("value", 0.5)
        expect(page).to_have_title("50% · tiny · sparktrain")


def test_a_browser_is_told_whether_its_token_is_missing_wrong_or_old(browser):
    with tab(browser) as page, serving() as http:
        url = http.server.address.url
        for query, cause in (("", "has no token."), ("?token=<b>x", "token is wrong"), (f"?token={TOKEN}", "is wrong")):
            assert page.goto(f"{url}/{query}").status == 401
            expect(page.get_by_role("alert")).to_contain_text(cause)
        page.context.add_cookies([{"name": f"sparktrain-{http.port}", "value": view_token("old"), "url": url}])
        page.goto(url)
        expect(page.get_by_role("alert")).to_contain_text("belongs to an earlier run")


def test_a_reason_can_be_read_whole_at_any_width(browser):
    # Of each word in a reason: whether it lies on one line, and inside the part of its table that is on show.
    whole_words = """cells => cells.flatMap((cell) => [...cell.textContent.matchAll(/\\w+/g)].map((word) => {
        const [range, frame] = [new Range(), cell.closest(".scroll").getBoundingClientRect()];
        range.setStart(cell.firstChild, word.index);
        range.setEnd(cell.firstChild, word.index + word[0].length);
        const [box, ...more] = range.getClientRects();
        return !more.length && frame.left <= box.left && box.right <= Math.min(frame.right, innerWidth);
    }))"""
    with tab(browser) as page, serving() as http:
        http.push(body_of(DELTA * np.nan), worker="a-worker-whose-name-is-as-long-as-that-of-its-host.internal")
        http.post("/v1/workers/a/failure", base=0, epoch=1, reason="the loss turned nan")
        http.post("/v1/checkpoints", version=1200, epoch=1, error="There is no space left on the device")
        page.goto(http.server.dashboard_url)
        expect(page.locator(".prose")).to_have_count(3)
        for width in (360, 600, 900, 1280):
            page.set_viewport_size({"width": width, "height": 740})
            assert set(page.locator(".prose span").evaluate_all(whole_words)) == {True}, width


def test_a_server_that_a_client_has_closed_says_so_and_still_hears_its_ending(browser):
    with tab(browser) as page, serving() as http:
        http.post("/v1/workers/a/join", rows=10)
        http.post("/v1/flush", final=1)
        page.goto(http.server.dashboard_url)
        expect(page.locator("#phase")).to_have_text("Closed")
        expect(page.locator("#workers tbody .pill")).to_have_text("stopped")
        http.post("/v1/outcome", outcome="interrupted")
        expect(page.locator("#phase")).to_have_text("Interrupted")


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


def test_each_server_has_a_row_with_its_slice(browser):
    with tab(browser) as page, several(model(np.ones((500, 1000), np.float32)), 2) as (leader, _):
        page.goto(leader.dashboard_url)
        rows = page.locator("#servers tbody tr")
        expect(rows).to_contain_text(["the driver", f"127.0.0.1:{leader.address.followers[0].port}"])
        expect(rows.locator("td:nth-child(4)")).to_have_text([re.compile(r"1(\.0+)? MB")] * 2)
        expect(page.locator("#tensors tbody tr")).to_contain_text([re.compile("500 . 1000.*707")])
