"""What Keras users are used to, on real Spark: validation, callbacks, and fitting again."""

import contextlib
import csv
import io
import os
import time
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from keras import callbacks, layers
from pyspark.sql import functions as sql

from sparktrain import SparkModel
from sparktrain.data.signature import Field, Signature
from sparktrain.errors import ClusterError
from sparktrain.spark.fitting.validation import Validation
from sparktrain.spark.sources.frames import FrameSource
from tests.support import task
from tests.support.relay import kill, servers, wait_until

pytestmark = pytest.mark.slow

X, Y = task.data()
HELD_OUT = task.data(200, seed=5)


class Recorder(callbacks.Callback):
    def __init__(self):
        self.calls, self.weights = [], []

    def on_train_begin(self, logs=None):
        self.calls.append("begin")

    def on_epoch_begin(self, epoch, logs=None):
        self.calls.append(f"<{epoch}")

    def on_epoch_end(self, epoch, logs=None):
        self.calls.append(f"{epoch}>")
        self.weights.append(self.model.get_weights())

    def on_train_end(self, logs=None):
        self.calls.append("end")


def test_validation_and_callbacks_see_the_merged_model_once_per_epoch(spark, tmp_path):
    model, recorder = task.classifier(), Recorder()
    stock = [
        callbacks.LearningRateScheduler(lambda epoch: [0.02, 0.0, 0.01][epoch]),
        callbacks.CSVLogger(tmp_path / "log.csv"),
        callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras"),
        callbacks.TensorBoard(tmp_path / "board"),
    ]
    history = SparkModel(model, num_workers=3, optimizer="average").fit(
        task.frame(spark), epochs=3, validation_data=task.frame(spark, *HELD_OUT), callbacks=[*stock, recorder]
    )

    assert task.keeps_up_with_keras(model, steps=7)  # Each worker's at these rates.
    assert recorder.calls == ["begin", "<0", "0>", "<1", "1>", "<2", "2>", "end"]
    first, second, third = recorder.weights
    assert task.same_weights(first, second)  # Every worker had the rate of 0, for just that epoch.
    assert not task.same_weights(second, third)
    assert task.same_weights(third, model.get_weights())
    assert history.history["learning_rate"] == pytest.approx([0.02, 0.0, 0.01])
    saved = [keras.saving.load_model(tmp_path / f"{epoch}.keras") for epoch in (1, 2, 3)]
    assert history.history["val_loss"] == pytest.approx([one.evaluate(*HELD_OUT, verbose=0)[0] for one in saved], 1e-4)
    lines = list(csv.DictReader(io.StringIO((tmp_path / "log.csv").read_text())))
    assert [float(line["val_loss"]) for line in lines] == history.history["val_loss"]
    assert [len(os.listdir(tmp_path / "board" / side)) for side in ("train", "validation")] == [1, 1]


def test_early_stopping_stops_workers_of_different_speeds_and_restores_the_best_weights(spark, relay, tmp_path):
    for seq in (1, 2):
        relay.at_push(0, seq, lambda request: time.sleep(0.5) or request.forward())
    recorder, stopping = Recorder(), callbacks.EarlyStopping(patience=2, restore_best_weights=True)
    spark_model = SparkModel(task.classifier(), num_workers=3, frequency="epoch", **relay.options)
    wrong = (HELD_OUT[0], (HELD_OUT[1] + 1) % task.CLASSES)  # The better it learns, the worse it validates.
    history = spark_model.fit(
        X, Y, epochs=500, validation_data=wrong, callbacks=[stopping, recorder], output=tmp_path / "m.keras"
    )

    assert (history.epoch, spark_model.report.pushes_applied) == ([0, 1, 2], 9)
    assert task.same_weights(recorder.weights[0], keras.saving.load_model(tmp_path / "m.keras").get_weights())
    assert task.keeps_up_with_keras(spark_model.model, steps=5)  # Each worker's in the first epoch.
    assert not spark.sparkContext.statusTracker().getActiveJobsIds()


def test_a_callback_steers_a_run_with_more_streams_than_task_slots(spark):
    spark_model, stopping = SparkModel(task.classifier(), num_workers=6), callbacks.EarlyStopping("loss", 9, 1)
    assert spark_model.fit(X, Y, epochs=9, callbacks=[stopping], shuffle=False).epoch == [0, 1]
    assert sum(one.rows_trained for one in spark_model.report.workers) == 2 * len(X)


def test_a_split_is_held_out_and_more_workers_than_slots_are_still_watched(spark):
    spark_model, recorder = SparkModel(task.classifier(), num_workers=5), Recorder()
    history = spark_model.fit(task.frame(spark), epochs=4, validation_split=0.25, callbacks=[recorder])

    held_out = task.ROWS - sum(worker.rows for worker in spark_model.report.workers)
    assert 80 < held_out < 160
    assert len(recorder.weights) == 4
    assert history.history["val_sparse_categorical_accuracy"][-1] > 0.85


