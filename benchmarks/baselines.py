"""What distributed training is measured against: the same rows and epochs, in one Keras process."""

import math

import keras

from benchmarks.tasks import Task


def one_process(task: Task, epochs: int, seed: int) -> float:
    keras.utils.set_random_seed(seed)
    return _fit(task, task.build(), task.batch_size, epochs)


def all_reduce(task: Task, epochs: int, seed: int, workers: int) -> float:
    """What Horovod would give: N times the batch, the rate times sqrt(N), and a schedule sized for the fewer steps."""
    keras.utils.set_random_seed(seed)
    model = task.build_for_worker(workers) if task.build_for_worker else task.build()
    config = keras.optimizers.serialize(model.optimizer)
    rate = config["config"]["learning_rate"]
    if isinstance(rate, dict):
        rate["config"]["warmup_target"] *= math.sqrt(workers)
    else:
        config["config"]["learning_rate"] *= math.sqrt(workers)
    model.compile(keras.optimizers.deserialize(config), model.loss)
    return _fit(task, model, task.batch_size * workers, epochs)


def _fit(task: Task, model: keras.Model, batch_size: int, epochs: int) -> float:
    model.jit_compile, model.steps_per_execution = task.xla, 32  # For speed only.
    model.fit(*task.train, batch_size=batch_size, epochs=epochs, verbose=0)
    return task.score(model)
