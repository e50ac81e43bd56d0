import contextlib
import os
import tracemalloc

import keras
import numpy as np
import pytest

from sparktrain import optimizers
from sparktrain.driver import memory
from sparktrain.driver.checkpointing import snapshots
from sparktrain.errors import ModelError
from sparktrain.model import files
from sparktrain.model.frameworks import handle_of
from sparktrain.model.packing import copies
from sparktrain.protocol import spool
from sparktrain.protocol.messages import LocalState
from sparktrain.protocol.tensors import Streamed
from sparktrain.state.merging.local_state import MeanState
from sparktrain.storage import locate
from tests.support import scripted, task
from tests.support.scripted import in_lockstep, pushes_in
from tests.support.server import Run, model, through_bytes


@pytest.fixture
def spool_everything(monkeypatch):
    monkeypatch.setattr(spool, "SMALLEST_BYTES", 16)
    monkeypatch.setattr(spool, "IN_MEMORY_BYTES", 0)


def test_a_run_whose_copies_are_on_disk_trains_checkpoints_and_resumes(run, spool_everything):
    run(in_lockstep, epochs=2, checkpoints=True)
    assert isinstance(run.fit.start.weights["0"], Streamed)
    run.model = task.classifier()
    run(in_lockstep, epochs=5, checkpoints=True)
    assert pushes_in(run.model) == 5


@pytest.mark.parametrize("full", [False, True], ids=["room", "full_disk"])
def test_a_snapshot_is_the_same_from_the_spool(spool_everything, monkeypatch, full):
    def no_room(*_):
        raise OSError(28, "No space left on device")

    if full:
        monkeypatch.setattr(os, "pwrite", no_room)
    snapshot = model(*(np.random.default_rng(0).normal(size=shape).astype("float32") for shape in [(700, 500), (9,)]))
    kept = snapshots.spooled(snapshot)
    assert isinstance(kept.weights["0"], Streamed) is not full
    assert bytes(kept.encode(checksum=True)) == bytes(snapshot.encode(checksum=True))


def test_a_model_that_will_not_fit_is_refused_with_its_need_before_anything_starts(tmp_path, monkeypatch):
    run = scripted.Run(tmp_path)
    monkeypatch.setattr(memory, "available", lambda: 100)
    with pytest.raises(ModelError, match=r"needs \d+ MiB.*has 0 MiB free.\n.*memoryOverhead"):
        run(in_lockstep, checkpoints=True)
    assert not run.jobs


def test_the_need_grows_with_the_workers_and_is_checked_once_they_are_counted(tmp_path, monkeypatch):
    run = scripted.Run(tmp_path)
    monkeypatch.setattr(memory, "available", lambda: 7 * 4 * run.model.count_params())
    run(in_lockstep)
    monkeypatch.setattr(scripted.Scripted, "prepare", lambda *_: scripted.Setup(4))
    with pytest.raises(ModelError, match="MiB free"):
        run(in_lockstep)


def peak_of(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_the_mean_of_the_workers_states_is_taken_one_tensor_at_a_time(spool_everything):
    def send():
        for worker, value in (("a", 1), ("b", 3)):
            keep = spool.Spool().keep
            tensors = {str(at): keep("", np.full(1 << 16, value, "float32")) for at in range(40)}
            state.add(LocalState(worker=worker, steps=1), tensors)

    (state := MeanState({})).keep_by(lambda: spool.Spool().keep)
    assert peak_of(send) < 8 * (4 << 16)
    assert {float(value) for tensor in state.tensors.values() for value in np.unique(tensor)} == {2}


def test_a_large_model_is_saved_with_no_copy_in_memory_and_comes_back_whole(tmp_path, monkeypatch):
    words = keras.layers.StringLookup(output_mode="one_hot")
    words.adapt(["x", "x", "y"])
    layers = [keras.layers.Dense(512) for _ in range(9)]
    saved = keras.Sequential([keras.Input((1,), dtype="string"), words, *layers])
    saved.compile("adam", "mse")
    saved.optimizer.build(saved.trainable_weights)
    saved.optimizer.variables[-1].assign(np.ones(512))
    monkeypatch.setattr(files, "LARGE_BYTES", 4 * saved.count_params())
    assert peak_of(lambda: files.publish(saved, locate(tmp_path / "m.keras"))) < 4 * saved.count_params()
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    assert task.same_weights(loaded.variables + loaded.optimizer.variables, saved.variables + saved.optimizer.variables)
    assert loaded.layers[0].get_vocabulary()[1:] == ["x", "y"]


def test_the_copy_that_is_tried_is_compiled_as_the_model_and_has_no_moments():
    own = task.classifier(loss=keras.losses.Huber(3.0))
    copy = copies.to_try(own, handle_of(own).pack())
    assert (copy.loss.get_config()["delta"], copy.optimizer.built) == (3.0, False)


def test_a_containers_limit_counts_less_its_file_cache(tmp_path, monkeypatch):
    for name, text in {
        "memory.max": "5000",
        "memory.current": "4000",
        "memory.stat": "anon 1500\nfile 2500\nshmem 500",
    }.items():
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "_CGROUPS", [(tmp_path, *memory._CGROUPS[0][1:])])
    assert memory.available() == 3000
    (tmp_path / "memory.max").write_text("max\n")
    assert memory.available() > 1 << 20


def test_the_optimizers_state_is_overwritten_except_while_a_snapshot_has_it():
    def moments():
        return run.state.weights.current.slots["0"]["v"]

    run, apart = (Run(workers=2, optimizer=optimizers.Adam()) for _ in range(2))
    run.push("0", 0.1)
    first = moments()
    run.push("0", 0.2)
    assert moments() is first
    with contextlib.ExitStack() as held:
        snapshot = run.state.snapshot(held)
        before = through_bytes(snapshot).slots["0/v"]
        run.push("0", 0.3)
        assert np.array_equal(snapshot.slots["0/v"], before)
    for delta in (0.1, 0.2, 0.3):
        apart.state.snapshot()  # So that it never works in place.
        apart.push("0", delta)
    assert run.frozen() == apart.frozen()
