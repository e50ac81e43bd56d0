"""What every store promises, checked on the real ones."""

import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import pytest

from sparktrain.errors import StorageError
from sparktrain.storage import deadline, location
from sparktrain.storage.store import CHUNK_BYTES


def wait_for_storage_threads():
    for thread in threading.enumerate():
        if thread.name == "sparktrain-storage":
            thread.join(30)


@pytest.fixture
def after_upload(monkeypatch):
    """Returns a function that injects a fault, as `fault(store, path)`, at the end of each upload."""

    def inject(fault):
        open_store = location._open_store

        def open_faulty_store(address, watch):
            store = open_store(address, watch)
            upload = store.upload
            store.upload = lambda source, path, mode: (upload(source, path, mode), fault(store, path))
            return store

        monkeypatch.setattr(location, "_open_store", open_faulty_store)

    return inject


def test_a_file_is_written_replaced_listed_and_deleted(folder, write, read):
    file = folder.child("new").child("model.keras")
    assert folder.names() == []

    for content in (random.randbytes(2 * CHUNK_BYTES + 1), b"", b"short"):
        write(file, content)
        assert read(file) == content
    assert folder.child("new").names() == ["model.keras"]

    file.delete()
    file.delete()
    assert folder.child("new").names() == []


def test_names_are_taken_literally(folder, write, read):
    names = ["#LATEST", "a b+c%20d?e#f&g=h;é[1]*", "n" * 240]
    for name in names:
        write(folder.child(name), name.encode())

    assert folder.names() == names
    assert [read(folder.child(name)).decode() for name in names] == names


def test_a_rehearsal_makes_the_folder_and_touches_nothing_else(folder, write, read):
    file = folder.child("new").child("model.keras")

    file.check_writable()
    assert (folder.names(), folder.child("new").names()) == (["new"], [])

    write(file, b"old")
    file.check_writable()
    assert (folder.child("new").names(), read(file)) == (["model.keras"], b"old")


def test_files_and_folders_are_not_mistaken_for_each_other(folder, write, read):
    file = folder.child("file")
    write(file, b"kept")

    for attempt in (folder.check_writable, folder.delete, lambda: write(folder, b""), lambda: read(folder)):
        with pytest.raises(StorageError, match="it is a folder"):
            attempt()
    with pytest.raises(StorageError, match="it is a file"):
        file.names()
    with pytest.raises(StorageError, match="part of the path is a file"):
        file.child("below").check_writable()
    assert read(file) == b"kept"


def test_a_fetch_leaves_only_the_file_in_its_folder_or_changes_nothing(folder, write, tmp_path):
    target = tmp_path / "downloads" / "model.keras"
    write(folder.child("there"), b"fetched")

    folder.child("there").fetch(target)
    with pytest.raises(StorageError, match="missing: there is no such file"):
        folder.child("missing").fetch(target)

    assert list(target.parent.iterdir()) == [target]
    assert target.read_bytes() == b"fetched"


def test_threads_can_write_at_once(folder, write, read):
    names = [str(number) for number in range(4)]

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: write(folder.child(name), name.encode()), names))

    assert [read(folder.child(name)).decode() for name in folder.names()] == names


def test_a_file_that_is_overwritten_keeps_its_permissions(folder, write, tmp_path):
    write(folder.child("other"), b"")
    file, source = folder.child("model.keras"), tmp_path / "old"
    source.write_bytes(b"old")
    file._run("write", lambda store, _: store.upload(source, file._path, 0o600))
    write(file, b"new")
    assert file._run("read", lambda store, _: store.stat(file._path)).mode == 0o600


def test_a_short_upload_never_replaces_the_old_file(folder, write, read, after_upload, tmp_path):
    file = folder.child("model.keras")
    write(file, b"old")
    (tmp_path / "cut").write_bytes(b"ne")
    after_upload(lambda store, path: (store.delete(path), type(store).upload(store, tmp_path / "cut", path)))

    with pytest.raises(StorageError, match="2 bytes were stored, of 3"):
        write(file, b"new")

    assert (folder.names(), read(file)) == (["model.keras"], b"old")


def test_ctrl_c_during_an_overwrite_leaves_the_old_file_and_no_other(folder, write, read, after_upload):
    file = folder.child("model.keras")
    write(file, b"old")

    def press_ctrl_c(store, path):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        assert store._watch._abandoned.wait(30)

    after_upload(press_ctrl_c)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # PySpark installs its own
    try:
        with pytest.raises(KeyboardInterrupt):
            write(file, b"new")
    finally:
        signal.signal(signal.SIGINT, previous)

    assert (folder.names(), read(file)) == (["model.keras"], b"old")


def test_a_write_that_timed_out_does_not_land_later(folder, write, read, after_upload):
    file = folder.child("model.keras")
    write(file, b"old")
    thawed = threading.Event()

    def freeze(store, path):
        store._watch._due = 0  # as if a minute had passed
        thawed.wait(30)

    after_upload(freeze)
    with pytest.raises(StorageError, match="no progress for 60 seconds"):
        write(file, b"late")
    thawed.set()
    wait_for_storage_threads()

    assert (folder.names(), read(file)) == (["model.keras"], b"old")


def test_work_that_makes_progress_may_take_longer_than_the_deadline(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(deadline, "time", clock)
    monkeypatch.setattr(deadline, "wait", lambda futures, timeout: wait(futures, timeout=0.001))
    watch = deadline.Watch()

    def crawl():
        for _ in range(20):
            clock.now += deadline.STALL_SECONDS / 2
            time.sleep(0.003)  # For the caller to look at the clock.
            watch.tick()
        return "done"

    assert watch.run(crawl) == "done"
