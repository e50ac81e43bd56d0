import pickle
import subprocess
import sys

import keras
import numpy as np
import pytest
from keras import layers

from sparktrain.errors import ModelError
from sparktrain.model import schedules
from sparktrain.model.packing.serialized import RULES, SerializedModel
from sparktrain.spark.shipping import PickledModel

USERS_MODULE = """
import keras
from shop_helpers import double

@keras.saving.register_keras_serializable("shop")
class Scale(keras.layers.Layer):
    def build(self, shape):
        self.factor = self.add_weight(shape=(), initializer="ones")
    def call(self, x):
        return double(x) * self.factor

class Block(keras.layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.inner = keras.layers.Dense(3, bent, kernel_regularizer=Penalty())
    def build(self, shape):
        self.inner.build(shape)
    def call(self, x):
        return self.inner(x)

class Penalty(keras.regularizers.Regularizer):
    def __call__(self, x):
        return keras.ops.sum(x * x)
    def get_config(self):
        return {}

class Steady(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.25
    def get_config(self):
        return {}

def bent(x):
    return x * keras.ops.abs(x)

def quartic(y_true, y_pred):
    return (y_true - y_pred) ** 4

def gap(y_true, y_pred):
    return keras.ops.abs(y_true - y_pred)

def build():
    model = keras.Sequential([keras.Input((2,)), Scale(), Block(), keras.layers.Dense(1, bent)])
    model.compile(keras.optimizers.SGD(Steady()), quartic, metrics=[gap])
    return model
"""

EXECUTOR = """
import pickle, sys, numpy as np
from sparktrain.spark.sources import frames
from sparktrain.spark.sources import pairs
shipment = pickle.load(sys.stdin.buffer)
assert "keras" not in sys.modules, "Keras was imported before the task could choose its GPU."
model = shipment.open().unpack()
print(model.evaluate(np.ones((1, 2)), np.ones((1, 1), "float32"), verbose=0)[0], float(model.optimizer.learning_rate))
"""


def compiled(*stack, optimizer="sgd"):
    model = keras.Sequential([keras.Input((2,)), *stack])
    model.compile(optimizer, "mse")
    return model


def test_the_users_code_is_found_and_reaches_a_process_that_lacks_their_modules(tmp_path, monkeypatch):
    (tmp_path / "shop.py").write_text(USERS_MODULE)
    (tmp_path / "shop_helpers.py").write_text("def double(x):\n    return 2 * x\n")
    monkeypatch.syspath_prepend(tmp_path)
    model = __import__("shop").build()
    loss = model.evaluate(np.ones((1, 2)), np.ones((1, 1), "float32"), verbose=0)[0]

    serialized = SerializedModel.pack(model)
    assert set(serialized.custom_objects) == {
        "shop>Scale",
        "Scale",
        "Block",
        "Penalty",
        "Steady",
        "bent",
        "quartic",
        "gap",
        RULES,
    }
    assert schedules.has_schedule(model)
    sent = pickle.dumps(PickledModel.of(serialized))
    result = subprocess.run([sys.executable, "-c", EXECUTOR], input=sent, capture_output=True, timeout=120)
    assert result.returncode == 0, result.stderr.decode()
    assert list(map(float, result.stdout.split())) == pytest.approx([loss, 0.25])


def test_variables_frozen_singly_stay_frozen():
    model = compiled(layers.Dense(2), layers.BatchNormalization(), layers.Dense(1, trainable=False))
    model.layers[0].bias.trainable = False
    copy = SerializedModel.pack(model).unpack()
    assert [weight.name for weight in copy.trainable_weights] == ["kernel", "gamma", "beta"]
    np.testing.assert_array_equal(copy.get_weights()[0], model.get_weights()[0])


def test_a_rate_set_after_compile_and_loss_scaling_are_kept():
    model = compiled(layers.Dense(1), optimizer=keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(0.5)))
    model.optimizer.learning_rate = 0.125
    optimizer = SerializedModel.pack(model).optimizers[0].new({})
    assert (type(optimizer), float(optimizer.learning_rate)) == (keras.optimizers.LossScaleOptimizer, 0.125)


def test_a_layer_that_forgets_its_options_is_refused():
    class Forgetful(layers.Dense):
        def get_config(self):
            return {**super().get_config(), "activation": "linear"}

    with pytest.raises(ModelError, match=r"changes when it is saved and loaded.*get_config"):
        SerializedModel.pack(compiled(Forgetful(1, "relu"))).unpack()


def test_lambdas_travel_with_their_globals_and_closures_and_the_model_keeps_its_own():
    shift, square = np.array([1.0, 2.0]), lambda x: keras.ops.square(x)
    model = compiled(layers.Lambda(square), layers.Lambda(lambda x: x + shift), layers.Activation(lambda x: -x))
    copy = PickledModel.of(SerializedModel.pack(model)).open().unpack()
    assert copy(np.array([[2.0, 3.0]])).numpy().tolist() == [[-5, -11]]
    assert model.layers[0].function is square


def test_a_lambda_as_loss_or_metric_travels_with_its_globals():
    model, batch = compiled(layers.Dense(1)), (np.ones((1, 2)), np.ones((1, 1), "float32"))
    model.compile("sgd", lambda y, p: keras.ops.square(y - p), metrics=[lambda y, p: keras.ops.abs(y - p)])
    copy = PickledModel.of(SerializedModel.pack(model)).open().unpack()
    assert copy.test_on_batch(*batch, return_dict=True) == model.test_on_batch(*batch, return_dict=True)


def test_a_lambda_that_a_layer_makes_for_itself_is_not_sent():
    class Block(layers.Dense):
        def __init__(self, **options):
            super().__init__(**options)
            self.twice, self.steps = lambda x: self.steps["plain"](2 * x), {"plain": lambda x: x @ self.kernel}

        def call(self, x):
            return self.twice(x)

    model = compiled(Block(units=1))
    copy = PickledModel.of(SerializedModel.pack(model)).open().unpack()
    assert copy(np.ones((1, 2))) == model(np.ones((1, 2)))


def test_code_that_cannot_be_sent_is_named(tmp_path):
    with open(tmp_path / "log", "w") as log:

        def chatty(x):
            log.write("called")
            return x

        with pytest.raises(ModelError, match=r"own code \(chatty\) cannot be sent"):
            PickledModel.of(SerializedModel.pack(compiled(layers.Dense(1, chatty))))


def test_attributes_that_get_config_forgets_and_functions_of_one_name_arrive_as_they_are():
    class Pinball(keras.Loss):
        def __init__(self, q=0.5, **options):
            super().__init__(**options)
            self.q = q

        def call(self, y, guess):
            return self.q * (y - guess)

    class Scale(layers.Layer):
        def __init__(self, **options):
            super().__init__(**options)
            self.by = [1.0]

        def call(self, x):
            return x * self.by[0]

    def adding(amount):
        def add(x):
            return x + amount

        return add

    model = compiled(scale := Scale(), layers.Activation(adding(1)), layers.Activation(adding(10)))
    scale.by = [3.0]
    model.compile("sgd", Pinball(0.9))
    copy = PickledModel.of(SerializedModel.pack(model)).open().unpack()
    assert (copy.loss.q, copy(np.ones((1, 2))).numpy().tolist()) == (0.9, [[14, 14]])
    assert model.layers[1].activation.__name__ == "add"
