"""A client with no JVM of its own, against a Spark Connect server whose executors lack sparktrain."""

import socket
import sys
from types import SimpleNamespace

import pytest

from sparktrain.errors import SettingError
from sparktrain.settings import Listen
from sparktrain.spark.connect import ConnectCluster
from tests.support import drivers
from tests.support.relay import wait_until

SERVER = """
import sys, time
from pyspark.sql import SparkSession

settings = {
    "spark.plugins": "org.apache.spark.sql.connect.SparkConnectPlugin",
    "spark.connect.grpc.binding.address": "127.0.0.1",
    "spark.connect.grpc.binding.port": sys.argv[1],
    "spark.ui.enabled": "false",
}
SparkSession.builder.master("local[2]").config(map=settings).getOrCreate()
print("Listening", flush=True)
time.sleep(400)
"""

CLIENT = """
import contextlib, os, sys
import keras, numpy as np, pytest
from pyspark import SparkContext, TaskContext
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession
import sparktrain
from sparktrain.errors import ClusterError, DataError, ServerError
from tests.support import task

spark = SparkSession.builder.remote(f"sc://127.0.0.1:{sys.argv[1]}").getOrCreate()
x, y = task.data()
frame = spark.createDataFrame(list(zip(x.tolist(), y.tolist())), "features array<float>, label int")

spark_model = sparktrain.SparkModel(task.classifier(), num_workers=2, host="127.0.0.1")
stopping = keras.callbacks.EarlyStopping(min_delta=100, patience=3)
history = spark_model.fit(frame, epochs=50, validation_split=0.2, callbacks=[stopping])
assert task.keeps_up_with_keras(spark_model.model)
assert (len(history.epoch), len(spark_model.report.workers)) == (4, 2)

assert spark_model.evaluate(frame) == pytest.approx(spark_model.model.evaluate(x, y, return_dict=True), 1e-3)
found = [row.prediction for row in spark_model.predict(frame).collect()]
np.testing.assert_allclose(found, spark_model.model(x), atol=1e-5)

sliced = sparktrain.SparkModel(task.classifier(), num_servers=2, host="127.0.0.1")
sliced.fit(frame, epochs=3)
assert task.keeps_up_with_keras(sliced.model)

def refuse(*_):
    raise PySparkException("PERSIST is not supported here")

with pytest.MonkeyPatch.context() as patch:  # As on a serverless platform.
    patch.setattr(type(frame), "persist", refuse)
    patch.setattr(sparktrain.spark.fitting.validation, "DRIVER_ROWS", 10)
    ordered = sparktrain.SparkModel(task.classifier(), num_workers=2, host="127.0.0.1")
    assert len(ordered.fit(frame, epochs=2, shuffle=False, validation_data=frame).history["val_loss"]) == 2
assert [one.rows_trained for one in ordered.report.workers] == [task.ROWS] * 2

def killing(batch, first=os.path.abspath("first")):
    if TaskContext.get():
        with contextlib.suppress(FileExistsError):
            os.symlink(str(os.getpid()), first)
        if os.readlink(first) == str(os.getpid()):
            os._exit(1)
    return batch

# The other worker waits for 10 s before it takes the rows, and meanwhile sends Spark nothing.
idle = "spark.sql.execution.pyspark.udf."
spark.conf.set(idle + "idleTimeoutSeconds", "8"), spark.conf.set(idle + "killOnIdleTimeout", "true")
sick = sparktrain.SparkModel(task.classifier(), num_workers=2, host="127.0.0.1", transform=killing)
sick.fit(frame)
assert sorted(one.rows_trained for one in sick.report.workers) == [0, task.ROWS]
assert spark.conf.get(idle + "killOnIdleTimeout") == "true"
spark.conf.unset(idle + "killOnIdleTimeout")

matrix = np.random.default_rng(0).random((40_000, 8), "float32")  # Large enough to go as a file.
layers = [keras.Input((), dtype="int64"), sparktrain.layers.ServerEmbedding(40_000, 8, weights=[matrix], name="items")]
assert sparktrain.SparkModel(keras.Sequential(layers)).table("items").where("id = 7").first().vector == list(matrix[7])

space = keras.utils.FeatureSpace({"label": "integer_categorical", "x": "float_discretized", "y": "float_normalized"})
sparktrain.adapt(space, frame.selectExpr("label", "features[0] as x", "label as y"))
assert space.preprocessors["label"].vocabulary_size() == 1 + task.CLASSES
assert float(space.preprocessors["y"].adapt_mean[0]) == pytest.approx(y.mean())

with pytest.raises(DataError, match="Column 'label' holds class"):
    spark_model.fit(frame.selectExpr("features", "label + 1 as label"))
sparktrain.spark.connect.PROBE_SECONDS = 1
with pytest.raises(ServerError, match="(?s)cannot reach this Spark Connect client.*127.0.0.2.*host"):
    sparktrain.SparkModel(task.classifier(), host="127.0.0.2", bind_host="127.0.0.1").fit(frame)
spark.stop()
for call in (spark_model.fit, spark_model.predict, spark_model.evaluate):
    with pytest.raises(ClusterError, match="session that this data belongs to was stopped"):
        call(frame)
assert SparkContext._gateway is None
print("All is well")
"""


@pytest.mark.slow
def test_fit_predict_and_evaluate_work_and_a_host_out_of_reach_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    python, log = drivers.environment(tmp_path / "environment"), tmp_path / "server.log"
    variables = drivers.variables(tmp_path, PYSPARK_PYTHON=python)
    with drivers.started([python, "-c", SERVER, port], log, cwd=tmp_path, env=variables) as server:
        wait_until(lambda: server.poll() is not None or "Listening" in log.read_text(), "the Connect server")
        assert server.poll() is None, log.read_text()
        variables = drivers.variables(tmp_path, PYTHONPATH=drivers.ROOT)
        command = [sys.executable, "-c", CLIENT, port]
        printed = drivers.run(command, tmp_path / "client.log", cwd=tmp_path, env=variables)
    assert "All is well" in printed
    assert "so the others take its rows. A worker's process kept dying" in printed


def test_a_remote_server_needs_a_host_and_a_local_one_does_not():
    def listen(server):
        return ConnectCluster(SimpleNamespace(client=SimpleNamespace(host=server))).listen(Listen())

    assert listen("localhost").host == "127.0.0.1"
    with pytest.raises(SettingError, match="needs host"):
        listen("spark.example")
