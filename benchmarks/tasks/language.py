"""Tasks on text that comes with Python: its standard library, and its language reference."""

import os
import re
import sysconfig
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import keras
import numpy as np
from keras import layers
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.tasks.task import CLASSES, Task, split, warm_up_and_cosine

TEXT_ROWS = 2_000_000


def transformer() -> Task:
    """The next character at each of 24 positions, of the file in $TEXT or else of the standard library.

    Two pre-norm blocks of width 48. AdamW with a clipped norm, a warm-up and a cosine.
    """
    text = Path(os.environ["TEXT"]).read_text(encoding="utf-8") if "TEXT" in os.environ else _library()[:1_115_000]
    alphabet, codes = np.unique(list(text), return_inverse=True)
    length, batch_size, codes = 24, 16, codes.astype(np.int32)
    parts = sliding_window_view(codes[60_000:], length + 1)[::7], codes[:60_000].reshape(-1, length + 1)
    train, test = ((part[:, :-1].copy(), part[:, 1:].copy()) for part in parts)

    def build() -> keras.Model:
        ids = keras.Input((length,), dtype="int32")
        x = layers.Embedding(len(alphabet), 48)(ids) + layers.Embedding(length, 48)(_positions(ids, length))
        for _ in range(2):
            normal = layers.LayerNormalization()(x)
            x = x + layers.MultiHeadAttention(2, 24)(normal, normal, use_causal_mask=True)
            x = x + layers.Dense(48)(layers.Dense(96, "relu")(layers.LayerNormalization()(x)))
        model = keras.Model(ids, layers.Dense(len(alphabet), "softmax")(layers.LayerNormalization()(x)))
        rate = warm_up_and_cosine(0.004, len(train[0]) // batch_size, 0.04)
        model.compile(keras.optimizers.AdamW(rate, weight_decay=0.05, global_clipnorm=1.0), CLASSES)
        return model

    return Task(build, train, test, batch_size, epochs=1)


def pairs() -> Task:
    """Ids with a long tail: do two of the library's 10,000 commonest words stand within two words of each other?"""
    _, ids, counts = np.unique(re.findall(r"[a-z]+", _library().lower()), return_inverse=True, return_counts=True)
    ids = np.argsort(np.argsort(-counts, kind="stable"))[ids]
    ids = ids[ids < 10_000].astype(np.int32)
    near = np.concatenate([np.stack([ids[:-gap], ids[gap:]], 1) for gap in (1, 2)])
    drawn = np.stack([near[:, 0], np.random.default_rng(0).permutation(near[:, 1])], 1)
    labels = np.repeat(np.float32([1, 0]), len(near))

    def build() -> keras.Model:
        both = keras.Input((2,), dtype="int32")
        first, second = (layers.Embedding(10_000, 16)(both[:, at]) for at in range(2))
        hidden = layers.Dense(32, "relu")(layers.Concatenate()([first * second, first, second]))
        model = keras.Model(both, layers.Dense(1, "sigmoid")(hidden))
        model.compile(keras.optimizers.Adam(0.002), "binary_crossentropy")
        return model

    return Task(build, *split(np.concatenate([near, drawn]), labels, 100_000), batch_size=256, epochs=1)


def rnn() -> Task:
    """A GRU that predicts the next character of the language reference, with Adam."""
    text = " ".join(" ".join(dict.fromkeys(" ".join(topics.values()).split("\n"))).split())
    alphabet, codes = np.unique(list(text), return_inverse=True)
    length = 16
    windows = codes[: len(codes) // (length + 1) * (length + 1)].reshape(-1, length + 1).astype(np.int32)
    held_out = np.arange(len(windows)) % 10 == 0

    def build() -> keras.Model:
        model = keras.Sequential(
            [
                keras.Input((length,), dtype="int32"),
                layers.Embedding(len(alphabet), 16),
                layers.GRU(64, return_sequences=True, unroll=True),
                layers.Dense(len(alphabet), "softmax"),
            ]
        )
        model.compile(keras.optimizers.Adam(0.002), CLASSES)
        return model

    train, test = ((part[:, :-1], part[:, 1:]) for part in (windows[~held_out], windows[held_out]))
    return Task(build, train, test, batch_size=16)


def text() -> Task:
    """One epoch of 2 million rows: the next character of the standard library, from the 12 before it. Adam."""
    codes = np.frombuffer(_library().encode("utf-32-le"), np.uint32)
    codes = np.minimum(codes - ord(" "), 95).astype(np.int32)  # Printable ASCII, and one symbol for all else.
    windows = sliding_window_view(codes, 13)
    windows = windows[np.random.default_rng(0).permutation(len(windows))[: TEXT_ROWS + 50_000]]
    train, test = ((part[:, :-1].copy(), part[:, -1].copy()) for part in (windows[50_000:], windows[:50_000]))
    return Task(_text_model, train, test, batch_size=64, epochs=1)


def cosine() -> Task:
    """`text` with a warm-up over 2% of the steps, from zero to 0.002, and then cosine decay."""
    return replace(text(), build=lambda: _text_model(warm_up_and_cosine(0.002, TEXT_ROWS // 64, 0.02)))


def _text_model(rate: Any = 0.001) -> keras.Model:
    model = keras.Sequential([keras.Input((12,), dtype="int32"), layers.Embedding(96, 12), layers.Flatten()])
    for units, activation in ((192, "relu"), (96, "relu"), (96, "softmax")):
        model.add(layers.Dense(units, activation))
    model.compile(keras.optimizers.Adam(rate), CLASSES)
    return model


def _positions(ids: Any, length: int) -> Any:
    """0, 1, 2, ... for each row."""
    return keras.ops.minimum(keras.ops.cumsum(keras.ops.ones_like(ids), axis=1) - 1, length - 1)


def _library() -> str:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return " ".join(word for file in files for word in file.read_text(encoding="utf-8").split())
