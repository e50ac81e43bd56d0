"""The peak memory of the driver and its server together, for a large model with checkpoints and `output`."""

import argparse
import contextlib
import os
import sys
import tempfile
import threading
import time

os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable, TF_CPP_MIN_LOG_LEVEL="3")

import keras
import numpy as np
import psutil

import sparktrain
from benchmarks.contenders import session
from sparktrain import optimizers
from sparktrain.driver import memory
from sparktrain.model.frameworks import handle_of

LAYERS, FEATURES, ROWS = 8, 32, 256


def build(width: int) -> keras.Model:
    layers = [keras.layers.Dense(width, "relu") for _ in range(LAYERS + 1)]
    model = keras.Sequential([keras.Input((FEATURES,)), *layers, keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(1e-5), "mse")
    return model


def peaks(width: int, options: argparse.Namespace) -> tuple[list[int], keras.Model]:
    """Resident bytes at their most: of the driver, of the server, and of both together. Also the model."""
    most, done, driver, began = [0, 0, 0], threading.Event(), psutil.Process(), time.monotonic()

    def watch() -> None:
        shown = [0, 0]
        while not done.wait(0.01):
            with contextlib.suppress(psutil.Error):
                arbiters = [one for one in driver.children() if "sparktrain.server" in one.cmdline()]
                servers = [process for one in arbiters for process in (one, *one.children())]
                now = [driver.memory_info().rss, sum(process.memory_info().rss for process in servers)]
                if options.trace and abs(now[0] - shown[0]) + abs(now[1] - shown[1]) > 150 << 20:
                    shown = now
                    print(f"{time.monotonic() - began:5.1f} s: driver {now[0] >> 20} MiB, server {now[1] >> 20} MiB")
                most[:] = map(max, most, [*now, sum(now)])

    (watcher := threading.Thread(target=watch)).start()
    x = np.random.default_rng(0).normal(size=(ROWS, FEATURES)).astype("float32")
    model = build(width)
    with tempfile.TemporaryDirectory() as folder:
        spark_model = sparktrain.SparkModel(
            model, frequency=2, compression=options.compression, jit_compile=False, scale_learning_rate=False
        )
        spark_model.fit(x, x[:, 0], epochs=4, checkpoint_dir=f"{folder}/run", output=f"{folder}/m.keras", verbose=0)
    done.set()
    watcher.join()
    return most, model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=200)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--compression", choices=["int8"])
    parser.add_argument("--trace", action="store_true", help="print the memory whenever it has changed much")
    options = parser.parse_args()
    session(options.workers)
    floors, _ = peaks(8, options)
    found, model = peaks(round((options.megabytes * 1e6 / 4 / LAYERS) ** 0.5), options)
    size = 4 * model.count_params()
    print(f"In sizes of a {size / 1e6:.0f} MB model, above the same fit of a tiny one:")
    for name, peak, floor in zip(("driver", "server", "together (target: 10)"), found, floors, strict=True):
        print(f"  {name:22} {(peak - floor) / size:.1f}")
    allowed = memory.Room(handle_of(model).layout(), optimizers.Adam()).needed(options.workers)
    print(f"  {'the check allows for':22} {1 + allowed / size:.1f}")  # The model itself is there before the check.


if __name__ == "__main__":
    main()
