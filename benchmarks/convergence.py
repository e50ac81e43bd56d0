"""How far behind one Keras process does each setting end? Real training, on a simulated clock or on real Spark.

python -m benchmarks.convergence --tasks text --workers 8 32 64 --settings default all-reduce
python -m benchmarks.convergence --tasks cosine --workers 8 --settings default worker-sized --spark
"""

import argparse
import functools
import os
import statistics
import sys

os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", TF_NUM_INTRAOP_THREADS="1", TF_NUM_INTEROP_THREADS="1")
os.environ.update(OPENBLAS_NUM_THREADS="1", SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)

import keras
import numpy as np

from benchmarks import baselines, contenders
from benchmarks.simulation import Simulation
from benchmarks.tasks import TASKS, Task
from sparktrain import SparkModel, optimizers, settings

SETTINGS = {
    "default": {},
    "all-reduce": {},  # The baseline of that name.
    "worker-sized": {},  # With the task's schedule sized for the steps of one worker.
    "lockstep": {},  # As under a callback that steers. Simulated only.
    "int8": {"compression": "int8"},
    "adagrad": {"optimizer": "adagrad"},
    "nesterov": {"optimizer": "nesterov"},
    "average": {"optimizer": "average"},
    "no-gain": {"optimizer": optimizers.Adam(learning_rate=1.0)},
    "even-gain": {"optimizer": optimizers.Adam(learning_rate=2.2)},
    "unscaled": {"scale_learning_rate": False},
    "synchronous": {"mode": "synchronous"},
    "epoch": {"frequency": "epoch"},
    "every-16": {"frequency": 16},
    "every-32": {"frequency": 32},
    "batch": {"frequency": "batch"},
    "gradients": {"frequency": "batch", "optimizer": optimizers.GradientAdam()},
}


def simulated(task: Task, build, setting: str, workers: int, epochs: int, seeds: range, spread: float):
    simulation, training = Simulation(build, *task.train, task.batch_size), settings.training(**SETTINGS[setting])
    for seed in seeds:
        throughputs = np.random.default_rng(seed).uniform(1 - spread, 1 + spread, workers)
        model, state = simulation.run(training, throughputs, epochs, seed, lockstep=setting == "lockstep")
        yield task.score(model), (state.rounds.shortest, state.rounds.longest)


def on_spark(task: Task, build, setting: str, workers: int, epochs: int, seeds: range):
    """The master has a slot for each worker, so all run at once."""
    spark = contenders.session(workers)
    for seed in seeds:
        keras.utils.set_random_seed(seed)
        spark_model = SparkModel(build(), num_workers=workers, **SETTINGS[setting])
        spark_model.fit(*task.train, epochs=epochs, batch_size=task.batch_size, verbose=0)
        yield task.score(spark_model.model), (spark_model.report.shortest_round, spark_model.report.longest_round)
    spark.stop()


def compare(name: str, options: argparse.Namespace) -> None:
    task = TASKS[name]()
    epochs, seeds = options.epochs or task.epochs, range(options.seeds or task.seeds)
    alone = [baselines.one_process(task, epochs, seed) for seed in seeds]

    def show(label: str, scores: list[float], note: str = "") -> None:
        median, each = statistics.median(scores), " ".join(f"{score:.2f}" for score in scores)
        gap = " RMSE" if task.regression else f"%  {statistics.median(alone) - median:5.2f} points behind"
        print(f"{name:10} {label:26} {median:6.2f}{gap}  ({each}) {note}", flush=True)

    show("one Keras process", alone)
    run = on_spark if options.spark else functools.partial(simulated, spread=options.spread)
    for workers in options.workers:
        for setting in options.settings:
            label = f"{workers} workers, {setting}"
            if setting == "all-reduce":
                show(label, [baselines.all_reduce(task, epochs, seed, workers) for seed in seeds])
            elif setting != "worker-sized" or task.build_for_worker:
                build = functools.partial(task.build_for_worker, workers) if setting == "worker-sized" else task.build
                scores, rounds = zip(*run(task, build, setting, workers, epochs, seeds), strict=True)
                show(label, list(scores), f"rounds of {min(rounds)[0]} to {max(one[1] for one in rounds)} steps")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--workers", nargs="+", type=int, default=[2, 8, 32])
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=["default"])
    parser.add_argument("--epochs", type=int, help="default: the task's own")
    parser.add_argument("--seeds", type=int, help="default: the task's own")
    parser.add_argument("--spread", type=float, default=0.15, help="how much workers' speeds differ (default: 0.15)")
    parser.add_argument("--spark", action="store_true", help="train on real Spark, not in the simulator")
    options = parser.parse_args()
    for name in options.tasks:
        compare(name, options)


if __name__ == "__main__":
    main()
