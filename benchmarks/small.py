"""Fits that are mostly overhead, in a warm session, against Keras's time for the same. They take turns.

tiny: 2,000 rows, 3 epochs and 2 workers, each time with a new model.
sparse: 3,000 rows of HashingTF's 262,144 features, which Keras gets as a SciPy matrix through a sparse Input.
"""

import argparse
import os
import statistics
import sys
import time

os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable, TF_CPP_MIN_LOG_LEVEL="3")

import keras
import numpy as np
import scipy.sparse
from pyspark.ml.feature import HashingTF

import sparktrain
from benchmarks.contenders import session

EPOCHS = 3


def classifier(features: int, width: int, *, sparse: bool = False) -> keras.Model:
    layers = [keras.layers.Dense(width, "relu"), keras.layers.Dense(2, "softmax")]
    model = keras.Sequential([keras.Input((features,), sparse=sparse), *layers])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def tiny(spark):
    x = np.random.default_rng(0).normal(size=(2000, 20)).astype("float32")
    y = (x[:, 0] > x[:, 1]).astype(int)
    return (
        spark.createDataFrame(list(zip(x.tolist(), y.tolist(), strict=True)), "features array<float>, label int"),
        x,
        y,
    )


def sparse(spark):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=3000)
    texts = [([f"w{word}" for word in rng.integers(20_000, size=40)] + [f"c{label}"], int(label)) for label in y]
    frame = HashingTF(inputCol="words", outputCol="features").transform(
        spark.createDataFrame(texts, ["words", "label"])
    )
    rows = [row.features for row in frame.collect()]
    edges = np.cumsum([0, *(len(row.indices) for row in rows)])
    parts = np.concatenate([row.values for row in rows]), np.concatenate([row.indices for row in rows]), edges
    return frame, scipy.sparse.csr_matrix(parts, (len(rows), rows[0].size), "float32"), y


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=["tiny", "sparse"], default=["tiny", "sparse"])
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    spark = session(2)
    for case in options.cases:
        make, width = {"tiny": (tiny, 64), "sparse": (sparse, 8)}[case]
        (frame, x, y), turns = make(spark), []
        for turn in range(options.repeats + 1):  # The first warms the session up.
            models = [
                classifier(x.shape[1], width + turn * (case == "tiny"), sparse=case == "sparse") for _ in range(2)
            ]
            marks = [time.perf_counter()]
            theirs = models[0].fit(x, y, epochs=EPOCHS, verbose=0).history["accuracy"][-1]
            marks.append(time.perf_counter())
            ours = sparktrain.SparkModel(models[1]).fit(frame, epochs=EPOCHS, verbose=0).history["accuracy"][-1]
            turns.append(np.diff([*marks, time.perf_counter()]))
        plain, spread = (statistics.median(column) for column in zip(*turns[1:], strict=True))
        print(
            f"{case}: Keras {plain:.2f} s and {theirs:.1%}, sparktrain {spread:.2f} s and {ours:.1%}: "
            f"{spread / plain:.2f}x"
        )


if __name__ == "__main__":
    main()
