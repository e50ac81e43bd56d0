"""What fits and predictions leave in PySpark's temporary folder."""

import itertools
from pathlib import Path

import keras
import numpy as np
import pytest
from pyspark import SparkFiles

from sparktrain import SparkModel
from sparktrain.ml import KerasModel
from sparktrain.spark import broadcasts
from tests.support import task
from tests.support.relay import wait_until

pytestmark = pytest.mark.slow

X, Y = task.data(8)


def large_model():
    """Of 2 MB, which is over the size at which PySpark would make a broadcast of its own."""
    return task.classifier(keras.layers.Dense(40_000))


def favour(model, kind):
    model.layers[-1].bias.assign(np.eye(task.CLASSES)[kind % task.CLASSES] * (1 + kind))


@pytest.fixture
def new_files(spark):
    """The files of over 1 MB that have appeared since the test began."""

    def large():
        found = set()
        for path in Path(spark.sparkContext._temp_dir).rglob("*"):
            try:
                found |= {path} if path.stat().st_size > 1 << 20 else set()
            except FileNotFoundError:  # The JVM removes some too.
                continue
        return found

    before = large()
    return lambda: large() - before


def test_a_fit_leaves_no_file(spark, new_files):
    during = []
    watching = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: during.append(len(new_files())))
    SparkModel(large_model(), num_workers=1).fit(task.frame(spark, X, Y, 1), callbacks=[watching])
    assert (during, new_files()) == ([1], set())


def test_predictions_share_one_copy_which_stays_until_no_result_uses_it(spark, new_files):
    model, frame = large_model(), task.frame(spark, X, Y, 1)
    favour(model, 2)
    spark_model = SparkModel(model)
    derived = spark_model.predict(frame).select("prediction")
    (first,) = new_files()
    others = [spark_model.predict(frame), KerasModel(model=model).transform(frame)]
    assert new_files() == {first}
    del others

    kinds = itertools.count(3)

    def predict_with_other_weights():
        favour(model, next(kinds))
        spark_model.predict(frame)
        return new_files()

    (second,) = predict_with_other_weights() - {first}
    wait_until(lambda: second not in predict_with_other_weights(), "an unused copy to go")
    assert {int(np.argmax(row.prediction)) for row in derived.collect()} == {2}
    del derived
    wait_until(lambda: first not in predict_with_other_weights(), "the first copy to go")


def test_a_file_stays_until_no_result_uses_it(spark, new_files):
    context, numbers = spark.sparkContext, itertools.count()

    def send(size):
        return broadcasts.file_while_used(context, f"sent-{next(numbers)}", lambda path: path.write_bytes(bytes(size)))

    def sizes(file):
        return context.parallelize([0], 1).map(lambda _: Path(file.open()).stat().st_size)

    result = sizes(send(2 << 20))
    assert (sizes(send(1)).collect(), result.collect(), len(new_files())) == ([1], [2 << 20], 1)
    del result
    wait_until(lambda: "sent-0" in send(1).obsolete, "the file to go")
    assert (new_files(), Path(SparkFiles.get("sent-0")).exists()) == (set(), False)
    assert sizes(send(3)).collect() == [3]
