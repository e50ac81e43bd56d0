import keras
import numpy as np
import pytest
from keras import layers

from sparktrain.data.feeding import Feeder
from sparktrain.data.samples import Sample
from sparktrain.model.metrics import KerasScorer
from sparktrain.model.signature import inputs
from sparktrain.model.weights import all_layers


class Subclassed(keras.Model):
    def __init__(self, *steps):
        super().__init__()
        self.steps = list(steps)

    def call(self, x):
        for step in self.steps:
            x = step(x)
        return x


class OwnConvolution(layers.Layer):
    kernel_size = 4

    def call(self, x):
        return keras.ops.conv(x, keras.ops.ones((self.kernel_size, 2, 2)))


class PadsFirst(layers.Conv1D):
    def call(self, x):
        return super().call(keras.ops.pad(x, [(0, 0), (4, 0), (0, 0)]))


def sequential(*steps):
    return keras.Sequential([keras.Input((None,), dtype="int32"), *steps])


def nested(*steps):
    return sequential(steps[0], keras.Sequential(steps[1:]))


def ids(*rows):
    return Sample("features", None, "x", lambda: [np.array(row) for row in rows or ([1, 2], [3])], scalar=False)


def shortest(model, *rows):
    return inputs.for_prediction(model, [ids(*rows)], None)[0].fields[0].shortest


@pytest.mark.parametrize("kind", [sequential, nested, Subclassed])
@pytest.mark.parametrize(
    ("windows", "least"),
    [
        (lambda: [layers.Conv1D(2, 5)], 5),
        (lambda: [layers.Conv1D(2, 5, strides=3)], 5),
        (lambda: [layers.Conv1D(2, 3, dilation_rate=4)], 9),
        (lambda: [layers.Conv1D(2, 5, padding="same"), layers.Conv1D(2, 5, padding="causal")], 1),
        (lambda: [layers.SeparableConv1D(2, 4)], 4),
        (lambda: [layers.Conv1D(2, 3), layers.MaxPooling1D(2), layers.Conv1D(2, 3)], 8),
        (lambda: [layers.AveragePooling1D(700)], 700),
        (lambda: [layers.Cropping1D((1, 2))], 4),
        (lambda: [OwnConvolution()], 4),
    ],
)
def test_the_least_length_follows_from_the_windows(kind, windows, least):
    model = kind(layers.Embedding(9, 2), *windows(), layers.GlobalMaxPooling1D())
    assert shortest(model) == least
    assert not any("call" in vars(layer) for layer in all_layers(model))


def test_a_convolution_that_pads_by_itself_takes_any_length():
    assert shortest(sequential(layers.Embedding(9, 2), PadsFirst(2, 5), layers.GlobalMaxPooling1D())) == 1


def test_values_have_no_say_in_the_least_length():
    model = sequential(layers.Embedding(9, 2), layers.Conv1D(2, 5), layers.GlobalMaxPooling1D())
    assert shortest(model, [99, 99]) == 5
    model.layers[1].bias.assign([np.nan, np.inf])
    assert shortest(model) == 5


def test_a_kernel_that_never_fails_has_no_say_in_the_least_length(monkeypatch):
    model = sequential(layers.Embedding(9, 2), layers.Conv1D(2, 5), layers.GlobalMaxPooling1D())
    monkeypatch.setattr(layers.Conv1D, "convolution_op", lambda *_: keras.ops.ones((2, 1, 2)))
    assert shortest(model) == 5


def test_an_output_is_seen_to_vary_though_the_rows_are_shorter_than_the_window():
    model = Subclassed(layers.Embedding(9, 2), layers.MaxPooling1D(40))
    assert inputs.for_prediction(model, [ids()], None)[1].items[0].shape == (None, 2)


def test_metrics_are_built_on_rows_that_are_long_enough():
    model = sequential(layers.Embedding(9, 2), layers.Conv1D(1, 40), layers.GlobalMaxPooling1D())
    model.compile("sgd", "mse", metrics=["mae"])
    label = Sample("label", None, "y", lambda: [1.0], scalar=True)
    KerasScorer(model, Feeder(inputs.signature_of(model, [ids(), label]))).build_metrics()
    assert "mae" in model.get_metrics_result()
