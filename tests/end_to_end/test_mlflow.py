"""Autologging with the real MLflow and a local store. It patches Keras, so each test has a process of its own."""

import sys

import pytest

from tests.support import drivers

pytestmark = pytest.mark.slow

START = """
import pathlib, socket
import keras, mlflow, numpy as np, pytest
from pyspark.sql import SparkSession
from sparktrain import SparkModel
from tests.support import task

SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false").getOrCreate()
mlflow.set_tracking_uri("sqlite:///mlflow.db")
mlflow.keras.autolog(extra_tags={"team": "a"})
x, y = task.data()
options = {"epochs": 3, "batch_size": 16, "validation_data": task.data(64, seed=1), "verbose": 0}
"""

AGAINST_KERAS = """
mlflow.keras.autolog(log_models=False)
task.classifier().fit(x, y, **options)
theirs = mlflow.last_active_run().data
mlflow.keras.autolog(extra_tags={"team": "a"})
spark_model = SparkModel(task.classifier(), num_workers=2, token="a-secret")
history = spark_model.fit(x, y, **options).history
run, client = mlflow.last_active_run(), mlflow.MlflowClient()
ours = run.data

assert (len(mlflow.search_runs()), run.info.status, ours.tags["team"]) == (2, "FINISHED", "a")
assert ours.metrics.keys() == theirs.metrics.keys()
for name, values in history.items():
    logged = client.get_metric_history(run.info.run_id, name)
    assert {(one.step, one.value) for one in logged} == set(enumerate(values))
unlike = {name for name, value in theirs.params.items() if ours.params.get(name) != value}
assert unlike <= {"optimizer_name", "sample_weight", "validation_steps"}, unlike  # Keras numbers the name.
assert (ours.params["num_workers"], ours.params["mode"]) == ("2", "asynchronous")
assert "a-secret" not in str(ours)
assert "model_summary.txt" in [one.path for one in client.list_artifacts(run.info.run_id)]
(logged,) = mlflow.search_logged_models(output_format="list")
shown = [one.value for one in mlflow.get_logged_model(logged.model_id).metrics if one.key == "loss"]
assert shown == spark_model.model.history.history["loss"][-1:]
np.testing.assert_allclose(mlflow.pyfunc.load_model(logged.model_uri).predict(x), spark_model.predict(x), atol=1e-6)

with mlflow.start_run() as own, pytest.raises(ZeroDivisionError):
    spark_model.fit(x, y, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: 1 / 0)])
assert client.get_run(own.info.run_id).data.params["num_workers"] == "2"
mlflow.keras.autolog(disable=True)
spark_model.fit(x, y)
assert (len(mlflow.search_runs()), len(mlflow.search_logged_models())) == (3, 1)
print("All is well")
"""

DOWN = """
with socket.socket() as closed:
    closed.bind(("127.0.0.1", 0))
    down = f"http://127.0.0.1:{closed.getsockname()[1]}"
    dying = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: mlflow.set_tracking_uri(down))
    for callbacks in ([dying], []):  # In mid-run, and from the start.
        SparkModel(task.classifier(), num_workers=1).fit(x, y, callbacks=callbacks, **options)
    kept = list(pathlib.Path().glob("sparktrain-kept-*/model.keras"))
    assert [task.keeps_up_with_keras(keras.saving.load_model(path)) for path in kept] == [True, True]
    SparkModel(task.classifier(), num_workers=1).fit(x, y, output="m.keras", **options)
    assert task.keeps_up_with_keras(keras.saving.load_model("m.keras"))
    assert len(list(pathlib.Path().glob("sparktrain-kept-*"))) == 2
print("All is well")
"""


def run(script, folder):
    variables = drivers.variables(folder, PYTHONPATH=drivers.ROOT, MLFLOW_HTTP_REQUEST_MAX_RETRIES=0)
    printed = drivers.run([sys.executable, "-c", START + script], folder / "log", cwd=folder, env=variables)
    assert "All is well" in printed
    return printed


def test_a_fit_logs_what_keras_would_and_the_model_scores(tmp_path):
    assert "MLflow could not" not in run(AGAINST_KERAS, tmp_path)


def test_a_tracker_that_is_down_loses_no_model(tmp_path):
    printed = run(DOWN, tmp_path)
    assert "MLflow could not start a run" in printed
    assert printed.count("MLflow does not have the model. The model is kept") == 2
