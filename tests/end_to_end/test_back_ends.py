import pytest

from tests.support import drivers

pytestmark = pytest.mark.slow

SCRIPT = """
import keras, numpy as np, pytest
from pyspark.sql import SparkSession
import sparktrain
from sparktrain.errors import DataError
from tests.support import tables, task

assert keras.backend.backend() == "jax"
spark = SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false").getOrCreate()
spark_model = sparktrain.SparkModel(task.classifier(keras.layers.BatchNormalization()), frequency="epoch")
stopping = keras.callbacks.EarlyStopping("sparse_categorical_accuracy", patience=9)
history = spark_model.fit(task.frame(spark), epochs=4, validation_data=task.data(99, seed=3), callbacks=[stopping])
assert task.has_learned(spark_model.model)
assert history.history["val_sparse_categorical_accuracy"][-1] > 0.9
assert spark_model.report.pushes_applied == 8

x, y = task.data()
expected = spark_model.model.evaluate(x, y, return_dict=True)
assert spark_model.evaluate(task.frame(spark)) == pytest.approx(expected, 1e-3)
found = [row.prediction for row in spark_model.predict(task.frame(spark)).collect()]
np.testing.assert_allclose(found, spark_model.model(x), atol=1e-5)

ids = keras.Input((1,), dtype="int64")
with pytest.raises(DataError, match="overflows int32"):  # JAX would cut it down without a word.
    sparktrain.SparkModel(keras.Model(ids, ids + 1)).predict(np.array([2**40]))

recommender = sparktrain.SparkModel(tables.recommender(), num_workers=2)
recommender.fit(*tables.ratings(), epochs=3, batch_size=16, validation_split=0.1)
assert tables.error(recommender.model) < 0.1
with pytest.raises(DataError, match="overflows int32"):
    recommender.predict([np.array([2**40]), np.array([1])])
print("All is well")
"""


def test_a_model_trains_and_predicts_on_jax_with_no_tensorflow_installed(tmp_path):
    python = drivers.environment(tmp_path / "environment", without=["tensorflow"])
    variables = drivers.variables(
        tmp_path, KERAS_BACKEND="jax", JAX_DISABLE_MOST_OPTIMIZATIONS=1, PYTHONPATH=drivers.ROOT
    )
    assert "All is well" in drivers.run([python, "-c", SCRIPT], tmp_path / "log", cwd=tmp_path, env=variables)
