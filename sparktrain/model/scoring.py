"""A model's metrics on packed rows, and their sum over rows that were scored apart."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from sparktrain.data.feeding import Feeder
from sparktrain.data.signature import TEXT, Field, Signature
from sparktrain.embeddings import model as tables
from sparktrain.errors import ModelError
from sparktrain.model import batches, keras_private

logger = logging.getLogger(__name__)

BATCH_ROWS = 512
BATCH_BYTES = 2 << 20
PROBE_ROWS = 16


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
    return {name: float(np.mean(value)) for name, value in flat(logs).items()}


def batch_shape(signature: Signature, field: Field, rows: int = 2) -> tuple[int, ...]:
    """For made-up rows. Their number, and a length that varies, are ones that the model can be called on."""
    steps = max(16, *(one.shortest for one in signature.fed))
    return (signature.batch_size or rows, *(length or steps for length in field.shape))


def made_up_batch(signature: Signature) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [_random_rows(rng, batch_shape(signature, one, PROBE_ROWS), one) for one in signature.fed]


def _states_of(model: keras.Model) -> list[np.ndarray]:
    return [_value(variable) for variable in model.metrics_variables]


def set_states(model: keras.Model, sums: Sequence[np.ndarray]) -> None:
    """`sums` are what rows have added to the metrics' variables since a reset."""
    model.reset_metrics()
    for variable, added in zip(model.metrics_variables, sums, strict=True):
        variable.assign((_value(variable) + added).astype(variable.dtype))


def test_step(model: keras.Model, batch: tuple[Any, ...]) -> None:
    """For its effect on the metrics. On TensorFlow, a single step is not worth a trace."""
    if keras.backend.backend() == "tensorflow":
        model.test_step(batch[0] if len(batch) == 1 and not isinstance(batch[0], list | tuple) else batch)
    else:
        model.test_on_batch(*batch)


