import os
import signal
import sys
import tempfile
from pathlib import Path

import pytest

# Before Spark or TensorFlow start: everything on loopback, and one Python for driver and workers.
os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
os.environ["PYSPARK_PYTHON"] = sys.executable
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

# A shell starts a background job with SIGINT ignored, and Python and every child process would leave it so.
# With a handler here, tests can interrupt this process, and its children start with the default action.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

pytest_plugins = ["tests.support.hdfs"]


@pytest.fixture(scope="session")
def spark(tmp_path_factory):
    """The one SparkContext of the test process: four slots, and a second try for a failed task."""
    from pyspark.sql import SparkSession

    session = (
        SparkSession.builder.master("local[4,2]")
        .config("spark.ui.enabled", "false")
        # The data is tiny, so the optimizing compiler and a parallel collector cost more than they save.
        .config("spark.driver.extraJavaOptions", "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC")
        .config("spark.ui.showConsoleProgress", "false")
        .config("spark.python.daemon.module", "tests.support.daemon")
        .config("spark.executorEnv.PYTHONPATH", str(Path(__file__).parents[1]))
        .config("spark.sql.shuffle.partitions", "4")
        .config("spark.sql.warehouse.dir", str(tmp_path_factory.mktemp("warehouse")))
        .getOrCreate()
    )
    yield session
    session.stop()


@pytest.fixture
def private_tmp(tmp_path, monkeypatch):
    """The driver's temporary folder, which is where a failed fit keeps its model."""
    folder = tmp_path / "tmp"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder
