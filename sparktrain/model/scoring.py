"""A model's metrics on packed rows, and their sum over rows that were scored apart."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from sparktrain.data import ragged
from sparktrain.data.feeding import Feeder
from sparktrain.errors import ModelError
from sparktrain.framework.inference import Pieces, Scorer, Tally
from sparktrain.model import batches, keras_private, tables
from sparktrain.model.metric_state import flat, same, set_sums, take_sums, values_of
from sparktrain.model.signature import probing

BATCH_SIZE = 32  # As in Keras. A loss may depend on the rest of its batch.
# Each partition sends the driver a row, to build its metrics on. A larger field goes as its shape, and is filled with
# ones: zeros would be masked, and cuDNN refuses a sequence that is all masked.
EXAMPLE_VALUES = 4096

Score = Callable[[Iterator[list[np.ndarray]], int], Mapping[str, Any]]  # From fed batches and their number, to logs.


class KerasScorer(Scorer):
    def __init__(self, model: keras.Model, feeder: Feeder, batch_size: int | None = None) -> None:
        self._model, self._feeder, self._batch_size = model, feeder, batch_size or BATCH_SIZE
        self._step = None
        if keras.backend.backend() == "tensorflow":
            import tensorflow as tf

            # Keras's own evaluate would take every batch to be as long as its first two.
            self._step = model.test_step if model.run_eagerly else tf.function(model.test_step, reduce_retracing=True)

    def build_metrics(self) -> None:
        # Made-up rows need not be valid. The callback will then ask for a mode.
        with contextlib.suppress(Exception), batches.states_restored(self._model):
            self.score(iter([probing.made_up_batch(self._feeder.signature, 2)]), 1)

    def tally(self, records: np.ndarray) -> Tally:
        logs = self._logs(lambda: [records])
        row = self._feeder.from_records(records[:1])
        example = [one.copy() if one.dtype == object or one.size <= EXAMPLE_VALUES else one.shape for one in row]
        sums = {name: np.asarray(value, np.float64) * len(records) for name, value in logs.items()}
        results = flat(self._model.get_metrics_result())
        held = [name for name in logs.keys() & results.keys() if same(logs[name], results[name])]
        return Tally(len(records), take_sums(self._model), sums, frozenset(held), example)

    def require_additive(self, records: np.ndarray) -> None:
        batch = self._feeder.from_records(records[: self._batch_size])
        if fault := check_additive(self._model, self.score, batch, "partitions")[0]:
            raise ModelError(f"{fault}\nEvaluate on arrays, or compile the model without it.")

    def result(self, tally: Tally) -> dict[str, Any]:
        """As Keras's evaluate gives it."""
        fed = zip(self._feeder.signature.fed, tally.example, strict=True)
        self.score(iter([[np.ones(one, field.dtype) if isinstance(one, tuple) else one for field, one in fed]]), 1)
        set_sums(self._model, tally.states)
        results = flat(self._model.get_metrics_result())
        return _plain(
            {name: results[name] if name in tally.held else total / tally.rows for name, total in tally.sums.items()}
        )

    def whole_result(self, pieces: Pieces) -> dict[str, Any]:
        return _plain(self._logs(pieces))

    def validator(self, pieces: Pieces) -> Callable[[], dict[str, Any]]:
        wanted, first = self._feeder.signature.batch_size or 2, []
        for piece in pieces():
            first.append(piece[:wanted])
            if sum(map(len, first)) >= wanted:
                break
        with batches.states_restored(self._model):
            self.whole_result(lambda: [np.concatenate(first, dtype=first[0].dtype)[:wanted]])
        return functools.partial(self.whole_result, pieces)

    @tables.own_errors()
    def score(self, fed: Iterator[list[np.ndarray]], steps: int) -> Mapping[str, Any]:
        """The logs after `steps` fed batches, from reset metrics."""
        shape = self._feeder.signature.data if self._step else self._feeder.signature.batch
        shaped = (shape(list(map(batches.to_tensor, arrays))) for arrays in fed)
        if self._step is None:
            return batches.without_preprocessing(self._model, "evaluate")(
                shaped, steps=steps, verbose=0, return_dict=True
            )
        self._model.reset_metrics()
        logs = {}
        for batch in shaped:
            logs = self._step(keras.tree.map_structure(_on_backend, batch))
        return logs

    def _logs(self, pieces: Pieces) -> dict[str, np.ndarray]:
        def fed(records: np.ndarray) -> list[np.ndarray]:
            arrays = self._feeder.from_records(records)
            tables.require_ids_fit(self._model, arrays)
            return arrays

        steps = 0 if self._step else sum(1 for _ in self._batches(pieces()))
        return flat(self.score(map(fed, self._batches(pieces())), steps))

    def _batches(self, pieces: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """If the model sees the zeros that fill up shorter rows, a batch has rows of one length, as in `predict`."""
        signature, size, rest = self._feeder.signature, self._batch_size, None
        for piece in pieces:
            if signature.padding != "masked" and not signature.batch_size:
                for rows in ragged.by_length(signature, piece):
                    yield from (piece[rows[start : start + size]] for start in range(0, len(rows), size))
                continue
            records = piece if rest is None else np.concatenate([rest, piece], dtype=piece.dtype)
            whole = len(records) - len(records) % size
            yield from (records[start : start + size] for start in range(0, whole, size))
            rest = records[whole:] if whole < len(records) else None
        if rest is not None:
            yield rest


def _on_backend(value: Any) -> Any:
    return keras.ops.convert_to_tensor(value) if isinstance(value, np.ndarray) else value


def _plain(logs: Mapping[str, np.ndarray]) -> dict[str, Any]:
    return {name: float(value) if np.ndim(value) == 0 else value for name, value in logs.items()}


# Whether a user's metrics can be added up over rows that were scored apart.
#
# Keras's own keep sums. One that keeps a maximum, say, would come out wrong without a sign.


def own_metrics(model: keras.Model) -> list[keras.Metric]:
    """Those that are not Keras's. Before their first use, the compiled ones are only in the arguments of compile."""
    found = [one for metric in model.metrics for one in getattr(metric, "metrics", None) or [metric]]
    if not keras_private.metrics_are_built(model):
        found += keras.tree.flatten(keras_private.compiled_metrics(model))
    return [one for one in found if isinstance(one, keras.Metric) and not type(one).__module__.startswith("keras.")]


def check_additive(
    model: keras.Model, score: Score, batch: list[np.ndarray], parts: str
) -> tuple[str | None, set[str]]:
    """Returns why a metric cannot be added up over `parts`, if one cannot.

    Also gives the names of those that this batch cannot judge: it leaves them blank, or sets them at random.
    """
    sums, blanks, losses, unchecked = [], [], [], set()
    for times in (1, 1, 2):
        losses.append(flat(score(_repeated(model, batch, times), times)).get("loss", 0.0))
        results = {id(metric): flat({"": metric.result()}) for metric in own_metrics(model)}
        sums.append(take_sums(model))
        blanks.append(values_of(model))
    set_sums(model, sums[-1])
    # A count can come out the same twice by chance, and a loss hardly.
    steady = np.array_equal(losses[0], losses[1], equal_nan=True)
    (once, again, twice), positions = sums, {id(one): at for at, one in enumerate(model.metrics_variables)}
    for metric in own_metrics(model):
        start = f"The metric {metric.name!r} cannot be added up over {parts}"
        for one in metric.variables:
            at = positions[id(one)]
            if not same(blanks[0][at], blanks[-1][at]):
                return f"{start}: its reset_state does not reset its variable {one.name!r}.", set()
            if not (steady and same(once[at], again[at])):
                unchecked.add(metric.name)
            elif not np.allclose(2 * once[at], twice[at], rtol=0.1, equal_nan=True):
                return f"{start}: its variable {one.name!r} is not a sum over rows.", set()
        if not all(map(same, results[id(metric)].values(), flat({"": metric.result()}).values())):
            return f"{start}: it keeps its state outside its variables.", set()
        if metric.variables and not any(once[positions[id(one)]].any() for one in metric.variables):
            unchecked.add(metric.name)
    return None, unchecked


def _repeated(model: keras.Model, batch: list[np.ndarray], times: int) -> Iterator[list[np.ndarray]]:
    """With the same recurrent states each time, and on TensorFlow the same random draws."""
    seeds = keras_private.seed_states(model) if keras.backend.backend() == "tensorflow" else []
    before = [(one, np.array(one.numpy())) for one in seeds]
    states = batches.read_states(model)
    for _ in range(times):
        yield batch
        batches.write_states(model, states)
        for one, value in before:
            one.assign(value)
