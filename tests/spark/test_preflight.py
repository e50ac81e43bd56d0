"""The checks of executors, on the local ones. tests/clusters makes them on executors that really differ."""

import os
import sys
import time

import pyspark
import pytest
from py4j.protocol import Py4JError

from sparktrain import SparkModel, yarn
from sparktrain.errors import ClusterError, DataError
from sparktrain.spark import failures, preflight, sessions
from sparktrain.spark.cluster import Cluster
from sparktrain.spark.connect import ConnectCluster
from sparktrain.spark.preflight import Preflight
from tests.support import task

pytestmark = pytest.mark.slow


@pytest.fixture
def checks(spark):
    Cluster(spark.sparkContext).prepare()
    return Preflight(spark.sparkContext, 2, 120)


def test_equal_environments_pass_and_a_missing_package_or_file_is_named(checks, tmp_path):
    assert checks.check_environment("tensorflow", ["keras", "numpy"], "auto") is None
    with pytest.raises(ClusterError, match="has no no_such_package"):
        checks.check_environment("tensorflow", ["keras", "no_such_package"], "auto")
    (tmp_path / "my rows").touch()
    checks.check_files([(tmp_path / "my rows").as_uri(), "hdfs:///elsewhere"])
    with pytest.raises(DataError, match=r"other rows is on the driver's disk, and the executor on .* has no such"):
        checks.check_files([(tmp_path / "other rows").as_uri()])


def test_another_python_or_none_is_named(checks, spark, monkeypatch):
    monkeypatch.setattr(spark.sparkContext, "pythonVer", "3.2")
    with pytest.raises(ClusterError, match=rf"has Python 3.2, and an executor's .* is 3.{sys.version_info.minor}"):
        checks.check_python()
    monkeypatch.setattr(spark.sparkContext, "pythonExec", "/no/python")
    with pytest.raises(ClusterError, match="cannot run /no/python"):
        checks.check_python()


def test_a_shared_gpu_is_warned_of(caplog):
    preflight._warn_of_shared_gpus([preflight._Finding("node", {}, None, "GPU-a", "first")] * 2)
    assert caplog.messages == []
    preflight._warn_of_shared_gpus([preflight._Finding("node", {}, None, "GPU-a", one) for one in "ab"])
    assert "Two executors on node were given the same GPU, GPU-a" in caplog.text


def test_the_wait_for_a_task_has_a_deadline(spark):
    with pytest.raises(ClusterError, match="No executor has run a task in 0 s"):
        Preflight(spark.sparkContext, 1, 0)._run(lambda: time.sleep(60))


def test_only_the_driver_reports_to_yarn_and_a_failed_read_gets_another_attempt(monkeypatch):
    monkeypatch.setattr(os, "environ", dict.fromkeys(["APPLICATION_WEB_PROXY_BASE", "CONTAINER_ID"], "1"))
    assert not yarn.is_application_master()
    os.environ["PYSPARK_GATEWAY_PORT"] = "1"
    assert yarn.is_application_master()
    os.environ["SPARKTRAIN_DRIVER_PID"] = str(os.getppid())  # As a child of the driver finds it.
    assert not yarn.is_application_master()

    error = DataError("No such column.")
    assert yarn.is_bound_to_recur(error)
    error.__cause__ = Py4JError("The name node timed out.")
    assert not yarn.is_bound_to_recur(error)


def test_two_pysparks_are_named(spark, monkeypatch, caplog):
    assert sessions.clash(f"{pyspark.__version__}-amzn-0") is None
    assert f"Spark is 2.4.8, but Python has imported PySpark {pyspark.__version__}" in sessions.clash("2.4.8")

    monkeypatch.setattr(pyspark, "__version__", "2.4.8")
    Cluster(spark.sparkContext).preflight()
    assert f"Spark is {spark.version}, but Python has imported PySpark 2.4.8" in caplog.text


def test_the_proxy_path_of_databricks_comes_from_its_tags(spark):
    cluster, tags = Cluster(spark.sparkContext), "spark.databricks.clusterUsageTags"
    assert cluster.proxy_path() is None
    cluster._conf = {f"{tags}.clusterOwnerOrgId": "12", f"{tags}.clusterId": "0101-abc"}
    assert cluster.proxy_path() == "/driver-proxy/o/12/0101-abc"


def test_a_kill_for_virtual_memory_names_yarns_check():
    text = "ExecutorLostFailure: Container [pid=1] is running 9B beyond the 'VIRTUAL' memory limit."
    assert "yarn.nodemanager.vmem-check-enabled=false" in str(failures.translate(Exception(text)))


def test_spark_connect_counts_only_slots_with_a_gpu(spark):
    cluster, cores = ConnectCluster(spark), {"spark.executor.cores": "4"}
    gpus = {"spark.executor.resource.gpu.amount": "1", "spark.task.resource.gpu.amount": "0.5"}
    for settings, slots in ((cores, 4), (cores | gpus, 2)):
        cluster._setting = settings.get
        assert cluster.slots(1) == slots


def test_the_dashboards_link_goes_through_the_platforms_proxy(spark, monkeypatch, capsys):
    monkeypatch.setattr(Cluster, "proxy_path", lambda _: "/driver-proxy/o/1/c")
    SparkModel(task.classifier(), num_workers=1).fit(*task.data())
    assert "Dashboard: /driver-proxy/o/1/c/" in capsys.readouterr().out
