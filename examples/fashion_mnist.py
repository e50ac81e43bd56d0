"""Train 784-256-128-10 on Fashion-MNIST (Zalando Research) and leave the model wherever --output says.

scripts/submit examples/fashion_mnist.py --output fashion.keras
scripts/submit --master "local-cluster[2,1,2048]" examples/fashion_mnist.py --output hdfs://HOST:PORT/fashion.keras
"""

import argparse
import gzip
import sys
from pathlib import Path

import numpy as np

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")  # From the package dataset-fashion-mnist.

Split = tuple[np.ndarray, np.ndarray]


def load_data(folder: Path | None = None) -> tuple[Split, Split]:
    """(train, test), each as 784 pixels from 0 to 1 and a class index per image."""
    if folder is None and not DEBIAN_FOLDER.is_dir():
        import keras

        try:
            train, test = keras.datasets.fashion_mnist.load_data()
        except Exception as error:
            sys.exit(f"Cannot download Fashion-MNIST ({error}). Install dataset-fashion-mnist, or pass --data.")
    else:
        train, test = (_read_split(folder or DEBIAN_FOLDER, name) for name in ("train", "t10k"))
    return _scaled(*train), _scaled(*test)


def build_model():
    import keras

    layers = keras.layers
    model = keras.Sequential(
        [keras.Input((784,)), layers.Dense(256, "relu"), layers.Dense(128, "relu"), layers.Dense(10, "softmax")],
        name="fashion",
    )
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a Fashion-MNIST classifier on Spark.")
    parser.add_argument("--output", default="fashion.keras", help="a local path or a URI such as hdfs://...")
    parser.add_argument("--data", type=Path, help="a folder with the four idx files, gzipped or not")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--workers", type=int, help="default: as many task slots as the fit can use")
    parser.add_argument("--checkpoint-dir", help="the same command then resumes after a failure")
    options = parser.parse_args()

    from pyspark.sql import SparkSession

    import sparktrain

    # First of all: in cluster mode, YARN gives up on a driver that takes 100 s to make its session.
    spark = SparkSession.builder.appName("sparktrain Fashion-MNIST").getOrCreate()
    # Under spark-submit the default is INFO, whose hundreds of lines bury the results.
    spark.sparkContext.setLogLevel(spark.sparkContext.getConf().get("spark.log.level", "WARN"))
    train, test = load_data(options.data)
    try:
        spark_model = sparktrain.SparkModel(build_model(), num_workers=options.workers)
        spark_model.fit(
            *train,
            epochs=options.epochs,
            batch_size=options.batch_size,
            output=options.output,
            checkpoint_dir=options.checkpoint_dir,
        )
    except sparktrain.SparkTrainError as error:
        sys.exit(str(error))

    for worker in spark_model.report.workers:
        print(f"Worker {worker.worker}: {worker.rows} rows on {worker.host} ({worker.device})")
    print(f"Pushes applied: {spark_model.report.pushes_applied}")
    _, accuracy = sparktrain.load(options.output).model.evaluate(*test, batch_size=1024, verbose=0)
    print(f"Test accuracy: {accuracy:.2%}")
    spark.stop()  # Left to the JVM's exit, a local cluster ends in pages of stack traces.


def _read_split(folder: Path, name: str) -> Split:
    def read(stem: str, header: int) -> np.ndarray:
        if (path := folder / f"{stem}.gz").is_file():
            return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)
        if (path := folder / stem).is_file():
            return np.frombuffer(path.read_bytes(), np.uint8, offset=header)
        sys.exit(f"{folder} has neither {stem}.gz nor {stem}.")

    return read(f"{name}-images-idx3-ubyte", 16), read(f"{name}-labels-idx1-ubyte", 8)


def _scaled(images: np.ndarray, labels: np.ndarray) -> Split:
    return images.reshape(-1, 784) / np.float32(255), labels.astype(np.int32)


if __name__ == "__main__":
    main()
