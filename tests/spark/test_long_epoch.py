"""A fit of one epoch on real Spark, cut short in the middle. Each row has a weight of its own, which only it moves."""

import contextlib
import io
import re
import shutil
import signal
import sys
import threading

import keras
import numpy as np
import psutil
import pytest
from pyspark.sql import SparkSession

from sparktrain import SparkModel
from sparktrain.driver.checkpointing import checkpointer, claim
from sparktrain.errors import DivergenceError
from sparktrain.state.snapshot import Snapshot
from tests.support import drivers
from tests.support.relay import BACK, FRONT, PATIENCE, is_gone, kill, servers, wait_until

pytestmark = pytest.mark.slow

ROWS, BATCH = 4096, 16
STRIKE = 13  # Of worker 0's pushes. Its 128 steps go in rounds of 2 to 8.


def model():
    made = keras.Sequential([keras.Input((1,), dtype="int32"), keras.layers.Embedding(ROWS, 1, "zeros")])
    made.add(keras.layers.Flatten())
    made.compile(keras.optimizers.SGD(0.1), "mse")
    return made


def two_workers(**options):
    return SparkModel(model(), num_workers=2, optimizer="average", **options)


def fit(spark, spark_model, folder, partitions=2):
    frame = spark.range(0, ROWS, 1, partitions).selectExpr("int(id) as features", "float(1 + id % 3) as label")
    return spark_model.fit(frame, batch_size=BATCH, checkpoint_dir=folder, verbose=2)


def untrained(spark_model):
    return np.count_nonzero(spark_model.model.get_weights()[0] == 0)


def newest(folder):
    data = max(folder.glob("checkpoint-*")).read_bytes()
    return Snapshot.decode(io.BytesIO(data), len(data), checksum=True)


def rows_pushed(folder):
    """A row that was trained again counts twice."""
    return newest(folder).history.means[1]["loss"][1]


def has_checkpoint(folder, pushes):
    """Whether the newest holds that many of worker 0's pushes."""
    with contextlib.suppress(FileNotFoundError, ValueError):  # It has been pruned, or there is none yet.
        return newest(folder).progress["0"].seq >= pushes


def test_a_killed_driver_goes_on_in_mid_epoch_and_omits_no_row(spark, relay, tmp_path, capsys, caplog, monkeypatch):
    monkeypatch.setattr(claim, "DEAD_SECONDS", 0.5)  # With its own TMPDIR, the driver seems on another machine.
    folder, held, killed = tmp_path / "run", threading.Event(), threading.Event()

    def hold(_request):
        held.set()
        killed.wait(PATIENCE)

    relay.line_up(2)
    relay.at_push(0, STRIKE, hold)
    command = [sys.executable, "-m", __name__, relay.port, folder]
    variables = drivers.variables(tmp_path, PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_DIRS=tmp_path)
    with drivers.started(command, log := tmp_path / "log", cwd=drivers.ROOT, env=variables) as driver:
        wait_until(lambda: held.is_set() or driver.poll() is not None, "the push", 3 * PATIENCE)
        assert held.is_set(), log.read_text()[-6000:]
        wait_until(lambda: has_checkpoint(folder, STRIKE - 1), "a checkpoint")
        server, children = servers(driver.pid), psutil.Process(driver.pid).children(recursive=True)
        try:
            driver.send_signal(signal.SIGKILL)
            wait_until(lambda: all(map(is_gone, server)), "the server to end with its driver")
        finally:
            kill(children)
            killed.set()
    copy = shutil.copytree(folder, tmp_path / "copy")

    history = fit(spark, same := two_workers(), folder)
    share = float(re.search(r"going on from ([\d.]+)% of epoch 1", capsys.readouterr().out)[1]) / 100
    assert 2 * BATCH * (STRIKE - 1) <= share * ROWS < ROWS
    assert rows_pushed(folder) == ROWS
    assert (untrained(same), history.epoch, "goes back" in caplog.text) == (0, [0], False)

    fit(spark, repartitioned := two_workers(), copy, partitions=3)  # Its shards are the same.
    assert (untrained(repartitioned), rows_pushed(copy), "goes back" in caplog.text) == (0, ROWS, False)


def test_a_killed_server_goes_on_in_mid_epoch_and_leaves_no_row_out(spark, relay, tmp_path, caplog, monkeypatch):
    def kill_the_server(_request):
        wait_until(lambda: has_checkpoint(folder, STRIKE - 1), "a checkpoint")
        kill(servers())

    monkeypatch.setattr(checkpointer, "INTERVAL_SECONDS", 0.0)
    folder, spark_model = tmp_path / "run", two_workers(**relay.options)
    relay.line_up(2)
    relay.at_push(0, STRIKE, kill_the_server)
    fit(spark, spark_model, folder)
    assert (untrained(spark_model), rows_pushed(folder), spark_model.report.restores) == (0, ROWS, 1)
    assert re.search(r"(?s)The weight server died.*Going on from [\d.]+% of epoch 1", caplog.text)
    assert "goes back" not in caplog.text


