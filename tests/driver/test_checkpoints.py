import hashlib
import json
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors

from sparktrain.driver.checkpoints import Checkpoints
from sparktrain.errors import CheckpointError, StorageError
from sparktrain.state import snapshot as snapshot_module
from sparktrain.storage import Location, locate
from tests.support.server import ADAM, Run, floats, model, normalized

LAYOUT = normalized().layout


@pytest.fixture(
    params=["local", pytest.param("uri", marks=pytest.mark.slow), pytest.param("web_uri", marks=pytest.mark.slow)]
)
def anywhere(request, tmp_path):
    if request.param == "local":
        return locate(tmp_path / "checkpoints")
    return locate(f"{getattr(request.getfixturevalue('hdfs'), request.param)}/checkpoints/{tmp_path.name}")


@pytest.fixture
def folder(tmp_path):
    return locate(tmp_path)


def after(epochs):
    run = Run(normalized(), optimizer=ADAM)
    for epoch in range(1, epochs + 1):
        run.push("a", 0.25, epoch, 2, epoch=epoch, metrics={"loss": 1 / epoch})
    return run.state.snapshot()


def written(folder, *epochs, checkpoints=None):
    checkpoints = checkpoints or Checkpoints(folder, LAYOUT)
    for epoch in epochs:
        checkpoints.write(after(epoch))
    return checkpoints


def numbers(folder):
    return [int(name.split("-")[1]) for name in folder.names()]


def as_bytes(snapshot):
    return bytes(snapshot.encode(checksum=False))


def test_the_last_three_are_kept_and_damage_falls_back_to_the_one_before(anywhere, tmp_path, caplog):
    assert Checkpoints(anywhere, LAYOUT).resume() is None
    written(anywhere, 1, 2, 3, 4)
    assert numbers(anywhere) == [2, 3, 4]
    assert as_bytes(Checkpoints(anywhere, LAYOUT).resume()) == as_bytes(after(4))

    newest, copy = anywhere.child(anywhere.names()[-1]), tmp_path / "copy"
    newest.fetch(copy)
    copy.write_bytes(copy.read_bytes()[:-1] + b"\x55")
    newest.publish(copy)
    resumed = Checkpoints(anywhere, LAYOUT)
    assert as_bytes(resumed.resume()) == as_bytes(after(3))
    assert f"{newest} is damaged: its checksum does not match" in caplog.text

    written(anywhere, 4, checkpoints=resumed)
    assert numbers(anywhere) == [2, 3, 4, 5]  # The damaged one has pushed out no whole one.


def test_no_changed_byte_or_cut_goes_unnoticed(folder, tmp_path):
    checkpoints = written(folder, 1, 2)
    newest = max(tmp_path.iterdir())
    data = newest.read_bytes()
    flips = [data[:at] + bytes([data[at] ^ 3]) + data[at + 1 :] for at in range(0, len(data), 23)]
    older = data.replace(b'"format_version":"9"', b'"format_version":"8"')
    for damaged in [b"", data[:100], data[:-1], data + b"\0", older, *flips]:
        newest.write_bytes(damaged)
        assert checkpoints.latest().epoch == 1


def test_a_checkpoint_with_weights_that_are_not_finite_is_passed_over(folder):
    written(folder, 1).write(replace(after(2), weights=after(2).weights | {"1": floats(np.nan, 0)}))
    assert Checkpoints(folder, LAYOUT).resume().epoch == 1


def test_a_run_whose_checkpoints_are_all_damaged_does_not_silently_start_again(folder, tmp_path):
    written(folder, 1, 2)
    for file in tmp_path.iterdir():
        file.write_bytes(b"junk")
    with pytest.raises(CheckpointError, match=r"Every checkpoint .* is damaged.*\n.*resume=False"):
        Checkpoints(folder, LAYOUT).resume()


def test_another_models_checkpoint_is_refused_by_name(folder):
    written(folder, 1)
    with pytest.raises(
        CheckpointError, match="belongs to another model, 'tiny': it has 4 weights, and this model has 1"
    ):
        Checkpoints(folder, model(floats(1), name="shop").layout).resume()


def test_a_newer_format_is_refused_and_not_taken_for_damage(folder, monkeypatch):
    checkpoints = written(folder, 1)
    with monkeypatch.context() as patch:
        patch.setattr(snapshot_module, "FORMAT_VERSION", 99)
        checkpoints.write(after(2))
    with pytest.raises(CheckpointError, match=r"has format version 99\. Upgrade sparktrain"):
        checkpoints.latest()


def test_a_run_started_afresh_neither_uses_nor_removes_an_earlier_runs_files(folder, tmp_path):
    written(folder, 5)
    (tmp_path / "notes-0-mine.txt").write_text("mine")
    afresh = Checkpoints(folder, LAYOUT)
    assert afresh.latest() is None
    written(folder, 1, 2, 3, 4, checkpoints=afresh)
    assert numbers(folder) == [1, 3, 4, 5, 0]
    assert Checkpoints(folder, LAYOUT).resume().epoch == 4


def test_what_a_killed_writer_leaves_is_ignored_and_then_removed(folder, tmp_path, tmp_path_factory, monkeypatch):
    written(folder, 1)
    script = (
        "import os, sys; from sparktrain.driver.checkpoints import *; from sparktrain.storage import locate\n"
        "from tests.support.server import normalized\n"
        "checkpoints = Checkpoints(locate(sys.argv[1]), normalized().layout); start = checkpoints.resume()\n"
        "os.replace = lambda *_: os.kill(os.getpid(), 9); checkpoints.write(start)"
    )
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("staging")))
    killed = subprocess.run([sys.executable, "-c", script, tmp_path], cwd=Path(__file__).parents[2], timeout=60)
    assert killed.returncode == -signal.SIGKILL
    assert len(folder.names()) == 2

    resumed = Checkpoints(folder, LAYOUT)
    assert resumed.resume().epoch == 1
    written(folder, 2, checkpoints=resumed)
    assert [name[:19] for name in folder.names()] == ["checkpoint-00000001", "checkpoint-00000002"]


def test_a_checkpoint_stands_even_if_an_old_one_cannot_be_removed(folder, monkeypatch, caplog):
    def refuse(location):
        raise StorageError(f"Cannot delete {location}")

    monkeypatch.setattr(Location, "delete", refuse)
    assert written(folder, 1, 2, 3, 4).latest().epoch == 4
    assert "could not be removed" in caplog.text


def test_a_folder_that_is_a_file_fails_before_training(tmp_path):
    (tmp_path / "file").write_text("")
    with pytest.raises(StorageError, match="it is a file"):
        Checkpoints(locate(tmp_path / "file"), LAYOUT)


def test_the_file_is_what_the_docs_say(folder, tmp_path):
    written(folder, 2)
    with safetensors.safe_open(max(tmp_path.iterdir()), "numpy") as file:
        metadata, names = file.metadata(), sorted(file.keys())
        digest = hashlib.sha256(f"{metadata['format_version']}\n{metadata['state']}\n".encode())
        for name in names:
            tensor = file.get_tensor(name)
            digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}\n".encode() + tensor.tobytes())
    assert (metadata["format"], metadata["sha256"]) == ("sparktrain-checkpoint", digest.hexdigest())
    assert {"weights/0", "weights/3", "good/0", "slots/0/v"} <= set(names)
    assert json.loads(metadata["state"])["epoch"] == 2
