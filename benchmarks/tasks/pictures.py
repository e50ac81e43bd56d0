"""Tasks on Fashion-MNIST."""

import functools
from collections.abc import Callable

import keras
import numpy as np
from keras import layers

from benchmarks.tasks.task import CLASSES, Split, Task, warm_up_and_cosine
from examples import fashion_mnist


def mlp() -> Task:
    """784-256-128-10, with Adam."""
    return Task(fashion_mnist.build_model, *fashion_mnist.load_data(), batch_size=64)


def hot() -> Task:
    """An MLP at 14x14 with SGD and momentum, at a learning rate that leaves no room for a higher one."""

    def build() -> keras.Model:
        dense = layers.Dense
        model = keras.Sequential([keras.Input((196,)), dense(128, "relu"), dense(64, "relu"), dense(10, "softmax")])
        model.compile(keras.optimizers.SGD(0.1, momentum=0.9), CLASSES)
        return model

    return Task(build, *_halved(196), batch_size=64)


def resnet() -> Task:
    """Ten dense residual blocks with batch normalization. SGD with momentum, weight decay, a warm-up and a cosine."""
    (train, test), epochs, batch_size = _halved(196), 4, 64

    def build() -> keras.Model:
        # At Keras's momentum of 0.99, the statistics would trail the weights in the few steps of all-reduce.
        pixels, normalization = keras.Input((196,)), functools.partial(layers.BatchNormalization, momentum=0.9)
        x = layers.Dense(48)(pixels)
        for _ in range(10):
            branch = x
            for _ in range(2):
                branch = layers.Dense(48, use_bias=False)(layers.ReLU()(normalization()(branch)))
            x = x + branch
        model = keras.Model(pixels, layers.Dense(10, "softmax")(layers.ReLU()(normalization()(x))))
        rate = warm_up_and_cosine(0.05, epochs * len(train[0]) // batch_size, 0.05)
        model.compile(keras.optimizers.SGD(rate, momentum=0.9, weight_decay=5e-3), CLASSES)
        return model

    return Task(build, train, test, batch_size, epochs)


def autoencoder() -> Task:
    """196-128-16-128-196, with Adam."""

    def build() -> keras.Model:
        sizes = (128, "relu"), (16, None), (128, "relu"), (196, "sigmoid")
        model = keras.Sequential([keras.Input((196,)), *(layers.Dense(*size) for size in sizes)])
        model.compile("adam", "mse")
        return model

    return Task(build, *((x, x) for x, _ in _halved(196)), batch_size=64, epochs=8, measure="MSE")


def cnn() -> Task:
    """Half of the rows at 14x14, two convolutions with batch normalization, and Adam."""

    def build() -> keras.Model:
        model = keras.Sequential([keras.Input((14, 14, 1))])
        for filters in (8, 16):
            model.add(layers.Conv2D(filters, 3, strides=filters // 8, use_bias=False))
            model.add(layers.BatchNormalization())
            model.add(layers.ReLU())
        model.add(layers.Flatten())
        model.add(layers.Dense(10, "softmax"))
        model.compile("adam", CLASSES)
        return model

    return Task(build, *((x[:30_000], y[:30_000]) for x, y in _halved(14, 14, 1)), batch_size=32, xla=False)


def attention() -> Task:
    """A vision transformer on 16 patches, with layer normalization, dropout and RMSprop."""

    def build() -> keras.Model:
        patches = keras.Input((16, 49))
        # A kernel for each patch's place, which stands in for an embedding of positions.
        x = layers.EinsumDense("bpi,pio->bpo", (16, 32), bias_axes="po")(patches)
        normal = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(2, 16)(normal, normal)
        x = x + layers.Dense(32)(layers.Dense(64, "gelu")(layers.LayerNormalization()(x)))
        x = layers.Dropout(0.1)(layers.GlobalAveragePooling1D()(layers.LayerNormalization()(x)))
        model = keras.Model(patches, layers.Dense(10, "softmax")(x))
        model.compile(keras.optimizers.RMSprop(), CLASSES)
        return model

    train, test = (
        (x.reshape(-1, 4, 7, 4, 7).transpose(0, 1, 3, 2, 4).reshape(-1, 16, 49), y)
        for x, y in fashion_mnist.load_data()
    )
    return Task(build, train, test, batch_size=24, epochs=2)


def short_adam() -> Task:
    """`mlp` on 1,500 rows for 3 epochs, with Adam at 0.0001."""
    return _short(1500, 3, lambda: keras.optimizers.Adam(1e-4))


def short_sgd() -> Task:
    """`mlp` on 1,000 rows, with plain SGD at 0.2."""
    return _short(1000, 10, lambda: keras.optimizers.SGD(0.2))


def _short(rows: int, epochs: int, optimizer: Callable[[], keras.Optimizer]) -> Task:
    def build() -> keras.Model:
        model = fashion_mnist.build_model()
        model.compile(optimizer(), CLASSES)
        return model

    (x, y), test = fashion_mnist.load_data()
    return Task(build, (x[:rows], y[:rows]), test, batch_size=32, epochs=epochs)


def _halved(*shape: int) -> list[Split]:
    """The pictures at 14x14, each in `shape`."""
    return [(np.mean(x.reshape(-1, 14, 2, 14, 2), (2, 4)).reshape(-1, *shape), y) for x, y in fashion_mnist.load_data()]
