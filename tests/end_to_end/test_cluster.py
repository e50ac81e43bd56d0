"""spark-submit on a local cluster: real executor processes, whose Python has no sparktrain."""

import getpass
import json
import re
import secrets
import shutil
import socket
import sys
import zipfile
from pathlib import Path

import hdfs as hdfs_client
import keras
import numpy as np
import pytest

from examples import fashion_mnist
from tests.support import drivers, task

pytestmark = pytest.mark.slow

SUBMIT = drivers.ROOT / "scripts" / "submit"

# Notes which GPU a Python worker may see as it imports TensorFlow, and waits for the other worker to do so.
WATCH_IMPORTS = """
import os, sys, time

def watch(event, arguments, folder={folder!r}):
    if event == "import" and arguments[0] == "tensorflow" and os.path.isdir(folder):
        note = os.environ.get("CUDA_VISIBLE_DEVICES", "all") + " " + os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH", "")
        with open(os.path.join(folder, str(os.getpid())), "w") as file:
            file.write(note)
        deadline = time.monotonic() + 120
        while len(os.listdir(folder)) < 2 and time.monotonic() < deadline:
            time.sleep(0.05)

sys.addaudithook(watch)
"""


class Seen(dict):
    def __repr__(self):
        """A failing test prints its fixtures, and this one holds the environments of processes."""
        return f"<{', '.join(self)}>"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cluster")


@pytest.fixture(scope="module")
def seen(folder):
    """Two executors of one core, on a node with two made-up GPUs."""
    for name in ("gpus", "events"):
        (folder / name).mkdir()
    python = drivers.environment(folder / "executors")
    packages = next(folder.glob("executors/lib/*/site-packages"))
    (packages / "watch_imports.py").write_text(WATCH_IMPORTS.format(folder=str(folder / "gpus")))
    (packages / "watch_imports.pth").write_text("import watch_imports\n")
    discover = folder / "discover.sh"
    discover.write_text("""#!/bin/sh\necho '{"name": "gpu", "addresses": ["70", "71"]}'\n""")
    discover.chmod(0o755)
    drivers.copy_support(folder)
    settings = {
        "worker.resource.gpu.discoveryScript": discover,
        "worker.resource.gpu.amount": 2,
        "executor.resource.gpu.amount": 1,
        "task.resource.gpu.amount": 1,
        "executor.cores": 1,
        "executor.instances": 2,
        "cores.max": 2,
        "scheduler.minRegisteredResourcesRatio": 1,  # Or the first fit may check only the executor that came first.
        "scheduler.maxRegisteredResourcesWaitingTime": "240s",
        "executor.memory": "512m",
        "task.maxFailures": 2,
        "eventLog.enabled": "true",
        "eventLog.compress": "false",
        "eventLog.dir": folder / "events",
        "ui.port": 0,
    }
    options = [word for name, value in settings.items() for word in ("--conf", f"spark.{name}={value}")]
    script = shutil.copy(Path(__file__).with_name("cluster_driver.py"), folder)
    bare = drivers.environment(folder / "bare", without=["tensorflow"])
    variables = drivers.variables(folder, PYSPARK_PYTHON=python, PYSPARK_DRIVER_PYTHON=sys.executable)
    del variables["CUDA_VISIBLE_DEVICES"]
    drivers.run(
        [SUBMIT, "--master", "local-cluster[1,2,1024]", *options, script, bare],
        folder / "driver.log",
        cwd=folder,
        env=variables,
    )
    return Seen(json.loads((folder / "seen.json").read_text()))


def test_two_tasks_take_distinct_gpus_with_memory_growth_before_tensorflow_starts(seen, folder):
    assert {path.read_text() for path in (folder / "gpus-at-start").iterdir()} == {"70 true", "71 true"}


def test_an_assigned_gpu_that_tensorflow_cannot_use_is_an_error(seen):
    assert re.match(r"DeviceError: Spark assigned GPU 7[01] to this task, but tensorflow cannot", seen["unusable_gpu"])