def opposed(spark, sign):
    """Each worker fits its own partition exactly. With a `sign` of -1, their mean fits neither."""
    made = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    made.compile(keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.1, 1200, alpha=0.5)), "mse")
    frame = spark.range(0, 1200, 1, 2).selectExpr("1.0F as features", f"float(if(id < 600, {3 * sign}, 3)) as label")
    return SparkModel(made, repartition=False, frequency="epoch", mode="synchronous"), frame


def test_a_merged_model_that_is_worse_than_its_workers_is_an_error_that_keeps_the_weights(spark, tmp_path, private_tmp):
    spark_model, frame = opposed(spark, -1)
    with pytest.raises(DivergenceError, match=r"clearly worse .* its loss on training rows is (9|8\.9)") as caught:
        spark_model.fit(frame, batch_size=1, output=tmp_path / "model.keras")
    (kept,) = private_tmp.glob("*/model.keras")
    assert str(kept) in str(caught.value)
    assert not (tmp_path / "model.keras").exists()
    for model_ in (spark_model.model, keras.models.load_model(kept)):
        assert float(model_(np.ones((1, 1)))[0, 0]) == pytest.approx(0, abs=0.01)


def test_a_job_that_is_tried_again_does_not_publish_the_worse_model(spark, tmp_path, private_tmp):
    places = {"output": tmp_path / "model.keras", "checkpoint_dir": tmp_path / "run"}
    for message in ("is clearly worse", "ended with a merged model .*\nRaise epochs"):
        spark_model, frame = opposed(spark, -1)
        with pytest.raises(DivergenceError, match=message) as caught:
            spark_model.fit(frame, batch_size=1, **places)
        assert "same call resumes" not in str(caught.value)
    assert not places["output"].exists()
    spark_model.fit(opposed(spark, 1)[1], batch_size=1, resume=False, **places)
    assert places["output"].exists()


def test_a_fit_tells_what_it_has_chosen_and_warns_of_what_the_user_has(spark, caplog, capsys):
    spark_model, frame = opposed(spark, 1)
    spark_model.fit(frame, batch_size=1, verbose=2)
    assert 'frequency="epoch" makes rounds of 600 steps' in caplog.text
    assert re.search(r"2 workers are too many for a fit of 1,200 steps.*Use coalesce\(1\)", caplog.text)
    assert 'schedule_steps="run"' in capsys.readouterr().out
    report = spark_model.report
    assert (report.shortest_round, report.longest_round, report.schedule_steps) == (600, 600, "run")
    assert int(spark_model.model.optimizer.iterations) == 1200


@pytest.mark.parametrize(
    ("options", "fit_options", "workers"),
    [
        ({}, {}, 1),
        ({}, {"epochs": 3}, 2),
        ({}, {"epochs": 9, "initial_epoch": 6, "steps_per_epoch": 1000}, 2),
        ({"mode": "synchronous"}, {"epochs": 3}, 2),
        ({"mode": "synchronous"}, {"epochs": 3, "validation_split": 0.5}, 1),
    ],
)
def test_by_default_a_fit_takes_the_workers_that_its_steps_can_use(
    spark, capsys, caplog, options, fit_options, workers
):
    frame = spark.range(0, 1000, 1, 2).selectExpr("int(id) as features", "1.0F as label")
    spark_model = SparkModel(model(), **options)
    spark_model.fit(frame, batch_size=1, verbose=2, **fit_options)
    assert len(spark_model.report.workers) == workers
    assert f"Using {workers} of 4 task slots" in capsys.readouterr().out
    assert "too many" not in caplog.text


def test_a_short_run_that_is_resumed_for_longer_gets_more_workers(spark, tmp_path):
    frame, counts = spark.range(0, 1000, 1, 2).selectExpr("int(id) as features", "1.0F as label"), []
    for epochs in (1, 3):
        spark_model = SparkModel(model())
        spark_model.fit(frame, batch_size=1, epochs=epochs, checkpoint_dir=tmp_path)
        counts.append(len(spark_model.report.workers))
    assert counts == [1, 2]


if __name__ == "__main__":  # The driver that is killed.
    checkpointer.INTERVAL_SECONDS = 0.0
    session = SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false").getOrCreate()
    fit(session, two_workers(host=FRONT, bind_host=BACK, port=int(sys.argv[1])), sys.argv[2])
