import pytest

from sparktrain.data import shards
from sparktrain.spark.fitting import launcher
from tests.support.relay import Relay, servers


@pytest.fixture(autouse=True)
def no_server_outlives_its_fit(private_tmp):
    before = servers()
    yield
    assert [process for process in servers() if process not in before] == []


@pytest.fixture
def relay():
    with Relay() as relay:
        yield relay


@pytest.fixture
def scattered(monkeypatch):
    """As with much data: there are many shards, and a worker holds only its own."""
    monkeypatch.setattr(launcher, "EVERYWHERE_BYTES", 0)
    monkeypatch.setattr(shards, "SHARD_BYTES", 1024)
