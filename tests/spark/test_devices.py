"""One executor that has GPUs 1 and 2 of its host's three, half a GPU for each task, and no second try for any."""

import json
import sys
from pathlib import Path

import pytest

from tests.support import drivers
from tests.support.gpus import nvidia_smi

pytestmark = pytest.mark.slow
BOTH = ["gpu:1 (card 1)", "gpu:2 (card 2)"]


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpus")
    (discover := folder / "discover.sh").write_text("""#!/bin/sh\necho '{"name": "gpu", "addresses": ["1", "2"]}'\n""")
    discover.chmod(0o755)
    settings = {
        "worker.resource.gpu.discoveryScript": discover,
        "worker.resource.gpu.amount": 2,
        "executor.resource.gpu.amount": 2,
        "task.resource.gpu.amount": 0.5,
        "task.maxFailures": 1,
        "executor.cores": 4,
        "executor.memory": "512m",
        "executorEnv.PYTHONPATH": drivers.ROOT,
        "ui.enabled": "false",
    }
    options = [word for name, value in settings.items() for word in ("--conf", f"spark.{name}={value}")]
    pythons = dict.fromkeys(["PYSPARK_PYTHON", "PYSPARK_DRIVER_PYTHON"], sys.executable)
    variables = drivers.variables(folder, PATH=nvidia_smi(folder, 3), PYTHONPATH=drivers.ROOT, **pythons)
    variables.pop("CUDA_VISIBLE_DEVICES", None)
    submit = [drivers.ROOT / "scripts" / "submit", "--master", "local-cluster[1,4,1024]", *options]
    drivers.run([*submit, Path(__file__).with_name("gpu_driver.py")], folder / "log", cwd=folder, env=variables)
    return json.loads((folder / "seen.json").read_text())


def test_two_halves_go_to_two_gpus(seen):
    assert sorted(name for name, *_ in seen["two"]) == sorted(seen["frame"]) == BOTH


def test_the_idle_workers_of_rdds_leave_their_gpus_to_those_of_data_frames(seen):
    assert seen["holders"] == [0, 1, 1]


def test_a_worker_that_has_left_its_gpu_serves_on_and_still_has_its_broadcasts(seen):
    assert sorted(name for name, *_ in seen["again"]) == BOTH
    assert sorted(rest for _, *rest in seen["again"]) == sorted(rest for _, *rest in seen["two"])


def test_no_task_fails_in_a_reused_worker_and_none_leaves_the_executors_gpus(seen):
    assert sorted(name for name, *_ in seen["many"][:4]) == sorted(2 * BOTH)
    assert {name for name, *_ in seen["many"]} == set(BOTH)


def test_a_task_for_the_cpu_gets_no_worker_that_has_a_gpu(seen):
    assert seen["cpu"][0][0] == "cpu"
