"""Faults in mid-run on real Spark. Each ends in a model that has learned, or in an error that says why not."""

import os
import pickle
import shutil
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from pyspark import TaskContext

from sparktrain import SparkModel, SparkTrainError, spark_private
from sparktrain.data import shards
from sparktrain.errors import ClusterError, DataError, DeviceError, DivergenceError, ModelError, ServerError
from sparktrain.protocol.client import Client
from sparktrain.spark import failures
from sparktrain.spark.fitting import launcher
from sparktrain.spark.fitting.job import SparkJob
from sparktrain.spark.fitting.store import Cutter, RddStore
from sparktrain.worker.attempt import Attempt
from sparktrain.worker.device import Assignment
from sparktrain.worker.rows import Rows
from tests.support import task
from tests.support.relay import BACK, FRONT, PATIENCE, kill, refusal, servers, wait_until

pytestmark = pytest.mark.slow


def frame_with_bad_rows(spark):
    """All three are in the last of six partitions, which starts only after others are done."""
    x, y = task.data()
    rows = [*x[:-3], None, [np.nan] * task.FEATURES, [1.0]]
    return task.frame(spark, rows, y, partitions=6)


def no_job_is_running(spark):
    return not spark.sparkContext.statusTracker().getActiveJobsIds()


@pytest.mark.parametrize("kind", ["frame", "rdd"])
def test_an_invalid_row_stops_the_run_before_any_push_also_in_waves(spark, relay, monkeypatch, kind):
    # However slow the driver is to notice, no worker may train.
    wait = SparkJob.wait
    monkeypatch.setattr(SparkJob, "wait", lambda job, _seconds: wait(job, PATIENCE))
    frame, model = frame_with_bad_rows(spark), task.classifier()
    before = model.get_weights()
    spark.sparkContext.setLocalProperty("spark.jobGroup.id", group := f"invalid-{kind}")
    with pytest.raises(DataError, match=r"(Column 'features'|The RDD's x) holds a null") as caught:
        SparkModel(model, num_workers=6, **relay.options).fit(frame if kind == "frame" else frame.rdd)
    spark.sparkContext.setLocalProperty("spark.jobGroup.id", None)

    assert 'pass handle_invalid="skip" to leave' in str(caught.value).splitlines()[-1]
    assert len(str(caught.value).splitlines()) == (4 if kind == "frame" else 2)  # A DataFrame gets a line of Spark.
    assert set(relay.paths) <= {"/health"}
    assert task.same_weights(before, model.get_weights())
    # A task that failed would have put Spark's stack traces on the user's screen.
    tracker = spark.sparkContext.statusTracker()
    stages = [stage for job in tracker.getJobIdsForGroup(group) for stage in tracker.getJobInfo(job).stageIds]
    assert {tracker.getStageInfo(stage).numFailedTasks for stage in stages} == {0}


def test_invalid_rows_are_skipped_and_counted_on_request(spark, caplog):
    spark_model = SparkModel(task.classifier(), num_workers=2, handle_invalid="skip")
    spark_model.fit(frame_with_bad_rows(spark), epochs=2)
    assert task.keeps_up_with_keras(spark_model.model)
    assert spark_model.report.rows_skipped == 3
    assert sum(one.rows for one in spark_model.report.workers) == task.ROWS - 3
    assert "Skipped 3 invalid rows" in caplog.text


def test_a_failed_task_and_a_lost_reply_count_each_epoch_once(spark, relay):
    joins = []

    def fail_the_task(request):
        request.forward()
        joins.append(relay.paths.count("/v1/workers/0/join"))
        return refusal("unauthorized")

    relay.at_push(0, 1, fail_the_task)
    relay.at_push(1, 2, lambda request: request.forward() and None)
    spark_model = SparkModel(task.classifier(), num_workers=2, frequency="epoch", **relay.options)
    history = spark_model.fit(task.frame(spark), epochs=3)

    assert task.keeps_up_with_keras(spark_model.model)
    assert (joins, relay.paths.count("/v1/workers/0/join")) == ([1], 2)
    assert (spark_model.report.pushes_applied, spark_model.report.pushes_duplicate) == (6, 1)
    assert history.epoch == [0, 1, 2]


