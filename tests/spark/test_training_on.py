"""What a fit leaves in the model and its files, and what the next fit starts from."""

import keras
import numpy as np
import pytest
from keras import layers, ops, optimizers
from keras.optimizers import schedules

import sparktrain
from sparktrain import SparkModel
from sparktrain.errors import CheckpointError, ModelError
from sparktrain.model import own_optimizers

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("spark")]

X = np.random.default_rng(0).normal(size=(320, 4)).astype("float32")
Y = X @ np.array([[1], [-2], [0.5], [0]], "float32")


def linear(optimizer, loss="mse", kind=keras.Sequential):
    keras.utils.set_random_seed(0)
    model = kind([keras.Input((4,)), layers.Dense(1)])
    model.compile(optimizer, loss)
    return model


def test_ftrl_keeps_what_an_earlier_fit_has_learned(tmp_path):
    model = keras.Sequential([keras.Input((1,), dtype="int32"), layers.Embedding(40, 1), layers.Flatten()])
    model.compile(optimizers.Ftrl(0.5), keras.losses.BinaryCrossentropy(from_logits=True))
    ids = np.arange(4000) % 20
    y, twin, file = (ids % 2).astype("float32"), keras.models.clone_model(model), tmp_path / "model.keras"
    twin.compile(optimizers.Ftrl(0.5), model.loss)
    SparkModel(model, num_workers=2).fit(ids, y, output=file)
    (second := sparktrain.load(file, num_workers=2)).fit(ids + 20, y)
    for day in (ids, ids + 20):
        twin.fit(day, y, verbose=0)
    assert second.evaluate(ids, y)["loss"] < twin.evaluate(ids, y, verbose=0) + 0.05 < 0.4


def test_ftrl_with_l1_leaves_idle_weights_at_exactly_zero():
    x = np.random.default_rng(0).normal(size=(8000, 200)).astype("float32")
    model = keras.Sequential([keras.Input((200,)), layers.Dense(1, use_bias=False)])
    model.compile(optimizers.Ftrl(0.5, l1_regularization_strength=5.0), "mse")
    SparkModel(model, num_workers=2).fit(x, x[:, :4].sum(axis=1), epochs=2)
    kernel = model.get_weights()[0].ravel()
    assert kernel[:4] == pytest.approx(1, abs=0.1)
    assert np.count_nonzero(kernel[4:]) <= 5


def test_the_file_has_the_runs_step_and_the_moments(tmp_path, recwarn):
    model, seen = linear(optimizers.Adam(schedules.ExponentialDecay(0.05, 100, 0.5))), []
    watch = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(int(model.optimizer.iterations)))
    SparkModel(model, num_workers=2).fit(X, Y, epochs=5, batch_size=8, callbacks=[watch], output=tmp_path / "m.keras")
    loaded = keras.models.load_model(tmp_path / "m.keras")
    assert seen == [40, 80, 120, 160, 200]
    assert int(loaded.optimizer.iterations) == 200
    assert float(loaded.optimizer.learning_rate) == pytest.approx(0.05 / 4)
    assert all(one.numpy().any() for one in loaded.optimizer.variables)
    assert not [one for one in recwarn if "Skipping" in str(one.message)]


def test_a_resumed_run_goes_on_with_the_state_and_the_step_as_keras_would(tmp_path):
    def build():
        return linear(optimizers.Adam(schedules.CosineDecay(0.05, 80)))

    (twin := build()).fit(X, Y, epochs=6, shuffle=False, verbose=0)
    options, first = {"checkpoint_dir": tmp_path, "shuffle": False}, build()
    SparkModel(first).fit(X, Y, epochs=2, **options)
    assert int(first.optimizer.iterations) == 20
    SparkModel(first).fit(X, Y, epochs=4, **options)
    SparkModel(other := build()).fit(X, Y, epochs=6, **options)
    with pytest.warns(UserWarning, match="none of the 6"):
        SparkModel(late := build()).fit(X, Y, epochs=6, **options)
    for model in (other, late):
        assert int(model.optimizer.iterations) == 60
        for ours, theirs in zip(
            model.optimizer.variables + model.weights, twin.optimizer.variables + twin.weights, strict=True
        ):
            np.testing.assert_allclose(ours.numpy(), theirs.numpy(), 1e-3, 1e-5)


def test_a_run_that_a_callback_stops_brings_its_state_back():
    model = linear(optimizers.Adam(0.01))
    stop = keras.callbacks.EarlyStopping("loss", patience=1, min_delta=100)
    SparkModel(model, num_workers=2).fit(X, Y, epochs=9, callbacks=[stop])
    assert int(model.optimizer.iterations) == 20
    assert own_optimizers.read_state(model)["0/0/1"].all()


def test_accumulated_gradients_do_not_rewind_the_schedule():
    model = linear(optimizers.SGD(schedules.PiecewiseConstantDecay([48], [0.1, 0.001]), gradient_accumulation_steps=4))
    SparkModel(model).fit(X, Y, batch_size=5)
    before = model.get_weights()[0]
    SparkModel(model).fit(X, -Y, batch_size=5)
    assert 0 < np.abs(model.get_weights()[0] - before).max() < 0.2
    assert int(model.optimizer.iterations) == 32


class PhasedIn(keras.Sequential):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        share = ops.clip((ops.cast(self.optimizer.iterations, "float32") - 150) / 50, 0, 1)
        return ops.mean((y_pred - 5 * share) ** 2)


