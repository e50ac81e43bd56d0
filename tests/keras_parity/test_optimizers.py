"""Every optimizer of Keras, with its options and schedules, trained by Keras and by one worker."""

import inspect

import keras
import numpy as np
import pytest
from keras import layers, optimizers
from keras.optimizers import schedules

from sparktrain import SparkModel
from sparktrain.errors import ModelError
from tests.support.twins import Case, compiled, normal
from tests.support.versions import IS_OLDEST_KERAS
from tests.support.worker import Bench


def sgd(rate=0.05, **options):
    return optimizers.SGD(rate, **options)


def exempt(optimizer):
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


class Sign(optimizers.SGD):
    def __init__(self, learning_rate=0.01, factor=1.0, **options):
        super().__init__(learning_rate, **options)
        self.factor = factor

    def update_step(self, gradient, variable, learning_rate):
        super().update_step(self.factor * keras.ops.sign(gradient), variable, learning_rate)


class WholeSign(Sign):
    def get_config(self):
        return {**super().get_config(), "factor": self.factor}


class Forgetful(schedules.LearningRateSchedule):
    def __init__(self, rate=0.01):
        self.rate = rate

    def __call__(self, step):
        return self.rate

    def get_config(self):
        return {}


# Options differ from their defaults, so that one which is lost on the way to the worker shows.
COMPARED = {
    "Adadelta": lambda: optimizers.Adadelta(5.0, 0.8, 1e-5, clipvalue=0.2),
    "Adafactor": lambda: optimizers.Adafactor(0.05, -0.5, clip_threshold=0.5, relative_step=False),
    "Adagrad": lambda: optimizers.Adagrad(schedules.InverseTimeDecay(0.1, 2, 1.0, staircase=True), 0.3, clipnorm=0.5),
    "Adam": lambda: optimizers.Adam(0.05, 0.8, 0.9, 1e-3, amsgrad=True, global_clipnorm=0.5),
    "Adamax": lambda: optimizers.Adamax(0.05, 0.7, 0.9, weight_decay=0.5),
    "AdamW": lambda: exempt(optimizers.AdamW(0.05, 0.5)),
    "Ftrl": lambda: optimizers.Ftrl(0.1, -0.4, 0.2, 0.01, 0.02, 0.03, 0.1),
    "Lamb": lambda: optimizers.Lamb(0.05, 0.8, 0.9, loss_scale_factor=8.0),
    "Lion": lambda: optimizers.Lion(schedules.PiecewiseConstantDecay([0, 2], [0.1, 0.05, 0.01]), 0.8, 0.9),
    "LossScaleOptimizer": lambda: optimizers.LossScaleOptimizer(sgd(), 4.0, dynamic_growth_steps=2),
    "Muon": lambda: optimizers.Muon(0.05, momentum=0.8, ns_steps=2, adam_lr_ratio=0.5),
    "Nadam": lambda: optimizers.Nadam(schedules.PolynomialDecay(0.1, 3, 0.01, power=2.0), 0.8, 0.9),
    "RMSprop": lambda: optimizers.RMSprop(schedules.CosineDecayRestarts(0.1, 2, 1.5, 0.8), 0.8, 0.5, centered=True),
    "ScheduleFreeAdamW": lambda: optimizers.ScheduleFreeAdamW(0.05, 0.8, warmup_steps=2),
    "SGD": lambda: sgd(
        schedules.CosineDecay(0.01, 2, 0.1, warmup_target=0.1, warmup_steps=1), momentum=0.8, nesterov=True
    ),
    "gradient accumulation": lambda: sgd(schedules.ExponentialDecay(0.1, 1, 0.5), gradient_accumulation_steps=2),
    "use_ema": lambda: sgd(use_ema=True, ema_momentum=0.7),
    "use_ema, wrapped and overwriting": lambda: optimizers.LossScaleOptimizer(
        optimizers.Adam(0.1, use_ema=True, ema_momentum=0.6, ema_overwrite_frequency=3), 4.0
    ),
    "one's own": lambda: WholeSign(factor=3.0),
}
REFUSED = {
    "MultiOptimizer": (lambda: optimizers.MultiOptimizer(optimizers.OptimizerMap(sgd())), "without MultiOptimizer"),
    "a forgotten option": (lambda: Sign(factor=3.0), "optimizer.factor is 3 here and 1 there"),
    "a forgetful schedule": (lambda: sgd(Forgetful(0.5)), "rate is 0.5 here and 0.01 there"),
}
BASE_CLASSES = {"Optimizer", "LearningRateSchedule"}
if IS_OLDEST_KERAS:  # These came later.
    del COMPARED["Muon"], COMPARED["ScheduleFreeAdamW"], REFUSED["MultiOptimizer"]


def case(optimizer):
    def build():
        stack = [keras.Input((4,)), layers.Dense(2, bias_initializer="ones")]
        return compiled(keras.Sequential(stack), optimizer())

    return Case(build, normal(4), normal(2))


@pytest.mark.parametrize("name", COMPARED)
def test_optimizers_train_as_in_keras(name):
    one = case(COMPARED[name])
    one.same_training(*one.by_us(), *one.by_keras())


@pytest.mark.parametrize("name", REFUSED)
def test_an_optimizer_that_would_give_other_weights_is_refused_by_name(name):
    optimizer, words = REFUSED[name]
    one = case(optimizer)
    with pytest.raises(ModelError, match=words):
        SparkModel(one.model()).fit(one.x, one.y)


def test_every_optimizer_and_schedule_of_keras_is_compared_or_refused():
    classes = [one for module in (optimizers, schedules) for one in vars(module).values() if inspect.isclass(one)]
    known = {one.__name__ for one in classes if issubclass(one, keras.Optimizer | schedules.LearningRateSchedule)}
    made = [make() for make in (*COMPARED.values(), *(make for make, _ in REFUSED.values()))]
    met = {type(part).__name__ for one in made for part in (one, one._learning_rate)}
    assert known - met == BASE_CLASSES


@pytest.mark.skipif(IS_OLDEST_KERAS, reason="This Keras has no such optimizer")
def test_a_late_worker_whose_optimizer_keeps_a_copy_of_the_weights_does_not_undo_the_training():
    x = normal(4, rows=128)
    y = x[:, :2] * 3
    model = case(lambda: optimizers.ScheduleFreeAdamW(0.2)).model()
    bench = Bench(model, x, y, workers=2, slots=1, epochs=8, batch_size=8, scale_learning_rate=False)
    loops, errors = [bench.loop(0)], []
    while bench.state.ledger.closed_epoch() < 4:
        next(loops[0])
    loops.append(bench.loop(1))
    while loops := [loop for loop in loops if next(loop, None) is not None]:
        errors.append(np.mean(np.square(bench.merged()(x) - y)))
    assert bench.state.ledger.records["1"].progress.rows_trained >= 128
    assert max(errors) < 1  # The untrained model's is about 9.
