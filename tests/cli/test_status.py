import json
import re
import socket
import subprocess
import sys

import numpy as np
import pytest

from sparktrain import cli
from sparktrain.cli import status
from tests.support.browser import prefixed
from tests.support.server import TOKEN, body_of, floats, model, serving

DELTA = body_of(floats(1, 1, 1, 1), metadata={"metrics": '{"loss": 0.25}'})


@pytest.fixture(autouse=True)
def no_token(monkeypatch):
    monkeypatch.delenv("SPARKTRAIN_TOKEN", raising=False)


@pytest.fixture(scope="module")
def http():
    with serving(model(np.ones(4, np.float32), name="shop\x1b[2J"), workers=2, epochs=2) as http:
        for name in ("10", "9"):
            http.post(f"/v1/workers/{name}/join", rows=1200, host=f"node\n{name}")
            http.push(DELTA, worker=name, generation=1, epoch=1)
        http.push(body_of(floats(*[np.nan] * 4)), worker="9", generation=1, seq=2)
        yield http


def test_the_dashboards_link_gives_a_table_in_which_users_text_cannot_steer_the_terminal(http, capsys):
    assert cli.main(["status", http.server.dashboard_url]) == 0
    headline, metrics, pushes, server, event, _, titles, *rows = capsys.readouterr().out.splitlines()
    assert re.fullmatch(r"shop\\x1b\[2J: training, 00:\d\d in, epoch 2 of 2 \(50%\), live loss 0.25", headline)
    assert (metrics, pushes) == ("Metrics  loss 0.25 (epoch 1)", "Pushes   2 applied, 1 refused")
    assert server == "Server   version 2, queue depth 0, 2 of 2 workers seen"
    assert "not_finite, worker 9: its push was refused: tensor 0" in event
    assert [row.split()[:4] for row in rows] == [["9", "running", "1,200", "1.0"], ["10", "running", "1,200", "1.0"]]
    assert [row[titles.index("HOST") :].split()[0] for row in rows] == ["node\\n9", "node\\n10"]


def test_json_with_the_token_from_the_environment_or_a_file_and_under_a_prefix(http, capsys, monkeypatch, tmp_path):
    (tmp_path / "token").write_text(f"{TOKEN}\n")
    with prefixed(http.port, "/jobs/7") as url:
        assert cli.main(["status", url, "--json", "--token-file", str(tmp_path / "token")]) == 0
    assert json.loads(capsys.readouterr().out).keys() == http.status().keys()
    monkeypatch.setenv("SPARKTRAIN_TOKEN", TOKEN)
    assert cli.main(["status", f"127.0.0.1:{http.port}", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["version"] == 2


@pytest.mark.slow
def test_a_watch_follows_the_run_and_ends_with_it():
    with serving() as http:
        command = [sys.executable, "-m", "sparktrain", "status", http.server.dashboard_url, "--watch", "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                first = json.loads(process.stdout.readline())
                assert http.get("/dashboard.json").json["watched"]
                http.push(DELTA)
                http.post("/v1/flush", final=1)
                last = json.loads(process.stdout.readlines()[-1])
                assert process.wait(30) == 0
            finally:
                process.kill()
    assert [(one["version"], one["closed"]) for one in (first, last)] == [(0, False), (1, True)]


@pytest.mark.slow
def test_a_watch_of_a_fit_outlasts_the_save_and_tells_the_whole_ending(capsys, monkeypatch):
    monkeypatch.setattr(status, "WATCH_SECONDS", 0.01)
    with serving(epochs=2) as http:
        http.post("/v1/workers/a/join", rows=10)
        steps = [
            lambda: http.post("/v1/flush", final=1),
            lambda: http.post("/v1/outcome", b"The disk is full.\nFree \x1b[2J some.", outcome="failed"),
        ]
        with monkeypatch.context() as patch:
            patch.setattr(sys.stdout, "flush", lambda: steps and steps.pop(0)())
            assert cli.main(["status", http.server.dashboard_url, "--watch"]) == 0
    out = capsys.readouterr().out
    assert re.findall(r"^tiny: (\w+)", out, re.MULTILINE) == ["compiling", "saving", "failed"]
    assert re.findall(r"^a +(\w+)", out, re.MULTILINE) == ["starting", "stopped", "stopped"]
    assert "\nThe disk is full.\nFree \\x1b[2J some.\n" in out


@pytest.mark.slow
def test_a_watch_in_a_terminal_redraws_what_fits_and_gives_up_on_a_dead_server(capsys, monkeypatch):
    monkeypatch.setattr(status, "OUTAGE_SECONDS", 0.5)
    monkeypatch.setattr(status, "WATCH_SECONDS", 0.01)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "30")
    monkeypatch.setenv("LINES", "10")
    with serving(model(np.ones(4, np.float32), name="m" * 76)) as http:
        for name in range(20):
            http.post(f"/v1/workers/{name}/join")
        monkeypatch.setattr(sys.stdout, "flush", http.server.stop)
        assert cli.main(["status", http.server.dashboard_url, "--watch"]) == 1
    out, err = capsys.readouterr()
    _, first, *_, last = out.split("\x1b[H\x1b[J")
    lines = first.splitlines()
    assert (len(lines), max(map(len, lines)), lines[-1]) == (9, 30, "... and 21 more")
    assert (": serving" in first, "no contact" in " ".join(last.split())) == (True, True)
    assert "does not answer" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["{url}"], "set SPARKTRAIN_TOKEN"),
        (["{url}/?token=secret"], "refused the token"),
        (["{url}/nothing?token=" + TOKEN], "no status of a sparktrain server (HTTP 404)"),
        (["{url}", "--token-file", "no/such/file"], "Cannot use no/such/file"),
        (["{nobody}/?token=secret"], "does not answer"),
        (["ftp://127.0.0.1/?token=secret"], "URL must be"),
        (["http://127.0.0.1:port"], "URL must be"),
        ([""], "URL must be"),
    ],
)
def test_a_mistake_is_one_line_that_holds_no_token(http, arguments, message, capsys):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        urls = {"url": http.server.address.url, "nobody": f"http://127.0.0.1:{deaf.getsockname()[1]}"}
        assert cli.main(["status", *(one.format(**urls) for one in arguments)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert "secret" not in line
    assert TOKEN not in line
