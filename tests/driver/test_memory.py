import contextlib
import os

import numpy as np
import pytest

from sparktrain import optimizers
from sparktrain.driver import memory, spool
from sparktrain.errors import ModelError
from sparktrain.protocol.tensors import Streamed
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
    kept = spool.spooled(snapshot)
    assert isinstance(kept.weights["0"], Streamed) is not full
    assert bytes(kept.encode(checksum=True)) == bytes(snapshot.encode(checksum=True))


def test_a_model_that_will_not_fit_is_refused_with_its_need_before_anything_starts(tmp_path, monkeypatch):
    run = scripted.Run(tmp_path)
    monkeypatch.setattr(memory, "available", lambda: 100)
    with pytest.raises(ModelError, match=r"needs \d+ MiB.*has 0 MiB free.\n.*memoryOverhead"):
        run(in_lockstep, checkpoints=True)
    assert not run.jobs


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