def test_a_model_with_the_scripts_own_layers_learns_through_the_loss_of_an_executor(seen):
    assert seen["learned"]
    assert (seen["pushes"], seen["epochs"], seen["rows"]) == (8, [0, 1, 2, 3], [240, 240])
    assert seen["joins"] >= 3


def test_a_sick_executor_is_given_up_for_one_fit_and_an_error_on_all_ends_the_fit(seen):
    sick = seen["sick"]
    assert (sick["learned"], sum(sick["rows"]), sick["slots"]) == (True, 3 * task.ROWS, 2)
    assert re.search(rf"Giving up executor {sick['executor']} on {socket.gethostname()}.*No space", sick["warnings"])
    assert sick["everywhere"].startswith("DataError: The transform failed on a batch, with IndexError")


def test_executors_without_tensorflow_are_told_how_to_ship_it(seen):
    assert re.match(r"(?s)ClusterError: .*bare/bin/python.* has no tensorflow\..*--archives", seen["no_tensorflow"])


def test_a_session_that_is_stopped_during_a_fit_is_named_then_and_by_every_later_call(seen):
    firsts = [str(error).splitlines()[0] for error in seen["stopped"]]
    assert firsts == ["ClusterError: The Spark session that this data belongs to was stopped."] * 9


def test_the_token_is_in_no_log_page_process_model_or_checkpoint(seen, folder):
    log = (folder / "driver.log").read_text()
    application = re.search(r"app-\d{14}-\d+", log)[0]

    def contents(paths):
        return b"".join(path.read_bytes() for path in paths if path.is_file()).decode("latin-1")

    with zipfile.ZipFile(folder / "out" / "m.keras") as model:
        archive = b"".join(map(model.read, model.namelist())).decode("latin-1")
    # Each with a word that shows that the right thing was read.
    for text, sign in [
        (log, "Epoch 4/4"),
        (contents(drivers.ROOT.glob(f".local/spark-home/*/work/{application}/*/std*")), "Running task"),
        (contents((folder / "events").rglob("*")), "sparktrain: fit"),
        (seen["ui"], "sparktrain: fit"),
        (str(seen["processes"]), "sparktrain.server"),
        (archive, "Gain"),
        (contents((folder / "out" / "run").iterdir()), "sparktrain-checkpoint"),
    ]:
        assert sign in text
        assert seen["token"] not in text, sign


@pytest.mark.skipif(not fashion_mnist.DEBIAN_FOLDER.is_dir(), reason="needs the Debian package dataset-fashion-mnist")
def test_the_fashion_mnist_example_leaves_its_model_on_hdfs_for_another_client(hdfs, tmp_path):
    path = f"/{secrets.token_hex(4)}"
    example = [drivers.ROOT / "examples" / "fashion_mnist.py", "--epochs", 2, "--output", f"{hdfs.uri}{path}/f.keras"]
    printed = drivers.run(
        [SUBMIT, "--master", "local-cluster[2,1,1024]", "--conf", "spark.ui.enabled=false", *example, "--workers", 2],
        tmp_path / "driver.log",
        cwd=tmp_path,
        env=drivers.variables(tmp_path, PYSPARK_DRIVER_PYTHON=sys.executable),
    )
    assert int(re.search(r"Pushes applied: (\d+)", printed)[1]) > 2 * 2  # More than one for each worker and epoch.

    client = hdfs_client.InsecureClient(hdfs.http_url, getpass.getuser(), timeout=60)
    assert client.list(path) == ["f.keras"]
    model = keras.saving.load_model(client.download(f"{path}/f.keras", str(tmp_path / "f.keras")), compile=False)
    x, y = fashion_mnist.load_data()[1]
    assert [layer.units for layer in model.layers] == [256, 128, 10]
    assert np.mean(np.argmax(model(x), axis=1) == y) > 0.8
