"""A model's metrics on packed rows, and their sum over rows that were scored apart."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from sparktrain.errors import ModelError
from sparktrain.model import tables
from sparktrain.model.feeding import Feeder
from sparktrain.model.signature import TEXT

BATCH_ROWS = 512
BATCH_BYTES = 2 << 20


def batch_rows(feeder: Feeder) -> int:
    """For inference. Activations grow with the input, so a large input gets a small batch."""
    fed = [field for field in feeder.signature.fed if field.kind == "features"]
    if any(field.ragged or (field.exact and field.size > 16) for field in fed):  # Small as input, but not inside.
        return 64
    return max(8, min(BATCH_ROWS, BATCH_BYTES // (4 * max(1, sum(field.size for field in fed)))))


def to_tensor(array: np.ndarray) -> Any:
    if array.dtype != object:
        return array
    import tensorflow as tf

    return tf.constant(array, tf.string)


def scalars(logs: Mapping[str, Any]) -> dict[str, float]:
    """Metrics with several values, such as an F1 score per class, are reduced to their mean."""
    return {name: float(np.mean(value)) for name, value in _flat(logs).items()}


@dataclass(frozen=True)
class Tally:
    """The state of a model's metrics. It holds no Keras object."""

    rows: int
    states: list[np.ndarray]  # In float64, since a count in float32 stops rising at 16 million.
    sums: dict[str, np.ndarray]  # What the steps returned, times the rows: for values that no Metric holds.
    held: frozenset[str]  # The others: what the steps returned is the result of the Metric of that name.
    example: list[Any]  # To build another copy's metrics with: per fed field a shape, or for strings a row.

    def __add__(self, other: Tally) -> Tally:
        states = [mine + theirs for mine, theirs in zip(self.states, other.states, strict=True)]
        sums = {name: value + other.sums[name] for name, value in self.sums.items()}
        return Tally(self.rows + other.rows, states, sums, self.held & other.held, self.example)


class Scorer:
    def __init__(self, model: keras.Model, feeder: Feeder, batch_size: int | None = None) -> None:
        self._model, self._feeder, self._batch_size = model, feeder, batch_size or batch_rows(feeder)
        self._step, self._check_ids = None, tables.check_of(model)
        if keras.backend.backend() == "tensorflow":
            import tensorflow as tf

            # Keras's own evaluate would take every batch to be as long as its first two.
            self._step = model.test_step if model.run_eagerly else tf.function(model.test_step, reduce_retracing=True)

    def score(self, records: np.ndarray) -> dict[str, float]:
        return scalars(self._run(self._batches(records), len(records)))

    def build_metrics(self) -> None:
        """A callback asks the model's metrics whether more is better, and those come into being at first use."""
        steps = max(16, *(field.shortest for field in self._feeder.signature.fed))
        shapes = [(2, *(length or steps for length in field.shape)) for field in self._feeder.signature.fed]
        fed = zip(self._feeder.signature.fed, shapes, strict=True)
        with contextlib.suppress(Exception):  # Blank rows need not be valid. The callback will then ask for a mode.
            self._run(
                iter(
                    [
                        [
                            np.full(shape, b"", object) if one.dtype in TEXT else np.zeros(shape, one.dtype)
                            for one, shape in fed
                        ]
                    ]
                ),
                1,
            )

    def tally(self, records: np.ndarray) -> Tally:
        logs = _flat(self._run(self._batches(records), len(records)))
        row = self._feeder.from_records(records[:1])
        example = [array if array.dtype == object else array.shape for array in row]
        sums = {name: np.asarray(value, np.float64) * len(records) for name, value in logs.items()}
        results = _flat(self._model.get_metrics_result())
        held = [name for name in logs.keys() & results.keys() if _same(logs[name], results[name])]
        return Tally(len(records), self._states(), sums, frozenset(held), example)

    def require_additive(self, records: np.ndarray) -> None:
        """Keras's own metrics keep sums. One that keeps a maximum, say, would come out wrong without a sign."""
        batch = self._feeder.from_records(records[: self._batch_size])
        states = []
        for times in (1, 2):
            self._run(iter([batch] * times), times * self._batch_size)
            states.append({id(one): _value(one) for metric in self._metrics() for one in metric.variables})
        for metric in self._metrics():
            for one in () if type(metric).__module__.startswith("keras.") else metric.variables:
                if not np.allclose(2 * states[0][id(one)], states[1][id(one)], rtol=0.1, equal_nan=True):
                    raise ModelError(
                        f"The metric {metric.name!r} cannot be added up over partitions: its variable {one.name!r} "
                        "is not a sum over rows.\nEvaluate on arrays, or compile the model without it."
                    )

    def result(self, tally: Tally) -> dict[str, Any]:
        """As Keras's evaluate gives it."""
        fed = zip(self._feeder.signature.fed, tally.example, strict=True)
        self._run(iter([[np.zeros(one, field.dtype) if isinstance(one, tuple) else one for field, one in fed]]), 1)
        for variable, state in zip(self._model.metrics_variables, tally.states, strict=True):
            variable.assign(state.astype(variable.dtype))
        results = _flat(self._model.get_metrics_result())
        return _plain(
            {name: results[name] if name in tally.held else total / tally.rows for name, total in tally.sums.items()}
        )

    def whole_result(self, records: np.ndarray) -> dict[str, Any]:
        return _plain(_flat(self._run(self._batches(records), len(records))))

    def _batches(self, records: np.ndarray) -> Iterator[list[np.ndarray]]:
        for start in range(0, len(records), self._batch_size):
            arrays = self._feeder.from_records(records[start : start + self._batch_size])
            self._check_ids(arrays)
            yield arrays

    @tables.own_errors()
    def _run(self, batches: Iterator[list[np.ndarray]], rows: int) -> Mapping[str, Any]:
        shape = self._feeder.signature.data if self._step else self._feeder.signature.batch
        shaped = (shape([to_tensor(array) for array in arrays]) for arrays in batches)
        if self._step is None:
            return self._model.evaluate(shaped, steps=-(-rows // self._batch_size), verbose=0, return_dict=True)
        self._model.reset_metrics()
        logs = {}
        for batch in shaped:
            logs = self._step(keras.tree.map_structure(_on_backend, batch))
        return logs

    def _states(self) -> list[np.ndarray]:
        return [_value(variable) for variable in self._model.metrics_variables]

    def _metrics(self) -> list[keras.Metric]:
        return [one for metric in self._model.metrics for one in getattr(metric, "metrics", None) or [metric]]


def _on_backend(value: Any) -> Any:
    return keras.ops.convert_to_tensor(value) if isinstance(value, np.ndarray) else value


def _same(first: np.ndarray, second: np.ndarray) -> bool:
    return first.shape == second.shape and np.allclose(first, second, rtol=1e-4, equal_nan=True)


def _value(variable: Any) -> np.ndarray:
    return np.array(variable.numpy(), np.float64)


def _flat(logs: Mapping[str, Any]) -> dict[str, np.ndarray]:
    flat: dict[str, np.ndarray] = {}
    for name, value in logs.items():
        flat.update(_flat(value) if isinstance(value, Mapping) else {name: keras.ops.convert_to_numpy(value)})
    return flat


def _plain(logs: Mapping[str, np.ndarray]) -> dict[str, Any]:
    return {name: float(value) if np.ndim(value) == 0 else value for name, value in logs.items()}