def test_a_loss_reads_the_runs_step(tmp_path):
    model = linear(optimizers.SGD(0.1), None, PhasedIn)
    SparkModel(model, num_workers=2).fit(X, Y, epochs=7, batch_size=9)
    assert float(np.mean(model(X))) == pytest.approx(5, abs=0.1)
    assert SparkModel(model).fit(X, Y, output=tmp_path / "model.keras").history["loss"][0] < 0.01


def test_a_loss_that_holds_the_optimizer_itself_is_refused():
    def warming_up(y, guess):
        return ops.minimum(ops.cast(optimizer.iterations, "float32") / 100, 1) * (y - guess) ** 2

    with pytest.raises(ModelError, match=r"holds its optimizer in a closure.*\n.*self\.optimizer"):
        SparkModel(linear(optimizer := optimizers.SGD(0.1), warming_up)).fit(X, Y)


def test_a_constraint_that_was_set_after_the_build_is_trained_under():
    model = linear(optimizers.SGD(0.1))
    model.layers[0].kernel.constraint = keras.constraints.NonNeg()
    history = SparkModel(model, num_workers=2).fit(X, Y, epochs=3)
    assert history.history["loss"][-1] == pytest.approx(model.evaluate(X, Y, verbose=0), rel=0.1)
    assert history.history["loss"][-1] > 3


class Averaged(keras.Model):
    """It predicts with a frozen copy of what it trains."""

    def __init__(self, every=1, **options):
        super().__init__(**options)
        self.every, self.online, self.target = every, layers.Dense(1), layers.Dense(1, trainable=False)
        for layer in (self.online, self.target):
            layer.build((None, 4))
        self.seen = self.add_weight((), "zeros", "int32", trainable=False)
        self.total = self.add_weight((), "zeros", trainable=False)
        self.covariance = self.add_weight((), "zeros", trainable=False, name="moving_covariance")
        self.built = True

    def call(self, x, training=False):
        return self.online(x) if training else self.target(x)

    def train_step(self, data):
        logs = super().train_step(data)
        self.seen.assign_add(ops.shape(data[0])[0])
        self.total.assign_add(1.0)
        self.covariance.assign(0.5 * self.covariance - 1)
        is_due = ops.equal(ops.mod(self.total, self.every), 0) | ((self.every > 1) & (self.total > self.every))
        for copy, weight in zip(self.target.weights, self.online.weights, strict=True):
            copy.assign(ops.where(is_due, 0.5 * (copy + weight), copy))
        return logs

    def get_config(self):
        return {"every": self.every}


@pytest.mark.parametrize("every", [1, 10], ids=["at once", "later than any trial"])
def test_whatever_training_changes_comes_back(every):
    (model := Averaged(every)).compile(optimizers.SGD(0.1), "mse")
    SparkModel(model, num_workers=2).fit(X, Y, epochs=8, batch_size=16)
    assert np.abs(model(X) - Y).max() < 0.05
    assert (int(model.seen), float(model.total)) == (8 * 320, pytest.approx(160, abs=8))
    assert float(model.covariance) == pytest.approx(-2, abs=0.01)


def test_a_checkpoint_never_answers_for_another_model(tmp_path):
    def pinball(quantile):
        return lambda y, guess: keras.ops.maximum(quantile * (y - guess), (quantile - 1) * (y - guess))

    def fit(model, epochs=1):
        return SparkModel(model).fit(X, Y, epochs=epochs, checkpoint_dir=tmp_path)

    fit(trained := SparkModel(lambda: linear(optimizers.SGD(0.1), pinball(0.1))).model)
    others = {
        "optimizer.learning_rate is 0.1 there and 0.01 here": (optimizers.SGD(0.01), pinball(0.1)),
        "optimizer is SGD there and Adam here": (optimizers.Adam(0.1), pinball(0.1)),
        r"loss.constants is \[0.1\] there and \[0.9\] here": (optimizers.SGD(0.1), pinball(0.9)),
        "loss is <lambda> there and mae here": (optimizers.SGD(0.1), "mae"),
    }
    for words, parts in others.items():
        for epochs in (1, 2):
            with pytest.raises(CheckpointError, match=f"{words}.*\n.*resume=False"):
                fit(SparkModel(lambda parts=parts: linear(*parts)).model, epochs)
    trained.compile(optimizers.Adam(0.01), "mae")  # The model that holds its weights may go on in another way.
    assert fit(trained, 2).epoch == [0, 1]


class Scaled(layers.Layer):
    def __init__(self, factor=1.0, **options):
        super().__init__(**options)
        self.factor = factor

    def call(self, x):
        return x * self.factor

    def get_config(self):
        return {}


class Hidden(Scaled):
    def __init__(self, factor=1.0, **options):
        super().__init__(**options)
        self._factor = factor

    def call(self, x):
        return x * self._factor


def ending_in(layer):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(1), layer])
    model.compile(optimizers.SGD(0.001), "mse")
    return SparkModel(model)


def test_a_model_that_its_file_or_a_worker_would_not_give_back_is_refused(tmp_path):
    with pytest.raises(ModelError, match=r"copy on a worker would not be the model.*differs in its outputs"):
        ending_in(Hidden(10.0)).fit(X, Y)
    spark_model, file = ending_in(Scaled(10.0)), tmp_path / "model.keras"
    with pytest.raises(ModelError, match=r"come back from its \.keras file as another.*\n.*get_config"):
        spark_model.fit(X, Y, output=file)
    spark_model.fit(X, Y)
    with pytest.raises(ModelError, match="load_model will not open it"):
        spark_model.save(file)
    with pytest.raises(ModelError, match="holds only weights"):
        sparktrain.load(file, custom_objects={"Scaled": Scaled})
    (again := ending_in(Scaled(10.0)).model).load_weights(file)
    np.testing.assert_allclose(again(X), spark_model.model(X))
