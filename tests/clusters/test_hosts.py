"""Fits on the separate hosts of scripts/hosts, with Spark's default handling of failures."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

from tests.support import counting, drivers
from tests.support.relay import wait_until

pytestmark = pytest.mark.skipif(os.geteuid() or not shutil.which("ip"), reason="needs root and iproute2")

SCRIPT, DRIVER = drivers.ROOT / "scripts" / "hosts", Path(__file__).with_name("hosts_driver.py")
SLOW = 400


class Hosts:
    def __init__(self, folder):
        self.folder, self.variables = folder, os.environ | {"SPARKTRAIN_HOSTS_DIR": str(folder)}

    def __call__(self, *arguments):
        done = subprocess.run([SCRIPT, *arguments], env=self.variables, capture_output=True, text=True, timeout=SLOW)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    @contextlib.contextmanager
    def application(self, folder, executors, python=sys.executable, **more):
        settings = {"cores.max": executors, "executor.memory": "512m", "ui.enabled": "false", **more}
        settings = json.dumps({f"spark.{name}": value for name, value in settings.items()})
        variables = [f"PYSPARK_PYTHON={python}", f"PYTHONPATH={drivers.ROOT}:{drivers.STARTUP}"]
        command = [SCRIPT, "on", "driver", "env", *variables, sys.executable, DRIVER, self.master, folder, settings]
        with drivers.started(command, folder / "driver.log", cwd=folder, env=self.variables) as process:
            yield Application(folder, process)
            (folder / "end").touch()
            with contextlib.suppress(subprocess.TimeoutExpired):  # Spark waits for a host that has no power.
                process.wait(10)


class Application:
    def __init__(self, root, process):
        self.root, self._process, self.folder = root, process, root
        self.await_(lambda: self.read("ready.json"))
        self.healthy, self.sick, *_ = sorted(one["host"] for one in self.read("ready.json"))

    def read(self, name):
        return json.loads(path.read_text()) if (path := self.folder / name).exists() else {}

    @property
    def warnings(self):
        return path.read_text() if (path := self.folder / "warnings").exists() else ""

    def await_(self, condition):
        def has_failed():
            return self._process.poll() is not None or "error" in self.read("result.json")

        wait_until(lambda: condition() or has_failed(), seconds=SLOW)
        assert not has_failed(), (self.read("result.json"), (self.root / "driver.log").read_text()[-3000:])

    def start_fit(self, name, **options):
        self.folder.joinpath("stop").touch()  # A fit that a failed test has left.
        self.folder = self.root / name
        self.folder.mkdir()
        (self.folder / "request.new").write_text(json.dumps(options))
        (self.folder / "request.new").rename(self.folder / "request.json")

    def train(self, epochs):
        """Wait until so many more have ended."""
        wanted = self.read("progress.json").get("epochs", 0) + epochs
        self.await_(lambda: self.read("progress.json").get("epochs", 0) >= wanted)

    def finish(self):
        """Stop the fit, which must have trained every row in every epoch, and pushed it once."""
        (self.folder / "stop").touch()
        self.await_(lambda: self.read("result.json"))
        result = self.read("result.json")
        epochs = len(result["history"]["loss"])
        assert result["pushed"] == epochs * counting.ROWS
        assert np.bincount(counting.seen(self.folder / "rows"), minlength=counting.ROWS).min() == epochs
        assert result["learned"]
        return result

    def assert_given_up(self, result, cause):
        (line,) = [line for line in self.warnings.splitlines() if line.startswith("Giving up")]
        assert re.match(rf"Giving up executor \d+ on {self.sick}\b.*{cause}", line)
        assert result["slots"] == 2, "the session has not got the executor back"


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    hosts = Hosts(tmp_path_factory.mktemp("hosts"))
    try:
        hosts.master = hosts("start", "4")
        yield hosts
    finally:
        hosts("stop")
    assert not list(hosts.folder.iterdir())


def test_dynamic_allocation_releases_the_executors_that_only_read_the_rows(hosts, tmp_path):
    settings = {"enabled": "true", "initialExecutors": 4, "executorIdleTimeout": "20s"}
    settings = {f"dynamicAllocation.{name}": value for name, value in settings.items()}
    with hosts.application(tmp_path, 4, **settings, **{"executor.cores": 1}) as application:
        application.start_fit("dynamic", workers=1)
        application.train(1)
        assert sum(one["blocks"] for one in application.read("progress.json")["executors"]) == 2
        application.await_(lambda: len(application.read("progress.json")["executors"]) < 4)
        application.finish()


def test_further_servers_have_hosts_of_their_own_and_one_that_loses_power_is_replaced(hosts, tmp_path):
    with hosts.application(tmp_path, 4) as application:
        application.start_fit("servers", workers=1, servers=3)
        application.train(2)
        _, lost, other = application.read("progress.json")["servers"]
        assert lost != other
        names = dict(line.split()[:2] for line in (hosts.folder / "cluster" / "etc-hosts").read_text().splitlines())
        hosts("power-off", names[lost])
        try:
            application.await_(lambda: lost not in application.read("progress.json")["servers"])
            (application.folder / "stop").touch()
            application.await_(lambda: application.read("result.json"))
        finally:
            hosts("power-on", names[lost])
        assert f"server 1 on {lost}" in application.warnings
        result = application.read("result.json")
        assert (result["learned"], result["pushed"] % counting.ROWS) == (True, 0)


@pytest.fixture(scope="module")
def application(hosts, tmp_path_factory):
    """For the tests below, in their order: at first one host lacks TensorFlow, and in the end it has no power."""
    folder = tmp_path_factory.mktemp("application")
    for number in range(1, 5):
        drivers.environment(folder / f"host{number}")
    (python := folder / "python").write_text(f'#!/bin/sh\nexec "{folder}/$(hostname)/bin/python" "$@"\n')
    python.chmod(0o755)
    with hosts.application(folder, 2, python) as application:
        yield application


def test_a_missing_package(application):
    (link,) = application.root.glob(f"{application.sick}/lib/*/site-packages/tensorflow")
    link.unlink()
    try:
        application.start_fit("package")
        result = application.finish()
    finally:
        link.symlink_to(Path(sysconfig.get_path("purelib"), "tensorflow"))
    application.assert_given_up(result, "has no tensorflow")
    assert "Lost task" not in (application.root / "driver.log").read_text()


def test_a_fit_over_shaped_links_uses_every_host(application, hosts):
    hosts("shape", "1gbit")
    application.start_fit("plain")
    application.await_(lambda: len(list(application.folder.glob("rows/*"))) == 2)
    assert application.finish()["rows"].keys() == {application.healthy, application.sick}
    assert "Giving up" not in application.warnings


def test_a_cut_link(application, hosts):
    def rows_of_each():
        return [len(counting.seen(application.folder / "rows", worker)) for worker in (0, 1)]

    application.start_fit("link")
    application.train(1)
    hosts("cut", application.sick)
    try:
        application.train(2)
    finally:
        hosts("reconnect", application.sick)
    before = rows_of_each()
    application.await_(lambda: np.greater(rows_of_each(), before).all())
    application.finish()
    assert "the other workers take its rows" in application.warnings
    assert "Giving up" not in application.warnings


def test_a_full_disk(application, hosts):
    hosts("fill", application.sick)
    try:
        application.start_fit("disk", shuffled=True)
        result = application.finish()
    finally:
        hosts("empty", application.sick)
    application.assert_given_up(result, "No space left on device")


@pytest.mark.parametrize("stage", ["training", "validation"])
def test_a_python_that_keeps_being_killed(application, stage):
    application.start_fit(stage, **{f"killed_in_{stage}": application.sick})
    application.await_(lambda: "Giving up" in application.warnings)
    application.train(1)
    result = application.finish()
    application.assert_given_up(result, "kept dying")
    assert ("val_loss" in result["history"]) == (stage == "validation")


def test_a_power_cut(application, hosts):
    application.start_fit("power")
    application.await_(lambda: len(list(application.folder.glob("rows/*"))) == 2)
    hosts("power-off", application.sick)
    application.train(1)
    result = application.finish()
    # Spark takes two minutes to notice, and the fit has waited for none of that.
    assert application.sick in [one["host"] for one in result["executors"]]
