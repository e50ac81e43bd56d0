"""Numbered rows, and a transform that notes each one that is trained."""

import os
import time

import numpy as np
from pyspark import TaskContext

from tests.support import task

ROWS = 4096


def numbered(rows=ROWS):
    x, y = task.data(rows)
    return np.c_[np.arange(rows, dtype="float32"), x], y


def counting(folder, seconds=()):
    """A transform that drops the rows' numbers. `seconds` is each worker's sleep for a batch."""
    folder.mkdir(exist_ok=True)

    def transform(x, training):
        if training:
            worker = TaskContext.get().partitionId()
            time.sleep(seconds[worker] if seconds else 0)
            with (folder / f"{worker}-{os.getpid()}").open("ab") as log:
                log.write(x[:, 0].astype("int32").tobytes())
        return x[:, 1:]

    return transform


def seen(folder, worker="*"):
    return np.concatenate([np.fromfile(path, "int32") for path in folder.glob(f"{worker}-*")])
