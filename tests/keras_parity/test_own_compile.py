"""Models whose class overrides `compile`, trained by Keras and by one worker."""

import keras
import pytest

from sparktrain import SparkModel, optimizers
from sparktrain.errors import ModelError, SettingError
from sparktrain.model.packing import builders
from tests.support.adversaries import Gan, SavableGan, distiller, gan, network
from tests.support.rehearsal import Rehearsal
from tests.support.twins import Case, integers, normal

X, CLASSES = normal(4), integers(3)


class ListedGan(SavableGan):
    """Its optimizers are in a dict, and its loss is a lambda."""

    def compile(self, d_optimizer, g_optimizer, loss_function):
        keras.Model.compile(self, optimizer=None)
        self._both, self.loss_function = {"d": d_optimizer, "g": g_optimizer}, lambda y, z: keras.ops.mean((y - z) ** 2)
        self.d_loss, self.g_loss = keras.metrics.Mean("d_loss"), keras.metrics.Mean("g_loss")

    d_optimizer, g_optimizer = property(lambda self: self._both["d"]), property(lambda self: self._both["g"])


class Weighting:
    def __call__(self, loss):
        return 0.5 * loss


class Weighted(keras.Sequential):
    """Its compile sets a private number, a list of losses and an object that Keras knows nothing of."""

    def compile(self, optimizer, **options):
        super().compile(optimizer, **options)
        self._power, self.terms, self.weighting = 2, [keras.losses.Huber(0.1)], Weighting()

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return self.weighting(self.terms[0](x[:, :1], y_pred) + keras.ops.mean(y_pred**self._power))


def weighted():
    (model := Weighted([keras.Input((4,)), keras.layers.Dense(1)])).compile(keras.optimizers.SGD(0.1))
    return model


def decaying():
    return gan(SavableGan, keras.optimizers.schedules.ExponentialDecay(0.05, 1, 0.5))


def with_a_later_rate():
    model = gan(SavableGan)
    model.d_optimizer.learning_rate = 0.3
    return model


CASES = {
    "a GAN from a function": Case(gan, X, as_function=True, predicts=False),
    "a GAN with a config": Case(lambda: gan(SavableGan), X, predicts=False),
    "a GAN with a schedule": Case(decaying, X, predicts=False),
    "a GAN whose rate was set after compile": Case(with_a_later_rate, X, predicts=False),
    "a GAN with no model.optimizer": Case(lambda: gan(ListedGan), X, predicts=False),
    "attributes of any kind": Case(weighted, X),
    "a distiller with a frozen teacher": Case(distiller, X, CLASSES, as_function=True),
}


@pytest.mark.parametrize("name", CASES)
def test_they_train_as_in_keras(name):
    CASES[name].check()


def test_the_history_of_two_workers_is_that_of_the_models_own_trackers():
    history = Rehearsal(builders.model_from(gan, "A test"), normal(4, rows=64), None, workers=2, epochs=2).fit()
    assert list(history) == ["d_loss", "g_loss"]
    assert all(0.1 < value < 3 for values in history.values() for value in values)


def test_a_callback_that_sets_the_rate_of_one_of_them_is_refused():
    model = gan(SavableGan)
    halve = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: model.g_optimizer.learning_rate.assign(0.01))
    with pytest.raises(SettingError, match=r"set the rate of another optimizer than model\.optimizer"):
        Rehearsal(model, X, None, epochs=2, callbacks=[halve]).fit()


class Toggling(Gan):
    def train_step(self, real):
        self.discriminator.trainable = True
        return super().train_step(real)


class Uncompiled(Gan):
    def compile(self, d_optimizer, *_):
        self.d_optimizer = d_optimizer


def toggling():
    model = gan(Toggling)
    model.discriminator.trainable = False
    return model


def test_what_cannot_work_is_refused_by_name():
    with pytest.raises(ModelError, match=r"Toggling\.train_step trains .*kernel, which is frozen now"):
        SparkModel(toggling).fit(X)
    with pytest.raises(ModelError, match=r"Uncompiled\.compile must call super\(\)\.compile\(\)"):
        SparkModel(lambda: gan(Uncompiled)).fit(X)
    with pytest.raises(ModelError, match=r"Under GradientAdam .* several optimizers"):
        SparkModel(gan, optimizer=optimizers.GradientAdam(), frequency="batch").fit(X)
    with pytest.raises(ModelError, match="not compiled"):
        SparkModel(Gan(network(2, 4), network(4, 1))).fit(X)