def test_callbacks_outlive_a_dead_server_and_a_resume_keeps_the_rate_and_the_best_file(spark, relay, tmp_path):
    def kill_the_server(_request):
        wait_until(lambda: list(tmp_path.glob("run/checkpoint-*")), "a checkpoint")
        kill(servers())

    def fit(epochs):
        plateau = callbacks.ReduceLROnPlateau(factor=0.5, patience=0)
        best = callbacks.ModelCheckpoint(tmp_path / "best.keras", save_best_only=True)
        spark_model = SparkModel(task.classifier(), num_workers=1, **relay.options)
        wrong = (HELD_OUT[0], (HELD_OUT[1] + 1) % task.CLASSES)
        options = {"validation_data": wrong, "callbacks": [plateau, best, recorder], "checkpoint_dir": tmp_path / "run"}
        return spark_model.fit(X, Y, epochs=epochs, **options).history, spark_model.report

    relay.at_push(0, 3, kill_the_server)
    recorder = Recorder()
    first, report = fit(4)
    assert (report.restores, len(recorder.weights)) == (1, 4)
    assert first["learning_rate"] == pytest.approx([0.02, 0.02, 0.01, 0.005])

    second, _ = fit(5)
    assert second["learning_rate"][4] == pytest.approx(0.0025)  # Halved at the end of the first fit, as in Keras.
    assert second["val_loss"][0] == first["val_loss"][0]
    assert task.same_weights(recorder.weights[0], keras.saving.load_model(tmp_path / "best.keras").get_weights())


def test_a_callbacks_error_reaches_the_caller_and_ends_the_job(spark):
    failing = callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: 1 / (1 - epoch))
    spark_model = SparkModel(task.classifier(), num_workers=2)
    with pytest.raises(ZeroDivisionError):
        spark_model.fit(X, Y, epochs=50, callbacks=[failing])
    assert task.keeps_up_with_keras(spark_model.model)
    wait_until(lambda: not spark.sparkContext.statusTracker().getActiveJobsIds(), "the job to end")


def test_two_fits_at_once_do_not_mix_and_a_second_fit_goes_on_along_the_schedule(spark):
    first, second = task.classifier(), task.classifier()
    steps = task.ROWS // 32 * 2
    first.compile(
        keras.optimizers.Adam(keras.optimizers.schedules.PiecewiseConstantDecay([steps - 1], [0.02, 0.0])), first.loss
    )
    again = SparkModel(first, num_workers=1)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(SparkModel(second, num_workers=1).fit, -X, Y, epochs=2)
        again.fit(X, Y, epochs=2)
        other.result()
    assert task.keeps_up_with_keras(first)
    assert task.keeps_up_with_keras(second, np.negative)

    before = first.get_weights()
    again.fit(X, Y)
    assert task.same_weights(before, first.get_weights())


def test_images_and_sequences_cross_the_shuffle_and_are_decoded_on_the_executors(spark, tmp_path):
    import tensorflow as tf

    def decode(batch):
        (tmp_path / str(os.getpid())).touch()
        images = np.stack([tf.io.decode_png(png).numpy() for png in batch["png"]])
        return {"image": images / 255, "tokens": batch["tokens"]}

    # The image tells the class's low bit, and the tokens its high bit.
    pngs = [tf.io.encode_png(np.full((4, 4, 1), 200 * bit, np.uint8)).numpy() for bit in (0, 1)]
    rows = [(pngs[label % 2], [1 + label // 2] * (1 + n % 5), label) for n, label in enumerate(Y.tolist())]
    frame = spark.createDataFrame([*rows, (None, [1], 0)], "png binary, tokens array<int>, label int")
    image, tokens = keras.Input((4, 4, 1), name="image"), keras.Input((None,), dtype="int32", name="tokens")
    pooled = layers.GlobalAveragePooling1D()(layers.Embedding(3, 4, mask_zero=True)(tokens))
    model = keras.Model(
        [image, tokens], layers.Dense(4, "softmax")(layers.concatenate([layers.Flatten()(image), pooled]))
    )
    model.compile(keras.optimizers.Adam(0.05), "categorical_crossentropy", metrics=["accuracy"])
    columns = {"png": "png", "tokens": "tokens"}
    spark_model = SparkModel(model, num_workers=2, features_col=columns, transform=decode, handle_invalid="skip")
    spark_model.fit(frame, epochs=5, class_weight={0: 1.5})

    assert spark_model.report.rows_skipped == 1
    assert {path.name for path in tmp_path.iterdir()} - {str(os.getpid()), "tmp"}
    assert spark_model.evaluate(frame)["accuracy"] == 1


def test_the_halves_of_a_split_share_no_row_though_spark_arranges_the_rows_anew_for_each_job(spark):
    frame = spark.range(2000, numPartitions=2).selectExpr("id % 100 as id").repartitionByRange(4, sql.rand(1))
    signature = Signature((Field("features", (), "int64"),))
    with contextlib.ExitStack() as undo:
        source = FrameSource(frame, {("features", None): ["id"]})
        halves = Validation(None, 0.2, None)._divided(source, signature, undo, skip=False)[:2]
        kept, held = (np.concatenate(list(half.pieces(signature, skip=False)))["0"].tolist() for half in halves)
    assert sorted(kept + held) == sorted(list(range(100)) * 20)
    assert 300 < len(held) < 500


def test_a_callback_that_uses_spark_while_the_workers_hold_every_slot_is_an_error_not_a_hang(spark):
    def use_spark(epoch, logs):
        with pytest.raises(ClusterError, match="A callback cannot predict or evaluate on Spark"):
            spark_model.evaluate(task.frame(spark))
        spark.range(9).count()

    def shorten(epoch, logs):  # Only now, since starting the workers may take long.
        vars(spark_model._run._deadlines)["idle"] = 5.0

    hooks = callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: (use_spark if epoch else shorten)(epoch, logs))
    spark_model = SparkModel(task.classifier(), num_workers=4)
    with pytest.raises(ClusterError, match="A Spark job in a callback gets no slot"):
        spark_model.fit(X, Y, epochs=5, callbacks=[hooks])
