"""A real fit, watched in a real browser."""

import re

import keras
import numpy as np
import pytest
from playwright.sync_api import expect

from sparktrain import SparkModel
from tests.support import task
from tests.support.browser import chromium, needs_chromium, tab
from tests.support.server import Http, body_of

pytestmark = [pytest.mark.slow, needs_chromium]

EPOCHS = 3


def test_the_page_shows_the_curve_grow_and_a_refused_push_and_the_report_keeps_both(spark, tmp_path, capsys):
    keras.utils.set_random_seed(0)  # Before the hidden layer draws its own.
    model = task.classifier(keras.layers.Dense(8, "relu", name="hidden"))
    spark_model, printed, drawings = SparkModel(model, num_workers=2), [], []

    def look(epoch, logs):
        """Callbacks run on the driver, and the workers wait for them."""
        if epoch == 0:
            printed.extend([capsys.readouterr().out, spark_model.token])
            page.goto(re.search(r"^Dashboard: (\S+)$", printed[0], re.MULTILINE)[1].replace("localhost", "127.0.0.1"))
            expect(page.locator("#tile-refused strong")).to_have_text("0")
            expect(page.locator("#workers tbody tr")).to_have_count(2)
        if epoch == 1:
            poison = body_of(*(np.full_like(weight, np.nan) for weight in model.get_weights()))
            http = Http(int(spark_model.url.rpartition(":")[2]))
            assert http.push(poison, token=spark_model.token, worker="outsider").error == (422, "not_finite")
            expect(page.locator("#events tbody tr")).to_have_text(re.compile("not_finite.*outsider.*hidden/kernel"))
        drawn = re.compile(f"training: {epoch + 1} point")
        expect(page.locator("#loss .plot")).to_have_attribute("aria-label", drawn)
        drawings.append(page.locator("#loss canvas").evaluate("canvas => canvas.toDataURL()"))

    def shows_the_end(page):
        expect(page.locator("#phase")).to_have_text("Finished")
        expect(page.locator("#tile-loss p")).to_contain_text("↓ from")
        expect(page.locator("#tile-refused strong")).to_have_text("1")
        expect(page.locator("#metric .plot")).to_have_attribute(
            "aria-label", re.compile(f"validation: {EPOCHS} points")
        )
        expect(page.locator("#workers tbody tr")).to_have_text([re.compile(r"finished.*3\.0 of 3.*240.*cpu")] * 2)
        expect(page.locator("#checkpoints tbody tr").first).to_contain_text("kB in")

    with chromium() as browser:
        with tab(browser) as page:
            spark_model.fit(
                task.frame(spark),
                epochs=EPOCHS,
                batch_size=16,
                validation_data=task.data(200, seed=5),
                callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=look)],
                checkpoint_dir=tmp_path / "checkpoints",
            )
            shows_the_end(page)
        spark_model.report.to_html(saved := tmp_path / "report.html")
        with tab(browser, offline=True) as page:
            page.goto(saved.as_uri())
            shows_the_end(page)

    assert task.keeps_up_with_keras(model)
    assert len(set(drawings)) == EPOCHS
    output, token = printed
    assert re.search(r"^(Reading rows|Waiting for executors|Compiling the model) - ", output, re.MULTILINE)
    assert token not in output + capsys.readouterr().out + saved.read_text()
