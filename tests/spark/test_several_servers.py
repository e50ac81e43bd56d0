"""Fits whose further weight servers are real Spark tasks."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import keras
import psutil
import pytest

from sparktrain import SparkModel
from sparktrain.driver import run
from sparktrain.errors import ClusterError, SettingError
from sparktrain.protocol.client import Address, Client
from sparktrain.spark.fitting.job import SparkJob
from tests.support import task
from tests.support.relay import servers, wait_until
from tests.support.tables import HUGE_IDS, error, ratings, recommender

pytestmark = pytest.mark.slow


def status_of(spark_model):
    port = int(spark_model.url.rpartition(":")[2])
    return Client(Address("127.0.0.1", port, spark_model.token, spark_model.certificate), 10).status()


def listening_on(port):
    pids = {one.pid for one in psutil.net_connections() if one.laddr.port == port and one.status == "LISTEN"}
    return [one for one in servers() if {one.pid, *(child.pid for child in one.children())} & pids]


def wide():
    """Its second kernel must be cut."""
    model = task.classifier(keras.layers.Dense(300, "relu"), keras.layers.Dense(300, "relu"))
    model.optimizer.learning_rate = 0.002
    return model


@pytest.fixture(autouse=True)
def no_server_is_left():
    yield
    wait_until(lambda: not servers(), "the servers' end", seconds=20)


def test_a_killed_server_is_replaced_and_the_checkpoint_resumes_with_another_number(spark, tmp_path, caplog):
    seen = []

    def on_epoch_end(epoch, _logs):
        seen.append(status_of(fitted).servers)
        if len(seen) == 2:
            for process in listening_on(seen[-1][2].port):
                os.killpg(os.getpgid(process.pid), signal.SIGKILL)

    fitted, frame = SparkModel(wide(), num_servers=3, num_workers=2, tls=True, compression="int4"), task.frame(spark)
    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=on_epoch_end)]
    history = fitted.fit(frame, epochs=4, callbacks=callbacks, checkpoint_dir=tmp_path, validation_split=0.1)
    assert "server 2 on 127.0.0.1 was replaced" in caplog.text
    assert (fitted.report.restores, len(history.history["val_loss"]), len(seen[-1])) == (1, 4, 3)
    assert max(one.weight_bytes for one in seen[-1]) < 0.36 * 4 * fitted.model.count_params()
    assert task.accuracy(fitted.model) > 0.9

    again = SparkModel(wide(), num_servers=2, num_workers=2)
    losses = again.fit(frame, epochs=5, checkpoint_dir=tmp_path, validation_split=0.1).history["loss"]
    assert losses[:4] == history.history["loss"]
    assert losses[4] < 0.5 * losses[0]


def test_a_recommenders_tables_are_sliced(spark):
    x, y = ratings(ids=HUGE_IDS)
    (fitted := SparkModel(recommender(), num_workers=2, num_servers=3, frequency="epoch")).fit(
        x, y, epochs=4, batch_size=16
    )
    assert error(fitted.model, HUGE_IDS) < 0.05
    assert sorted(dict(fitted.table("users").collect())) == sorted(HUGE_IDS[:20])


def test_a_cancelled_fit_keeps_what_it_has_trained_though_spark_ends_the_servers_tasks(spark):
    def on_epoch_end(epoch, _logs):
        if epoch == 1:
            spark.sparkContext.cancelAllJobs()

    fitted = SparkModel(task.classifier(), num_servers=2, num_workers=1)
    with pytest.raises(ClusterError, match="cancel"):
        fitted.fit(*task.data(), epochs=1000, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=on_epoch_end)])
    assert task.accuracy(fitted.model) > 0.9


def test_too_few_slots_are_refused_at_once(spark):
    with pytest.raises(SettingError, match=r"num_servers=5 needs 5 task slots.* The cluster has 4"):
        SparkModel(task.classifier(), num_servers=5).fit(*task.data())


def test_one_port_is_refused_at_once(spark):
    with pytest.raises(SettingError, match='a port for each, such as "8000-8002"'):
        SparkModel(task.classifier(), num_servers=3, port=8000).fit(*task.data())


def test_fits_whose_servers_would_fill_the_cluster_take_turns_and_their_tasks_end_by_themselves(spark, monkeypatch):
    cancel, running = SparkJob.cancel, []
    monkeypatch.setattr(SparkJob, "cancel", lambda job: (running.append(not job.wait(0)), cancel(job)))
    monkeypatch.setattr(run, "LEAVE_SECONDS", 60)
    monkeypatch.setenv("SPARKTRAIN_IDLE_SECONDS", "60")
    fits = [SparkModel(task.classifier(), num_servers=3, num_workers=1) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda one: one.fit(*task.data(), epochs=2), fits))
    assert all(task.keeps_up_with_keras(one.model) for one in fits)
    assert running == [False, False]