def require_additive_metrics(model: keras.Model, signature: Signature) -> None:
    """Before a fit, on made-up rows. It warns of a metric about which those can tell nothing."""
    if not (own := [metric.name for metric in _metrics_of(model) if not _is_stock(metric)]):
        return
    fault, unchecked = None, set(own)
    with contextlib.suppress(Exception), batches.states_restored(model):
        batch = made_up_batch(signature)
        fault, unchecked = Scorer(model, Feeder(signature), len(batch[0])).additive_fault(batch, "workers")
    if fault:
        raise ModelError(
            f"{fault}\nLet it keep only sums, and do the rest in result(); or compile the model without it."
        )
    for name in sorted(unchecked):
        logger.warning(
            "The metric %r could not be tried. Its training values are right only if its variables are sums over rows.",
            name,
        )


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

    def build_metrics(self) -> None:
        """A callback asks the model's metrics whether more is better, and those come into being at first use."""
        signature = self._feeder.signature
        shapes = [batch_shape(signature, one) for one in signature.fed]
        batch = [
            np.full(shape, b"", object) if one.dtype in TEXT else np.zeros(shape, one.dtype)
            for one, shape in zip(signature.fed, shapes, strict=True)
        ]
        # Blank rows need not be valid. The callback will then ask for a mode.
        with contextlib.suppress(Exception), batches.states_restored(self._model):
            self._run(iter([batch]), 1)

    def tally(self, records: np.ndarray) -> Tally:
        logs = flat(self._run(self._batches(records), len(records)))
        row = self._feeder.from_records(records[:1])
        example = [array if array.dtype == object else array.shape for array in row]
        sums = {name: np.asarray(value, np.float64) * len(records) for name, value in logs.items()}
        results = flat(self._model.get_metrics_result())
        held = [name for name in logs.keys() & results.keys() if _same(logs[name], results[name])]
        return Tally(len(records), self._added(), sums, frozenset(held), example)

    def require_additive(self, records: np.ndarray) -> None:
        fault, _ = self.additive_fault(self._feeder.from_records(records[: self._batch_size]), "partitions")
        if fault:
            raise ModelError(f"{fault}\nEvaluate on arrays, or compile the model without it.")

    def additive_fault(self, batch: list[np.ndarray], parts: str) -> tuple[str | None, set[str]]:
        """Keras's own metrics keep sums. One that keeps a maximum, say, would come out wrong without a sign.

        Also gives the names of those that this batch cannot judge: it leaves them blank, or sets them at random.
        """
        sums, blanks, losses, unchecked = [], [], [], set()
        for times in (1, 1, 2):
            losses.append(flat(self._run(self._repeated(batch, times), times * self._batch_size)).get("loss", 0.0))
            results = {id(metric): flat({"": metric.result()}) for metric in _metrics_of(self._model)}
            sums.append(self._added())
            blanks.append({id(one): _value(one) for one in self._model.metrics_variables})
        set_states(self._model, sums[-1])
        # A count can come out the same twice by chance, and a loss hardly.
        steady = np.array_equal(losses[0], losses[1], equal_nan=True)
        once, again, twice = (dict(zip(map(id, self._model.metrics_variables), some, strict=True)) for some in sums)
        for metric in _metrics_of(self._model):
            if _is_stock(metric):
                continue
            start = f"The metric {metric.name!r} cannot be added up over {parts}"
            for one in metric.variables:
                if not _same(blanks[0][id(one)], blanks[-1][id(one)]):
                    return f"{start}: its reset_state does not reset its variable {one.name!r}.", set()
                if not (steady and _same(once[id(one)], again[id(one)])):
                    unchecked.add(metric.name)
                elif not np.allclose(2 * once[id(one)], twice[id(one)], rtol=0.1, equal_nan=True):
                    return f"{start}: its variable {one.name!r} is not a sum over rows.", set()
            if not all(map(_same, results[id(metric)].values(), flat({"": metric.result()}).values())):
                return f"{start}: it keeps its state outside its variables.", set()
            if metric.variables and not any(once[id(one)].any() for one in metric.variables):
                unchecked.add(metric.name)
        return None, unchecked

    def result(self, tally: Tally) -> dict[str, Any]:
        """As Keras's evaluate gives it."""
        fed = zip(self._feeder.signature.fed, tally.example, strict=True)
        self._run(iter([[np.zeros(one, field.dtype) if isinstance(one, tuple) else one for field, one in fed]]), 1)
        set_states(self._model, tally.states)
        results = flat(self._model.get_metrics_result())
        return _plain(
            {name: results[name] if name in tally.held else total / tally.rows for name, total in tally.sums.items()}
        )

    def whole_result(self, records: np.ndarray) -> dict[str, Any]:
        return _plain(flat(self._run(self._batches(records), len(records))))

    def _repeated(self, batch: list[np.ndarray], times: int) -> Iterator[list[np.ndarray]]:
        """With the same random draws and recurrent states each time."""
        seeds = [one for one in self._model.non_trainable_variables if one.name == "seed_generator_state"]
        before = [np.array(one.numpy()) for one in seeds]
        states = batches.read_states(self._model)
        for _ in range(times):
            yield batch
            batches.write_states(self._model, states)
            for one, value in zip(seeds, before, strict=True) if self._step else ():
                one.assign(value)

    def _batches(self, records: np.ndarray) -> Iterator[list[np.ndarray]]:
        for start in range(0, len(records), self._batch_size):
            arrays = self._feeder.from_records(records[start : start + self._batch_size])
            self._check_ids(arrays)
            yield arrays

    @tables.own_errors()
    def _run(self, fed: Iterator[list[np.ndarray]], rows: int) -> Mapping[str, Any]:
        shape = self._feeder.signature.data if self._step else self._feeder.signature.batch
        shaped = (shape([to_tensor(array) for array in arrays]) for arrays in fed)
        if self._step is None:
            return self._model.evaluate(shaped, steps=-(-rows // self._batch_size), verbose=0, return_dict=True)
        self._model.reset_metrics()
        logs = {}
        for batch in shaped:
            logs = self._step(keras.tree.map_structure(_on_backend, batch))
        return logs

    def _added(self) -> list[np.ndarray]:
        """What rows have added to the metrics' variables, which need not start at zero. It resets them."""
        states = _states_of(self._model)
        self._model.reset_metrics()
        return [state - blank for state, blank in zip(states, _states_of(self._model), strict=True)]


def _metrics_of(model: keras.Model) -> list[keras.Metric]:
    """Before their first use, the compiled metrics are only in the arguments of compile."""
    built = [one for metric in model.metrics for one in getattr(metric, "metrics", None) or [metric]]
    unbuilt = [] if keras_private.metrics_are_built(model) else keras_private.compiled_metrics(model)
    return built + [one for one in keras.tree.flatten(unbuilt) if isinstance(one, keras.Metric)]


def _is_stock(metric: keras.Metric) -> bool:
    return type(metric).__module__.startswith("keras.")


def _random_rows(rng: np.random.Generator, shape: tuple[int, ...], field: Field) -> np.ndarray:
    if field.dtype in TEXT:
        return np.full(shape, b"a", object)
    if field.classes or field.exact or "float" not in field.dtype:
        return rng.integers(0, field.classes or 2, shape).astype(field.dtype)
    values = rng.random(shape)
    if field.kind == "label" and not (field.unit or field.one_hot):  # A metric may count only large ones.
        values[1::2] *= 1000
    return values.astype(field.dtype)


def _on_backend(value: Any) -> Any:
    return keras.ops.convert_to_tensor(value) if isinstance(value, np.ndarray) else value


def _same(first: np.ndarray, second: np.ndarray) -> bool:
    return first.shape == second.shape and np.allclose(first, second, rtol=1e-4, equal_nan=True)


def _value(variable: Any) -> np.ndarray:
    return np.array(variable.numpy(), np.float64)


def flat(logs: Mapping[str, Any]) -> dict[str, np.ndarray]:
    found: dict[str, np.ndarray] = {}
    for name, value in logs.items():
        found.update(flat(value) if isinstance(value, Mapping) else {name: keras.ops.convert_to_numpy(value)})
    return found


def _plain(logs: Mapping[str, np.ndarray]) -> dict[str, Any]:
    return {name: float(value) if np.ndim(value) == 0 else value for name, value in logs.items()}
