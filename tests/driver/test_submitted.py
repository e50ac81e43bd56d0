"""SIGTERM to spark-submit, whose JVM is the one that writes to HDFS."""

import getpass
import os
import secrets
import sys
from pathlib import Path

import psutil
import pyspark
import pytest

from sparktrain.driver.checkpoints import Checkpoints
from sparktrain.model.frameworks import handle_of
from sparktrain.storage import locate
from tests.support import drivers, task
from tests.support.relay import is_gone, wait_until

SLOW = 300
APP = """
import sys

from pyspark.sql import SparkSession

from sparktrain import SparkModel
from sparktrain.driver.checkpointing.checkpointer import Checkpointer
from tests.support import task

Checkpointer.consider = lambda *_: None  # So that any checkpoint is the last one.
SparkSession.builder.config("spark.ui.enabled", "false").getOrCreate()
SparkModel(task.classifier(), num_workers=1).fit(*task.data(), epochs=100_000, checkpoint_dir=sys.argv[1], verbose=2)
"""


@pytest.mark.slow
def test_the_jvm_waits_for_a_last_checkpoint(hdfs, tmp_path):
    (app := tmp_path / "app.py").write_text(APP)
    home, folder, log = (
        os.environ.get("SPARK_HOME", Path(pyspark.__file__).parent),
        f"/{secrets.token_hex(4)}",
        tmp_path / "log",
    )
    command = [Path(home, "bin/spark-submit"), "--master", "local[1]", app, hdfs.uri + folder]
    variables = drivers.variables(tmp_path, PYSPARK_PYTHON=sys.executable, PYTHONPATH=drivers.ROOT)
    with drivers.started(command, log, env=variables) as process:
        wait_until(lambda: process.poll() is not None or "Epoch 2/" in log.read_text(), seconds=SLOW)
        assert process.poll() is None, log.read_text()
        children = psutil.Process(process.pid).children()
        process.terminate()
        assert process.wait(SLOW) == 143
    wait_until(lambda: all(map(is_gone, children)))
    stored = locate(f"{hdfs.web_uri}{folder}?user.name={getpass.getuser()}")
    assert [name.partition("-")[0] for name in stored.names()] == ["checkpoint"], log.read_text()
    assert Checkpoints(stored, handle_of(task.classifier()).layout()).resume().epoch >= 2
    assert "The same call resumes" in log.read_text()
