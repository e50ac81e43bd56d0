"""The problems that the defaults are chosen on, and one that is held out from that choice."""

import functools
import os
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from pydoc_data.topics import topics

import keras
import numpy as np

from examples import fashion_mnist

Split = tuple[np.ndarray, np.ndarray]
TEXT_ROWS = 2_000_000


@dataclass(frozen=True)
class Task:
    build: Callable[[], keras.Model]
    train: Split
    test: Split
    batch_size: int
    epochs: int = 10
    seeds: int = 3
    regression: bool = False
    xla: bool = True  # Whether that is faster on a CPU.
    # For a model with a schedule: builds it for N workers, as sized for the steps of one of them.
    build_for_worker: Callable[[int], keras.Model] | None = None

    def score(self, model: keras.Model) -> float:
        """Test accuracy in percent; for text, of the next character. For a regression, the RMSE."""
        x, y = self.test
        outputs = (np.asarray(model(x[at : at + 2000])) for at in range(0, len(x), 2000))
        if self.regression:
            return float(np.sqrt(np.mean((np.concatenate(list(outputs)).ravel() - y) ** 2)))
        return 100 * float(np.mean(np.concatenate([one.argmax(-1) for one in outputs]) == y))


def mlp() -> Task:
    """Fashion-MNIST, 784-256-128-10."""
    return Task(fashion_mnist.build_model, *fashion_mnist.load_data(), batch_size=64)


def hot() -> Task:
    """The MLP at 14x14 with SGD and momentum, at a rate that leaves no room for a higher one."""

    def build() -> keras.Model:
        dense = keras.layers.Dense
        model = keras.Sequential([keras.Input((196,)), dense(128, "relu"), dense(64, "relu"), dense(10, "softmax")])
        model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "sparse_categorical_crossentropy")
        return model

    train, test = ((_halved(x).reshape(-1, 196), y) for x, y in fashion_mnist.load_data())
    return Task(build, train, test, batch_size=64)


