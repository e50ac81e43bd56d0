import pytest

from tests.support import drivers

pytestmark = pytest.mark.slow

SCRIPT = """
import importlib.util, os, keras, numpy as np, pytest
from pyspark.sql import SparkSession
import sparktrain
from sparktrain.errors import DataError, DeviceError
from tests.support import tables, task

assert keras.backend.backend() == os.environ["KERAS_BACKEND"] and not importlib.util.find_spec("tensorflow")
spark = SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false").getOrCreate()
normalizing = task.classifier(keras.layers.BatchNormalization())
spark_model = sparktrain.SparkModel(normalizing, frequency="epoch", num_workers=2)
stopping = keras.callbacks.EarlyStopping("sparse_categorical_accuracy", patience=9)
history = spark_model.fit(task.frame(spark), epochs=4, validation_data=task.data(99, seed=3), callbacks=[stopping])
assert task.keeps_up_with_keras(spark_model.model)
assert history.history["val_sparse_categorical_accuracy"][-1] > 0.9
assert spark_model.report.pushes_applied == 8

x, y = task.data()
expected = spark_model.model.evaluate(x, y, return_dict=True)
assert spark_model.evaluate(task.frame(spark)) == pytest.approx(expected, 1e-3)
found = [row.prediction for row in spark_model.predict(task.frame(spark)).collect()]
np.testing.assert_allclose(found, spark_model.model.predict_on_batch(x), atol=1e-5)

def averaged():
    model = task.classifier(keras.layers.Dense(5, trainable=False), keras.layers.Dense(5))
    model.layers[1].enable_lora(2)
    model.compile(keras.optimizers.SGD(0.05, use_ema=True, ema_momentum=0.9), model.loss)
    return model

ours, theirs = sparktrain.SparkModel(averaged, num_workers=1), averaged()
theirs.set_weights(ours.model.get_weights())
options = {"epochs": 2, "shuffle": False, "verbose": 0, "sample_weight": np.linspace(0, 2, len(x), dtype="float32")}
assert ours.fit(x, y, **options).history["loss"] == pytest.approx(theirs.fit(x, y, **options).history["loss"], 1e-4)
for mine, other in zip(ours.model.get_weights(), theirs.get_weights(), strict=True):
    np.testing.assert_allclose(mine, other, atol=1e-4)
assert int(ours.model.optimizer.iterations.numpy()) == int(theirs.optimizer.iterations.numpy())

from benchmarks.simulation import LateExchange
from sparktrain.worker import device, loop, overlap
from tests.support.worker import Bench

def trained_alone(overlapping):
    loop.Loop.exchange, overlap.SMALLEST_BYTES = LateExchange, 0 if overlapping else 1 << 30
    keras.utils.set_random_seed(0)
    model = task.classifier(keras.layers.BatchNormalization())
    worker = (bench := Bench(model, x, y, batch_size=8, frequency=10, optimizer="average")).worker()
    assert sum(worker.run()) and bool(worker._state.overlapped_seconds) == overlapping
    return np.concatenate([one.ravel() for one in bench.merged().get_weights()])

np.testing.assert_allclose(trained_alone(True), trained_alone(False), atol=1e-4)

with pytest.raises(DeviceError, match=r"sees none. It says: .*(?i:cuda|nvidia)"):
    device.start(device.Assignment("gpu", None))

ids = keras.Input((1,), dtype="int64")
with pytest.raises(DataError, match="overflows int32"):  # The back end would cut it down without a word.
    sparktrain.SparkModel(keras.Model(ids, ids + 1)).predict(np.array([2**40]))

recommender = sparktrain.SparkModel(tables.recommender(), num_workers=2)
recommender.fit(*tables.ratings(), epochs=3, batch_size=16, validation_split=0.1)
assert tables.error(recommender.model) < 0.1
with pytest.raises(DataError, match="overflows int32"):
    recommender.predict([np.array([2**40]), np.array([1])])
"""

JAX = """
import jax
from sparktrain.data import records
from sparktrain.data.samples import samples_of
from sparktrain.model.frameworks import handle_of

class Traced(keras.layers.Layer):
    sizes = []

    def call(self, x):
        Traced.sizes += [x.shape[0]] * isinstance(x, jax.core.Tracer)
        return x

def traced(jit_compile):
    model = task.classifier(Traced())
    model.compile("sgd", model.loss, jit_compile=jit_compile)
    return model

for jit_compile, compiled_for in [(True, [16, 32]), (False, [])]:
    ours = sparktrain.SparkModel(traced(jit_compile))
    copy = handle_of(ours.model).pack().open(compiled=False)
    signature, _ = copy.prediction_signature(samples_of("features", "x", {None: x}))
    Traced.sizes.clear()
    for count in range(9, 33):
        rows, _ = records.pack_and_flag(signature, [[records.Part("", x[:count])]], skip=False)
        ((_, (found,)),) = copy.predict(signature, rows, None)
        np.testing.assert_allclose(found, ours.model(x[:count]), atol=1e-5)
    assert Traced.sizes == compiled_for, Traced.sizes
    assert Bench(ours.model, x, y).trainer().steps.xla == jit_compile
"""

# A train_step for JAX has no state of its own, so it could not have two optimizers.
TORCH = """
from tests.support.adversaries import gan

ours, theirs = sparktrain.SparkModel(gan, num_workers=1), gan()
theirs.set_weights(ours.model.get_weights())
options = {"epochs": 2, "shuffle": False, "verbose": 0}
found, expected = (one.fit(x[:, :4] / 5, **options).history for one in (ours, theirs))
assert found == {name: pytest.approx(values, 1e-3) for name, values in expected.items()}

import torch

def wrapping():
    norm = keras.layers.TorchModuleWrapper(torch.nn.BatchNorm1d(x.shape[1]), output_shape=(None, x.shape[1]))
    model = keras.Sequential([keras.Input(x.shape[1:]), norm, keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model

ours = sparktrain.SparkModel(wrapping, num_workers=2)
ours.fit(x + 10, y, epochs=8, batch_size=24)
norm = ours.model.layers[0].module
np.testing.assert_allclose(norm.running_mean, x.mean(axis=0) + 10, atol=0.5)
assert int(norm.num_batches_tracked) == pytest.approx(8 * len(x) / 24, abs=8)

from sparktrain.model import weights

served = weights.read(ours.model, weights.layout_of(ours.model).weights)  # As a node gets them, to write its file.
np.testing.assert_equal(weights.averages_in_place(ours.model, served), served)
"""


@pytest.mark.parametrize(
    ("back_end", "rest", "overlay"), [("jax", JAX, None), ("torch", TORCH, "torch")], ids=["jax", "torch"]
)
def test_a_model_trains_and_predicts_with_no_tensorflow_installed(tmp_path, back_end, rest, overlay):
    python = drivers.environment(tmp_path / "environment", without=["tensorflow"], plus=overlay)
    variables = drivers.variables(
        tmp_path,
        KERAS_BACKEND=back_end,
        JAX_DISABLE_MOST_OPTIMIZATIONS=1,
        CUDA_VISIBLE_DEVICES=-1,
        PYTHONPATH=drivers.ROOT,
    )
    script = f"{SCRIPT}{rest}print('All is well')"
    assert "All is well" in drivers.run([python, "-c", script], tmp_path / "log", cwd=tmp_path, env=variables)
