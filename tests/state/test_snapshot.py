import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from sparktrain.driver import resuming
from sparktrain.driver.checkpoints import Checkpoints
from sparktrain.protocol.claims import ShardsReady
from sparktrain.protocol.layout import Weight
from sparktrain.state.snapshot import Origin
from sparktrain.storage import locate
from tests.support.server import ADAM, Run, normalized, ones
from tests.support.shards import ShardRun
from tests.support.tables import TableRun, rows_of, with_tables


def test_a_file_of_format_version_1_still_resumes(tmp_path):
    """Never write that file again: users hold files just like it. A new format gets a file of its own."""
    folder = shutil.copytree(Path(__file__).parents[1] / "stored" / "format-1", tmp_path / "checkpoints")
    start = Checkpoints(locate(folder), normalized().layout).resume()
    assert (start.version, start.epoch, start.optimizer) == (2, 2, "Adam")
    assert (start.fingerprint, start.finished, start.callbacks) == (None, None, {})
    assert start.weights["0"] == pytest.approx(1.5)
    assert start.good["0"] == pytest.approx(1.25)
    assert [start.weights[key].tolist() for key in "123"] == [[2, 2], [2, 2], 7]
    assert [entry["metrics"] for entry in start.history.between(0, 2)] == [{"loss": 1.0}, {"loss": 0.5}]

    run = Run(start, optimizer=ADAM)
    run.push("0", 0.25, 2, 2, seq=2)
    assert run.version == 2
    run.push("0", 0, 2, 2, seq=3)
    assert (run.weights["0"] > 1.55).all()  # Only the saved momentum can have moved it.


def test_a_file_of_format_version_2_still_resumes_with_its_table(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "stored" / "format-2", tmp_path / "checkpoints")
    run = TableRun(Checkpoints(locate(folder), with_tables().layout).resume())
    run.push_rows("0", rows_of([8], 0.5), seq=1)
    found = run.fetch([-5, 8, 9])
    assert [found[name][:, 0].tolist() for name in ("vectors", "slots/momentum")] == [[1.5, 1.5, 1], [2, 2, 0]]
    place = run.state.ledger.records["0"].resume_position()
    assert [getattr(place, name) for name in ("seq", "epoch", "row_seq", "row_epoch", "row_offset")] == [2, 1, 2, 1, 64]
    assert (run.state.tables.version, run.state.tables.stores["0"].seed, run.weights["0"][0]) == (1, 7, 1.25)


def test_a_file_of_format_version_3_says_how_far_it_had_come_and_starts_that_epoch_again(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "stored" / "format-3", tmp_path / "checkpoints")
    start = Checkpoints(locate(folder), normalized().layout).resume()
    assert resuming.position(start) == "from 40% of epoch 1"
    run = ShardRun([100], workers=2, start=resuming.assigned_to(start, 2))
    assert run.weights["0"] == pytest.approx(1.25)
    assert (run.status.progress, run.status.events[0].kind) == (0, "rewound")


def test_a_file_of_format_version_9_resumes_within_the_streams_of_nodes(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "stored" / "format-9", tmp_path / "checkpoints")
    start = Checkpoints(locate(folder), ones().layout).resume()
    run = ShardRun(None, workers=2, start=resuming.assigned_to(start, 2))
    for name, sizes in {"0": [30, 20], "1": [40]}.items():
        run.state.set_shards(ShardsReady(digest=f"rows of {name}", node=name, shuffle=False), sizes)
        run.join(name)
    run.finish()
    assert run.order == {"0": [(1, 1, row) for row in range(10, 20)], "1": [(1, 4096, row) for row in range(10, 40)]}


def test_a_file_of_format_version_5_resumes_within_its_shards_with_other_workers(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "stored" / "format-5", tmp_path / "checkpoints")
    start = Checkpoints(locate(folder), ones().layout).resume()
    assert (start.epoch, start.workers, start.progress["1"].rows_trained) == (1, 2, 70)
    run = ShardRun([60, 40], workers=3, epochs=2, start=replace(start, progress={}))
    run.finish()
    assert run.trained == Counter([(2, 0, row) for row in range(30, 60)] + [(2, 1, row) for row in range(20, 40)])


def test_a_file_of_format_version_4_still_knows_its_rows_its_ending_and_its_callbacks(tmp_path):
    from sparktrain.framework.callbacks import CallbackState

    folder = shutil.copytree(Path(__file__).parents[1] / "stored" / "format-4", tmp_path / "checkpoints")
    start = Checkpoints(locate(folder), normalized().layout).resume()
    assert (start.fingerprint, start.epoch, start.finished) == ("10-0123456789abcdef", 2, 9)
    assert start.history.logs(1)[1]["f1"].tolist() == [0.25, 0.75]
    assert start.history.states[2].parts["0"].tolist() == [3, 4]

    state, key = CallbackState.from_tensors(start.callbacks), "EarlyStopping val_loss 0"
    assert (state.epoch, state.learning_rate, state.history[2]["val_loss"], state.assigned["3"]) == (2, 0.125, 0.75, 7)
    assert state.counters[key] == {"best": 0.25, "wait": 1, "best_epoch": 0}
    assert state.best[key].weights[0] == pytest.approx(1.25)


def test_a_file_of_format_version_6_finds_its_frozen_weights_beside_it(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "stored" / "format-6", tmp_path / "checkpoints")
    assert len(list(folder.glob("frozen-*"))) == 1
    start = Checkpoints(locate(folder), normalized().layout).resume()
    assert (start.version, start.weights["3"].tolist()) == (2, 7)
    assert start.weights["0"] == pytest.approx(1.5)


def test_a_file_of_format_version_7_has_the_initial_epoch(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "stored" / "format-7", tmp_path / "checkpoints")
    start = Checkpoints(locate(folder), normalized().layout).resume()
    assert (start.version, start.initial_epoch, start.weights["3"].tolist()) == (2, 5, 7)


def test_a_file_of_format_version_8_has_the_workers_state_and_the_runs_origin(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "stored" / "format-8", tmp_path / "checkpoints")
    start = Checkpoints(locate(folder), normalized().layout).resume()
    assert (start.local_state["0/0/1"].tolist(), start.local_state["0/step"]) == ([0.25] * 4, 20)
    assert start.origin == Origin({"loss": "mse"}, [100], 3)


def test_a_file_from_before_torch_buffers_were_kept_takes_those_of_the_model(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "stored" / "format-7", tmp_path / "checkpoints")
    layout, buffer = normalized().layout, Weight("4", "norm/running_mean/buffer", (1,), "float32", "statistic")
    layout = replace(layout, weights=(*layout.weights, buffer))
    start = Checkpoints(locate(folder), layout, {"4": np.ones(1, np.float32)}).resume()
    assert [start.weights[key].tolist() for key in "34"] == [7, [1]]
