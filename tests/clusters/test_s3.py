"""A real MinIO. The keys are static and the endpoint is on loopback, so no client asks a metadata address."""

import os
import socket
import threading
from pathlib import Path

import pytest

from sparktrain.errors import StorageError
from sparktrain.storage import hadoop, locate
from tests.clusters.round_trip import round_trip, session
from tests.support import drivers
from tests.support.nodes import free_port
from tests.support.relay import wait_until

USER, PASSWORD = "tester", "not-a-real-secret"


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("minio"), free_port()
    for bucket in ("models", "locked"):
        (folder / "data" / bucket).mkdir(parents=True)
    command = [Path(os.environ["SPARKTRAIN_TEST_TOOLS"], "bin/minio"), "server", "--address", f"127.0.0.1:{port}"]
    env = {"HOME": str(folder), "MINIO_ROOT_USER": USER, "MINIO_ROOT_PASSWORD": PASSWORD}
    env |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off", "MINIO_CALLHOME_ENABLE": "off", "MINIO_CI_CD": "on"}
    settings = {
        "endpoint": f"http://127.0.0.1:{port}",
        "endpoint.region": "us-east-1",
        "path.style.access": "true",
        "aws.credentials.provider": "org.apache.hadoop.fs.s3a.SimpleAWSCredentialsProvider",
        "access.key": USER,
        "secret.key": PASSWORD,
        "bucket.locked.secret.key": "wrong",
    }
    with drivers.started([*command, folder / "data"], folder / "log", env=env), pytest.MonkeyPatch.context() as patch:
        wait_until(lambda: is_listening(port))
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("PYSPARK_SUBMIT_ARGS", f"--driver-class-path '{drivers.ROOT}/.local/s3-jars/*' pyspark-shell")
        spark = session({f"fs.s3a.{name}": value for name, value in settings.items()})
        yield spark
        spark.stop()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_output_checkpoints_resume_and_pipelines(s3):
    round_trip(s3, "s3a://models/trip")


def test_an_overwrite_never_leaves_the_name_missing(s3, tmp_path):
    target, done, seen = locate("s3a://models/often/file"), threading.Event(), []
    (tmp_path / "file").write_bytes(b"x" * 1000)
    target.publish(tmp_path / "file")

    def watch():
        while not done.is_set():
            seen.append(tuple(locate("s3a://models/often").names()))

    (watcher := threading.Thread(target=watch)).start()
    try:
        for _ in range(40):
            target.publish(tmp_path / "file")
    finally:
        done.set()
        watcher.join()
    assert len(seen) > 10
    assert set(seen) == {("file",)}


def test_an_upload_that_breaks_off_leaves_the_old_file(s3, tmp_path, monkeypatch):
    target = locate("s3a://models/broken/file")
    (tmp_path / "file").write_text("old")
    target.publish(tmp_path / "file")

    def break_off(store, reader, writer):
        writer.write(b"ne")
        raise OSError(5, "The disk failed")

    with monkeypatch.context() as patch:
        patch.setattr(hadoop.HadoopStore, "_copy", break_off)
        with pytest.raises(StorageError, match="The disk failed"):
            target.publish(tmp_path / "file")
    target.fetch(tmp_path / "again")
    assert (tmp_path / "again").read_text() == "old"


@pytest.mark.parametrize(("bucket", "remedy"), [("locked", r"credentials .*fs\.s3a"), ("absent", "name of the bucket")])
def test_a_remedy_speaks_of_s3(s3, bucket, remedy):
    with pytest.raises(StorageError, match=remedy) as raised:
        locate(f"s3a://{bucket}/m.keras").check_writable()
    assert "kinit" not in str(raised.value)
