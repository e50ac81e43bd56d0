import gc
import importlib.util
import os
import signal
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.startup import sitecustomize

# Before Spark or TensorFlow start: everything on loopback, and one Python for driver and workers.
os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
os.environ["PYSPARK_PYTHON"] = sys.executable
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # The suite's TensorFlow has no CUDA, and a GPU that is unusable is an error.

# For this process and all that it starts. The data is tiny, so most of the suite's time goes into starting up:
# a JVM's optimizing compiler, parallel collector and verifier cost more than they save, as do threads in kernels.
_JAVA = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote"
_STARTUP = str(Path(sitecustomize.__file__).parent)
if _STARTUP not in os.environ.get("PYTHONPATH", ""):  # Under xdist, the first process has done this.
    os.environ["JAVA_TOOL_OPTIONS"] = f"{os.environ.get('JAVA_TOOL_OPTIONS', '')} {_JAVA}"
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")]))
os.environ.update(OPENBLAS_NUM_THREADS="1", TF_NUM_INTRAOP_THREADS="1")

# A shell starts a background job with SIGINT ignored, and Python and every child process would leave it so.
# With a handler here, tests can interrupt this process, and its children start with the default action.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", MLFLOW_DISABLE_TELEMETRY="true")

# end_to_end/test_keras_hub.py runs these, in the environment that has keras-hub.
collect_ignore = [] if importlib.util.find_spec("keras_hub") else ["pretrained"]
collect_ignore += [] if importlib.util.find_spec("torchmetrics") else ["pytorch"]  # Likewise test_pytorch.py.
collect_ignore += [] if "SPARKTRAIN_TEST_TOOLS" in os.environ else ["clusters"]  # scripts/test-clusters runs these.
pytest_plugins = ["tests.support.hdfs", "tests.support.yarn"]

# Collection leaves bytecode even under PYTHONDONTWRITEBYTECODE, or hundreds of processes would compile the package.
_dont_write_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, False


def pytest_collection_finish():
    sys.dont_write_bytecode = _dont_write_bytecode
    gc.freeze()  # The modules stay to the end, and every prediction on Spark starts with a full collection.


@pytest.fixture(scope="session")
def spark(tmp_path_factory):
    """The one SparkContext of the test process: four slots, and a second try for a failed task."""
    from pyspark.sql import SparkSession

    session = (
        SparkSession.builder.master("local[4,2]")
        .config("spark.ui.enabled", "false")
        .config("spark.ui.showConsoleProgress", "false")
        .config("spark.python.daemon.module", "tests.support.daemon")
        .config("spark.executorEnv.PYTHONPATH", str(Path(__file__).parents[1]))
        .config("spark.python.sql.dataFrameDebugging.enabled", "false")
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
