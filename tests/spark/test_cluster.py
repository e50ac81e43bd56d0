"""Choices that follow from Spark's settings. A stand-in context plays clusters that a test cannot start."""

import socket
from types import SimpleNamespace

import pytest

from sparktrain.errors import ClusterError, SettingError
from sparktrain.settings import Listen
from sparktrain.spark import cluster
from sparktrain.spark.cluster import Cluster

ELSEWHERE = "192.0.2.1"  # Reserved for documentation, so not this machine's. Nothing is sent to it.


def cluster_with(settings, registered=(0,), master="yarn"):
    """`registered` gives the slots at each look; the last number stays."""
    counts = list(registered)
    scala = SimpleNamespace(
        maxNumConcurrentTasks=lambda _profile: counts.pop(0) if len(counts) > 1 else counts[0],
        resourceProfileManager=lambda: SimpleNamespace(resourceProfileFromId=int),
    )
    conf = {f"spark.{name}": str(value) for name, value in settings.items()}
    return Cluster(SimpleNamespace(master=master, getConf=lambda: conf, _jsc=SimpleNamespace(sc=lambda: scala)))


@pytest.mark.parametrize(
    ("settings", "asked", "host", "bind_host"),
    [
        ({}, {}, "127.0.0.2", "127.0.0.2"),
        ({"driver.host": "[::1]"}, {}, "::1", "::1"),
        ({"driver.bindAddress": "127.0.0.4"}, {}, "127.0.0.2", "127.0.0.4"),
        ({}, {"host": "127.0.0.3"}, "127.0.0.3", "127.0.0.3"),
        ({}, {"host": ELSEWHERE}, ELSEWHERE, "127.0.0.2"),
        ({"driver.bindAddress": "127.0.0.4"}, {"bind_host": "127.0.0.5"}, "127.0.0.2", "127.0.0.5"),
    ],
)
def test_the_address_is_sparks_unless_overridden_and_takes_no_connection(monkeypatch, settings, asked, host, bind_host):
    connections = []
    monkeypatch.setattr(socket.socket, "connect", lambda _self, address: connections.append(address))
    listen = cluster_with({"driver.host": "127.0.0.2", **settings}).listen(Listen(**asked))
    assert (listen.host, listen.bind_host, connections) == (host, bind_host, [])


def test_a_local_masters_server_listens_on_loopback_unless_it_is_given_an_address():
    local = cluster_with({"driver.host": ELSEWHERE}, master="local[2]")
    assert (local.listen(Listen()).hosts, local.listen(Listen()).lacks_certificate) == (["127.0.0.1"] * 2, False)
    opened = local.listen(Listen(bind_host="0.0.0.0"))
    assert (opened.hosts, opened.lacks_certificate) == ([ELSEWHERE, "0.0.0.0"], True)


def test_on_a_cluster_tls_is_the_default_and_sparks_plain_traffic_is_named_once(caplog):
    for application, encrypted in (("a", "false"), ("a", "false"), ("b", "true")):
        settings = {"driver.host": ELSEWHERE, "app.id": application, "network.crypto.enabled": encrypted}
        assert cluster_with(settings).listen(Listen()).lacks_certificate
    assert caplog.text.count("spark.network.crypto.enabled") == 1


@pytest.mark.parametrize("settings", [{"submit.deployMode": "cluster"}, {"kubernetes.submitInDriver": "true"}])
def test_in_cluster_mode_a_bare_path_is_refused(settings):
    remote = cluster_with(settings)
    with pytest.raises(SettingError, match=r"output=.*vanishes in cluster deploy mode"):
        remote.lasting("output", "m.keras")
    assert remote.lasting("output", "hdfs:///m.keras").name == "m.keras"
    assert remote.lasting("output", "file:///mnt/shared/m.keras").is_local
    assert cluster_with({}).lasting("output", "m.keras").is_local


def test_slots_wait_for_the_executors_that_were_asked_for():
    assert cluster_with({"executor.instances": 3, "executor.cores": 2}, [0, 2, 4, 6]).slots(60) == 6


def test_slots_settle_where_the_settings_promise_none(monkeypatch):
    monkeypatch.setattr(cluster, "SETTLE_SECONDS", 0.1)
    assert cluster_with({}, [0, 3]).slots(60) == 3


def test_a_cluster_with_no_room_is_an_error_not_a_hang():
    with pytest.raises(ClusterError, match="No executor has started"):
        cluster_with({"executor.instances": 2}).slots(0.1)


@pytest.mark.parametrize(("gpus", "share", "slots"), [(1, 0.5, 4), (2, 0.4, 8), (3, 0.34, 12), (4, 0.1, 16)])
def test_dynamic_allocation_counts_the_slots_that_gpus_allow(gpus, share, slots):
    settings = {"dynamicAllocation.enabled": "true", "dynamicAllocation.minExecutors": 2, "executor.cores": 8}
    settings |= {"executor.resource.gpu.amount": gpus, "task.resource.gpu.amount": share}
    assert cluster_with(settings).slots(1) == slots
