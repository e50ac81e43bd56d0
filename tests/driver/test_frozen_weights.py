"""Frozen weights are written once, beside the checkpoints."""

from dataclasses import replace

import numpy as np
import pytest

from sparktrain.driver.checkpoints import Checkpoints
from sparktrain.errors import CheckpointError
from sparktrain.protocol.layout import Layout, Weight
from sparktrain.state.snapshot import Snapshot
from sparktrain.storage import locate

SIZE = 300_000
WEIGHTS = [("head", 2, "trainable"), ("base", SIZE, "fixed"), ("beta", 1, "fixed")]
LAYOUT = Layout(
    "tuned", (), tuple(Weight(str(at), path, (size,), "float32", role) for at, (path, size, role) in enumerate(WEIGHTS))
)


def snapshot(version, base=1.0, beta=0.0):
    values = {"0": np.full(2, version), "1": np.full(SIZE, base), "2": np.full(1, beta)}
    return Snapshot(LAYOUT, {key: value.astype("float32") for key, value in values.items()}, version=version)


def resumed(folder, layout=LAYOUT):
    return [float(value[0]) for _, value in sorted(Checkpoints(locate(folder), layout).resume().weights.items())]


def frozen_numbers(folder):
    return sorted(int(path.name.split("-")[1]) for path in folder.glob("frozen-*"))


def test_they_are_written_once_also_over_a_resume_and_a_small_change(tmp_path):
    checkpoints = Checkpoints(locate(tmp_path), LAYOUT)
    sizes = [checkpoints.write(snapshot(version)) for version in (1, 2)]
    (checkpoints := Checkpoints(locate(tmp_path), LAYOUT)).resume()
    sizes += [checkpoints.write(snapshot(version, beta=0.5)) for version in (3, 4, 5)]
    assert sizes == [4 * (SIZE + 3), 8, 12, 12, 12]
    assert all(path.stat().st_size < 2000 for path in tmp_path.glob("checkpoint-*"))
    assert (frozen_numbers(tmp_path), resumed(tmp_path)) == ([1], [5, 1, 0.5])

    unfrozen = replace(LAYOUT, weights=tuple(replace(one, role="trainable") for one in LAYOUT.weights))
    assert resumed(tmp_path, unfrozen) == [5, 1, 0.5]


def test_the_best_weights_of_early_stopping_do_not_repeat_them(tmp_path):
    best = {f"best/0/weights/{key}": tensor for key, tensor in snapshot(7, beta=0.5).weights.items()}
    Checkpoints(locate(tmp_path), LAYOUT).write(replace(snapshot(9), callbacks=best))
    assert next(tmp_path.glob("checkpoint-*")).stat().st_size < 2000
    np.testing.assert_equal(Checkpoints(locate(tmp_path), LAYOUT).resume().callbacks, best)


def test_a_file_goes_only_when_no_checkpoint_needs_it(tmp_path):
    checkpoints, found = Checkpoints(locate(tmp_path), LAYOUT), []
    for version, base in enumerate([1, 1, 2, 2, 2], 1):
        checkpoints.write(snapshot(version, base))
        found.append(frozen_numbers(tmp_path))
    assert found == [[1], [1], [1, 3], [1, 3], [3]]
    assert resumed(tmp_path) == [5, 2, 0]


def test_one_that_is_lost_is_written_again_or_else_named(tmp_path):
    checkpoints = Checkpoints(locate(tmp_path), LAYOUT)
    checkpoints.write(snapshot(1))
    next(tmp_path.glob("frozen-*")).unlink()
    with pytest.raises(
        CheckpointError, match=r"frozen weights are in frozen-00000001-\w+\.safetensors, which is missing"
    ):
        resumed(tmp_path)
    checkpoints.write(snapshot(2))
    assert resumed(tmp_path) == [2, 1, 0]

    (path,) = tmp_path.glob("frozen-*")
    path.write_bytes(path.read_bytes()[:-1] + b"\x01")
    with pytest.raises(CheckpointError, match="and its checksum does not match"):
        resumed(tmp_path)
