"""One job on a real YARN. tests/clusters has the rest."""

import psutil
import pytest

from tests.support import task

pytestmark = pytest.mark.slow


def test_the_command_trains_in_cluster_mode_and_the_model_arrives_on_hdfs(yarn, tmp_path):
    token = "sesame-0f3a9c"
    (events := tmp_path / "events").mkdir()  # All that Spark's UI shows is in its event log.
    logged = {"enabled": "true", "compress": "false", "rolling.enabled": "false", "dir": events.as_uri()}
    command = [f"--conf=spark.eventLog.{name}={value}" for name, value in logged.items()]
    command += yarn.train_command(tmp_path, "/trained.keras")
    shown = yarn.run(tmp_path, "yarn-cluster", *command, "--tls", SPARKTRAIN_TOKEN=token, SPARKTRAIN_IDLE_SECONDS=777)

    assert task.keeps_up_with_keras(yarn.model("/trained.keras"))
    logs = yarn.logs(shown)
    assert 'SPARKTRAIN_IDLE_SECONDS="777"' in logs
    assert "Training with 1 worker through https://" in logs
    in_ui = next(events.glob("application_*")).read_text()
    assert "SPARKTRAIN_IDLE_SECONDS" in in_ui
    assert token not in shown + logs + in_ui

    daemons = [psutil.Process(int(file.read_text().split()[0])) for file in yarn.folder.glob("*.pid")]
    assert {one.laddr.ip for daemon in daemons for one in daemon.net_connections("inet")} == {"127.0.0.1"}
