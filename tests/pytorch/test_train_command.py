"""`sparktrain train` with a function that builds a TorchModel."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.torch import load_file

from sparktrain import cli
from sparktrain.cli import models

MODEL = """
import torch
from sparktrain import TorchModel

class Line(torch.nn.Linear):
    pass

def bare():
    return Line(2, 1)

def build():
    return TorchModel(bare(), loss=torch.nn.MSELoss(), optimizer=lambda m: torch.optim.SGD(m.parameters(), 0.1))

def nothing():
    pass
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("model.py").write_text(MODEL)


def train(function):
    flags = ["--data", "rows.csv", "--features", "a,b", "--label", "y", "--output", "line.safetensors", "--epochs", "4"]
    return cli.main(["train", "--model", f"model.py:{function}", *flags])


def test_it_trains_a_class_of_the_models_file_on_a_csv(spark):
    x = np.random.default_rng(0).normal(size=(512, 2))
    pd.DataFrame(x, columns=["a", "b"]).assign(y=x @ [2, -1] + 0.5).to_csv("rows.csv", index=False)
    assert train("build") == 0
    saved = load_file("line.safetensors")
    np.testing.assert_allclose([*saved["weight"][0], *saved["bias"]], [2, -1, 0.5], atol=0.01)


def test_the_seed_fixes_the_initial_weights():
    first, again, other = (models.load("model.py:build", seed, "line.safetensors").module for seed in (1, 1, 2))
    assert first.bias == again.bias != other.bias


@pytest.mark.parametrize(
    ("function", "words"), [("bare", "sparktrain.TorchModel(module, loss="), ("nothing", "returns a TorchModel")]
)
def test_a_function_that_returns_something_else_is_named(function, words, capsys):
    assert train(function) == 1
    assert words in capsys.readouterr().err
