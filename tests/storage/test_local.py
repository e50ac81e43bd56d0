import errno
import getpass
import os
import subprocess
import sys

import pytest

from sparktrain.errors import StorageError
from sparktrain.storage import local, locate


@pytest.fixture
def old(tmp_path):
    path = tmp_path / "models" / "model.keras"
    path.parent.mkdir()
    path.write_bytes(b"old")
    return path


def failing(code):
    def fail(*arguments, **options):
        raise OSError(code, os.strerror(code))

    return fail


def test_a_new_file_has_the_umasks_permissions_not_the_sources(old, tmp_path):
    source = tmp_path / "private"
    source.touch(mode=0o600)
    old.unlink()
    previous = os.umask(0o027)
    try:
        locate(old).publish(source)
    finally:
        os.umask(previous)

    assert old.stat().st_mode & 0o777 == 0o640


def test_the_file_is_synced_before_the_rename_and_the_folder_after(old, write, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, old.read_bytes())))

    write(locate(old), b"new")

    assert synced == [(old.stat().st_ino, b"old"), (old.parent.stat().st_ino, b"new")]


def test_a_full_disk_keeps_the_old_file(old, write, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing(errno.ENOSPC))

    with pytest.raises(StorageError, match=r"model\.keras: No space left on device\.\nFree some space"):
        write(locate(old), b"new")

    assert (list(old.parent.iterdir()), old.read_bytes()) == ([old], b"old")


def test_a_denied_permission_names_the_user(old, monkeypatch):
    monkeypatch.setattr(local, "open", failing(errno.EACCES), raising=False)  # chmod does not stop root

    with pytest.raises(StorageError, match=f"Give user '{getpass.getuser()}' access"):
        locate(old).check_writable()


def test_a_missing_source_is_named(old, tmp_path):
    with pytest.raises(StorageError, match=r"No such file.*absent"):
        locate(old).publish(tmp_path / "absent")


def test_a_special_file_is_never_replaced(tmp_path, write):
    os.mkfifo(tmp_path / "pipe")

    with pytest.raises(StorageError, match="device, pipe or socket"):
        write(locate(tmp_path / "pipe"), b"new")


class WriteOnce:
    """A file on a blob-backed mount: it can be appended to, and nothing else."""

    def __init__(self, path, mode, opener):
        assert mode == "xb"
        self._file = open(path, mode, opener=opener)  # noqa: SIM115
        self.write, self.flush, self.fileno = self._file.write, self._file.flush, self._file.fileno

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._file.close()


@pytest.fixture
def blob_mount(monkeypatch):
    """No seeking, no rewriting, no fsync, and no rename onto a name that is taken."""
    monkeypatch.setattr(local, "open", WriteOnce, raising=False)
    monkeypatch.setattr(os, "fsync", failing(errno.ENOTSUP))
    monkeypatch.setattr(os, "replace", failing(errno.EEXIST))


def test_a_write_once_mount_can_be_overwritten(old, write, blob_mount):
    locate(old).check_writable()
    write(locate(old), b"new")

    assert (list(old.parent.iterdir()), old.read_bytes()) == ([old], b"new")


def refuse_renames(monkeypatch, *suffixes):
    rename = os.rename
    monkeypatch.setattr(
        os, "rename", lambda old, new: (failing(errno.EIO) if old.endswith(suffixes) else rename)(old, new)
    )


def test_without_an_atomic_rename_a_failure_puts_the_old_file_back(old, write, blob_mount, monkeypatch):
    refuse_renames(monkeypatch, ".tmp")

    with pytest.raises(StorageError, match="Input/output error"):
        write(locate(old), b"new")

    assert (list(old.parent.iterdir()), old.read_bytes()) == ([old], b"old")


def test_if_the_old_file_cannot_be_put_back_the_error_says_where_it_is(old, write, blob_mount, monkeypatch):
    refuse_renames(monkeypatch, ".tmp", ".old")

    with pytest.raises(StorageError) as failure:
        write(locate(old), b"new")

    (aside,) = old.parent.iterdir()
    assert aside.read_bytes() == b"old"
    assert str(aside) in str(failure.value)


def test_local_files_need_neither_spark_nor_an_http_library(tmp_path):
    program = (
        "import sys; from sparktrain.storage import locate; locate(sys.argv[1]).check_writable();"
        "print({'pyspark', 'py4j', 'hdfs', 'requests'} & set(sys.modules))"
    )

    assert subprocess.check_output([sys.executable, "-c", program, tmp_path / "a"], text=True) == "set()\n"
