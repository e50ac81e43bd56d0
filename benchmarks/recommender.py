"""The MovieLens example on real Spark, against the same model with plain Embeddings in one Keras process."""

import argparse
import os
import statistics
import time

os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import numpy as np
from pyspark.sql import SparkSession

from benchmarks.serving import verdict
from examples import movielens
from sparktrain import SparkModel

TARGET = 0.02


def rmse(model: keras.Model, x: dict[str, np.ndarray], y: np.ndarray) -> float:
    return float(np.sqrt(np.mean((np.asarray(model(x))[:, 0] - y) ** 2)))


def plain(seed: int, epochs: int) -> float:
    """Its ids are numbered from 0, so that its tables are no larger than they must be."""
    train, test = movielens.ratings(seed)
    known = {of: np.union1d(train[of], test[of]) for of in ("user", "movie")}
    x, x_test = ({of: np.searchsorted(ids, rows[of]) for of, ids in known.items()} for rows in (train, test))
    keras.utils.set_random_seed(seed)
    model = movielens.recommender(
        float(train.rating.mean()),
        lambda of, width, **options: keras.layers.Embedding(len(known[of]), width, **options),
    )
    model.fit(x, train.rating.to_numpy(), epochs=epochs, batch_size=movielens.BATCH_SIZE, verbose=0)
    return rmse(model, x_test, test.rating.to_numpy())


def on_spark(seed: int, epochs: int, workers: int) -> float:
    train, test = movielens.ratings(seed)
    x, x_test = ({of: rows[of].to_numpy() for of in ("user", "movie")} for rows in (train, test))
    keras.utils.set_random_seed(seed)
    model = movielens.recommender(float(train.rating.mean()), movielens.on_server)
    SparkModel(model, num_workers=workers, seed=seed).fit(
        x, train.rating.to_numpy(), epochs=epochs, batch_size=movielens.BATCH_SIZE, verbose=0
    )
    return rmse(model, x_test, test.rating.to_numpy())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[2])
    parser.add_argument("--epochs", type=int, default=movielens.EPOCHS)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()

    SparkSession.builder.master(f"local[{max(options.workers)}]").config("spark.ui.enabled", "false").getOrCreate()
    reference = [plain(seed, options.epochs) for seed in range(options.seeds)]
    print(f"Plain Keras: test RMSE {' '.join(f'{one:.4f}' for one in reference)}", flush=True)
    for workers in options.workers:
        started = time.monotonic()
        found = [on_spark(seed, options.epochs, workers) for seed in range(options.seeds)]
        gaps = [ours - theirs for ours, theirs in zip(found, reference, strict=True)]
        print(
            f"{workers} workers: test RMSE {' '.join(f'{one:.4f}' for one in found)}; above plain Keras by "
            f"{statistics.median(gaps):+.4f} at the median and {max(gaps):+.4f} at most: {verdict(max(gaps) <= TARGET)}"
            f" ({(time.monotonic() - started) / options.seeds:.0f} s a fit)",
            flush=True,
        )


if __name__ == "__main__":
    main()
