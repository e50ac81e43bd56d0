import os
import re
import signal
import sys
import threading
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest

import sparktrain
from sparktrain import cli
from sparktrain.cli import models
from sparktrain.driver.checkpoints import Checkpoints
from sparktrain.errors import ModelError, SettingError
from sparktrain.model import weights
from sparktrain.storage import locate
from tests.support import drivers, task
from tests.support.relay import BACK, FRONT, PATIENCE, Relay

pytestmark = pytest.mark.slow

NAMES = [f"x{number}" for number in range(task.FEATURES)]
MODEL = f"""
import keras
from sizes import CLASSES

@keras.saving.register_keras_serializable("cli")
class Halve(keras.layers.Layer):
    def call(self, x):
        return x / 2

def build():
    last = keras.layers.Dense(CLASSES, "softmax", kernel_initializer="zeros")
    model = keras.Sequential([keras.Input(({task.FEATURES},)), Halve(), last])
    model.compile(keras.optimizers.Adam(0.05), "sparse_categorical_crossentropy")
    return model
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, private_tmp):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # So that what the command sets is undone.


def table(**options):
    x, y = task.data(**options)
    return pd.DataFrame(x, columns=NAMES).assign(y=y)


def train(*flags):
    return cli.main(["train", "--output", "out.keras", "--workers", "2", "--label", "y", *flags])


def test_a_job_under_submit_trains_a_model_with_its_own_layer_on_a_spreadsheets_csv(tmp_path):
    rows = table().rename(columns=str.upper).to_csv(sep=";", decimal=",", index=False, lineterminator="\r\n")
    Path("sales.csv").write_bytes(f"Sales\r\n\r\n{rows}".encode("utf-8-sig"))
    Path("code").mkdir()
    Path("code/model.py").write_text(MODEL)
    Path("code/sizes.py").write_text(f"CLASSES = {task.CLASSES}")
    command = [drivers.ROOT / "scripts/submit", "--master", "local[1]", "--conf", "spark.ui.enabled=false"]
    command += ["sparktrain", "train", "--config", drivers.ROOT / "conf/train.toml", "--model", "code/model.py:build"]
    command += ["--features", ",".join(NAMES), "--label", "y", "--epochs", "4"]
    env = drivers.variables(tmp_path, PYSPARK_DRIVER_PYTHON=sys.executable, PYTHONPATH=drivers.ROOT)

    printed = drivers.run(command, tmp_path / "log", env=env)

    import keras

    class Halve(keras.layers.Layer):
        def call(self, x):
            return x / 2

    assert task.keeps_up_with_keras(sparktrain.load("sales.keras", custom_objects={"cli>Halve": Halve}).model)
    assert "Epoch 4/4" in printed
    assert "DAGScheduler" not in printed  # Spark's log would bury the epochs.


def test_a_keras_file_trains_on_a_table_and_validates_on_parquet(spark, capsys):
    task.classifier().save("start.keras")
    spark.createDataFrame(table()).createOrReplaceTempView("cli_rows")
    table(seed=1).to_parquet("held out")
    flags = ["--model", "start.keras", "--data", "table:cli_rows", "--features", ",".join(NAMES), "--epochs", "5"]

    assert train(*flags, "--validation-data", "held out", "--checkpoint-dir", "checkpoints") == 0

    assert task.keeps_up_with_keras(sparktrain.load("out.keras").model)
    assert float(re.findall(r"val_sparse_categorical_accuracy:? ([\d.]+)", "".join(capsys.readouterr()))[-1]) > 0.9
    assert os.listdir("checkpoints")


def test_sigterm_ends_the_command_with_a_checkpoint_of_every_push(spark):
    def terminate(_request):
        os.kill(os.getpid(), signal.SIGTERM)
        over.wait(PATIENCE)

    (model := task.classifier()).save("start.keras")
    spark.createDataFrame(table()).createOrReplaceTempView("cli_rows")
    flags = ["--model", "start.keras", "--data", "table:cli_rows", "--features", ",".join(NAMES), "--workers", "1"]
    flags += ["--frequency", "batch", "--epochs", "9", "--checkpoint-dir", "checkpoints"]
    over = threading.Event()
    with Relay() as relay:
        relay.at_push(0, 46, terminate)
        with pytest.raises(SystemExit, match="143"):
            train(*flags, "--host", FRONT, "--bind-host", BACK, "--port", str(relay.port))
        over.set()
    assert Checkpoints(locate("checkpoints"), weights.layout_of(model)).resume().version == 45
    assert not os.path.exists("out.keras")


INPUTS = """
import keras

