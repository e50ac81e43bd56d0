"""A model for inference on the executors: opened once per Python worker, however many tasks use it."""

from __future__ import annotations

import threading
from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

from pyspark import TaskContext

from sparktrain.framework.inference import Inference, Scorer
from sparktrain.spark import devices
from sparktrain.spark.fitting import tasks
from sparktrain.spark.shipping import ShippedModel
from sparktrain.worker import device

KEPT = 3  # Models per process. One task can use several, as in a pipeline.

_opened: OrderedDict[tuple[str, bool], OpenModel] = OrderedDict()
_lock = threading.Lock()


class OpenModel(NamedTuple):
    model: Inference
    scorers: dict[str, Scorer]  # Kept because each traces a step.


@dataclass(frozen=True)
class CachedModel:
    shipped: ShippedModel
    device: str
    backend: str
    compiled: bool

    def open(self) -> OpenModel:
        """On an executor."""
        context, key = TaskContext.get(), (self.shipped.digest, self.compiled)
        tasks.prepare_process(self.backend)
        claim = devices.claim(context, self.device, self.backend)
        with _lock:
            if key not in _opened:
                device.start(claim, context.partitionId())
                packed = self.shipped.open()
                while len(_opened) >= KEPT:
                    _opened.popitem(last=False)
                _opened[key] = OpenModel(packed.open(compiled=self.compiled), {})
            _opened.move_to_end(key)
            return _opened[key]