def test_an_attempt_that_a_duplicate_has_overtaken_changes_nothing(spark, relay, monkeypatch):
    tasks, make = [], launcher.WorkerTask
    monkeypatch.setattr(launcher, "WorkerTask", lambda *fields: tasks.append(make(*fields)) or tasks[-1])
    x, y = task.data()

    def let_a_duplicate_finish_first(request):
        (sent,) = tasks
        packed = np.array(list(zip(x, y, strict=True)), sent.signature.record)
        cells = [cell for _, cell in shards.cells(0, [(packed, 0)], 1, shards.Census())]
        duplicate = Attempt(0, 10**9, sent.config, Rows(sent.signature, sent.manifest, [0], 1 << 20), cells)
        duplicate.run(Assignment("auto", None), sent.shipped.open, sent.signature, time.monotonic())
        finished.append(Client(sent.config.address, PATIENCE).weights().tensors)
        return request.forward()

    finished = []
    relay.at_push(0, 2, let_a_duplicate_finish_first)
    spark_model = SparkModel(task.classifier(), num_workers=1, **relay.options)
    spark_model.fit(x, y, epochs=4)

    assert task.keeps_up_with_keras(spark_model.model)
    assert (spark_model.report.pushes_applied, spark_model.report.pushes_rejected) == (4, 1)
    assert task.same_weights([finished[0][key] for key in "01"], spark_model.model.get_weights())


def test_a_killed_server_comes_back_from_its_checkpoint(spark, relay, tmp_path, caplog):
    def kill_the_server(_request):
        wait_until(lambda: list(tmp_path.glob("run/checkpoint-*")), "a checkpoint")
        kill(servers())

    relay.at_push(0, 3, kill_the_server)
    spark_model = SparkModel(task.classifier(), num_workers=2, frequency="epoch", **relay.options)
    history = spark_model.fit(task.frame(spark), epochs=5, checkpoint_dir=tmp_path / "run")

    assert task.keeps_up_with_keras(spark_model.model)
    assert (spark_model.report.pushes_applied, spark_model.report.restores) == (10, 1)
    assert history.epoch == list(range(5))
    assert "The weight server died" in caplog.text


def test_an_interrupt_cancels_the_job_and_leaves_good_weights(spark, relay, tmp_path):
    over = threading.Event()

    def interrupt(_request):
        os.kill(os.getpid(), signal.SIGINT)
        over.wait(PATIENCE)

    relay.at_push(0, 3, interrupt)
    spark_model = SparkModel(task.classifier(), num_workers=1, **relay.options)
    # As in a notebook. PySpark's own handler would cancel every job by itself.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            spark_model.fit(*task.data(), epochs=100, output=tmp_path / "m.keras")
        wait_until(lambda: no_job_is_running(spark), "the job to end", 20)
    finally:
        over.set()
        signal.signal(signal.SIGINT, handler)

    assert task.keeps_up_with_keras(spark_model.model)
    assert spark_model.report.pushes_applied == 2
    assert not (tmp_path / "m.keras").exists()


@pytest.mark.parametrize("step", ["_count_streams", "_ready"], ids=["before_the_shuffle", "before_training"])
def test_a_cancellation_between_two_jobs_stops_the_fit(spark, monkeypatch, step):
    context, real = spark.sparkContext, getattr(launcher.SparkLauncher, step)

    def cancel_first(*arguments):
        context.cancelAllJobs() if step == "_count_streams" else context.cancelJobGroup("cell")
        return real(*arguments)

    monkeypatch.setattr(launcher.SparkLauncher, step, cancel_first)
    context.setLocalProperty("spark.jobGroup.id", "cell")
    try:
        with pytest.raises(ClusterError, match="The Spark jobs were cancelled by cancel"):
            SparkModel(task.classifier(), num_workers=1).fit(*task.data(), epochs=10_000)
    finally:
        context.setLocalProperty("spark.jobGroup.id", None)
    wait_until(lambda: no_job_is_running(spark), "the job to end")


def test_a_silent_worker_is_not_killed_for_being_idle(spark):
    context, store = spark.sparkContext, RddStore(None, spark.sparkContext)
    census = [pickle.dumps(shards.Census())]
    store.fill(lambda: context.parallelize([[b"cell"], census], 2), Cutter(1, failures.AbortSignal(None)))
    settings = {"spark.python.worker.idleTimeoutSeconds": "2", "spark.python.worker.killOnIdleTimeout": "true"}
    conf = spark_private.java_context(context).sc().conf()
    try:
        for name, value in settings.items():
            conf.set(name, value)
        with store.serving(1):
            assert store.run(0, [0], lambda cells: [*cells, time.sleep(3)]) == [b"cell", None]
    finally:
        for name in settings:
            conf.remove(name)


@pytest.mark.parametrize("at", [1, 2], ids=["in_mid_run", "after_the_last_epoch"])
def test_a_callbacks_own_error_leaves_the_model_on_disk(spark, tmp_path, private_tmp, at):
    def report(epoch, _logs):
        if epoch == at:
            raise ConnectionError("the tracker is down")

    hook, output = keras.callbacks.LambdaCallback(on_epoch_end=report), tmp_path / "m.keras"
    with pytest.raises(ConnectionError, match="the tracker is down"):
        SparkModel(task.classifier(), num_workers=2).fit(task.frame(spark), epochs=3, callbacks=[hook], output=output)
    (path,) = tmp_path.rglob("*.keras")
    assert (path == output) == (at == 2)
    assert task.keeps_up_with_keras(keras.saving.load_model(path, compile=False))
    wait_until(lambda: no_job_is_running(spark), "the job to end")


