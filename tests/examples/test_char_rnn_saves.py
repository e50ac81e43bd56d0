"""Flags, save folders and sampling; and the modes that need no process of their own."""

import json
import re
import sys
from pathlib import Path

import flags
import numpy as np
import pytest
import sample
import saves
import train
from corpus import Corpus
from saves import Config

from sparktrain import SparkTrainError
from tests.support.nodes import small_text

STORED = Path(__file__).parents[1] / "data" / "char-rnn-save-format-1"
SMALL = "--data_dir text --rnn_size 24 --num_layers 1 --seq_length 16 --batch_size 16 --learning_rate 0.02 --seed 1"
NODE = "--distributed --ps_hosts 127.0.0.1:8000 --worker_hosts a:1,b:2 --job_name"


@pytest.fixture
def call(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("text").mkdir()
    Path("text/input.txt").write_text(small_text(), encoding="utf-8")

    def call(script, line):
        monkeypatch.setattr(sys, "argv", [script.__name__, *line.split()])
        script.main()
        return capsys.readouterr().out

    return call


def held_out_loss(folder="save"):
    x, y = Corpus.open(Path("text"), 1).rows([0], 16, held_out=True)
    return saves.load_model(Path(folder)).evaluate(x, y, verbose=0)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{NODE} ps --ps_hosts a:1,b:2", "--ps_hosts has 2 entries, but one ps"),
        (f"{NODE} worker --task_index 2", "from 0 to 1"),
        ("--job_name ps", "go together"),
        ("--distributed", "go together"),
        ("--num_epochs 0", "1 or more"),
    ],
)
def test_a_bad_flag_is_named(line, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        flags.parse(line.split())
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("saved", "line", "expected"),
    [
        ({"num_epochs": 6, "epochs_done": 2}, "--init_from=save", (6, 2, None)),
        ({"num_epochs": 6, "epochs_done": 6}, "--init_from=save", (10, 6, None)),
        ({"num_epochs": 6, "epochs_done": 6}, "--init_from=save --num_epochs 7", (7, 6, None)),
        ({"num_epochs": 6, "epochs_done": 6}, "", (4, 0, None)),
        ({"num_epochs": 6, "epochs_done": 6}, f"{NODE} worker --init_from=save", (10, 6, 6)),
        ({"num_epochs": 10, "epochs_done": 7, "first_epoch": 6}, f"{NODE} worker --init_from=save", (10, 7, 6)),
        ({"epochs_done": 3, "first_epoch": 0}, f"{NODE} ps", (4, 3, 0)),
    ],
)
def test_which_epochs_are_left(call, saved, line, expected):
    Config(["a"], **saved).write(Path("save"))
    config = flags.config_for(flags.parse(line.split()), ["a"])
    assert (config.num_epochs, config.epochs_done, config.first_epoch) == expected


@pytest.mark.parametrize("line", ["--init_from=save", f"{NODE} ps"])
def test_a_saved_run_goes_on_only_with_its_own_vocabulary_and_model(call, line):
    Config(["a", "b"], first_epoch=0).write(Path("save"))
    with pytest.raises(SparkTrainError, match="another vocabulary: only one of the two has 'bé'"):
        flags.config_for(flags.parse(line.split()), ["a", "é"])
    with pytest.raises(SparkTrainError, match="has --model lstm, not gru"):
        flags.config_for(flags.parse(f"{line} --model gru".split()), ["a", "b"])


def test_the_stored_save_writes_its_words(call):
    assert call(sample, f"--save_dir {STORED} -n 3 --prime ROM --temperature 0") == "ROMEO:\n"
    with pytest.raises(SparkTrainError, match="the training text did not: 'Z'"):
        call(sample, f"--save_dir {STORED} --prime ROZ")
    with pytest.raises(SparkTrainError, match="no saved run in save"):
        call(sample, "")


@pytest.mark.parametrize("temperature", [0.5, 2])
def test_characters_are_drawn_from_the_softmax_at_the_temperature(temperature):
    class Fixed:
        input_shape = (None, 2)

        def predict_on_batch(self, _):
            return np.log([[[0.6, 0.3, 0.1]] * 2])

    draws = sample.continuation(Fixed(), [0], temperature, np.random.default_rng(0))
    expected = np.array([0.6, 0.3, 0.1]) ** (1 / temperature)
    assert np.bincount([next(draws) for _ in range(5000)]) / 5000 == pytest.approx(expected / expected.sum(), abs=0.02)


@pytest.mark.slow
def test_one_process_learns_goes_on_and_never_deletes_an_earlier_model(call):
    call(train, f"{SMALL} --model rnn --num_epochs 1")
    first = held_out_loss()
    printed = call(train, "--init_from=save --data_dir text")
    assert re.findall(r"Epoch (\d)/5", printed) == list("2345")
    assert held_out_loss() < first < 2
    assert "Raise --num_epochs" in call(train, "--init_from=save --data_dir text --num_epochs 5")

    model = Path("save/model.keras").read_bytes()
    with pytest.raises(SparkTrainError, match="no longer finite"):
        call(train, f"{SMALL} --model rnn --learning_rate 1e38")
    assert Path("save/earlier-1/model.keras").read_bytes() == model


@pytest.mark.slow
def test_spark_trains_the_same_model(call, spark):
    assert "Training with 2 workers" in call(train, f"{SMALL} --model gru --num_epochs 2 --spark")
    assert held_out_loss() < 1.5  # Untrained, it is 3.6.
    assert json.loads(Path("save/config.json").read_text())["epochs_done"] == 2
