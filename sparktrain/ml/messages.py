"""`SparkModel`'s errors recommend its own arguments. The user of a stage has Params instead."""

from __future__ import annotations

from sparktrain import advice
from sparktrain.data.records import KEEP

PARAMS = {
    "features_col": "featuresCol",
    "label_col": "labelCol",
    "sample_weight_col": "weightCol",
    "handle_invalid": "handleInvalid",
    "num_workers": "numWorkers",
    "batch_size": "batchSize",
    "steps_per_epoch": "stepsPerEpoch",
    "scale_learning_rate": "scaleLearningRate",
    "schedule_steps": "scheduleSteps",
    "table_memory": "tableMemory",
}
NO_PARAM = ("bind_host", "checkpoint_dir", "memory_budget")


def in_params(message: str) -> str:
    named = set()

    def as_param(name: str, value: str | None) -> str | None:
        named.add(name)
        if name not in PARAMS:
            return None
        return f"{PARAMS[name]}={value}" if value else PARAMS[name]

    message = advice.reworded(message.replace(KEEP, ""), as_param)  # In a stage, "keep" keeps the row but not its NaN.
    if lacking := [name for name in NO_PARAM if name in named]:
        message += f"\nA Spark ML stage has no {' or '.join(lacking)}; SparkModel does."
    return message
