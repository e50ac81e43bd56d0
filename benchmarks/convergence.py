"""How far behind all-reduce does each setting end? Real training, on a simulated clock or on real Spark.

python -m benchmarks.convergence --tasks search --workers 8 --seeds 1
python -m benchmarks.convergence --tasks pairs --workers 32 --settings default slow int8
python -m benchmarks.convergence --tasks hot --set state.merging.rate.POWER=0.5
python -m benchmarks.convergence --tasks transformer --workers 8 --spark

`--workers 0` takes as many as a fit would of 64 task slots, and compares with one Keras process.
"""

import argparse
import ast
import functools
import importlib
import json
import math
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", TF_NUM_INTRAOP_THREADS="1", TF_NUM_INTEROP_THREADS="1")
os.environ.update(OPENBLAS_NUM_THREADS="1", SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1")
os.environ.setdefault("KERAS_BACKEND", "tensorflow" if "--spark" in sys.argv else "jax")
if os.environ["KERAS_BACKEND"] == "jax":  # With oneDNN's products, small models train twice as fast on a CPU.
    os.environ["XLA_FLAGS"] = (
        "--xla_cpu_use_onednn=true --xla_cpu_experimental_onednn_custom_call=true --xla_cpu_multi_thread_eigen=false "
        "--xla_cpu_experimental_ynn_fusion_type= --xla_cpu_prefer_vector_width=512"
    )

import keras
import numpy as np

from benchmarks import baselines, contenders
from benchmarks.simulation import Simulation
from benchmarks.tasks import HELD_OUT, SEARCH, TASKS, Task
from sparktrain import SparkModel, optimizers, settings
from sparktrain.state.workload import useful_workers
from sparktrain.worker import overlap

SLOTS, SPREAD = 64, 0.15  # Workers' speeds differ by that much either way.
SETTINGS = {
    "default": {},
    "slow": {},  # One worker in four has a third of the speed. Simulated only.
    "lockstep": {},  # As under a callback that steers. Simulated only.
    "int8": {"compression": "int8"},
    "int4": {"compression": "int4"},
    "slow-link": {"compression": "int4"},  # And every reply is late. Simulated only.
    "adagrad": {"optimizer": "adagrad"},
    "nesterov": {"optimizer": "nesterov"},
    "average": {"optimizer": "average"},
    "no-moments": {"optimizer": optimizers.Average(learning_rate=None)},
    "no-gain": {"optimizer": optimizers.Adam(learning_rate=1.0)},
    "unscaled": {"scale_learning_rate": False},
    "synchronous": {"mode": "synchronous"},
    "epoch": {"frequency": "epoch"},
    "every-16": {"frequency": 16},
    "gradients": {"frequency": "batch", "optimizer": optimizers.GradientAdam()},
}

Result = tuple[float, int]  # A score, and the pushes that it took.


def simulated(task: Task, simulation: Simulation, setting: str, workers: int, seed: int) -> Result:
    paces = np.random.default_rng(seed).uniform(1 - SPREAD, 1 + SPREAD, workers)
    if setting == "slow":
        paces[3::4] *= 3
    training = settings.training(**SETTINGS[setting])
    late = setting == "slow-link"
    with mock.patch.object(overlap, "SMALLEST_BYTES", 0 if late else overlap.SMALLEST_BYTES):
        model, state = simulation.run(training, paces, task.epochs, seed, lockstep=setting == "lockstep", late=late)
    if state.failure:
        print(f"{state.failure}.")
    return task.score(model), state.counters["applied"]


def on_spark(task: Task, setting: str, workers: int, seed: int) -> Result:
    """The master has a slot for each worker, so all run at once."""
    spark = contenders.session(workers)
    keras.utils.set_random_seed(seed)
    spark_model = SparkModel(task.build(), num_workers=workers, **SETTINGS[setting])
    spark_model.fit(*task.train, epochs=task.epochs, batch_size=task.batch_size, verbose=0)
    spark.stop()
    return task.score(spark_model.model), spark_model.report.pushes_applied


def remembered(folder: Path | None, name: str, compute: Callable[[int], float], seed: int) -> float:
    if not folder:
        return compute(seed)
    folder.mkdir(parents=True, exist_ok=True)
    if not (file := folder / f"{name}-{seed}.json").exists():
        file.write_text(json.dumps(compute(seed)))
    return json.loads(file.read_text())


def compare(name: str, options: argparse.Namespace) -> Iterator[str]:
    task, seeds = TASKS[name](), range(options.seeds)
    run = functools.partial(on_spark, task)
    if not options.spark:
        run = functools.partial(simulated, task, Simulation(task.build, *task.train, task.batch_size))
    useful = min(SLOTS, useful_workers(math.ceil(len(task.train[0]) / task.batch_size) * task.epochs))
    for asked in options.workers:
        workers, rivals = (asked, asked) if asked else (useful, 1)
        rival_of = functools.partial(baselines.all_reduce, task, rivals)
        scores = [remembered(options.baselines, f"{name}-{rivals}", rival_of, seed) for seed in seeds]
        rival, baseline = "all-reduce" if asked else "one process", statistics.median(scores)
        for setting in options.settings:
            started = time.perf_counter()
            scores, pushes = zip(*(run(setting, workers, seed) for seed in seeds), strict=True)
            score, each = statistics.median(scores), " ".join(f"{one:.4g}" for one in scores)
            yield (
                f"{name + '*' * (name in HELD_OUT):12} {workers:2} {setting:9} {task.behind(score, baseline):+6.2f} "
                f"behind {rival}'s {task.measure} of {baseline:.4g} ({each}), {statistics.median(pushes):.0f} pushes, "
                f"{(time.perf_counter() - started) / len(seeds):.0f} s a run"
            )


def set_constant(assignment: str) -> None:
    target, _, value = assignment.partition("=")
    module, _, name = target.rpartition(".")
    owner = importlib.import_module(f"sparktrain.{module}")
    setattr(owner, name, type(getattr(owner, name))(ast.literal_eval(value)))


def main() -> None:
    sets = {"search": SEARCH, "held-out": HELD_OUT}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=[*sets, *TASKS], default=list(sets), help="held out ones get a *")
    parser.add_argument("--workers", nargs="+", type=int, default=[8, 32, 64])
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=["default"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--set", nargs="+", default=[], help="constants of sparktrain to change. Simulated only.")
    parser.add_argument("--baselines", type=Path, help="a folder that keeps their scores from one call to the next")
    parser.add_argument("--spark", action="store_true", help="train on real Spark, not in the simulator")
    options = parser.parse_args()
    for assignment in options.set:
        set_constant(assignment)
    for name in (name for given in options.tasks for name in sets.get(given, [given])):
        for line in compare(name, options):
            print(line, flush=True)


if __name__ == "__main__":
    main()
