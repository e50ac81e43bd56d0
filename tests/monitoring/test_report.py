"""What is left of a run once its server is gone. The server is real, and a script stands in for Spark's job."""

import dataclasses
import json
import math
import pickle
import re
import shutil
import time
from pathlib import Path
from xml.etree import ElementTree

import keras
import nbclient
import nbformat
import psutil
import pytest

from sparktrain.certificates import view_token
from sparktrain.driver.job import Job
from sparktrain.driver.run import Run
from sparktrain.errors import ClusterError, ServerError, StorageError
from sparktrain.model.frameworks import handle_of
from sparktrain.protocol.client import Client
from sparktrain.settings import Listen, Schedule, Training
from sparktrain.storage import locate
from tests.support import scripted
from tests.support.server import AVERAGE, NASTY, TOKEN, Http, body_of, floats, wait_until

pytestmark = pytest.mark.usefixtures("private_tmp")


class Scripted(Job):
    """A run of one worker. It is its own job, whose script takes one step at each wait."""

    def __init__(self, folder=None, epochs=2, initial_epoch=0, verbose=2):
        self.folder, self.launches = folder and locate(folder), 0
        model = keras.Sequential([keras.Input((4,)), keras.layers.PReLU("ones")])
        model.compile("sgd", "mse")
        model.name, listen = NASTY, Listen(host="127.0.0.1", token=TOKEN)
        self.fit = Run(
            handle_of(model),
            scripted.Scripted(self.launch),
            Training(optimizer=AVERAGE),
            Schedule(epochs=epochs, initial_epoch=initial_epoch),
            listen,
            verbose=verbose,
        )

    def run(self, script):
        self.script = script
        self.fit.fit(self.folder)

    def launch(self, _config, server):
        self.http, self.launches = Http(server.address.port, server), self.launches + 1
        self.generation = self.http.post("/v1/workers/0/join", rows=10, host=NASTY).json["generation"]
        self.steps = self.script()
        return self

    def wait(self, seconds):
        time.sleep(0.01)
        return next(self.steps, True) is True

    def cancel(self):
        self.steps.close()

    def push(self, epoch, value=0.5):
        body = body_of(floats(*[value] * 4), metadata={"metrics": json.dumps({"loss": 1 / epoch, NASTY: epoch})})
        return self.http.push(body, worker="0", generation=self.generation, seq=epoch, epoch=epoch)

    def kill(self):
        for process in [*psutil.Process(self.http.server.pid).children(), psutil.Process(self.http.server.pid)]:
            process.kill()
        wait_until(lambda: not self.http.server.alive())
        yield

    def report(self):
        return self.fit.report


def saved(report, folder):
    report.to_html(path := folder / "new" / "report.html")
    html = path.read_text(encoding="utf-8")
    assert TOKEN not in html
    assert view_token(TOKEN) not in html
    return json.loads(html.partition('type="application/json">')[2].partition("<")[0], parse_constant=pytest.fail)


@pytest.fixture(scope="module")
def report():
    def script():
        run.push(1, math.nan), run.push(1), run.push(2)
        yield

    (run := Scripted()).run(script)
    run.fit._epochs.history[1]["val_loss"], run.fit._epochs.history[2]["val_loss"] = math.nan, 0.75
    return run.report()


def test_the_saved_page_holds_the_run_as_it_ended(report, tmp_path):
    data = saved(pickle.loads(pickle.dumps(report)), tmp_path)
    assert (data["ending"]["outcome"], data["status"]["closed"]) == ("finished", True)
    assert data["history"]["metrics"] == {"loss": [1, 0.5], "val_loss": [None, 0.75], NASTY: [1, 2]}
    assert [one["kind"] for one in data["status"]["events"]] == ["not_finite"]
    assert (data["tensors"]["version"], data["tensors"]["tensors"][0]["norm"]) == (2, 4)
    assert len(repr(report)) < 1000
    assert len(json.dumps(dataclasses.asdict(report))) < 1000
    with pytest.raises(StorageError, match="new"):
        report.to_html(tmp_path / "new")


def test_a_notebook_gets_a_table_and_curves_in_which_users_text_stays_text(report):
    root = ElementTree.fromstring(report._repr_html_().replace("<br>", "<br/>"))
    lines = [[line.get("points") for line in svg.findall("{*}polyline")] for svg in root.findall("{*}svg")]
    assert [[len(points.split()) for points in chart] for chart in lines] == [[2, 1], [2]]
    (_, first), (_, second) = (map(float, point.split(",")) for point in lines[0][0].split())
    assert first < second  # In SVG, that is downwards.
    cells = [cell.text for cell in root.findall("table/tbody/tr")[0]]
    assert cells[:8] == ["0", "finished", NASTY, None, "10", "20", "0", "2.0"]
    assert (root.find("p/b").text, root.findall("{*}svg")[1][0].text) == (NASTY, NASTY)
    assert root.findall(".//img") + root.findall(".//script") == []


