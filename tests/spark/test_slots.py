"""Workers with rows of their own, which wait for one that never gets a task slot."""

from dataclasses import replace
from types import SimpleNamespace

import keras
import pytest

from sparktrain import SparkModel
from sparktrain.driver.job import Job
from sparktrain.errors import ClusterError
from sparktrain.spark import slots
from sparktrain.spark.cluster import Cluster
from tests.support import task
from tests.support.server import Run, status_of


@pytest.fixture
def unlimited(monkeypatch):
    """The four slots look as they do under dynamic allocation with no maxExecutors."""
    monkeypatch.setattr(Cluster, "most_slots", lambda *_: None)
    monkeypatch.setattr(slots, "STALL_SECONDS", 0.5)
    monkeypatch.setattr(slots, "ASK_SECONDS", 0.3)


@pytest.mark.slow
def test_a_callback_that_only_watches_lets_the_workers_run_in_waves(spark, unlimited, caplog):
    seen, spark_model = [], SparkModel(task.classifier(), num_workers=5)
    watching = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: seen.append(epoch))
    spark_model.fit(*task.data(), epochs=3, batch_size=16, callbacks=[watching], shuffle=False)
    assert seen == [0, 1, 2]
    assert caplog.text.count("of the 5 workers, so they run in waves") == 1
    assert task.has_learned(spark_model.model)


@pytest.mark.slow
def test_synchronous_mode_says_that_the_slots_have_not_come(spark, unlimited, monkeypatch):
    watch = slots.SlotWatch
    monkeypatch.setattr(slots, "SlotWatch", lambda *arguments: watch(*arguments[:-1], patience=1))
    with pytest.raises(ClusterError, match=r"Synchronous mode needs all 5 workers .* slots for only \d of them"):
        SparkModel(task.classifier(), num_workers=5, mode="synchronous").fit(*task.data(), epochs=2)


class Scene:
    """Three workers, with the server's status, Spark's tasks and the clock set by hand."""

    def __init__(self, monkeypatch, needy):
        self.now, self.tasks, self.lockstep = 0, 0, []
        monkeypatch.setattr(slots, "time", SimpleNamespace(monotonic=lambda: self.now))
        job, client = Job(), SimpleNamespace(set_lockstep=self.lockstep.append)
        job.running_tasks = lambda: self.tasks
        self.watch = slots.SlotWatch(job, client, needy, 300)

    def play(self, states, seconds, tasks=2):
        workers, self.tasks = [SimpleNamespace(state=state) for state in states.split()], tasks
        status = replace(status_of(Run(workers=3).state), workers=workers)
        for _ in range(seconds // 2):
            self.now += 2
            self.watch.observe(status)


def test_workers_stop_waiting_only_while_one_has_no_slot(monkeypatch):
    scene = Scene(monkeypatch, None)
    scene.play("running waiting", 600)
    scene.play("waiting waiting", 600, tasks=3)  # The third is reading its rows.
    scene.play("waiting waiting waiting", 600, tasks=3)
    assert scene.lockstep == []
    scene.play("waiting waiting silent", 14)
    scene.play("running running silent", 600)
    assert scene.lockstep == [False]
    scene.play("finished running running", 600)
    assert scene.lockstep == [False, True]


def test_a_callback_that_steers_gets_a_warning_soon_and_an_error_at_the_deadline(monkeypatch, caplog):
    scene = Scene(monkeypatch, "EarlyStopping")
    scene.play("waiting", 290, tasks=1)
    assert "EarlyStopping needs all 3 workers to run at once" in caplog.text
    scene.play("waiting waiting", 290)  # An executor has come, so more may.
    with pytest.raises(ClusterError, match=r"(?s)only 2 of them.*leave that callback out.*SPARKTRAIN_RETRY_SECONDS"):
        scene.play("waiting waiting", 20)
    assert scene.lockstep == []
