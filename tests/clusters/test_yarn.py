"""The shipped conf files on a real YARN."""

import re
from pathlib import Path

import pytest

from tests.support import drivers, task
from tests.support.relay import is_gone, kill, wait_until

APP = ["--py-files", task.__file__, Path(__file__).with_name("app.py")]
SLOW = 400


def test_a_script_in_client_mode(yarn, tmp_path):
    shown = yarn.run(tmp_path, "yarn-client", *APP, "hdfs:///client.keras", executors=2)

    assert task.keeps_up_with_keras(yarn.model("/client.keras"))
    assert "Training with 2 workers" in shown
    assert "vanishes" not in shown


def test_the_command_in_client_mode(yarn, tmp_path):
    yarn.run(tmp_path, "yarn-client", *yarn.train_command(tmp_path, "/command.keras"))

    assert task.keeps_up_with_keras(yarn.model("/command.keras"))


@pytest.mark.parametrize(
    ("more", "message"),
    [(["--label", "lable"], r"lable.*\nDid you mean 'label'"), (["--epohcs", "3"], "no flag --epohcs.*'--epochs'")],
)
def test_a_typing_error_reaches_the_terminal_after_one_attempt(yarn, tmp_path, more, message):
    shown = yarn.run(tmp_path, "yarn-cluster", *yarn.train_command(tmp_path, "/none.keras"), *more, status=1)

    assert re.search(f"sparktrain: .*{message}", shown), shown[-3000:]
    assert yarn.attempts(shown) == 1


def test_so_does_a_scripts_output_on_a_disk_that_vanishes(yarn, tmp_path):
    shown = yarn.run(tmp_path, "yarn-cluster", *APP, "m.keras", status=1)

    assert "is on the driver's disk, which vanishes" in shown
    assert yarn.attempts(shown) == 1


def test_a_run_outlives_killed_containers_and_a_killed_application_master(yarn, tmp_path):
    arguments = [*APP, "hdfs:///killed.keras", "hdfs:///checkpoints", tmp_path / "gate"]
    with yarn.submitted(tmp_path, "yarn-cluster", *arguments) as process:

        def reach(epoch):
            wait_until(lambda: process.poll() is not None or (tmp_path / f"gate-{epoch}").exists(), seconds=SLOW)
            assert process.poll() is None, yarn.finish(tmp_path, process)

        def kill_container(word):
            wait_until(lambda: yarn.processes(word), seconds=SLOW)
            victim = yarn.processes(word)[0]
            kill([victim, *victim.children(recursive=True)])
            wait_until(lambda: is_gone(victim))

        reach(1)
        for _ in range(3):  # By Spark's default, the third would end the attempt.
            kill_container("YarnCoarseGrainedExecutorBackend")
        (tmp_path / "gate-1-open").touch()
        reach(3)
        assert yarn.attempts((tmp_path / "terminal.log").read_text()) == 1
        wait_until(lambda: any(name.startswith("checkpoint-") for name in yarn.location("/checkpoints").names()))
        kill_container("deploy.yarn.ApplicationMaster")
        for epoch in (3, 5):
            (tmp_path / f"gate-{epoch}-open").touch()
        shown = yarn.finish(tmp_path, process)

    assert task.keeps_up_with_keras(yarn.model("/killed.keras"))
    assert yarn.attempts(shown) == 2
    printed = yarn.logs(shown, "stdout")
    assert "going on" in printed
    assert printed.count("Epoch 1/8") == 1
    assert "save would write to local.keras, on the driver's disk, which vanishes" in printed


def test_a_packed_environment_with_no_pyspark_of_its_own(yarn, tmp_path):
    packed = drivers.ROOT / ".local/packed"
    assert not list(packed.glob("keras-job/lib/*/site-packages/pyspark"))
    options = ["--archives", f"{packed}/environment.tar.gz#environment"]
    options += ["--conf", "spark.pyspark.python=./environment/bin/python"]

    shown = yarn.run(tmp_path, "yarn-cluster", *options, *APP, "hdfs:///packed.keras")

    assert re.search(r"Python is .*/environment/bin/python", yarn.logs(shown, "stdout"))
    assert task.keeps_up_with_keras(yarn.model("/packed.keras"))


def test_an_older_keras_on_the_executors_is_named_before_the_shuffle(yarn, tmp_path):
    python = f"spark.pyspark.python={drivers.overlay('old-keras')}/bin/python"
    shown = yarn.run(tmp_path, "yarn-client", "--conf", python, *APP, "hdfs:///none.keras", status=1)

    assert re.search(r"The driver has keras [\d.]+, and the executor on \S+ has keras 3\.10\.0\. It cannot", shown)
    assert "Lost task" not in shown


def test_a_gpu_that_cannot_be_used_fails_once_and_says_why(yarn, tmp_path):
    command = [*yarn.train_command(tmp_path, "/none.keras"), "--device", "gpu"]
    shown = yarn.run(tmp_path, "yarn-client", *command, status=1)

    assert re.search(r"sees none\. It says: .*(cuInit|cuda)", shown)
    assert "Lost task" not in shown
