"""`SparkModel`'s errors recommend its own arguments. The user of a stage has Params instead."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

from sparktrain.errors import SparkTrainError

PARAMS = {
    "features_col": "featuresCol",
    "label_col": "labelCol",
    "sample_weight_col": "weightCol",
    "handle_invalid": "handleInvalid",
    "num_workers": "numWorkers",
    "batch_size": "batchSize",
    "scale_learning_rate": "scaleLearningRate",
    "schedule_steps": "scheduleSteps",
    "table_memory": "tableMemory",
}
NO_PARAM = ("bind_host", "checkpoint_dir", "memory_budget")

# The user's own words stay: a list of their columns or of their model's inputs, a path, or a quoted value.
_WORD = re.compile(r"""; it has .*|\d (?:in|out)puts? \(.*?\)|(?<![\w/'"`.=-])[a-z_]+(?![\w/'"`-]|\.\w)""")


def in_params(message: str) -> str:
    message = message.replace(", or x,", "").replace(", or y,", "")  # Those are for arrays.
    lacking = [name for name in NO_PARAM if name in _WORD.findall(message)]
    note = f"\nA Spark ML stage has no {' or '.join(lacking)}; SparkModel does." if lacking else ""
    return _WORD.sub(lambda word: PARAMS.get(word[0], word[0]), message) + note


@contextlib.contextmanager
def naming_params() -> Iterator[None]:
    try:
        yield
    except SparkTrainError as error:
        error.args = (in_params(str(error)),)
        raise
