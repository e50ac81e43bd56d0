"""Flags, save folders and sampling; and the modes that need no process of their own."""

import json
import re
import sys
from contextlib import ExitStack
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
from tests.support.versions import IS_OLDEST_KERAS

STORED = Path(__file__).parents[1] / "stored" / "char-rnn-save-format-1"
SMALL = "--data_dir text --rnn_size 24 --num_layers 1 --seq_length 16 --batch_size 16 --learning_rate 0.02 --seed 1"
NODE = "--distributed --ps_hosts 127.0.0.1:8000 --worker_hosts a:1,b:2 --job_name"


def config_for(line, vocabulary="a", digest="0"):
    return flags.config_for(flags.parse(line.split()), Corpus(Path(), list(vocabulary), [1], [digest]))


def save(folder, vocabulary="a", **fields):
    Config(list(vocabulary), **fields).write(Path(folder))
    Path(folder, "model.keras").write_text(f"The model of {folder}")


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
        (f"{NODE} ps --ps_hosts a:1,b:2 --task_index 2", "--task_index of a ps must be from 0 to 1"),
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
        ({"num_epochs": 10, "epochs_done": 10, "first_epoch": 6}, f"{NODE} worker --init_from=save", (10, 10, 6)),
        ({"epochs_done": 3, "first_epoch": 0}, f"{NODE} ps", (4, 3, 0)),
    ],
)
def test_which_epochs_are_left(call, saved, line, expected):
    save("save", **saved)
    config = config_for(line)
    assert (config.num_epochs, config.epochs_done, config.first_epoch) == expected


@pytest.mark.parametrize("line", ["--init_from=save", f"{NODE} ps", f"{NODE} worker"])
def test_a_saved_run_goes_on_only_with_its_own_vocabulary_and_model(call, line):
    save("save", "ab", first_epoch=0)
    with pytest.raises(SparkTrainError, match="another vocabulary: only one of the two has 'bé'"):
        config_for(line, "aé")
    with pytest.raises(SparkTrainError, match="has --model lstm, not gru"):
        config_for(f"{line} --model gru", "ab")


def test_nodes_go_on_with_a_run_only_if_it_has_their_text_and_origin_or_has_trained_nothing(call):
    save("first")
    save("second")
    save("save", first_epoch=0, digests=["0"], origin=str(Path("first").resolve()))
    line = f"{NODE} ps --save_dir save"
    with pytest.raises(SparkTrainError, match=r"no checkpoint yet\. Give --init_from .*first again"):
        config_for(line)
    Path("save/checkpoints").mkdir()
    (checkpoint := Path("save/checkpoints/checkpoint-1")).touch()
    assert config_for(f"{line} --init_from first").origin == config_for(line).origin == str(Path("first").resolve())
    with pytest.raises(SparkTrainError, match="did not start from --init_from second"):
        config_for(f"{line} --init_from second")
    with pytest.raises(SparkTrainError, match="has another text"):
        config_for(line, digest="1")
    Path("save/model.keras").unlink()
    checkpoint.unlink()
    worker = f"{NODE} worker --init_from=save"  # It was never elected, and gets its weights from the ps.
    assert train.model_for(flags.parse(worker.split()), config_for(worker)).built
    assert config_for(f"{line} --model gru", digest="1").model == "gru"
    with pytest.raises(SparkTrainError, match=r"There is no save/model\.keras"):
        train.model_for(flags.parse(["--init_from=save"]), config_for("--init_from=save"))


def test_whichever_node_comes_first_moves_an_earlier_model_aside_and_the_ps_has_the_last_word(call):
    def take_over(line):
        with ExitStack() as held:
            train.take_over(flags.parse(line.split()), config_for(line), held)

    save("save")
    for line in (f"{NODE} worker --model gru", f"{NODE} ps"):
        take_over(line)
    Path("save/checkpoints").mkdir()
    take_over(f"{NODE} worker --model rnn")
    assert sorted(path.name for path in Path("save").glob("[!.]*")) == ["checkpoints", "config.json", "earlier-1"]
    assert (Config.read(Path("save")).model, Path("save/earlier-1/model.keras").read_text()) == (
        "lstm",
        "The model of save",
    )


def test_no_other_process_touches_the_files_of_a_run_that_is_going(call):
    def files():
        return {path: path.read_bytes() for path in Path("save").rglob("*")}

    live, worker = f"{NODE} ps", f"{NODE} worker --model gru"
    with ExitStack() as held:
        train.take_over(flags.parse(live.split()), config_for(live), held)
        before = files()
        for second in (f"{SMALL} {NODE} ps --num_epochs 9", SMALL):
            with pytest.raises(SparkTrainError, match="save is in use by a run that is still going"):
                call(train, second)
        train.take_over(flags.parse(worker.split()), config_for(worker), held)
        assert files() == before
    with ExitStack() as held:
        train.take_over(flags.parse(live.split()), config_for(f"{live} --num_epochs 9"), held)
    assert Config.read(Path("save")).num_epochs == 9


def test_a_stored_config_of_each_format_gives_its_flags():
    old, new = (flags.parse([f"--init_from={STORED.with_name(f'char-rnn-save-format-{n}')}"]) for n in (1, 2))
    assert (old.batch_size, str(old.data_dir)) == (32, "data/tinyshakespeare")
    assert (new.batch_size, str(new.data_dir), Config.read(new.init_from).digests) == (
        16,
        "/texts/plays",
        ["0badc0de0badc0de"],
    )


@pytest.mark.skipif(IS_OLDEST_KERAS, reason="A later Keras wrote it, with options that this lacks")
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
    printed = call(train, "--init_from=save")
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
