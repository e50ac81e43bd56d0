"""The package as users get it, outside the checkout: from a wheel in a notebook, from a git URL in a script."""

import json
import shutil
import sys

import psutil
import pytest
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpecManager

import sparktrain
from sparktrain import SparkModel
from tests.support import drivers, task
from tests.support.relay import PATIENCE, is_gone, kill, servers, wait_until

pytestmark = pytest.mark.slow

# No index: the dependencies are linked into each environment, and nothing is downloaded.
PIP = ["-m", "pip", "--disable-pip-version-check", "--no-cache-dir"]
OFFLINE = ["--no-index", "--no-deps", "--no-build-isolation"]

PRELUDE = """
import pathlib, sys, threading
import sparktrain
from pyspark.sql import SparkSession
from tests.support import task
from tests.support.relay import Relay, wait_until

assert sparktrain.__file__.startswith(sys.prefix), sparktrain.__file__
spark = SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false").getOrCreate()
relay = Relay().__enter__()

def hang(request):
    pathlib.Path("hanging").touch()
    threading.Event().wait(300)

def fit(epochs, **options):
    global spark_model
    spark_model = sparktrain.SparkModel(task.classifier(), **relay.options)
    spark_model.fit(*task.data(), epochs=epochs, **options)
"""


@pytest.fixture
def source(tmp_path):
    """A copy of what a build needs, since building writes into the tree."""
    folder = tmp_path / "source"
    shutil.copytree(drivers.ROOT / "sparktrain", folder / "sparktrain", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(drivers.ROOT / name, folder)
    return folder


def install(requirement, folder):
    python = drivers.environment(folder / "environment")
    drivers.run([python, *PIP, "install", *OFFLINE, requirement], folder / "pip.log", env=drivers.variables(folder))
    drivers.copy_support(folder)
    return python


def start_kernel(python, folder):
    spec = folder / "kernels" / "installed"
    spec.mkdir(parents=True)
    command = [str(python), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (spec / "kernel.json").write_text(json.dumps({"argv": command, "display_name": "installed", "language": "python"}))
    manager = KernelManager(
        kernel_name="installed",
        kernel_spec_manager=KernelSpecManager(kernel_dirs=[str(spec.parent)]),
        connection_file=str(folder / "connection.json"),
    )
    manager.start_kernel(cwd=folder, env=drivers.variables(folder, FLASK_DEBUG=1, IPYTHONDIR=folder / "ipython"))
    return manager


def test_a_wheel_fits_in_a_notebook_and_an_interrupt_leaves_good_weights(source, tmp_path):
    drivers.run([sys.executable, *PIP, "wheel", *OFFLINE, "-w", tmp_path, source], tmp_path / "build.log")
    manager = start_kernel(install(next(tmp_path.glob("*.whl")), tmp_path), tmp_path)
    kernel, client = psutil.Process(manager.provisioner.pid), manager.client()

    def cell(code):
        reply = client.execute(code, reply=True, timeout=2 * PATIENCE)["content"]
        assert reply["status"] == "ok", "\n".join(reply["traceback"])

    try:
        client.start_channels()
        client.wait_for_ready(PATIENCE)
        cell(PRELUDE)
        cell("fit(2); assert task.keeps_up_with_keras(spark_model.model) and spark_model.report.pushes_applied == 2")
        cell("spark_model.report.to_html('report.html'); assert 'uPlot' in open('report.html').read()")
        assert servers(kernel.pid) == []

        client.execute("relay.at_push(0, 4, hang); fit(100)", stop_on_error=False)
        wait_until((tmp_path / "hanging").exists, "the fourth push")
        assert len(servers(kernel.pid)) == 2  # The arbiter and its worker, and no reloader.
        manager.interrupt_kernel()
        assert client.get_shell_msg(timeout=PATIENCE)["content"]["ename"] == "KeyboardInterrupt"
        assert servers(kernel.pid) == []
        cell("assert task.keeps_up_with_keras(spark_model.model) and spark_model.report.pushes_applied == 3")
        cell("wait_until(lambda: not spark.sparkContext.statusTracker().getActiveJobsIds())")
        cell("assert spark.sparkContext._jvm.java.lang.Math.abs(-1) == 1; spark.stop()")
    finally:
        client.stop_channels()
        kill(kernel.children(recursive=True))
        manager.shutdown_kernel(now=True)


def test_a_git_install_fits_and_its_killed_driver_leaves_no_server_and_a_run_to_resume(source, tmp_path, spark):
    git = ["git", "-C", source, "-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--no-verify", "-m", "Release"]):
        drivers.run([*git, *command], tmp_path / "git.log")
    python = install(f"git+{source.as_uri()}", tmp_path)
    script = PRELUDE + "fit(1, output='m.keras')\nrelay.at_push(0, 2, hang)\nfit(4, checkpoint_dir='run')"

    log = tmp_path / "driver.log"
    with drivers.started([python, "-c", script], log, cwd=tmp_path, env=drivers.variables(tmp_path)) as driver:

        def ready():
            assert driver.poll() is None, log.read_text()
            return (tmp_path / "hanging").exists() and list(tmp_path.glob("run/checkpoint-*"))

        wait_until(ready, "a checkpoint")
        server, family = servers(driver.pid), psutil.Process(driver.pid).children(recursive=True)
        driver.kill()
        driver.wait()
        try:
            assert server
            wait_until(lambda: all(map(is_gone, server)), "the server to follow its driver", 30)
        finally:
            kill(family)
    assert task.keeps_up_with_keras(sparktrain.load(tmp_path / "m.keras").model)

    spark_model = SparkModel(task.classifier())
    history = spark_model.fit(*task.data(), epochs=4, checkpoint_dir=tmp_path / "run")
    assert task.keeps_up_with_keras(spark_model.model)
    assert (spark_model.report.pushes_applied, history.epoch) == (3, [0, 1, 2, 3])
