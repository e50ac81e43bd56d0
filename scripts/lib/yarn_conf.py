"""yarn_conf.py STATE HDFS_URI: write Hadoop's files for a YARN on free loopback ports into STATE/conf."""

import contextlib
import os
import socket
import sys
from collections.abc import Mapping
from pathlib import Path
from xml.etree import ElementTree

ADDRESSES = [
    *(f"resourcemanager.{one}address" for one in ("", "scheduler.", "resource-tracker.", "admin.", "webapp.")),
    *(f"nodemanager.{one}address" for one in ("", "localizer.", "webapp.")),
]
INHERITED = "JAVA_HOME,JAVA_TOOL_OPTIONS,LANG,SPARK_LOCAL_IP,SPARK_LOCAL_HOSTNAME"


def free_addresses() -> dict[str, str]:
    with contextlib.ExitStack() as held:
        ports = [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in ADDRESSES]
    return {name: f"localhost:{port}" for name, port in zip(ADDRESSES, ports, strict=True)}


def write(file: Path, prefix: str, settings: Mapping[str, object]) -> None:
    root = ElementTree.Element("configuration")
    for name, value in settings.items():
        entry = ElementTree.SubElement(root, "property")
        ElementTree.SubElement(entry, "name").text = prefix + name
        ElementTree.SubElement(entry, "value").text = str(value)
    ElementTree.indent(root)
    ElementTree.ElementTree(root).write(file)


def main(state: Path, hdfs: str) -> None:
    (conf := state / "conf").mkdir(exist_ok=True)
    write(conf / "core-site.xml", "", {"fs.defaultFS": hdfs})
    write(conf / "hdfs-site.xml", "dfs.", {"replication": 1})
    queues = {"root.queues": "default", "root.default.capacity": 100, "maximum-am-resource-percent": 1}
    write(conf / "capacity-scheduler.xml", "yarn.scheduler.capacity.", queues)
    yarn = {
        **free_addresses(),
        "resourcemanager.hostname": "localhost",
        "nodemanager.hostname": "localhost",
        "nodemanager.local-dirs": state / "local",
        "nodemanager.log-dirs": state / "logs",
        "nodemanager.env-whitelist": INHERITED,
        "nodemanager.force.path": f"{Path(sys.executable).parent}:{os.environ['PATH']}",  # Nodes have this Python.
        # Room for any file in conf/, whatever this machine has. A container's limits stay YARN's defaults.
        "nodemanager.resource.memory-mb": 65536,
        "nodemanager.resource.cpu-vcores": 32,
        "nodemanager.disk-health-checker.enable": "false",
        "nodemanager.disk-health-checker.max-disk-utilization-per-disk-percentage": 100,
        "resourcemanager.connect.max-wait.ms": 30_000,
        "resourcemanager.connect.retry-interval.ms": 1000,
    }
    write(conf / "yarn-site.xml", "yarn.", yarn)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
