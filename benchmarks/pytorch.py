"""How far behind a plain PyTorch loop does a TorchModel end? With the defaults, in the simulator or on real Spark.

It needs the environment that scripts/test makes:
.local/torch/bin/python -m benchmarks.pytorch --tasks transformer pairs --workers 8 --all-reduce
.local/torch/bin/python -m benchmarks.pytorch --tasks minilm resnet --seeds 0 --spark
.local/torch/bin/python -m benchmarks.pytorch --tasks gpt2-lora --seeds 0 --steps 50 500
"""

import argparse
import math
import os
import sys
import time
from dataclasses import replace

os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable, HF_HUB_DISABLE_TELEMETRY="1")
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", KERAS_BACKEND="numpy")  # The simulator imports Keras.

import numpy as np
import torch
from pyspark.sql import SparkSession

from benchmarks.simulation import Simulation
from benchmarks.tasks.pytorch import TASKS, TorchTask
from sparktrain import SparkModel, TorchModel, settings
from sparktrain.data.arrays import Arrays
from sparktrain.model.frameworks import handle_of

SPREAD = 0.15  # Workers' speeds differ by that much either way.


class TorchSimulation(Simulation):
    """Each worker has a trainer of its own, as on Spark."""

    def __init__(self, task: TorchTask) -> None:
        self._task, self._batch_size = task, task.batch_size

    def _new_model(self, seed: int) -> TorchModel:
        handle = handle_of(model := new_model(self._task, seed), transform=self._task.tokenizer)
        rows = Arrays(self._task.train, handle.several())
        self._signature = handle.signature(rows.samples)
        self._pieces = list(rows.packed(self._signature, skip=False))
        handle.try_training(self._signature, saves=False)
        self._packed, self._seed = handle.pack(), seed
        return model

    def _trainers(self, training: settings.Training, workers: int) -> list:
        found = [self._packed.trainer(self._signature, training, self._batch_size, self._seed) for _ in range(workers)]
        for trainer in found:
            trainer.suspend = trainer.resume = lambda *_: None
        return found


def new_model(task: TorchTask, seed: int) -> TorchModel:
    torch.manual_seed(seed)
    return task.build()


def plain_loop(task: TorchTask, workers: int, seed: int) -> TorchModel:
    """For more `workers` than one, what all-reduce would give: N times the batch, and the rate times sqrt(N)."""
    model = new_model(task, seed)
    optimizer = model.optimizer(model.module.train())
    for group in optimizer.param_groups:
        group["lr"] *= math.sqrt(workers)
    scheduler = model.scheduler and model.scheduler(optimizer)
    for _ in range(task.epochs):
        for chosen in torch.randperm(len(task.train[0])).split(task.batch_size * workers):
            optimizer.zero_grad()
            _loss(model, task.tokenizer, *(part[chosen.numpy()] for part in task.train)).backward()
            optimizer.step()
            for _ in range(workers if scheduler else 0):
                scheduler.step()
    return model


def _loss(model: TorchModel, tokenizer, x: np.ndarray, y: np.ndarray | None = None) -> torch.Tensor:
    labels = None if y is None else torch.tensor(y if y.dtype.kind == "f" else y.astype("int64"))
    if model.loss:
        return model.loss(model.module(torch.tensor(x)), labels)
    if not tokenizer:
        return model.module(torch.tensor(x), labels=labels).loss
    batch = tokenizer(list(x), padding=True, truncation=True, return_tensors="pt")
    tokens = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    return model.module(**batch, labels=tokens if y is None else labels).loss


def simulated(task: TorchTask, workers: int, seed: int) -> TorchModel:
    paces = np.random.default_rng(seed).uniform(1 - SPREAD, 1 + SPREAD, workers)
    return TorchSimulation(task).run(settings.training(), paces, task.epochs, seed)[0]


def on_spark(task: TorchTask, workers: int, seed: int) -> TorchModel:
    with SparkSession.builder.master(f"local[{workers}]").config("spark.ui.enabled", "false").getOrCreate():
        spark_model = SparkModel(new_model(task, seed), transform=task.tokenizer, num_workers=workers, seed=seed)
        spark_model.fit(*task.train, epochs=task.epochs, batch_size=task.batch_size, verbose=0)
    return spark_model.model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, required=True)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", nargs="+", type=int, default=[None], help="train on only so many batches")
    parser.add_argument("--all-reduce", action="store_true", help="compare with that, and not with one process")
    parser.add_argument("--spark", action="store_true", help="train on real Spark, not in the simulator")
    parser.add_argument("--no-baseline", action="store_true", help="leave the plain loop out")
    options = parser.parse_args()
    contenders = [] if options.no_baseline else [(plain_loop, options.workers if options.all_reduce else 1)]
    contenders.append((on_spark if options.spark else simulated, options.workers))
    for name in options.tasks:
        whole = TASKS[name]()
        for steps, seed in ((steps, seed) for steps in options.steps for seed in options.seeds):
            task = replace(whole, train=tuple(part[: steps and steps * whole.batch_size] for part in whole.train))
            for train, workers in contenders:
                started = time.perf_counter()
                scores = SparkModel(train(task, workers, seed), transform=task.tokenizer).evaluate(*task.test)
                print(
                    f"{name}, {math.ceil(len(task.train[0]) / task.batch_size)} steps, seed {seed}, {train.__name__} "
                    f"of {workers}: {', '.join(f'{metric} {value:.4f}' for metric, value in scores.items())}, "
                    f"{time.perf_counter() - started:.0f} s",
                    flush=True,
                )


if __name__ == "__main__":
    main()
