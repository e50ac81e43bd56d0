"""What is particular to HDFS and to the JVM."""

import getpass
import os
import re
import socket
import subprocess
import sys
import threading
import time

import pytest
import requests

from sparktrain.errors import StorageError
from sparktrain.storage import locate


def run_python(program, *arguments, cwd, **env):
    result = subprocess.run(
        [sys.executable, "-c", program, *arguments],
        cwd=cwd,
        env={**os.environ, **env},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["hdfs", "webhdfs", "webhdfs-http", "viewfs"])
def test_an_overwrite_is_one_operation_of_the_name_node(spark, hdfs, hadoops_web_client, write, scheme):
    spark.sparkContext._jsc.hadoopConfiguration().set("fs.viewfs.mounttable.one.link./atomic", f"{hdfs.uri}/atomic")
    root = {"hdfs": hdfs.uri, "viewfs": "viewfs://one"}.get(scheme, hdfs.web_uri)
    option = f"?user.name={getpass.getuser()}" if scheme == "webhdfs-http" else ""
    file = locate(f"{root}/atomic/{scheme}{option}")

    write(file, b"old")
    write(file, b"new")

    audit = (hdfs.folder / "namenode.log").read_text()
    changes = re.findall(rf"cmd=(rename[^\t]*|delete)\t.*=/atomic/{scheme}\t", audit)
    assert changes == ["rename (options=[OVERWRITE])"] * 2


@pytest.mark.slow
def test_webhdfs_works_beside_spark_whatever_state_its_client_is_in(spark, hdfs, write, read):
    file = locate(f"{hdfs.web_uri}/beside-spark")

    write(file, b"saved")

    assert read(file) == b"saved"


FRESH_PROCESS = """
import sys
from pathlib import Path
from sparktrain.errors import StorageError
from sparktrain.storage import locate

for root in sys.argv[1:]:
    locate(f"{root}/guarded/model.keras").fetch(Path("model.keras"))
    print(Path("model.keras").read_text(), "with JVM" if "pyspark" in sys.modules else "without JVM")
    try:
        locate(f"{root}/guarded/model.keras").check_writable()
    except StorageError as error:
        print(error)

from pyspark import SparkContext
print("context:", SparkContext._active_spark_context)
"""


@pytest.mark.slow
def test_another_user_in_a_fresh_process_can_read_but_not_write(hdfs, write, tmp_path):
    write(locate(f"{hdfs.web_uri}/guarded/model.keras"), b"weights")
    cwd = tmp_path / "cwd"
    cwd.mkdir()

    lines = run_python(
        FRESH_PROCESS,
        hdfs.web_uri,
        "hdfs://",  # the name node comes from Spark's configuration
        cwd=cwd,
        HADOOP_USER_NAME="ada",
        PYSPARK_SUBMIT_ARGS=f"--conf spark.hadoop.fs.defaultFS={hdfs.uri} pyspark-shell",
    ).splitlines()

    assert lines[0::3] == ["weights without JVM", "weights with JVM", "context: None"]
    for root, cause, remedy in zip((hdfs.web_uri, "hdfs://"), lines[1::3], lines[2::3], strict=True):
        assert cause.startswith(f"Cannot write {root}/guarded/model.keras: AccessControlException: Permission")
        assert remedy.startswith("Give user 'ada' access")
    assert os.listdir(cwd) == ["model.keras"]


@pytest.mark.slow
def test_without_java_the_error_says_what_to_install(tmp_path):
    program = (
        "from sparktrain.storage import locate\n"
        "try: locate('hdfs:///models').names()\n"
        "except Exception as error: print(type(error).__name__, error)"
    )

    output = run_python(program, cwd=tmp_path, JAVA_HOME=str(tmp_path))

    assert re.fullmatch(r"StorageError Cannot list hdfs:///models: .*\nInstall .*Java 17.*\n", output)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "remedy"),
    [
        ("hdfs:///a", "HADOOP_CONF_DIR"),
        ("hdfs://127.0.0.1:{closed}/a", "name node is running"),
        ("webhdfs://127.0.0.1:{closed}/a", "name node is running"),
        ("hdfs://{web}/a", "RPC port"),
        ("hdsf://{web}/a", "Check the scheme"),
        ("hdfs://{rpc}/12:00/a", "Check the path"),
    ],
)
def test_a_java_exception_becomes_two_lines(hdfs, hadoops_web_client, template, remedy):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        hosts = {"web": hdfs.web_uri.partition("//")[2], "rpc": hdfs.uri.partition("//")[2]}
        uri = template.format(closed=held.getsockname()[1], **hosts)

        with pytest.raises(StorageError, match=f"^Cannot write {uri}: .*\n.*{remedy}.*$") as failure:
            locate(uri).check_writable()

    assert failure.value.__cause__ is None
    assert "py4j" not in str(failure.value).lower()


@pytest.mark.slow
def test_a_full_quota_keeps_the_old_file(spark, hdfs, write, read):
    folder = locate(f"{hdfs.uri}/quota")
    write(folder.child("model.keras"), b"old")
    quota = {"op": "SETQUOTA", "storagespacequota": 1000, "user.name": getpass.getuser()}
    requests.put(f"{hdfs.http_url}/webhdfs/v1/quota", params=quota, timeout=30).raise_for_status()

    with pytest.raises(StorageError, match=r"quota.*\nFree some space"):
        write(folder.child("model.keras"), b"new")

    assert (folder.names(), read(folder.child("model.keras"))) == (["model.keras"], b"old")


@pytest.mark.slow
def test_a_silent_name_node_fails_in_time_and_frees_the_jvms_thread(spark, impatient):
    impatient(2)
    before = set(threading.enumerate())
    with socket.create_server(("127.0.0.1", 0)) as silent:
        started = time.monotonic()
        with pytest.raises(StorageError, match="no progress for 2 seconds"):
            locate(f"hdfs://127.0.0.1:{silent.getsockname()[1]}/a").check_writable()
        assert time.monotonic() - started < 10

        for thread in set(threading.enumerate()) - before:
            thread.join(10)
            assert not thread.is_alive()


@pytest.mark.slow
def test_hadoops_client_fails_over_within_a_name_service(spark, hdfs, write, read):
    configuration = spark.sparkContext._jsc.hadoopConfiguration()
    provider = "org.apache.hadoop.hdfs.server.namenode.ha.ConfiguredFailoverProxyProvider"
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        configuration.set("dfs.nameservices", "pair")
        configuration.set("dfs.ha.namenodes.pair", "first,second")
        configuration.set("dfs.namenode.rpc-address.pair.first", f"127.0.0.1:{dead.getsockname()[1]}")
        configuration.set("dfs.namenode.rpc-address.pair.second", hdfs.uri.partition("//")[2])
        configuration.set("dfs.client.failover.proxy.provider.pair", provider)

        write(locate("hdfs://pair/service/model.keras"), b"saved")

    assert read(locate(f"{hdfs.uri}/service/model.keras")) == b"saved"
