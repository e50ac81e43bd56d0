"""One small fit on real Spark for each way to train."""

import keras
import numpy as np
import pytest

from sparktrain import SparkModel, optimizers
from tests.support import task

pytestmark = pytest.mark.slow


# Each of two workers has 240 rows, which make 15 batches an epoch.
@pytest.mark.parametrize(
    ("options", "pushes"),
    [
        pytest.param({"mode": "synchronous", "optimizer": "average", "frequency": "epoch"}, 2 * 2, id="synchronous"),
        pytest.param({"frequency": "batch", "optimizer": "adagrad"}, 2 * 2 * 15, id="every batch"),
        pytest.param({"frequency": 4, "optimizer": "nesterov"}, 2 * 2 * 4, id="every 4 batches"),
        pytest.param(
            {"frequency": "batch", "optimizer": optimizers.GradientAdam(learning_rate=0.02)}, 2 * 2 * 15, id="gradients"
        ),
        pytest.param({"frequency": 2, "max_staleness": 0}, 2 * 2 * 8, id="bounded staleness"),
        pytest.param({"num_workers": 5, "frequency": "epoch"}, 4 * 2, id="more workers than slots"),
        pytest.param({"num_workers": 5, "frequency": "epoch", "mode": "synchronous"}, 4 * 2, id="synchronous too"),
    ],
)
def test_each_mode_learns_with_an_exact_number_of_pushes(spark, options, pushes):
    spark_model = SparkModel(task.classifier(), **{"num_workers": 2, **options})
    history = spark_model.fit(task.frame(spark), epochs=2, batch_size=16)

    assert task.keeps_up_with_keras(spark_model.model, steps=15 if "num_workers" in options else None)  # Of 4 slots.
    assert (spark_model.report.pushes_applied, spark_model.report.pushes_rejected) == (pushes, 0)
    first, second = history.history["loss"]
    assert second < first


def test_a_partition_larger_than_the_memory_budget_is_trained_whole(spark):
    def widen(x):
        return np.pad(x, [(0, 0), (0, 2048 - task.FEATURES)])

    x, y = task.data()
    assert widen(x).nbytes > 3 << 20
    order = np.argsort(y)  # A worker that saw only what fits in memory would know one class.
    spark_model = SparkModel(task.classifier(features=2048), num_workers=1, memory_budget="1m")
    spark_model.fit(widen(x)[order], y[order], epochs=3)

    assert task.keeps_up_with_keras(spark_model.model, widen)
    assert (spark_model.report.pushes_applied, spark_model.report.workers[0].rows) == (3, task.ROWS)


def test_mixed_precision_and_its_loss_scaling_survive_the_trip(spark):
    class Half(keras.layers.Layer):
        def call(self, x):
            assert x.dtype == "float16"
            return x

    def faint(y_true, y_pred):
        """Without loss scaling, its gradients round to zero in float16."""
        return keras.losses.sparse_categorical_crossentropy(y_true, y_pred) * 1e-7

    keras.config.set_dtype_policy("mixed_float16")
    try:
        dense = keras.layers.Dense(task.CLASSES, kernel_initializer="zeros")
        model = keras.Sequential([keras.Input((8,)), dense, Half(), keras.layers.Softmax(dtype="float32")])
        model.compile(keras.optimizers.Adam(0.02, epsilon=1e-12), faint)
    finally:
        keras.config.set_dtype_policy("float32")
    SparkModel(model, num_workers=1).fit(*task.data(), epochs=2)
    assert task.keeps_up_with_keras(model)
