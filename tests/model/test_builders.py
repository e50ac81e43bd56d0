"""Models that come from a function."""

import functools
import itertools
import random
import types

import keras
import numpy as np
import pytest
from keras import layers

import sparktrain
from sparktrain import SparkModel
from sparktrain.errors import ModelError
from sparktrain.model import trial
from sparktrain.model.packing import builders, copies
from sparktrain.model.packing.serialized import SerializedModel
from sparktrain.model.signature import inputs
from sparktrain.spark.shipping import PickledModel
from tests.support.adversaries import gan
from tests.support.twins import Case, compiled, integers, normal
from tests.support.versions import IS_OLDEST_KERAS, skip_on_oldest_keras

X, Y = normal(4), normal(1)


class Wrapper(layers.Layer):
    """Keras cannot save it: an argument is neither plain nor in a get_config."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def call(self, x):
        return self.inner(x)


class Halving(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.1 * 0.5 ** keras.ops.cast(step, "float32")


def unsavable(optimizer=None):
    return compiled(keras.Sequential([Wrapper(layers.Dense(3, "tanh")), layers.Dense(1)]), optimizer)


class Unbuilt(keras.Model):
    def __init__(self, head):
        super().__init__()
        self.embedding, self.head = layers.Embedding(5, 2), head

    def call(self, ids):
        return self.head(keras.ops.mean(self.embedding(ids), axis=1))


class Factors(keras.Model):
    """It is written for ids of shape (batch,)."""

    def __init__(self):
        super().__init__()
        self.users, self.items = layers.Embedding(5, 2, "ones"), layers.Embedding(3, 2, "ones")

    def call(self, x):
        return keras.ops.sum(self.users(x["user"]) * self.items(x["item"]), axis=1, keepdims=True)


def penalized_by_closure():
    model = keras.Sequential([keras.Input((4,)), dense := layers.Dense(1)])
    return compiled(model, loss=lambda y, guess: keras.ops.square(y - guess) + keras.ops.sum(dense.kernel**2))


CASES = {
    "a layer with no config": Case(unsavable, X, Y, as_function=True),
    "a schedule with no config": Case(lambda: unsavable(keras.optimizers.SGD(Halving())), X, Y, as_function=True),
    "subclassed and not built": Case(lambda: compiled(Unbuilt(layers.Dense(1))), integers(5, 3), Y, as_function=True),
    "not built, with single ids": Case(
        lambda: compiled(Factors()), {"user": integers(5), "item": integers(3)}, Y, as_function=True
    ),
    "a loss that holds a layer": Case(penalized_by_closure, X, Y, as_function=True),
}


@pytest.mark.parametrize("name", CASES)
def test_it_trains_as_in_keras(name):
    CASES[name].check()


def copy_of(model, x=X):
    inputs.for_arrays(model, x, Y)
    return PickledModel.of(SerializedModel.pack(model)).open().unpack()


def test_a_model_that_cannot_travel_is_refused_with_this_remedy():
    with pytest.raises(ModelError, match=r"(?s)Keras cannot save.*Or pass SparkModel a function that builds"):
        copy_of(unsavable())


def test_a_copy_has_the_drivers_weights_vocabulary_and_policy():
    def build():
        words = keras.Input((), dtype="string")
        ids = layers.StringLookup(vocabulary=random.sample("abcdefgh", 8))(words)
        (scale := layers.Normalization()).adapt(np.random.rand(9, 2))
        return compiled(keras.Model(words, layers.Dense(1)(scale(layers.Embedding(9, 2)(ids)))))

    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        model = SparkModel(build).model
    finally:
        keras.config.set_dtype_policy("float32")
    x = np.array(list("abcdefghabcd"), object)
    copy = copy_of(model, x)
    assert (copy.layers[-1].dtype_policy.name, keras.config.dtype_policy().name) == ("mixed_bfloat16", "float32")
    np.testing.assert_array_equal(SparkModel(copy).predict(x), SparkModel(model).predict(x))


def test_a_second_stage_reaches_the_copy():
    def build():
        model = unsavable()
        model.layers[0].trainable = False
        return model

    model = SparkModel(build).model
    assert len(copy_of(model).trainable_weights) == 2
    model.layers[0].trainable = True
    model.layers[1].enable_lora(1)
    model.compile(keras.optimizers.Adam(0.25), keras.losses.MeanAbsoluteError("sum"), metrics=["mae"])
    copy = copy_of(model)
    assert [one.name for one in copy.trainable_weights] == [one.name for one in model.trainable_weights]
    assert (type(copy.optimizer), float(copy.optimizer.learning_rate)) == (keras.optimizers.Adam, 0.25)
    assert copy.test_on_batch(X, Y, return_dict=True) == model.test_on_batch(X, Y, return_dict=True)


OTHER = {
    r"layer 0 is Dense\(tanh\) there and Dense\(relu\) here": lambda first: [
        layers.Dense(1, "relu" if first else "tanh")
    ],
    r"kernel\) is float32\[4, 2\] there and float32\[4, 1\] here": lambda first: [layers.Dense(1 if first else 2)],
    r"the rate of layer 0 \(Dropout\) is 0.5 there and 0.1 here": lambda first: [
        layers.Dropout(0.1 if first else 0.5),
        layers.Dense(1),
    ],
    r"kernel_regularizer of layer 0 \(Dense\) is L2, l2=0.25 there and L2, l2=0.5 here": lambda first: [
        layers.Dense(1, kernel_regularizer=keras.regularizers.L2(0.5 if first else 0.25))
    ],
    "bias_constraint .* is NonNeg there and None here": lambda first: [
        layers.Dense(1, bias_constraint=None if first else "non_neg")
    ],
    "optimizer's learning_rate .* is 0.25 there and 0.5 here": lambda first: [
        compiled(keras.Sequential([layers.Dense(1)]), keras.optimizers.SGD(0.5 if first else 0.25))
    ],
    "yet gives other outputs": lambda first: [layers.Lambda(lambda x: x + (1 if first else 9)), layers.Dense(1)],
}


@pytest.mark.parametrize("words", OTHER)
def test_a_function_that_builds_another_model_is_refused_with_the_first_difference(words):
    calls = itertools.count()
    model = SparkModel(lambda: compiled(keras.Sequential([keras.Input((4,)), *OTHER[words](not next(calls))]))).model
    inputs.for_arrays(model, X, Y)
    with pytest.raises(ModelError, match=f"builds another model on a worker.*{words}"):
        SerializedModel.pack(model).unpack()


def test_one_that_compiles_otherwise_is_refused_too():
    losses = iter(["mse", "mae"])
    model = SparkModel(
        lambda: compiled(keras.Sequential([keras.Input((4,)), layers.Dense(1)]), loss=next(losses))
    ).model
    with pytest.raises(ModelError, match="loss is mse here and mae there"):
        SerializedModel.pack(model).unpack()


def test_copies_in_one_process_may_share_only_what_is_frozen():
    base = keras.Sequential([keras.Input((4,)), layers.Dense(3, name="shared"), layers.BatchNormalization()])

    def build():
        return compiled(keras.Sequential([keras.Input((4,)), base, layers.Dense(1)]))

    with pytest.raises(ModelError, match=r"share the weight .*shared/kernel"):
        copies.clone(SparkModel(build).model, {})
    base.trainable = False
    assert len(copies.clone(SparkModel(build).model, {}).trainable_weights) == 2


@pytest.mark.parametrize("part", ["loss", "metrics"])
def test_a_loss_or_metric_that_holds_the_functions_optimizer_is_refused(part):
    def build():
        def warming_up(y, guess):
            return keras.ops.cast(optimizer.iterations, "float32") * (y - guess) ** 2

        optimizer, options = keras.optimizers.SGD(0.1), {part: warming_up if part == "loss" else [warming_up]}
        return compiled(keras.Sequential([keras.Input((4,)), layers.Dense(1)]), optimizer, **options)

    with pytest.raises(ModelError, match=r"holds its optimizer in a closure.*\n.*self\.optimizer"):
        SparkModel(build).fit(X, Y)


def test_an_optimizer_is_found_behind_a_method_and_a_namespace():
    class Net(keras.Sequential):
        share = property(lambda _: options.optimizer.iterations / 100)

    options = types.SimpleNamespace(optimizer=keras.optimizers.SGD(0.1))
    with pytest.raises(ModelError, match="holds its optimizer"):
        trial.require_trainable(compiled(Net([keras.Input((4,)), layers.Dense(1)]), options.optimizer))


def test_a_global_that_is_only_named_like_the_optimizers_attribute_is_not_refused(monkeypatch):
    class Net(keras.Sequential):
        def compute_loss(self, *arguments, **options):
            return super().compute_loss(*arguments, **options) * self.optimizer.learning_rate

    model = compiled(Net([keras.Input((4,)), layers.Dense(1)]))
    monkeypatch.setitem(globals(), "optimizer", model.optimizer)
    trial.require_trainable(model)


def test_averages_of_a_second_optimizer_are_refused():
    (model := gan()).g_optimizer = keras.optimizers.Adam(use_ema=True)
    with pytest.raises(ModelError, match="no other may have use_ema=True"):
        trial.require_trainable(model)


def test_a_list_of_sample_weights_may_skip_an_output_of_a_subclassed_model():
    class Two(keras.Model):
        def call(self, x):
            return [x[:, :1], x[:, 1:2]]

    skip_on_oldest_keras("evaluate takes no None among the weights")
    model, weights = compiled(Two(), loss=["mse", "mae"]), [None, np.linspace(0, 3, len(X), dtype="float32")]
    expected = model.evaluate(X, [Y, 2 * Y], sample_weight=weights, verbose=0, return_dict=True)
    assert SparkModel(model).evaluate(X, [Y, 2 * Y], sample_weight=weights) == pytest.approx(expected)


def test_what_is_no_such_function_is_named():
    with pytest.raises(ModelError, match="must return a Keras 3 model, and returned NoneType"):
        SparkModel(lambda: None)
    with pytest.raises(ModelError, match=r"compiled must build the model with no arguments.*functools\.partial"):
        SparkModel(compiled)
    assert builders.of(SparkModel(functools.partial(unsavable, "adam")).model)
    model = unsavable()
    with pytest.raises(ModelError, match="returns the same model on every call"):
        SerializedModel.pack(SparkModel(lambda: model).model).unpack()


def test_a_file_that_will_not_open_is_an_error_and_still_holds_the_weights(tmp_path, caplog):
    spark_model, path = SparkModel(gan), tmp_path / "gan.keras"
    with pytest.raises(ModelError, match="load_model will not open it"):
        spark_model.save(path)
    (again := gan()).load_weights(path)
    np.testing.assert_equal(again.get_weights(), spark_model.model.get_weights())
    # The oldest Keras saves such a model with a config that lacks its arguments.
    with pytest.raises(ModelError, match="Unable to revive" if IS_OLDEST_KERAS else "holds only weights"):
        sparktrain.load(path, custom_objects={"Gan": type(again)})

    caplog.clear()
    SparkModel(lambda: compiled(keras.Sequential([keras.Input((4,)), layers.Dense(1)]))).save(path)
    assert not caplog.text
    assert sparktrain.load(path).model.count_params() == 5
