"""Workers that claim their rows, on real Spark. Rows are counted in the transform."""

import keras
import numpy as np
import pytest
from pyspark import TaskContext

from sparktrain import SparkModel
from sparktrain.data.signature import Field, Signature
from sparktrain.errors import DataError
from sparktrain.spark.sources.frames import FrameSource
from sparktrain.spark.sources.pairs import RddSource
from tests.support import task
from tests.support.counting import ROWS, counting, numbered, seen

pytestmark = pytest.mark.slow


def test_a_fast_worker_fetches_a_slow_ones_shards_and_keeps_its_optimizer(spark, tmp_path, scattered, relay):
    class Counted(keras.optimizers.Adam):
        def update_step(self, gradient, variable, learning_rate):
            (steps / str(TaskContext.get().partitionId())).write_text(str(int(self.iterations) + 1))
            super().update_step(gradient, variable, learning_rate)

    (steps := tmp_path / "steps").mkdir()
    model, logs = task.classifier(), tmp_path / "rows"
    model.compile(Counted(0.02), model.loss, run_eagerly=True)
    transform = counting(logs, [0, 0.3])
    spark_model = SparkModel(model, num_workers=2, transform=transform, scale_learning_rate=False, **relay.options)
    spark_model.fit(task.frame(spark, *numbered()), batch_size=32)

    fast, slow = spark_model.report.workers
    assert np.array_equal(np.bincount(seen(logs)), [1] * ROWS)
    assert (fast.rows_trained, slow.rows_trained) == (len(seen(logs, 0)), len(seen(logs, 1))) == (fast.rows, slow.rows)
    assert fast.rows > 0.6 * ROWS
    assert relay.paths.count("/v1/workers/0/join") > 1
    assert int((steps / "0").read_text()) >= fast.rows / 32
    assert task.keeps_up_with_keras(model)
    assert not spark.sparkContext._jsc.getPersistentRDDs()


def test_with_more_workers_than_slots_epochs_close_in_order_and_early_stopping_is_true(spark, tmp_path, scattered):
    logs, counts = tmp_path / "rows", []

    def count(epoch, values):
        counts.append(set(np.bincount(seen(logs)).tolist()))
        values["score"] = abs(epoch - 1)

    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=count), keras.callbacks.EarlyStopping("score", mode="min")]
    spark_model = SparkModel(task.classifier(), num_workers=40, transform=counting(logs), scale_learning_rate=False)
    history = spark_model.fit(*numbered(), epochs=8, callbacks=callbacks)
    assert (counts, history.epoch) == ([{1}, {2}, {3}], [0, 1, 2])
    # Two workers that fetch shards at once may swap their processes, so those are not counted.
    assert len({path.name.partition("-")[0] for path in logs.iterdir()}) <= 4
    assert len(seen(logs)) == sum(worker.rows_trained for worker in spark_model.report.workers) == 3 * ROWS


def test_a_resume_with_other_workers_and_partitions_trains_only_what_was_not_pushed(
    spark, tmp_path, scattered, private_tmp
):
    before, after, (x, y) = tmp_path / "before", tmp_path / "after", numbered()
    count = counting(before)

    def failing(batch, training):
        if training and sum(path.stat().st_size for path in before.iterdir()) > 4 * ROWS // 2:
            raise ValueError("half is enough")
        return count(batch, training)

    options = {"scale_learning_rate": False, "frequency": 4}
    first = SparkModel(task.classifier(), num_workers=2, transform=failing, **options)
    with pytest.raises(DataError, match="half is enough"):
        first.fit(task.frame(spark, x, y), checkpoint_dir=tmp_path / "run")
    pushed = sum(worker.rows_trained for worker in first.report.workers)

    second = SparkModel(task.classifier(), num_workers=3, transform=counting(after), **options)
    second.fit(task.frame(spark, x[::-1], y[::-1], partitions=5), checkpoint_dir=tmp_path / "run")
    assert 0 < pushed == ROWS - len(seen(after)) == ROWS - len(set(seen(after)))
    assert len({*seen(before), *seen(after)}) == ROWS
    assert task.keeps_up_with_keras(second.model)


@pytest.mark.parametrize("kind", ["frame", "rdd"])
def test_rows_that_keep_their_order_are_counted_without_packing_unless_some_may_be_skipped(spark, kind):
    frame = spark.range(10, numPartitions=3).selectExpr("nullif(id, 9) as x")
    signature = Signature((Field("features", (), "int64"),))
    if kind == "frame":
        source = FrameSource(frame, {("features", None): ["x"]})
    else:
        source = RddSource(frame.rdd.map(tuple), {"features": False})
    assert source.count_by_partition(signature, skip=False) == {0: 3, 1: 3, 2: 4}  # Packing would refuse the null.
    assert source.count_by_partition(signature, skip=True) == {0: 3, 1: 3, 2: 3}


def test_a_frame_that_is_not_shuffled_is_trained_in_its_order(spark, tmp_path):
    spark_model = SparkModel(task.classifier(), num_workers=1, transform=counting(logs := tmp_path / "rows", [0]))
    spark_model.fit(task.frame(spark, *numbered(), partitions=3), shuffle=False)
    assert list(seen(logs)) == list(range(ROWS))
