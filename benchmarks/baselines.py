"""What distributed training is measured against: the same rows and epochs, in one Keras process."""

import math

import keras

from benchmarks.tasks import Task
from sparktrain.model.keras_private import rate_of


class Resized(keras.optimizers.schedules.LearningRateSchedule):
    """A schedule for 1/N of the steps, at sqrt(N) times the rate."""

    def __init__(self, schedule: keras.optimizers.schedules.LearningRateSchedule, workers: int) -> None:
        self._schedule, self._workers = schedule, workers

    def __call__(self, step):
        return math.sqrt(self._workers) * self._schedule(step * self._workers)


def all_reduce(task: Task, workers: int, seed: int) -> float:
    """What Horovod would give: N times the batch, and the rate times sqrt(N). For one worker it is plain Keras."""
    keras.utils.set_random_seed(seed)
    model = task.build()
    rate = rate_of(model.optimizer)
    model.optimizer.learning_rate = Resized(rate, workers) if callable(rate) else math.sqrt(workers) * rate
    if keras.backend.backend() == "tensorflow":  # For speed only.
        model.jit_compile, model.steps_per_execution = task.xla, 32
    model.fit(*task.train, batch_size=task.batch_size * workers, epochs=task.epochs, verbose=0)
    return task.score(model)
