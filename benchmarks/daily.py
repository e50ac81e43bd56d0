"""Five daily fits of a click model, each from the day before's file, against five fits in one Keras process."""

import argparse
import os
import statistics
import sys
import tempfile
from pathlib import Path

os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)

import keras
import numpy as np

import sparktrain
from benchmarks import contenders
from benchmarks.tasks import TASKS

DAYS = 5
OPTIMIZERS = {
    "Adam": lambda: keras.optimizers.Adam(0.003),
    "Adagrad": lambda: keras.optimizers.Adagrad(0.1),
    "Ftrl": lambda: keras.optimizers.Ftrl(0.1),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--seeds", type=int, default=3)
    options, task = parser.parse_args(), TASKS["clicks"]()
    days = list(zip(*(np.array_split(part, DAYS) for part in task.train), strict=True))
    contenders.session(options.workers)
    for name in options.optimizers:
        ours, theirs = [], []
        for seed in range(options.seeds):
            keras.utils.set_random_seed(seed)
            model = task.build()
            model.compile(OPTIMIZERS[name](), model.loss, steps_per_execution=32)
            with tempfile.TemporaryDirectory() as folder:
                model.save(file := Path(folder, "model.keras"))
                for day in days:
                    model.fit(*day, batch_size=task.batch_size, verbose=0)
                    spark_model = sparktrain.load(file, num_workers=options.workers, seed=seed)
                    spark_model.fit(*day, batch_size=task.batch_size, output=file, verbose=0)
            ours.append(task.score(spark_model.model))
            theirs.append(task.score(model))
        each = ", ".join(f"{mine:.2f} against {other:.2f}" for mine, other in zip(ours, theirs, strict=True))
        print(f"{name}: {statistics.median(np.subtract(theirs, ours)):+.2f} points of AUC behind ({each})", flush=True)


if __name__ == "__main__":
    main()
