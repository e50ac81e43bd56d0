"""The code of the README and the tutorials, taken from the pages and run as a reader would."""

import os
import re
import signal
import sys
from pathlib import Path

import keras
import pytest

from tests.support import drivers, hdfs
from tests.support.relay import wait_until

pytestmark = pytest.mark.slow

TUTORIALS = drivers.ROOT / "docs/tutorials"


def blocks(page, language):
    """A tutorial's `console` blocks are left out: they install packages, or need a real cluster."""
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def shell_variables(folder, **extra):
    """As with this environment active."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return drivers.variables(folder, PATH=path, PYTHONPATH=drivers.ROOT, PYTHONUNBUFFERED=1, **extra)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """Stands for the root of a clone, after the first tutorial's shell commands."""
    folder = tmp_path_factory.mktemp("clone")
    for name in ("examples", "scripts"):
        (folder / name).symlink_to(drivers.ROOT / name)
    script = "".join(blocks(TUTORIALS / "first-model.md", "sh"))
    drivers.run(["bash", "-ec", script], folder / "table.log", cwd=folder, env=shell_variables(folder))
    return folder


def test_the_readme_trains_a_model(spark, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    exec("".join(blocks(drivers.ROOT / "README.md", "python")), names)
    assert names["spark_model"].evaluate(names["df"], batch_size=512)["accuracy"] > 0.95
    assert keras.saving.load_model("model.keras").built


def test_the_first_tutorial_scores_as_it_says(clone):
    claims = """
assert round(results["auc"], 1) == 0.7, results
assert len(spark_model.report.workers) == 1
risk = dict(scored.groupBy("hour").avg("prediction").collect())
assert risk[6] < risk[12] < risk[18], risk
"""
    script = "".join(blocks(TUTORIALS / "first-model.md", "python")) + claims
    drivers.run([sys.executable, "-c", script], clone / "notebook.log", cwd=clone, env=shell_variables(clone))


def test_the_second_tutorial_is_interrupted_and_resumes(clone):
    page, state = TUTORIALS / "cluster-job.md", clone / "hdfs"
    (clone / "train.py").write_text(*blocks(page, "python"))
    start, submit, resume, finish = blocks(page, "sh")
    options = {"cwd": clone, "env": shell_variables(clone, SPARKTRAIN_HDFS_DIR=state)}
    try:
        printed = drivers.run(["bash", "-ec", start + 'echo "$HDFS"'], clone / "start.log", **options)
        options["env"]["HDFS"] = printed.splitlines()[-1]

        log = clone / "submit.log"
        with drivers.started(["bash", "-c", submit], log, start_new_session=True, **options) as job:
            wait_until(lambda: "Epoch 2/20" in log.read_text() or job.poll() is not None, "the second epoch", 600)
            assert job.poll() is None, log.read_text()
            os.killpg(job.pid, signal.SIGINT)  # As a terminal does.
            assert job.wait(600) != 0

        printed = drivers.run(["bash", "-ec", resume], clone / "resume.log", **options)
        assert "going on" in printed
        assert "Epoch 1/20" not in printed
        assert "Epoch 20/20" in printed
        assert "Total params" in drivers.run(["bash", "-ec", finish], clone / "finish.log", **options)
    finally:
        hdfs.run_script("stop", state)
