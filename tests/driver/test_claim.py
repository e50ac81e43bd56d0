import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from sparktrain.driver.checkpointing import claim
from sparktrain.driver.checkpointing.claim import Claim
from sparktrain.driver.checkpoints import Checkpoints
from sparktrain.errors import CheckpointError
from sparktrain.storage import locate
from tests.support.server import Run, normalized

HOLDER = (
    "import sys; from sparktrain.driver.checkpointing import claim; from sparktrain.storage import locate\n"
    "claim.BEAT_SECONDS = 0.1; claim.Claim(locate(sys.argv[1])); print(flush=True); input()"
)


@pytest.fixture
def folder(tmp_path, private_tmp):
    return locate(tmp_path / "run")


@pytest.mark.parametrize("store", ["local", pytest.param("uri", marks=pytest.mark.slow)])
def test_of_runs_that_start_together_exactly_one_gets_the_folder(request, folder, tmp_path, private_tmp, store):
    if store != "local":
        request.getfixturevalue("spark")
        folder = locate(f"{request.getfixturevalue('hdfs').uri}/claims/{tmp_path.name}")
    together = threading.Barrier(4)

    def start(_):
        together.wait()
        try:
            return Claim(folder)
        except CheckpointError as error:
            return str(error)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(start, range(4)))
    (winner,) = [one for one in results if isinstance(one, Claim)]
    assert all(one.startswith(f"{folder} is in use by another run") for one in results if one is not winner)
    winner.release()
    assert (folder.names(), list(private_tmp.glob("sparktrain-*"))) == ([], [])


@pytest.mark.parametrize("machine", ["same", "other"])
def test_another_process_is_refused_while_it_lives_and_does_not_block_once_killed(
    folder, tmp_path, private_tmp, monkeypatch, machine
):
    (elsewhere := tmp_path / "elsewhere").mkdir()  # What a run on another machine locks cannot be seen from here.
    monkeypatch.setenv("TMPDIR", str(private_tmp if machine == "same" else elsewhere))
    monkeypatch.setattr(claim, "DEAD_SECONDS", 10_000)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": Path(__file__).parents[2]}
    with subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path / "run"], **pipes) as holder:
        try:
            assert holder.stdout.readline()
            with pytest.raises(CheckpointError, match=r"in use by another run, on .*\nGive each run its own"):
                Claim(folder)
        finally:
            holder.kill()
    if machine == "other":
        monkeypatch.setattr(claim, "DEAD_SECONDS", 0.1)
    Claim(folder).release()
    assert folder.names() == []


def test_a_run_that_was_taken_for_dead_neither_reads_nor_prunes_its_successors_files(folder, private_tmp, monkeypatch):
    run = Run(normalized())
    run.push("a", 1, 0, 1)
    snapshot, layout = run.state.snapshot(), run.state.layout
    monkeypatch.setattr(claim, "DEAD_SECONDS", 0.1)
    monkeypatch.setattr(claim, "BEAT_SECONDS", 10_000)
    with Checkpoints(folder, layout).claimed() as stalled:
        stalled.write(snapshot)
        next(private_tmp.glob("sparktrain-claim-*")).unlink()
        with Checkpoints(folder, layout).claimed() as successor:
            assert successor.resume().version == 1
            names = folder.names()
            for attempt in (stalled.latest, lambda: stalled.write(snapshot)):
                with pytest.raises(CheckpointError, match=r"has taken .* over"):
                    attempt()
            assert folder.names() == names
            successor.write(snapshot)
        with pytest.raises(CheckpointError, match=r"has taken .* over"):
            stalled.write(snapshot)


def test_a_run_whose_folder_was_emptied_claims_it_again(folder, tmp_path):
    run = Run(normalized())
    run.push("a", 1, 0, 1)
    with Checkpoints(folder, run.state.layout).claimed() as checkpoints:
        shutil.rmtree(tmp_path / "run")
        for _ in range(2):
            checkpoints.write(run.state.snapshot())
        assert checkpoints.latest().version == 1
        with pytest.raises(CheckpointError, match="in use by another run"):
            Claim(folder)
