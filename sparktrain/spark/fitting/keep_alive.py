"""A task's result, and signs of life until there is one.

With spark.python.worker.killOnIdleTimeout, Spark kills a Python that sends it nothing, as a worker does for days.
"""

from __future__ import annotations

import pickle
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from typing import IO, Any

from pyspark.serializers import write_with_length


@dataclass(frozen=True)
class KeepAlive:
    """A PySpark serializer. It sends an empty record every `seconds`, if given, and last a list of all items."""

    seconds: float | None

    def dump_stream(self, items: Iterable[Any], stream: IO[bytes]) -> None:
        done = threading.Event()

        def send_signs() -> None:
            while not done.wait(self.seconds):
                write_with_length(b"", stream)
                stream.flush()

        (sender := threading.Thread(target=send_signs, daemon=True)).start()
        try:
            result = pickle.dumps(list(items))
        finally:
            done.set()
            sender.join()
        write_with_length(result, stream)
