import keras
import numpy as np
import pytest
from keras import layers

from sparktrain.errors import ModelError
from sparktrain.model import weights


def sequential(*stack):
    return keras.Sequential([keras.Input((3,)), *stack])


def test_each_weight_gets_its_position_and_role():
    partly = layers.Dense(2)
    model = sequential(
        layers.Normalization(),
        layers.BatchNormalization(),
        layers.Dropout(0.5),
        layers.BatchNormalization(trainable=False),
        keras.Sequential([layers.Dense(2)]),
        partly,
    )
    model.layers[4].trainable = partly.bias.trainable = False
    layout = weights.layout_of(model)
    assert [weight.key for weight in layout.weights] == list(map(str, range(len(model.weights))))
    assert [weight.role for weight in layout.weights] == [
        *["fixed"] * 3,
        *["trainable", "trainable", "statistic", "variance"],
        *["fixed"] * 6,
        *["trainable", "fixed"],
    ]


def test_models_with_the_same_shapes_differ_by_their_activations():
    relu, again, tanh = (weights.layout_of(sequential(layers.Dense(2, name))) for name in ("relu", "relu", "tanh"))
    assert relu.difference(again) is None
    assert "Dense(tanh)" in relu.difference(tanh)


def test_what_is_read_is_a_copy_until_it_is_written():
    model = sequential(layers.Dense(2))
    _, tensors = weights.starting_point(model)
    tensors["1"] += 5
    assert model.get_weights()[1].tolist() == [0, 0]
    weights.write(model, tensors)
    assert model.get_weights()[1].tolist() == [5, 5]


def test_a_model_that_cannot_be_trained_is_refused():
    with pytest.raises(ModelError, match="no trainable weights"):
        weights.starting_point(sequential(layers.Dense(2, trainable=False)))
    with pytest.raises(ModelError, match=r"tensor 1 \(.*bias\) holds NaN"):
        weights.starting_point(sequential(layers.Dense(2, bias_initializer=keras.initializers.Constant(np.nan))))
