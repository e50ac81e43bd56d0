"""The server and two workers in three network namespaces, which have no link to the machine's own network."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support import drivers
from tests.support.relay import wait_until

pytestmark = pytest.mark.slow

PARTITION_SECONDS = 10
NODE = Path(__file__).with_name("network_node.py")


def ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True, timeout=30)


@pytest.fixture
def namespaces():
    """The driver's, at 10.99.0.1, and one for each worker, with a link to the driver's."""
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("needs root and iproute2, to make network namespaces")
    driver, *workers = names = [f"sparktrain-{secrets.token_hex(4)}" for _ in range(3)]
    with contextlib.ExitStack() as cleanup:
        for name in names:
            try:
                ip(f"netns add {name}")
            except subprocess.CalledProcessError as error:
                pytest.skip(f"cannot make a network namespace: {error.stderr.decode().strip()}")
            cleanup.callback(ip, f"netns delete {name}")
        ip(f"-n {driver} link set lo up")
        ip(f"-n {driver} address add 10.99.0.1/32 dev lo")
        for index, worker in enumerate(workers, 1):
            ip(f"-n {driver} link add to{index} type veth peer name uplink netns {worker}")
            ip(f"-n {driver} address add 10.99.{index}.1/24 dev to{index}")
            ip(f"-n {driver} link set to{index} up")
            ip(f"-n {worker} address add 10.99.{index}.2/24 dev uplink")
            ip(f"-n {worker} link set uplink up")
            ip(f"-n {worker} route add 10.99.0.1 via 10.99.{index}.1")
        yield names


def test_training_goes_on_through_a_ten_second_partition(namespaces, tmp_path):
    log, roles = tmp_path / "log", [("drive", "10.99.0.1"), ("work", 0), ("work", 1)]
    options = {"cwd": tmp_path, "env": drivers.variables(tmp_path, PYTHONPATH=drivers.ROOT)}

    def both(word):
        assert all(node.poll() is None for node in nodes), log.read_text()
        return len(list(tmp_path.glob(f"{word}-*"))) == 2

    with contextlib.ExitStack() as stack:
        nodes = [
            stack.enter_context(
                drivers.started(["ip", "netns", "exec", name, sys.executable, NODE, *role], log, **options)
            )
            for name, role in zip(namespaces, roles, strict=True)
        ]
        wait_until(lambda: both("ready"), "the first epoch")
        # One worker's link goes down, which it can tell. The other's replies vanish, which it cannot.
        ip(f"-n {namespaces[0]} link set to1 down")
        ip(f"-n {namespaces[0]} route add blackhole 10.99.2.2")
        (tmp_path / "cut").touch()
        wait_until(lambda: both("pushing"), "the second pushes")
        time.sleep(PARTITION_SECONDS)
        ip(f"-n {namespaces[0]} link set to1 up")
        ip(f"-n {namespaces[0]} route delete blackhole 10.99.2.2")
        wait_until(lambda: any(node.poll() for node in nodes) or nodes[0].poll() == 0, "the run to end")
        assert nodes[0].poll() == 0, log.read_text()

    seen = json.loads((tmp_path / "seen.json").read_text())
    assert (seen["learned"], seen["pushes"], seen["tls"]) == (True, 8, True)
    assert min(seen["waits"]) > PARTITION_SECONDS / 2
