"""The fits of one search over Params, which read and pack their rows once."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterator

from pyspark.sql import DataFrame

from sparktrain.spark.model import SparkModel
from sparktrain.spark.sources.prepared import PreparedData


class Search:
    def __init__(self, dataset: DataFrame, fits: int) -> None:
        self.dataset, self._fits_left = dataset, fits
        self._lock = threading.Lock()  # Spark's validators fit from several threads.
        self._prepared: defaultdict[Hashable, list[PreparedData]] = defaultdict(list)
        self._undo = contextlib.ExitStack()
        self._free = weakref.finalize(self, self._undo.close)  # A search may be given up before its last fit.
        self._free.atexit = False

    @contextlib.contextmanager
    def rows_for(self, trainer: SparkModel, frame: DataFrame, columns: Hashable) -> Iterator[PreparedData]:
        """For one fit. `columns` decide which part of the dataset `frame` is. Models with the same tensors share it."""
        try:
            with self._lock:
                known = self._prepared[columns]
                if not (rows := next(filter(trainer._matches, known), None)):
                    known.append(rows := self._undo.enter_context(trainer.prepare(frame)))
            yield rows
        finally:
            with self._lock:
                self._fits_left -= 1
                if not self._fits_left:
                    self._free()