def test_a_model_that_always_turns_nan_is_an_error_naming_worker_epoch_and_tensor(spark, tmp_path):
    def hopeless(y_true, y_pred):
        return keras.ops.sqrt(-keras.ops.sum(y_pred**2, axis=-1))

    model = task.classifier(loss=hopeless)
    before = model.get_weights()
    with pytest.raises(DivergenceError, match=r"Worker 0 keeps failing in epoch 1: .*tensor 0 \(.*kernel\)") as caught:
        SparkModel(model, num_workers=1).fit(*task.data(64), epochs=3, output=tmp_path / "m.keras")
    assert len(str(caught.value).splitlines()) <= 3
    assert task.same_weights(before, model.get_weights())
    assert list(tmp_path.rglob("*.keras")) == []


def test_an_error_in_the_users_code_arrives_without_the_py4j_wall(spark):
    def broken(y_true, y_pred):
        raise ArithmeticError("this loss is unfinished")

    with pytest.raises(ModelError, match=r"ArithmeticError.*this loss is unfinished") as caught:
        SparkModel(task.classifier(loss=broken), num_workers=1).fit(task.frame(spark))
    assert len(str(caught.value).splitlines()) == 1
    assert isinstance(caught.value.__cause__, failures.ExecutorTraceback)
    assert "in broken" in str(caught.value.__cause__)
    assert "org.apache" not in f"{caught.value} {caught.value.__cause__}"


@pytest.mark.skipif(shutil.which("nvidia-smi") is not None, reason="needs a machine with no GPU")
def test_requiring_a_gpu_where_there_is_none_names_sparks_settings(spark):
    with pytest.raises(DeviceError, match=r"(?s)assigned no GPU.*spark\.task\.resource\.gpu\.amount"):
        SparkModel(task.classifier(), num_workers=1, device="gpu").fit(*task.data())


def test_an_unreachable_address_fails_soon_naming_host_port_and_setting(spark, monkeypatch):
    monkeypatch.setenv("SPARKTRAIN_CONNECT_SECONDS", "0.3")
    with socket.socket() as deaf:
        deaf.bind((FRONT, 0))
        port = deaf.getsockname()[1]
        spark_model = SparkModel(task.classifier(), num_workers=1, host=FRONT, bind_host=BACK, port=port)
        with pytest.raises(ServerError, match=f"(?s)cannot reach the driver.*{FRONT}:{port}.*spark.driver.host"):
            spark_model.fit(*task.data())
    assert spark_model.report.pushes_applied == 0


def test_two_fits_share_a_port_range_without_mixing_weights_and_a_third_is_refused(spark):
    (x, y), ports = task.data(), two_free_ports()
    fits = [SparkModel(task.classifier(), num_workers=1, host=BACK, port=ports) for _ in range(3)]
    gate = spark.sparkContext._temp_dir + "/go"

    def held(rows):
        deadline = time.monotonic() + 120
        training = TaskContext.get().getLocalProperty("spark.job.description")  # Not the look at the first rows.
        while training and not os.path.exists(gate) and time.monotonic() < deadline:
            time.sleep(0.05)
        return rows

    with ThreadPoolExecutor() as pool:
        data = [spark.sparkContext.parallelize(list(zip(sign * x, y, strict=True)), 1) for sign in (1, -1)]
        running = [
            pool.submit(fit.fit, rdd.mapPartitions(held), epochs=2) for fit, rdd in zip(fits, data, strict=False)
        ]
        try:
            wait_until(lambda: all(fit.url for fit in fits[:2]) or any(one.done() for one in running), "both servers")
            assert {fit.url for fit in fits[:2]} == {f"http://{BACK}:{port}" for port in ports}
            assert fits[0].token != fits[1].token
            with pytest.raises(ServerError, match=f"ports {ports[0]} to {ports[1]} are all in use"):
                fits[2].fit(x, y)
            with pytest.raises(SparkTrainError, match="already being fitted"):
                fits[0].fit(x, y)
        finally:
            open(gate, "w").close()
        for one in running:
            one.result()

    assert task.keeps_up_with_keras(fits[0].model)
    assert task.keeps_up_with_keras(fits[1].model, lambda x: -x)
    assert [fit.report.pushes_applied for fit in fits[:2]] == [2, 2]


def two_free_ports():
    while True:
        with socket.create_server((BACK, 0)) as first, socket.socket() as second:
            port = first.getsockname()[1]
            try:
                second.bind((BACK, port + 1))
            except OSError:
                continue
            return port, port + 1
