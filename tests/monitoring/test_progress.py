"""What is printed, and how often a checkpoint is due, during one long epoch on a clock that the test moves."""

import itertools
import re
import socket
from dataclasses import replace
from types import SimpleNamespace

import pytest

from sparktrain.driver.checkpointing import checkpointer
from sparktrain.monitoring import progress
from sparktrain.monitoring.status_monitor import StatusMonitor
from sparktrain.protocol.client import Address, Client, UnreachableError
from sparktrain.state.plan import Background
from tests.support.server import TOKEN, Run, status_of, wait_until


def printed(verbose, seconds, monkeypatch, capsys):
    run = Run(epochs=1)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: run.now))
    shown = progress.Progress(verbose=verbose)
    run.now = 40
    shown.update(status_of(run.state))
    run.join("0", rows=1000 * seconds)
    for second in range(10, seconds, 10):
        run.now += 10
        run.push("0", 0, rows=10_000, epoch=1, offset=1000 * second, metrics={"loss": 2 - second / seconds})
        shown.update(status_of(run.state))
    shown.close()
    return capsys.readouterr().out


@pytest.mark.parametrize("verbose", [2, "auto"])
def test_a_log_gets_a_line_now_and_then(verbose, monkeypatch, capsys):
    first, *lines = printed(verbose, 3 * 3600, monkeypatch, capsys).splitlines()
    assert first == "Reading rows - 00:40 so far"
    assert lines[0].startswith("Trained 0.3%, in epoch 1/1 - 01:10 so far - 2:59:")
    shares = [float(re.match(r"Trained ([\d.]+)%.* left - loss: ", line)[1]) for line in lines]
    assert all(0 < later - earlier < 3 for earlier, later in itertools.pairwise([*shares, 100]))
    assert len(lines) < 70


@pytest.mark.parametrize("verbose", [1, 2])
def test_each_phase_before_training_is_named_at_once_and_a_log_gets_it_once(verbose, capsys):
    shown, status = progress.Progress(verbose=verbose), Run(epochs=1).status
    for phase in ("reading", "reading", "waiting_for_executors", "compiling", "compiling"):
        shown.update(replace(status, phase=phase))
    shown.close()
    said = re.findall(r"[A-Z][a-z ]+[a-z]", capsys.readouterr().out)
    expected = ["Reading rows", "Waiting for executors", "Compiling the model"]
    assert (list(dict.fromkeys(said)) if verbose == 1 else said) == expected


def test_a_step_before_the_server_starts_is_named_only_if_it_is_slow(monkeypatch, capsys):
    shown = progress.Progress(verbose=2)
    with shown.during("Reading rows"):
        pass
    monkeypatch.setattr(progress, "SLOW_SECONDS", 0.0)
    said = []
    with shown.during("Waiting for executors"):
        wait_until(lambda: said.append(capsys.readouterr().out) or "".join(said).endswith("\n"))
    assert "".join(said) == "Waiting for executors\n"


def test_the_bar_drops_its_time_left_when_the_server_does_not_answer(capsys):
    shown = progress.Progress(verbose=1)
    shown.update(replace(Run(epochs=1).status, phase="training", seconds_left=68))
    assert "01:08 left" in capsys.readouterr().out
    with socket.socket() as deaf, pytest.raises(UnreachableError):  # noqa: PT012
        deaf.bind(("127.0.0.1", 0))
        StatusMonitor(Background(), shown, TOKEN).look(Client(Address(*deaf.getsockname(), TOKEN), 0.01))
    assert capsys.readouterr().out.rstrip().endswith("| 00:00, no contact with the server")
    shown.close()


def test_verbose_0_prints_nothing(monkeypatch, capsys):
    assert printed(0, 600, monkeypatch, capsys) == ""


def test_the_bar_moves_with_its_forecast_and_its_loss(monkeypatch, capsys):
    bars = re.findall(r"Epoch 1/1 +(\d+)%[^\r]*?(\d\d:\d\d) left, loss: ([\d.]+)", printed(1, 100, monkeypatch, capsys))
    assert [int(share) for share, _, _ in bars] == list(range(20, 100, 10))
    assert [60 * int(left[:2]) + int(left[3:]) for _, left, _ in bars] == pytest.approx(range(80, 0, -10), abs=1)
    assert [float(loss) for _, _, loss in bars] == pytest.approx([2 - share / 100 for share in range(20, 100, 10)])


@pytest.mark.parametrize(("age", "cost", "seconds"), [(30, 0.01, 10), (600, 0.01, 30), (30, 2, 40), (9000, 30, 60)])
def test_a_young_run_with_cheap_checkpoints_gets_them_more_often(age, cost, seconds):
    assert checkpointer.interval(age, cost) == pytest.approx(seconds)
