"""However a run ends, the open page says so, and the saved report and the notebook's show the same."""

import re

import keras
import pytest
from playwright.sync_api import expect

from sparktrain.certificates import view_token
from sparktrain.driver.finishing import export
from sparktrain.errors import StorageError
from tests.cli.test_server import command
from tests.support.browser import chromium, needs_chromium, tab
from tests.support.scripted import Worker, in_lockstep, pushes_in
from tests.support.server import NASTY, TOKEN

pytestmark = [pytest.mark.slow, needs_chromium]

Hooks = keras.callbacks.LambdaCallback


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with tab(browser) as page:
        yield page


def watched(page, script=in_lockstep):
    def opened(config):
        page.goto(f"{config.address.url}/?token={view_token(config.address.token)}")
        expect(page).to_have_url(f"{config.address.url}/")  # Which it has once it follows the run.
        yield from script(config)

    return opened


def on_show(page):
    charts = page.locator(".plot").evaluate_all("plots => plots.map((plot) => plot.ariaLabel)")
    return page.locator("header, #notice, .tiles, .key, #workers, #events").all_text_contents(), charts


def check_all_show(page, run, phase, reason, points):
    """The server is gone by now. `points` are those of the training loss."""
    expect(page.locator("#phase")).to_have_text(phase)
    assert page.locator("#notice").text_content() == reason
    expect(page.locator("#notice")).to_be_visible(visible=bool(reason))
    expect(page.locator("#loss .plot")).to_have_attribute("aria-label", re.compile(f"training: {points} point"))
    expect(page.locator("#workers tbody .pill")).to_have_text(re.compile("^(stopped|finished)$"))
    live = on_show(page)

    run.fit.report.to_html(saved := run.folder / "report.html")
    page.goto(saved.as_uri())
    assert on_show(page) == live

    page.goto("about:blank")
    page.set_content(run.fit.report._repr_html_())
    expect(page.locator("p").first).to_contain_text(f": {phase.lower()} after")
    assert "".join(page.locator("pre").all_text_contents()) == reason
    assert (
        len(page.locator("svg").first.locator("polyline[stroke='#3b7cf5']").get_attribute("points").split()) == points
    )


def test_a_save_that_fails_is_saving_and_then_failed(page, run, monkeypatch):
    def spoil_the_output(_logs):
        expect(page.locator("#phase")).to_have_text("Saving")
        (run.output / "in the way").mkdir(parents=True)

    monkeypatch.setattr(export, "RETRY_PAUSES", ())
    with pytest.raises(StorageError) as caught:
        run(watched(page), callbacks=[Hooks(on_train_end=spoil_the_output)])
    check_all_show(page, run, "Failed", str(caught.value), points=3)


def test_ctrl_c_is_interrupted_and_leaves_no_worker_running(page, run):
    def script(config):
        Worker(config).push()
        yield
        expect(page.locator("#workers tbody .pill")).to_have_text("running")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(watched(page, script))
    check_all_show(page, run, "Interrupted", "", points=1)


def test_early_stopping_gives_its_reason(page, run):
    stopping = keras.callbacks.EarlyStopping(patience=1)
    run(watched(page), epochs=9, callbacks=[stopping], validate=lambda: {"loss": abs(pushes_in(run.model) - 2)})
    check_all_show(page, run, "Stopped", "EarlyStopping stopped the run after epoch 3.", points=3)


def test_a_callback_that_fails_at_epoch_3_leaves_three_points_and_its_whole_error(page, run):
    def fail(epoch, _logs):
        if epoch == 2:
            raise ConnectionError(f"{NASTY}\n{'A long line. ' * 40}\nThe token was {run.fit.server.address.token}.")

    with pytest.raises(ConnectionError):
        run(watched(page), epochs=9, callbacks=[Hooks(on_epoch_end=fail)], validate=lambda: {"loss": 1.0})
    reason = f"ConnectionError: {NASTY}\n{'A long line. ' * 40}\nThe token was TOKEN."
    check_all_show(page, run, "Failed", reason, points=3)


def test_sigterm_to_a_server_that_runs_alone_is_interrupted(page, tmp_path, monkeypatch):
    keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)]).save(tmp_path / "model.keras")
    monkeypatch.setenv("SPARKTRAIN_TOKEN", TOKEN)
    with command("--model", tmp_path / "model.keras") as (process, http):
        http.post("/v1/workers/a/join", rows=10)
        http.post("/v1/workers/a/beat", generation=1, steps=1)
        page.goto(f"http://127.0.0.1:{http.port}/?token={view_token(TOKEN)}")
        expect(page).to_have_url(f"http://127.0.0.1:{http.port}/")
        expect(page.locator("#workers tbody .pill")).to_have_text("running")
        process.terminate()
        process.communicate(timeout=60)
    expect(page.locator("#phase")).to_have_text("Interrupted")
    expect(page.locator("#workers tbody .pill")).to_have_text("stopped")
