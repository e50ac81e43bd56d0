"""A model for inference on the executors: opened once per Python worker, however many tasks use it."""

from __future__ import annotations

import threading
from collections import OrderedDict
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from pyspark import TaskContext

from sparktrain.data.feeding import Feeder, Transform
from sparktrain.data.signature import Signature
from sparktrain.embeddings.spark import Sent
from sparktrain.spark import tasks
from sparktrain.spark.broadcasts import ShippedModel
from sparktrain.worker import device

if TYPE_CHECKING:
    import keras

KEPT = 3  # Models per process. One task can use several, as in a pipeline.

_opened: OrderedDict[str, Opened] = OrderedDict()
_lock = threading.Lock()


@dataclass(frozen=True)
class Opened:
    model: keras.Model
    transform: Transform | None
    made: dict[str, Any] = field(default_factory=dict)  # What is costly to make again, such as a traced step.

    def feeder(self, signature: Signature) -> Feeder:
        return Feeder(signature, self.transform)


@dataclass(frozen=True)
class CachedModel:
    shipped: ShippedModel
    name: str
    device: str
    backend: str
    compiled: bool
    tables: dict[str, Sent]

    @classmethod
    def of(
        cls, shipped: ShippedModel, tables: dict[str, Sent], wanted: str, backend: str, *, compiled: bool
    ) -> CachedModel:
        rows = [one.name for one in tables.values()]
        return cls(shipped, f"{shipped.digest} {rows} {compiled}", wanted, backend, compiled, tables)

    def open(self) -> Opened:
        """On an executor."""
        context = TaskContext.get()
        tasks.require_backend(self.backend)
        claim = tasks.claim_device(context, self.device, self.backend)
        with _lock:
            if self.name not in _opened:
                device.start(claim, context.partitionId())
                serialized = replace(self.shipped.open(), tables={key: one.open() for key, one in self.tables.items()})
                while len(_opened) >= KEPT:
                    _opened.popitem(last=False)
                _opened[self.name] = Opened(serialized.unpack(compiled=self.compiled), serialized.transform)
            _opened.move_to_end(self.name)
            return _opened[self.name]