def build():
    code, user = keras.Input((1,), dtype="string", name="code"), keras.Input((1,), dtype="int64", name="user")
    codes = keras.layers.StringLookup(vocabulary=["01", "1"], output_mode="one_hot")(code)
    users = keras.layers.IntegerLookup(vocabulary=[2**60, 2**60 + 1], output_mode="one_hot")(user)
    guess = keras.layers.Dense(1, kernel_initializer="zeros")(keras.layers.concatenate([codes, users]))
    model = keras.Model({"code": code, "user": user}, guess)
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model
"""


def test_a_csv_gives_each_input_its_type_so_codes_keep_their_zeros_and_ids_their_last_digit(spark, capsys):
    Path("inputs.py").write_text(INPUTS)
    rows = "".join(f"{code},{2**60 + bit},{len(code) + 2 * bit}\n" for code in ("01", "1") for bit in (0, 1))
    Path("rows.csv").write_text(f"zip,id,y\n{rows * 100}1,n/a,1\n")
    Path("job.toml").write_text('model = "inputs.py:build"\ndata = "rows.csv"\n[features]\ncode = "zip"\nuser = "id"')

    flags = ["--epochs", "4", "--batch-size", "8", "--validation-split", "0.2", "--optimizer", "average"]
    assert train("--config", "job.toml", "--handle-invalid", "skip", *flags) == 0

    import tensorflow as tf

    asked = {"code": tf.constant([["1"], ["01"], ["1"]]), "user": tf.constant([[2**60], [2**60], [2**60 + 1]])}
    np.testing.assert_allclose(sparktrain.load("out.keras").model(asked), [[1], [2], [3]], atol=0.1)
    assert "val_loss" in "".join(capsys.readouterr())


def test_several_inputs_take_the_columns_named_like_them_or_need_a_mapping():
    Path("inputs.py").write_text(INPUTS)
    model = models.load("inputs.py:build", None)

    for features in ("features", ["User", "code"]):
        assert models.features_for(model, features) == {"code": "code", "user": "user"}
    with pytest.raises(SettingError, match=r"2 inputs \(code, user\)"):
        models.features_for(model, ["zip", "id"])
    with pytest.raises(SettingError, match="no input 'cod'\\. Did you mean 'code'"):
        models.features_for(model, {"cod": "zip", "user": "id"})


def test_a_mistyped_column_is_named_with_the_nearest_and_the_flag(spark, capsys):
    task.classifier().save("start.keras")
    table().rename(columns={"y": "class"}).to_parquet("rows")
    assert train("--model", "start.keras", "--data", "rows", "--features", ",".join(NAMES), "--label", "klass") == 1
    error = capsys.readouterr().err
    assert "--label" in error
    assert "Did you mean 'class'?" in error


def test_a_file_that_needs_arguments_to_load_is_referred_to_a_function():
    keras.Sequential([keras.Input((1,)), keras.layers.Lambda(lambda x: x)]).save("lambda.keras")
    with pytest.raises(ModelError, match=r"safe_mode=False.\nTo do so, .* FILE.py:FUNCTION"):
        models.load("lambda.keras", None)


def test_class_names_as_labels_get_advice_that_works(spark, capsys):
    task.classifier().save("start.keras")
    names, rows = ["cat", "dog", "eel", "fox"], table()
    rows["y"] = [names[label] for label in rows.y]
    rows.to_csv("rows.csv", index=False)
    rows.to_parquet("rows.parquet")
    flags = ["--model", "start.keras", "--features", ",".join(NAMES), "--epochs", "5", "--workers", "1", "--data"]

    for data in (["rows.csv"], ["rows.csv", "--handle-invalid", "skip"], ["rows.parquet"]):
        assert train(*flags, *data) == 1
        error = capsys.readouterr().err
        assert "eplace each class's name by a number, counting from 0" in error
        assert "--handle-invalid" not in error

    rows.assign(y=rows.y.map(names.index)).to_parquet("rows.parquet")
    assert train(*flags, "rows.parquet") == 0
    assert task.keeps_up_with_keras(sparktrain.load("out.keras").model)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def built(): pass", r"has no function 'build'. Did you mean 'built'\?"),
        ("def build(): pass", "must return a Keras 3 model, and returned NoneType"),
        ("def build():\n    return 1 / 0", "m.py, line 2: ZeroDivisionError"),
        ("def build():\n    raise ValueError('batch_size=0 is odd')", "line 2: ValueError: batch_size=0 is odd"),
        ("import sparktrain\nraise sparktrain.SparkTrainError('Give it a batch_size')", "Give it a batch_size"),
        ("def build(:", r"SyntaxError: .*m.py, line 1"),
        ("import keras\ndef build(): return keras.Sequential()", "not compiled"),
    ],
)
def test_a_model_that_cannot_be_had_is_one_line_before_the_data_is_looked_at(code, message, capsys):
    Path("m.py").write_text(code)
    assert train("--model", "m.py:build", "--data", "missing.csv") == 1
    assert re.fullmatch(f"sparktrain: .*{message}.*\n", capsys.readouterr().err)
