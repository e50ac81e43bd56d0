"""A holder that stalls is played by running its successor inside the step at which it stalls."""

import json
import os
import shutil
from pathlib import Path

import pytest

from sparktrain import tokens
from sparktrain.errors import CheckpointError, SettingError
from sparktrain.nodes import Node
from sparktrain.nodes.folder import Folder
from sparktrain.protocol.nodes import LeaseRequest
from sparktrain.state.election import LEASE_SECONDS, Election
from tests.support import task

STORED = Path(__file__).parents[1] / "stored" / "nodes-format-1" / "finished.json"


class Holder:
    def __init__(self, folder, election, name, now):
        self.folder, self.election, self.name = folder, election, name
        assert election.decide(LeaseRequest(worker=name), now, closed=False) == "granted"
        self.lease, self.now = election.current(now).id, now
        folder.draft(self.lease).parent.mkdir(exist_ok=True)
        folder.draft(self.lease).write_text(name)

    def approved(self):
        request = LeaseRequest(worker=self.name, action="publish", lease=self.lease)
        return self.election.decide(request, self.now, closed=False) == "approved"

    def publish(self, approved=None):
        return self.folder.publish(self.lease, approved or self.approved)


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


@pytest.mark.parametrize("stalls", ["before approval", "after approval", "at the rename"])
@pytest.mark.parametrize("successor_is_done", [True, False])
def test_a_stalled_holder_neither_overwrites_nor_thwarts_its_successor(folder, monkeypatch, stalls, successor_is_done):
    election, rename, successors = Election("run"), os.replace, []
    slow = Holder(folder, election, "old", 0)

    def stall(here):
        if here == stalls and not successors:
            successors.append(Holder(folder, election, "new", LEASE_SECONDS))
            assert not successor_is_done or successors[0].publish()

    def approved():
        stall("before approval")
        answer = slow.approved()
        stall("after approval")
        return answer

    monkeypatch.setattr(os, "replace", lambda *paths: stall("at the rename") or rename(*paths))
    published = slow.publish(approved)
    assert not published if successor_is_done else successors[0].publish()
    assert folder.model.read_text() == "new"
    assert not list(folder.draft("any").parent.iterdir())


def test_a_holder_that_was_approved_before_the_flush_cannot_replace_the_final_model(folder):
    slow = Holder(folder, Election("run"), "old", 0)

    def approved():
        answer = slow.approved()
        folder.fence()
        folder.model.write_text("final")
        return answer

    assert not slow.publish(approved)
    assert folder.model.read_text() == "final"


def test_the_stored_note_of_a_finished_run_counts_only_for_the_same_handshake(folder):
    handshake = json.loads(STORED.read_text())["terms"]
    handshake["settings"] |= {"frequency": "auto", "schedule_steps": "auto"}
    folder.checkpoints.mkdir()
    shutil.copy(STORED, folder.checkpoints)
    assert not folder.has_finished(handshake)  # Its model is gone.
    folder.model.touch()
    assert folder.has_finished(handshake)
    assert not folder.has_finished(handshake | {"settings": handshake["settings"] | {"epochs": 9}})
    (folder.checkpoints / STORED.name).write_text("[")
    assert not folder.has_finished(handshake)


@pytest.mark.parametrize(
    ("options", "finished"),
    [
        ({}, True),
        ({"frequency": "epoch"}, True),
        ({"schedule_steps": "worker"}, True),
        ({"frequency": 4}, False),
        ({"schedule_steps": "run"}, False),
    ],
)
def test_the_script_that_left_the_stored_note_still_finds_its_run_finished(folder, options, finished):
    folder.checkpoints.mkdir()
    shutil.copy(STORED, folder.checkpoints)
    folder.model.touch()
    node = Node(task.classifier(), ps="127.0.0.1:1", num_workers=2, save_dir=folder.path, **options)
    # Only the settings are the node's: how a model is described varies with the version of Keras.
    handshake = json.loads(STORED.read_text())["terms"] | {"settings": node._config.handshake["settings"]}
    assert folder.has_finished(handshake) == finished


def test_a_new_note_tells_epoch_from_auto(folder):
    epoch, auto = (
        Node(task.classifier(), ps="127.0.0.1:1", num_workers=2, save_dir=folder.path, frequency=word)._config.handshake
        for word in ("epoch", "auto")
    )
    folder.note_finished(epoch)
    folder.model.touch()
    assert (folder.has_finished(epoch), folder.has_finished(auto)) == (True, False)


@pytest.mark.parametrize("name", ["finished.json", "run.json"])
def test_each_stored_note_keeps_another_must_match_from_its_checkpoints(folder, name):
    folder.checkpoints.mkdir()
    note = json.loads(Path(shutil.copy(STORED.with_name(name), folder.checkpoints)).read_text())
    same, other = note.get("terms", note), {"must_match": {"fold": 2}}
    folder.require_same_run(other)  # Nothing was trained.
    (folder.checkpoints / "checkpoint-00000001-0badc0de.safetensors").touch()
    folder.require_same_run(same)
    with pytest.raises(CheckpointError, match="another must_match: fold is missing there and 2 here"):
        folder.require_same_run(other)
    (folder.checkpoints / name).unlink()
    folder.require_same_run(other)


@pytest.mark.parametrize(("text", "message"), [("[", "cannot be read"), ('{"format_version": 2}', "Upgrade")])
def test_a_note_that_cannot_be_understood_is_not_passed_over(folder, text, message):
    folder.checkpoints.mkdir()
    (folder.checkpoints / "checkpoint-00000001-0badc0de.safetensors").touch()
    (folder.checkpoints / "run.json").write_text(text)
    with pytest.raises(CheckpointError, match=message):
        folder.require_same_run({"must_match": {}})


@pytest.mark.parametrize("path", ["hdfs:///models", "", None])
def test_save_dir_is_a_local_path(path):
    with pytest.raises(SettingError, match="save_dir must be"):
        Folder(path)


def test_the_token_file_is_kept_while_it_is_private_and_replaced_once_it_is_not(folder):
    token = tokens.kept_private(folder.token)
    assert tokens.kept_private(folder.token) == token
    folder.token.chmod(0o644)
    assert tokens.kept_private(folder.token) not in (token, "")
    assert folder.token.stat().st_mode & 0o777 == 0o600
    assert list(folder.path.iterdir()) == [folder.token]