@pytest.mark.parametrize(
    ("error", "ending"),
    [
        (ClusterError(f"A task said {TOKEN}."), ("failed", "A task said TOKEN.")),
        (KeyboardInterrupt(), ("interrupted", None)),
    ],
)
def test_the_report_says_what_cut_a_run_short(error, ending, tmp_path):
    def script():
        run.push(1)
        yield
        raise error

    with pytest.raises(type(error)):
        (run := Scripted()).run(script)
    data = saved(run.report(), tmp_path)
    reason = data["ending"]["reason"] and data["ending"]["reason"].partition("\nThe last good weights")[0]
    assert (data["ending"]["outcome"], reason, data["history"]["epoch"]) == (*ending, [1])
    assert data["status"]["failure"] == ending[1]  # Which is what a page that is open shows.


def test_ctrl_c_during_the_wait_for_an_open_page_only_ends_that_wait(monkeypatch):
    def script():
        run.push(1), run.push(2)
        yield

    def interrupted(client, ending, *, wait=False):
        waits.append(wait)
        if wait:
            raise KeyboardInterrupt
        outcome(client, ending)

    waits, outcome, dashboard = [], Client.outcome, Client.dashboard
    monkeypatch.setattr(Client, "dashboard", lambda client: dashboard(client) | {"watched": True})
    monkeypatch.setattr(Client, "outcome", interrupted)
    (run := Scripted()).run(script)
    assert (waits, run.report().pushes_applied) == ([False, True], 2)


def test_a_server_that_was_killed_leaves_a_report_too(tmp_path, monkeypatch):
    monkeypatch.setattr("sparktrain.driver.recovery.MAX_RESTORES", 0)

    def script():
        run.push(1)
        yield
        yield from run.kill()

    with pytest.raises(ServerError):
        (run := Scripted()).run(script)
    data = saved(run.report(), tmp_path)
    assert (data["status"]["version"], data["history"]["metrics"]["loss"]) == (1, [1])
    assert "The weight server died" in run.report()._repr_html_()


def test_a_server_that_dies_just_before_it_is_told_the_ending_costs_neither_the_run_nor_the_report(monkeypatch):
    def script():
        run.push(1), run.push(2)
        yield

    def too_late(client, ending):
        list(run.kill())
        outcome(Client(client.address, 0.1), ending)

    outcome = Client.outcome
    monkeypatch.setattr(Client, "outcome", too_late)
    (run := Scripted()).run(script)
    assert re.search(r": finished after \d+ s, with 2 of 2 epochs done", run.report()._repr_html_())


def test_events_checkpoints_and_the_link_outlast_a_restore(tmp_path, capsys, caplog):
    def script():
        if run.launches == 1:
            run.push(1, math.inf), run.push(1)
            while not (run.fit.status and run.fit.status.checkpoints):
                yield
            yield from run.kill()
        assert run.http.get("/", token=view_token(TOKEN)).status == 200
        run.push(2, 1e30), run.push(2)

    (run := Scripted(tmp_path / "checkpoints")).run(script)
    data = saved(run.report(), tmp_path)
    events, checkpoints = data["status"]["events"], data["status"]["checkpoints"]
    assert [(one["number"], one["kind"]) for one in events] == [(1, "not_finite"), (2, "absurd")]
    assert (run.report().pushes_rejected, run.report().pushes_applied) == (2, 2)
    assert events[0]["seconds"] < checkpoints[0]["seconds"] < events[1]["seconds"]
    assert [(one["epoch"], one["error"], one["bytes"] > 0) for one in checkpoints] == [(1, None, True), (2, None, True)]
    assert (data["about"]["restores"], data["about"]["checkpoint_dir"]) == (1, str(tmp_path / "checkpoints"))
    assert caplog.text.count("its push was refused") == 2
    assert re.findall(r"Dashboard: (\S+)", capsys.readouterr().out) == [run.http.server.dashboard_url]


def test_a_checkpoint_that_could_not_be_written_is_shown_with_the_reason(tmp_path):
    def script():
        shutil.rmtree(tmp_path / "checkpoints")
        (tmp_path / "checkpoints").touch()
        run.push(1)
        yield

    (run := Scripted(tmp_path / "checkpoints", epochs=1)).run(script)
    assert "checkpoints" in run.fit.status.checkpoints[-1].error


@pytest.mark.slow
def test_in_a_notebook_the_link_is_a_link_and_the_report_is_html(report, tmp_path):
    (tmp_path / "report").write_bytes(pickle.dumps(report))
    code = f"""
import pickle, sys
sys.path.insert(0, {str(Path(__file__).parents[2])!r})
from sparktrain.monitoring.progress import Progress
Progress(verbose=0).link("Quiet", "http://driver:1/")
Progress(verbose="auto").link("Dashboard", "http://driver:1/?token=abc")
pickle.loads(open({str(tmp_path / "report")!r}, "rb").read())
"""
    book = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    link, shown = nbclient.execute(book, cwd=tmp_path, kernel_name="python3").cells[0].outputs
    assert link.data["text/html"].startswith('Dashboard: <a href="http://driver:1/?token=abc"')
    assert shown.data["text/html"] == report._repr_html_()
