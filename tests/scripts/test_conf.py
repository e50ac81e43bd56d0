import importlib.metadata
import importlib.util
import json
import os
import re
import subprocess
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

CONF = Path(__file__).parents[2] / "conf"
CLUSTERS = ["local", "standalone", "yarn-client", "yarn-cluster", "kubernetes"]
NAMES = [*CLUSTERS, *(f"{cluster}-gpu" for cluster in CLUSTERS)]
# Spark puts these names together at run time, so its jars do not hold them whole.
RESOURCE = re.compile(r"spark\.(executor|task|worker)\.resource\.gpu\.(amount|discoveryScript|vendor)")
COMPOSED = {"spark.kubernetes.authenticate.driver.serviceAccountName"}


def properties(name):
    lines = (CONF / f"{name}.conf").read_text().splitlines()
    pairs = [line.split() for line in lines if line and not line.startswith("#")]
    assert all(len(pair) == 2 for pair in pairs), "a property is a name and one value"
    assert len(dict(pairs)) == len(pairs), "a property is set twice"
    return dict(pairs)


@pytest.fixture(scope="module")
def names_in_spark():
    jars = Path(importlib.util.find_spec("pyspark").origin).parent / "jars"
    names = set()
    for module in ("core", "kubernetes", "launcher", "yarn"):
        with zipfile.ZipFile(next(jars.glob(f"spark-{module}_*.jar"))) as jar:
            for entry in jar.namelist():
                if re.search("config|launcher", entry, re.IGNORECASE):
                    names.update(re.findall(rb"spark\.[\w.]+", jar.read(entry)))
    return {name.decode() for name in names}


def test_each_cluster_has_a_file_with_and_without_gpus():
    assert {path.stem for path in CONF.glob("*.conf")} == set(NAMES)


@pytest.mark.parametrize("name", NAMES)
def test_spark_knows_every_property_even_those_in_comments(name, names_in_spark):
    mentioned = re.findall(r"(?<![\w/])spark\.[\w.]+\w", (CONF / f"{name}.conf").read_text())

    assert set(properties(name)) <= set(mentioned)
    assert [key for key in mentioned if key not in names_in_spark | COMPOSED and not RESOURCE.fullmatch(key)] == []


@pytest.mark.parametrize("cluster", CLUSTERS)
def test_a_gpu_file_adds_to_its_plain_twin_and_reuses_workers(cluster):
    plain, gpu = properties(cluster), properties(f"{cluster}-gpu")

    assert set(plain) < set(gpu)
    assert (gpu["spark.python.worker.reuse"], gpu.get("spark.executor.resource.gpu.amount", "1")) == ("true", "1")


@pytest.mark.parametrize("cluster", CLUSTERS[1:])
def test_an_executor_has_as_many_gpus_as_task_slots(cluster):
    conf = properties(f"{cluster}-gpu")

    slots = int(conf["spark.executor.cores"]) / int(conf["spark.task.cpus"])
    assert slots == int(conf["spark.executor.resource.gpu.amount"]) / int(conf["spark.task.resource.gpu.amount"])


def test_the_list_for_platforms_has_every_dependency_but_spark():
    wanted = {Requirement(one) for one in importlib.metadata.requires("sparktrain") if "extra ==" not in one}
    lines = (CONF / "requirements-without-spark.txt").read_text().splitlines()

    assert {Requirement(line) for line in lines if line[0] != "#"} == {one for one in wanted if one.name != "pyspark"}


def discover_gpus(tmp_path, nvidia_smi, **variables):
    fake = tmp_path / "nvidia-smi"
    fake.write_text(f"#!/bin/sh\n{nvidia_smi}\n")
    fake.chmod(0o755)
    env = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}", **variables}
    if not variables:
        env.pop("CUDA_VISIBLE_DEVICES", None)
    return subprocess.run([CONF / "discover-gpus.sh"], env=env, capture_output=True, text=True, timeout=30)


@pytest.mark.parametrize("addresses", [[], ["0"], ["0", "1", "2"]])
def test_discovery_lists_the_gpus_in_sparks_format(tmp_path, addresses):
    result = discover_gpus(tmp_path, "\n".join(f"echo {address}" for address in addresses))

    assert json.loads(result.stdout) == {"name": "gpu", "addresses": addresses}


@pytest.mark.parametrize(("visible", "count"), [("", 0), ("-1", 0), ("2,0", 2), ("1,7,2", 1), ("GPU-aa, GPU-bb", 2)])
def test_discovery_counts_only_what_cuda_would_see(tmp_path, visible, count):
    result = discover_gpus(tmp_path, "seq 0 2", CUDA_VISIBLE_DEVICES=visible)

    assert json.loads(result.stdout)["addresses"] == list(map(str, range(count)))


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("yarn")])
def test_an_executor_fits_in_a_container_of_stock_yarn(name):
    conf = properties(name)

    assert sum(int(conf[f"spark.executor.{key}"].removesuffix("g")) for key in ("memory", "memoryOverhead")) <= 8


def test_discovery_fails_when_the_driver_does(tmp_path):
    result = discover_gpus(tmp_path, "echo Driver/library version mismatch; exit 18")

    assert (result.returncode, result.stdout) == (1, "")
    assert "version mismatch" in result.stderr
