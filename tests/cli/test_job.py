"""Flags and the TOML file. Every mistake here is caught before Keras or Spark is imported."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from sparktrain import cli
from sparktrain.advice import Argument, marked
from sparktrain.cli import job, train
from sparktrain.driver.finishing.ending import add_note
from sparktrain.errors import DataError

ROOT = Path(__file__).parents[2]
FLAGS = ["--model", "model.py:build", "--data", "rows.csv", "--output", "out.keras"]
TOML = 'model = "model.py:build"\ndata = "Zürich.csv"\noutput = "out.keras"\nfeatures = ["a,1", "b"]\nepochs = 3\n'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.py").touch()


@pytest.fixture
def parse(monkeypatch):
    def parse(*arguments):
        jobs = []
        monkeypatch.setattr(train, "_train", jobs.append)
        assert cli.main(["train", *arguments]) == 0
        return jobs[0]

    return parse


def test_flags_override_the_file_and_leave_the_rest_of_it(parse):
    Path("job.toml").write_text(f"{TOML}batch-size = 8\nvalidation_split = 0.1\nresume = true", "utf-8")
    flags = ["--epochs", "1", "--label", "y, z", "--no-resume", "--frequency", "5", "--validation-data", "2026"]
    given = {
        "model": "model.py:build",
        "data": "Zürich.csv",
        "output": "out.keras",
        "features_col": ["a,1", "b"],
        "label_col": ["y", "z"],
        "epochs": 1,
        "batch_size": 8,
        "resume": False,
        "frequency": 5,
        "validation_data": "2026",
        "scale_learning_rate": False,
    }
    defaults = {name: option.default for name, option in job.FLAGGED.items()}
    assert parse("--config", "job.toml", *flags, "--scale-learning-rate", "False") == defaults | given


def test_rounds_and_schedule_steps_reach_the_model_from_a_flag_or_the_file(parse):
    def chosen(*arguments):
        training = parse(*arguments)
        return training["frequency"], training["schedule_steps"]

    Path("job.toml").write_text(f'{TOML}frequency = "epoch"\nschedule_steps = "run"', "utf-8")
    assert chosen(*FLAGS) == ("auto", "auto")
    assert chosen("--config", "job.toml") == ("epoch", "run")
    assert chosen("--config", "job.toml", "--frequency", "auto", "--schedule-steps", "worker") == ("auto", "worker")


@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")])
def test_a_file_from_another_system_gives_the_same_job(parse, encoding, line_end):
    Path("job.toml").write_bytes(TOML.replace("\n", line_end).encode(encoding))
    found = parse("--config", "job.toml")
    assert (found["data"], found["features_col"], found["epochs"]) == ("Zürich.csv", ["a,1", "b"], 3)


def test_the_sample_file_and_the_docs_have_every_setting():
    sample = (ROOT / "conf/train.toml").read_text()
    Path("job.toml").write_text(re.sub(r"(?m)^# (?=\w+ = )", "", sample))
    assert set(job.FLAGGED) - set(job.read_config("job.toml")) == {"validation_data"}  # It excludes validation_split.
    docs = (ROOT / "docs/reference/command.md").read_text()
    assert [name for name in job.FLAGGED if f"`{job.flag(name)}" not in docs] == []


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("epoch = 3", r"there is no setting 'epoch'. Did you mean 'epochs'\?"),
        ("Epochs = 3", r"Did you mean 'epochs'\?"),
        ("num_workers = 3", r"Did you mean 'workers'\?"),
        ('mode = "syncronous"', r"Did you mean 'synchronous'\?"),
        ('schedule_steps = "workers"', r"Did you mean 'worker'\?"),
        ('epochs = "3"', "epochs must be a whole number of 1 or more, not '3'"),
        ("workers = 0", "(?<!_)workers must be a whole number of 1 or more"),
        ("data = 3", "data must be a string"),
        ("features = []", "features must be the name of a column"),
        ("[train]\nepochs = 3", r"there is no section \[train\]"),
        ('[features]\nx = "a"\nepochs = 3', r"epochs is under \[features\]"),
        ("batch-size = 1\nbatch_size = 2", "batch_size is set twice"),
        ("epochs = 1\nlabel = y", r"line 2, .*'label = y'\nWrite a setting as"),
        (r'data = "data\train.csv"', "control character.*\n.*Windows path"),
        ('label = "Größe"', "line 1 is not UTF-8"),
        ('spark.master = "yarn"', "Spark's properties do not go here"),
        ('token = "hunter2"', "Set SPARKTRAIN_TOKEN"),
        ("token = hunter2", "line 1"),
    ],
)
def test_a_mistake_in_the_file_is_named(line, message, capsys):
    Path("job.toml").write_bytes(line.encode("cp1252"))
    assert cli.main(["train", "--config", "job.toml", *FLAGS]) == 1
    error = capsys.readouterr().err
    assert re.search(f"job.toml: .*{message}", error)
    assert "hunter2" not in error


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--epochs", "ten"], "epochs must be a whole number"),
        (["--batch-size", "0"], "--batch-size must be a whole number"),
        (["--optimizer", "adgrad"], r"Did you mean 'adagrad'\?"),
        (["--csv-decimal", "coma"], r"--csv-decimal must be .* Did you mean 'comma'\?"),
        (["--csv-encoding", "ansi!"], "--csv-encoding must be an encoding"),
        (["--validation-split", "0.1", "--validation-data", "v.csv"], "--validation-data or --validation-split"),
        (["--output", "out.h5"], "must end in .keras"),
        (["--output", "model.py/out.keras"], "Cannot write .*out.keras"),
        (["--checkpoint-dir", "model.py"], "Cannot write .*model.py"),
        (["--data", "hdfs//data"], "not a valid location"),
        (["--model", "model.py"], "as in model.py:build"),
        (["--model", "modle.py:build"], r"There is no model file .* Did you mean 'model.py'\?"),
        (["--config", "missing.toml"], "missing.toml: there is no such file"),
    ],
)
def test_a_mistake_in_a_flags_value_is_named(flags, message, capsys):
    assert cli.main(["train", *FLAGS, *flags]) == 1
    assert re.search(message, capsys.readouterr().err)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "--epoch=3"], "there is no flag --epoch. Did you mean '--epochs'?"),
        (["train", "--batch_size", "3"], "Did you mean '--batch-size'?"),
        (["train", "--token", "hunter2"], "Did you mean '--token-file'?"),
        (["server", "--modle", "m.keras"], "Did you mean '--model'?"),
        (["trian"], "Did you mean 'train'?"),
    ],
)
def test_a_mistyped_word_is_named_with_the_nearest(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(arguments)
    error = capsys.readouterr().err
    assert message in error
    assert "hunter2" not in error


def test_what_is_missing_is_named(capsys):
    assert cli.main(["train", "--data", "rows.csv"]) == 1
    assert "train needs --model, --output" in capsys.readouterr().err


def test_the_output_is_tried_before_anything_heavy_is_imported():
    arguments = ["train", *FLAGS, "--output", "model.py/out.keras"]
    script = f"import sys, sparktrain.cli as c; print(c.main({arguments}), {{'keras', 'pyspark'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1 set()\n"


def test_the_apis_advice_is_given_as_flags_but_the_users_words_are_kept():
    label, skip, afresh = map(Argument, ["label_col", 'handle_invalid="skip"', "resume=False"])
    error = DataError("The model in /a/batch_size has no 'label_col'. Set ", label, ", ", skip, " or ", afresh, ".")
    add_note(error, "It is kept in my batch_size folder.")
    assert job.in_flags(error) == (
        "The model in /a/batch_size has no 'label_col'. Set --label, --handle-invalid skip or --no-resume.\n"
        "It is kept in my batch_size folder."
    )


def test_only_what_is_marked_is_given_as_a_flag_also_in_a_note():
    problem = "/a/`batch_size` has another label_col or resume=False."
    error = DataError(problem)
    assert job.in_flags(error) == problem
    add_note(error, *marked("Give this model its own `checkpoint_dir`, or pass `resume=False`."))
    assert str(error) == f"{problem}\nGive this model its own checkpoint_dir, or pass resume=False."
    assert job.in_flags(error) == f"{problem}\nGive this model its own --checkpoint-dir, or pass --no-resume."


@pytest.mark.parametrize(
    "names",
    [
        "No 'y'; it has price, sample_weight.",
        "It has 2 inputs (price, batch_size).",
        "Column 'old batch_size (rows)' holds 'a, or x, b'.",
        """The worker's column "Bob's num_workers here" is empty.""",
        "Cannot write /runs/by batch_size 2/m.keras.",
        "A task on node1 failed with Oops: batch_size=0 is too small, or resume=False.",
        "Keras cannot save the model: get_config lacks batch_size",
    ],
)
def test_the_users_words_stay_also_where_they_are_like_a_setting(names):
    assert job.in_flags(DataError(f"{names}\nSet ", Argument("label_col"), ".")) == f"{names}\nSet --label."
