"""A model for inference on the executors: opened once per Python worker, however many tasks use it."""

from __future__ import annotations

import threading
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pyspark import TaskContext

from sparktrain.data.feeding import Feeder, Transform
from sparktrain.data.signature import Signature
from sparktrain.spark import tasks
from sparktrain.spark.shipping import ShippedModel
from sparktrain.worker import device

if TYPE_CHECKING:
    import keras

KEPT = 3  # Models per process. One task can use several, as in a pipeline.

_opened: OrderedDict[tuple[str, bool], OpenModel] = OrderedDict()
_lock = threading.Lock()


@dataclass(frozen=True)
class OpenModel:
    model: keras.Model
    transform: Transform | None
    scorers: dict[str, Any] = field(default_factory=dict)  # Kept because each traces a step.

    def feeder(self, signature: Signature) -> Feeder:
        from sparktrain.model.tasks import feeder_for  # It imports Keras, which must wait for the device.

        return feeder_for(self.model, signature, self.transform)


@dataclass(frozen=True)
class CachedModel:
    shipped: ShippedModel
    device: str
    backend: str
    compiled: bool

    def open(self) -> OpenModel:
        """On an executor."""
        context, key = TaskContext.get(), (self.shipped.digest, self.compiled)
        tasks.require_backend(self.backend)
        claim = tasks.claim_device(context, self.device, self.backend)
        with _lock:
            if key not in _opened:
                device.start(claim, context.partitionId())
                serialized = self.shipped.open()
                while len(_opened) >= KEPT:
                    _opened.popitem(last=False)
                _opened[key] = OpenModel(serialized.unpack(compiled=self.compiled), serialized.transform)
            _opened.move_to_end(key)
            return _opened[key]
