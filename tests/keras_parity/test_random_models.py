"""Models drawn at random: one worker equals Keras, through a save, a load and a second fit."""

import random

import keras
import numpy as np
import pytest
from keras import constraints, layers, optimizers, regularizers
from keras.optimizers import schedules

import sparktrain
from sparktrain import SparkModel

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("spark")]

OPTIMIZERS = ["Adam", "Ftrl", "Adagrad", "Nadam", "SGD", "RMSprop", "AdamW", "Adafactor", "Adamax", "Adadelta", "Lamb"]
OPTIONS = [{}, {"clipnorm": 0.5}, {"gradient_accumulation_steps": 3}, {"use_ema": True, "ema_momentum": 0.8}]
RATES = [0.02, schedules.ExponentialDecay(0.05, 4, 0.5), schedules.CosineDecay(0.03, 30)]
LOSSES = ["mse", "huber", "log_cosh", "binary_crossentropy", "kl_divergence", "poisson"]
CONSTRAINTS = [None, constraints.MaxNorm(0.7), constraints.NonNeg(), constraints.UnitNorm()]
BLOCKS = [
    lambda: layers.Dense(3, "tanh", kernel_regularizer=regularizers.L2(0.01)),
    lambda: layers.Dense(3, "gelu", activity_regularizer=regularizers.L2(0.01)),
    lambda: layers.Dense(3, "elu", trainable=False),
    lambda: layers.Conv1D(3, 2, padding="causal", activation="tanh"),
    lambda: layers.GRU(3, return_sequences=True),
    lambda: layers.SimpleRNN(3, return_sequences=True),
    lambda: layers.EinsumDense("abc,cd->abd", (4, 3), "softsign"),
    lambda: layers.PReLU("ones"),
    layers.LayerNormalization,
]
X = np.random.default_rng(0).normal(size=(2, 40, 4, 3)).astype("float32")
Y = np.random.default_rng(1).uniform(0.1, 0.9, (2, 40, 2)).astype("float32")


def drawn(seed):
    keras.utils.set_random_seed(seed)
    rng = random.Random(seed)
    # After a bias, batch normalization would leave that a gradient of mere rounding, which Adam blows up.
    first = [layers.BatchNormalization(momentum=0.7)] if rng.random() < 0.5 else []
    head = layers.Dense(2, "sigmoid", kernel_constraint=rng.choice(CONSTRAINTS))
    body = [block() for block in rng.sample(BLOCKS, 2)]
    model = keras.Sequential([keras.Input((4, 3)), *first, *body, layers.Flatten(), head])
    kind, options = getattr(optimizers, OPTIMIZERS[seed % len(OPTIMIZERS)]), rng.choice(OPTIONS)
    options = options | ({"momentum": 0.8} if kind in (optimizers.SGD, optimizers.RMSprop) else {})
    model.compile(kind(rng.choice(RATES), **options), rng.choice(LOSSES), metrics=["mae"], jit_compile=False)
    return model


@pytest.mark.parametrize("seed", range(len(OPTIMIZERS)))
def test_one_worker_equals_keras(seed, tmp_path):
    """Shards have an order of their own, so there an epoch is one batch. Odd seeds keep the rows' order."""
    options = {"epochs": 2, "batch_size": 16, "shuffle": False} if seed % 2 else {"epochs": 5, "batch_size": 40}
    ours, theirs, file = SparkModel(drawn(seed), jit_compile=False), drawn(seed), tmp_path / "model.keras"
    theirs.run_eagerly = True
    for x, y in zip(X, Y, strict=True):
        history = ours.fit(x, y, output=file, **options).history
        for name, values in theirs.fit(x, y, verbose=0, **options).history.items():
            np.testing.assert_allclose(history[name], values, 1e-3, 1e-4, err_msg=name)
        ours = sparktrain.load(file, jit_compile=False)
    found, expected = (model.weights + model.optimizer.variables for model in (ours.model, theirs))
    for mine, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(mine.numpy(), other.numpy(), 2e-3, 2e-4, err_msg=other.path)
