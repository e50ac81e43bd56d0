"""What Keras does about XLA and cuDNN where it sees a GPU. It is only told that it has one."""

from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.src.backend.tensorflow import rnn

from sparktrain import SparkModel
from sparktrain.model import metrics
from sparktrain.model.frameworks import handle_of
from sparktrain.model.signature import probing
from sparktrain.model.training.steps_tensorflow import TensorFlowSteps
from sparktrain.spark.bundle import ModelBundle
from sparktrain.spark.scoring.evaluate import all_rows
from tests.support import task
from tests.support.worker import COLUMNS, Bench, take_turns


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
    assert model.predict_function.experimental_get_tracing_count() == 0  # That one has XLA.
    np.testing.assert_allclose(predicted, [model(row[None])[0] for row in rows], atol=1e-5)


def test_a_copy_that_is_not_compiled_predicts_what_xla_cannot(gpu):
    model = keras.Sequential([keras.Input((4, 4, 1)), keras.layers.Resizing(6, 6, "bicubic"), keras.layers.Dense(1)])
    model.compile("sgd", "mse", jit_compile=False)
    x = np.random.default_rng(0).random((5, 4, 4, 1), "float32")
    copy = handle_of(model).pack().unpack(compiled=False)
    copy.jit_compile = True  # As on an executor with a GPU, whose driver has none.
    np.testing.assert_allclose(SparkModel(copy).predict(x), model(x), atol=1e-5)


@pytest.mark.parametrize("most_values", [5, 4])
def test_no_made_up_row_has_a_mask_that_cudnn_refuses(monkeypatch, most_values):
    def cudnn(inputs, state_h, state_c, mask, *_, **__):
        rnn._assert_valid_mask(mask)
        raise NotImplementedError  # Keras then takes the steps itself.

    monkeypatch.setattr(metrics, "EXAMPLE_VALUES", most_values)
    layers = [keras.layers.Embedding(3, 2, mask_zero=True), keras.layers.LSTM(1)]
    model = keras.Sequential([keras.Input((5,), dtype="int32"), *layers])
    model.compile("sgd", "mse", metrics=["mae"])
    x, y = np.pad([[1, 2], [2, 0]], [(0, 0), (0, 3)]), np.array([0.5, 1], "float32")
    expected, handle = model.evaluate(x, y, return_dict=True, verbose=0), handle_of(model)
    source = ModelBundle(model, COLUMNS, None, {}, False, "auto").source(x, y, None)
    signature = handle.signature(source.samples)
    monkeypatch.setattr(rnn, "lstm", cudnn)
    with pytest.raises(tf.errors.InvalidArgumentError, match="cuDNN"):
        model(0 * x)

    tally = handle.scorer(signature).tally(all_rows(source, signature, skip=False))
    assert handle.scorer(signature).result(tally) == pytest.approx(expected)
    model(probing.made_up_batch(signature)[0])


def test_a_batch_that_fits_only_under_xla_is_trained_with_it(monkeypatch):
    def out_of_memory(*_):
        raise tf.errors.ResourceExhaustedError(None, None, "OOM")

    make_loop = TensorFlowSteps._make_loop
    monkeypatch.setattr(TensorFlowSteps, "_make_loop", lambda self, xla: make_loop(self, xla) if xla else out_of_memory)
    bench = Bench(task.classifier(), *task.data(40))
    take_turns(bench.loop(trainer=(trainer := bench.trainer())))
    assert (trainer.steps.xla, int(trainer.model.optimizer.iterations)) == (True, 3)
