"""Send large models and files to the executors, and remove them once nothing can use them.

PySpark makes a broadcast of any closure over 1 MB. Its file stays until the JVM happens to collect its garbage.
"""

import contextlib
import functools
import gc
import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pyspark import SparkFiles

from sparktrain import spark_private
from sparktrain.framework.training import PackedModel
from sparktrain.spark import failures
from sparktrain.spark.shipping import PickledModel, ShippedModel

INLINE_BYTES = 256 << 10  # Up to this size, a model is pickled with the task. A few of them stay under PySpark's 1 MB.
COLLECT_BYTES = 8 << 20  # From this size, the driver's spent copies of a model are worth a garbage collection.


@dataclass(frozen=True)
class BroadcastModel:
    digest: str
    broadcast: Any

    def open(self) -> PackedModel:
        return self.broadcast.value.open()


@dataclass(frozen=True)
class SentFile:
    name: str
    anchor: Any = None  # An empty broadcast. The file stays for as long as a plan refers to it.
    obsolete: tuple[str, ...] = ()  # Earlier files that nothing uses. Spark has no way to remove one from executors.

    def open(self) -> str:
        """On an executor. Returns the file's path."""
        for name in self.obsolete:
            Path(SparkFiles.get(name)).unlink(missing_ok=True)
        return SparkFiles.get(self.name)


class _Tracked:
    """A broadcast that lazy results use. A derived DataFrame refers to it only in the JVM, so both sides are asked."""

    def __init__(self, broadcast: Any, file: Path | None) -> None:
        (self.path, self._handle), self.file = spark_private.parts_of(broadcast), file
        self._in_python = weakref.ref(broadcast)
        self._in_jvm = spark_private.jvm().java.lang.ref.WeakReference(self._handle)

    def leave_to_jvm(self) -> bool:
        """Drop the JVM handle if Python no longer refers to the broadcast. Returns whether it is dropped."""
        if self._in_python() is None and self._handle is not None:
            spark_private.gateway().detach(self._handle)  # Left alone, Py4J would tell the JVM only a second later.
            self._handle = None
        return self._handle is None

    def is_collected(self) -> bool:
        return self._in_jvm.get() is None


@dataclass
class _Sent:
    """What one SparkContext has sent."""

    by_model: weakref.WeakKeyDictionary[Any, BroadcastModel] = field(default_factory=weakref.WeakKeyDictionary)
    tracked: list[_Tracked] = field(default_factory=list)
    obsolete: list[str] = field(default_factory=list)


_lock = threading.Lock()


def until_closed(context: Any, pickled: PickledModel, undo: contextlib.ExitStack) -> ShippedModel:
    """Broadcast a model for jobs that have ended when `undo` is closed."""
    if pickled.nbytes <= INLINE_BYTES:
        return pickled
    with _lock:
        _remove_unused(_sent_by(context))
    broadcast = context.broadcast(pickled)
    undo.callback(failures.harmless(broadcast.destroy))
    return BroadcastModel(pickled.digest, broadcast)


def while_used(context: Any, pickled: PickledModel, model: Any) -> ShippedModel:
    """Broadcast a model for lazy results. They share one copy for as long as `model` does not change."""
    if pickled.nbytes <= INLINE_BYTES:
        return pickled
    with _lock:
        sent = _sent_by(context)
        if model not in sent.by_model or sent.by_model[model].digest != pickled.digest:
            sent.by_model.pop(model, None)
            _remove_unused(sent)
            broadcast = context.broadcast(pickled)
            sent.tracked.append(_Tracked(broadcast, None))
            sent.by_model[model] = BroadcastModel(pickled.digest, broadcast)
        elif pickled.nbytes > COLLECT_BYTES:
            gc.collect()
        return sent.by_model[model]


def file_while_used(context: Any, name: str, write: Callable[[Path], None]) -> SentFile:
    with _lock:
        _remove_unused(sent := _sent_by(context))
        write(path := spark_private.served_folder(context) / name)
        context.addFile(str(path))
        anchor = context.broadcast(None)
        sent.tracked.append(_Tracked(anchor, path))
        return SentFile(name, anchor, tuple(sent.obsolete))


@functools.lru_cache(1)  # A process has one running context at a time.
def _sent_by(_context: Any) -> _Sent:
    return _Sent()


def _remove_unused(sent: _Sent) -> None:
    gc.collect()  # Keras's models and PySpark's functions are cycles of references.
    if not (released := [one for one in sent.tracked if one.leave_to_jvm()]):
        return
    spark_private.jvm().java.lang.System.gc()  # Spark's cleaner then drops the broadcasts' blocks, on all executors.
    for one in released:
        if one.is_collected():
            sent.tracked.remove(one)
            one.path.unlink(missing_ok=True)
            if one.file:
                _empty(one.file)
                sent.obsolete.append(one.file.name)


def _empty(file: Path) -> None:
    """The file cannot go, since every new executor fetches all files that were ever added."""
    with contextlib.suppress(OSError):
        (blank := file.with_name("blank")).touch()
        os.replace(blank, file)
        Path(SparkFiles.get(file.name)).unlink()  # The driver fetches a copy too.
