"""What Keras does about XLA where it sees a GPU. It is only told that it has one."""

from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf

from sparktrain import SparkModel
from tests.support import task
from tests.support.worker import Bench


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda *_: [SimpleNamespace(device_type="GPU")])


def test_xla_that_keras_chose_on_the_driver_is_not_forced_on_workers(gpu):
    model = task.classifier()
    assert model.jit_compile
    assert not Bench(model, *task.data()).trainer().steps.xla


def test_forced_xla_gives_way_to_a_layer_that_does_not_support_it(caplog):
    bench = Bench(task.classifier(keras.layers.Reshape((8, 1)), keras.layers.LSTM(2)), *task.data(32), jit_compile=True)
    with pytest.MonkeyPatch.context() as patch:  # As Keras marks it where cuDNN can run it.
        patch.setattr(keras.layers.LSTM, "supports_jit", property(lambda _: False, lambda *_: None), raising=False)
        trainer = bench.trainer()
    assert not trainer.steps.xla
    assert "does not support XLA" in caplog.text


def test_predict_does_not_compile_for_each_length(gpu):
    model = keras.Sequential([keras.Input((None, 2)), keras.layers.Dense(3), keras.layers.GlobalAveragePooling1D()])
    rows = [np.random.default_rng(length).normal(size=(length, 2)).astype("float32") for length in range(1, 12)]
    assert model.jit_compile
    predicted = SparkModel(model).predict(rows)
    assert model.predict_function is None  # That one has XLA.
    np.testing.assert_allclose(predicted, [model(row[None])[0] for row in rows], atol=1e-5)
