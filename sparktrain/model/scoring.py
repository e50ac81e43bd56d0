"""A model's metrics on packed rows, and their sum over rows that were scored apart."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from sparktrain.data.feeding import Feeder
from sparktrain.data.signature import blank
from sparktrain.errors import ModelError
from sparktrain.model import additivity, batches, ids, tasks
from sparktrain.model.metric_state import flat, same, set_sums, take_sums


@dataclass(frozen=True)
class Tally:
    """The state of a model's metrics. It holds no Keras object."""

    rows: int
    states: list[np.ndarray]  # What the rows have added to each of the metrics' variables.
    sums: dict[str, np.ndarray]  # What the steps returned, times the rows: for values that no Metric holds.
    held: frozenset[str]  # The others: what the steps returned is the result of the Metric of that name.
    example: list[Any]  # To build another copy's metrics with: per fed field a shape, or for strings a row.

    def __add__(self, other: Tally) -> Tally:
        states = [mine + theirs for mine, theirs in zip(self.states, other.states, strict=True)]
        sums = {name: value + other.sums[name] for name, value in self.sums.items()}
        return Tally(self.rows + other.rows, states, sums, self.held & other.held, self.example)


class Scorer:
    def __init__(self, model: keras.Model, feeder: Feeder, batch_size: int | None = None) -> None:
        self._model, self._feeder, self._batch_size = model, feeder, batch_size or feeder.signature.inference_rows
        self._step = None
        if keras.backend.backend() == "tensorflow":
            import tensorflow as tf

            # Keras's own evaluate would take every batch to be as long as its first two.
            self._step = model.test_step if model.run_eagerly else tf.function(model.test_step, reduce_retracing=True)

    def build_metrics(self) -> None:
        """A callback asks the model's metrics whether more is better, and those come into being at first use."""
        signature = self._feeder.signature
        batch = [blank(shape, one.dtype) for one, shape in zip(signature.fed, signature.batch_shapes(), strict=True)]
        # Blank rows need not be valid. The callback will then ask for a mode.
        with contextlib.suppress(Exception), batches.states_restored(self._model):
            self.score(iter([batch]), 1)

    def tally(self, records: np.ndarray) -> Tally:
        logs = self._logs(records)
        row = self._feeder.from_records(records[:1])
        example = [array if array.dtype == object else array.shape for array in row]
        sums = {name: np.asarray(value, np.float64) * len(records) for name, value in logs.items()}
        results = flat(self._model.get_metrics_result())
        held = [name for name in logs.keys() & results.keys() if same(logs[name], results[name])]
        return Tally(len(records), take_sums(self._model), sums, frozenset(held), example)

    def require_additive(self, records: np.ndarray) -> None:
        batch = self._feeder.from_records(records[: self._batch_size])
        if fault := additivity.check(self._model, self.score, batch, "partitions")[0]:
            raise ModelError(f"{fault}\nEvaluate on arrays, or compile the model without it.")

    def result(self, tally: Tally) -> dict[str, Any]:
        """As Keras's evaluate gives it."""
        fed = zip(self._feeder.signature.fed, tally.example, strict=True)
        self.score(iter([[np.zeros(one, field.dtype) if isinstance(one, tuple) else one for field, one in fed]]), 1)
        set_sums(self._model, tally.states)
        results = flat(self._model.get_metrics_result())
        return _plain(
            {name: results[name] if name in tally.held else total / tally.rows for name, total in tally.sums.items()}
        )

    def whole_result(self, records: np.ndarray) -> dict[str, Any]:
        return _plain(self._logs(records))

    @ids.own_errors()
    def score(self, fed: Iterator[list[np.ndarray]], steps: int) -> Mapping[str, Any]:
        """The logs after `steps` fed batches, from reset metrics."""
        shape = self._feeder.signature.data if self._step else self._feeder.signature.batch
        shaped = (shape(list(map(batches.to_tensor, arrays))) for arrays in fed)
        if self._step is None:
            return tasks.without_preprocessing(self._model, "evaluate")(
                shaped, steps=steps, verbose=0, return_dict=True
            )
        self._model.reset_metrics()
        logs = {}
        for batch in shaped:
            logs = self._step(keras.tree.map_structure(_on_backend, batch))
        return logs

    def _logs(self, records: np.ndarray) -> dict[str, np.ndarray]:
        def fed(start: int) -> list[np.ndarray]:
            arrays = self._feeder.from_records(records[start : start + self._batch_size])
            ids.require_ids_fit(self._model, arrays)
            return arrays

        starts = range(0, len(records), self._batch_size)
        return flat(self.score((fed(start) for start in starts), len(starts)))


def _on_backend(value: Any) -> Any:
    return keras.ops.convert_to_tensor(value) if isinstance(value, np.ndarray) else value


def _plain(logs: Mapping[str, np.ndarray]) -> dict[str, Any]:
    return {name: float(value) if np.ndim(value) == 0 else value for name, value in logs.items()}