def cnn() -> Task:
    """Half of Fashion-MNIST at 14x14, two convolutions with batch normalization."""

    def build() -> keras.Model:
        layers = keras.layers
        model = keras.Sequential([keras.Input((14, 14, 1))])
        for filters in (8, 16):
            model.add(layers.Conv2D(filters, 3, strides=filters // 8, use_bias=False))
            model.add(layers.BatchNormalization())
            model.add(layers.ReLU())
        model.add(layers.Flatten())
        model.add(layers.Dense(10, "softmax"))
        model.compile("adam", "sparse_categorical_crossentropy")
        return model

    train, test = ((_halved(x[:30_000]), y[:30_000]) for x, y in fashion_mnist.load_data())
    return Task(build, train, test, batch_size=32, xla=False)


def rnn() -> Task:
    """A GRU that predicts the next character of Python's own language reference, or of the file in $TEXT."""
    if "TEXT" in os.environ:
        with open(os.environ["TEXT"], encoding="utf-8") as file:
            text = file.read()
    else:
        text = " ".join(" ".join(dict.fromkeys(" ".join(topics.values()).split("\n"))).split())
    alphabet, codes = np.unique(list(text), return_inverse=True)
    length = 16
    windows = codes[: len(codes) // (length + 1) * (length + 1)].reshape(-1, length + 1).astype(np.int32)
    held_out = np.arange(len(windows)) % 10 == 0

    def build() -> keras.Model:
        layers = keras.layers
        model = keras.Sequential(
            [
                keras.Input((length,), dtype="int32"),
                layers.Embedding(len(alphabet), 16),
                layers.GRU(64, return_sequences=True, unroll=True),
                layers.Dense(len(alphabet), "softmax"),
            ]
        )
        model.compile(keras.optimizers.Adam(0.002), "sparse_categorical_crossentropy")
        return model

    train, test = ((part[:, :-1], part[:, 1:]) for part in (windows[~held_out], windows[held_out]))
    return Task(build, train, test, batch_size=16)


def text() -> Task:
    """One epoch of 2 million rows: the next character of Python's standard library, from the 12 before it."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    source = " ".join(word for file in files for word in file.read_text(encoding="utf-8").split())
    codes = np.frombuffer(source.encode("utf-32-le"), np.uint32)
    codes = np.minimum(codes - ord(" "), 95).astype(np.int32)  # Printable ASCII, and one symbol for all else.
    windows = np.lib.stride_tricks.sliding_window_view(codes, 13)
    windows = windows[np.random.default_rng(0).permutation(len(windows))[: TEXT_ROWS + 50_000]]
    train, test = ((part[:, :-1].copy(), part[:, -1].copy()) for part in (windows[50_000:], windows[:50_000]))
    return Task(_text_model, train, test, batch_size=64, epochs=1)


def cosine() -> Task:
    """`text` with a warm-up over 2% of the steps, from zero to 0.002, and then cosine decay."""

    def build(workers: int = 1) -> keras.Model:
        steps = TEXT_ROWS // 64 // workers
        warm = steps // 50
        return _text_model(
            keras.optimizers.schedules.CosineDecay(0.0, steps - warm, warmup_target=0.002, warmup_steps=warm)
        )

    return replace(text(), build=build, build_for_worker=build)


def _text_model(rate=0.001) -> keras.Model:
    layers = keras.layers
    model = keras.Sequential([keras.Input((12,), dtype="int32"), layers.Embedding(96, 12), layers.Flatten()])
    for units, activation in ((192, "relu"), (96, "relu"), (96, "softmax")):
        model.add(layers.Dense(units, activation))
    model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy")
    return model


def _short(rows: int, epochs: int, optimizer: Callable[[], keras.Optimizer]) -> Task:
    def build() -> keras.Model:
        model = fashion_mnist.build_model()
        model.compile(optimizer(), "sparse_categorical_crossentropy")
        return model

    (x, y), test = fashion_mnist.load_data()
    return Task(build, (x[:rows], y[:rows]), test, batch_size=32, epochs=epochs, seeds=5)


def lstm() -> Task:
    """The next value of a sine from the 8 before it, as 330 + 100 x that value. A constant scores 70.8."""

    def build() -> keras.Model:
        layers = keras.layers
        model = keras.Sequential([keras.Input((8, 1)), layers.LSTM(16), layers.Dense(32, "relu"), layers.Dense(1)])
        model.compile(keras.optimizers.Adam(0.02), "mse")
        return model

    windows = np.lib.stride_tricks.sliding_window_view(np.sin(np.arange(1208) / 5).astype(np.float32), 9)
    rows = windows[:, :8, None].copy(), 330 + 100 * windows[:, 8]
    return Task(build, rows, rows, batch_size=32, epochs=25, seeds=6, regression=True, xla=False)


def attention() -> Task:
    """Held out. A vision transformer on Fashion-MNIST in 16 patches, with layer normalization, dropout and RMSprop."""

    def build() -> keras.Model:
        layers = keras.layers
        patches = keras.Input((16, 49))
        # A kernel for each patch's place, which stands in for an embedding of positions.
        x = layers.EinsumDense("bpi,pio->bpo", (16, 32), bias_axes="po")(patches)
        normal = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(2, 16)(normal, normal)
        x = x + layers.Dense(32)(layers.Dense(64, "gelu")(layers.LayerNormalization()(x)))
        x = layers.Dropout(0.1)(layers.GlobalAveragePooling1D()(layers.LayerNormalization()(x)))
        model = keras.Model(patches, layers.Dense(10, "softmax")(x))
        model.compile(keras.optimizers.RMSprop(), "sparse_categorical_crossentropy")
        return model

    train, test = (
        (x.reshape(-1, 4, 7, 4, 7).transpose(0, 1, 3, 2, 4).reshape(-1, 16, 49), y)
        for x, y in fashion_mnist.load_data()
    )
    return Task(build, train, test, batch_size=24, epochs=2)


def _halved(images: np.ndarray) -> np.ndarray:
    return images.reshape(-1, 14, 2, 14, 2, 1).mean((2, 4))


TASKS = {
    **{task.__name__: task for task in (text, cosine, mlp, cnn, rnn, hot, lstm, attention)},
    "short-adam": functools.partial(_short, 1500, 3, lambda: keras.optimizers.Adam(1e-4)),
    "short-sgd": functools.partial(_short, 1000, 10, lambda: keras.optimizers.SGD(0.2)),
}
