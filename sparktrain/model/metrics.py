"""A model's metrics, as sums over rows that were trained or scored apart.

A worker reads a round's sums, and the driver works out an epoch's results from them. Evaluation does so by partition.
"""

import contextlib
import functools
import json
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from sparktrain.data import ragged
from sparktrain.data.feeding import Feeder
from sparktrain.data.signature import TEXT, Signature, blank
from sparktrain.errors import ModelError
from sparktrain.framework.inference import Pieces, Scorer, Tally
from sparktrain.model import batches, keras_private, tables
from sparktrain.model.signature import probing
from sparktrain.protocol.metrics import DESCRIPTION, MAX_STATE_VALUES, STATE
from sparktrain.protocol.tensors import Tensors

logger = logging.getLogger(__name__)

BATCH_SIZE = 32  # As in Keras. A loss may depend on the rest of its batch.
# Each partition sends the driver a row, to build its metrics on. A larger field goes as its shape, and is filled with
# ones: zeros would be masked, and cuDNN refuses a sequence that is all masked.
EXAMPLE_VALUES = 4096


def flat(logs: Mapping[str, Any]) -> dict[str, np.ndarray]:
    found: dict[str, np.ndarray] = {}
    for name, value in logs.items():
        found.update(flat(value) if isinstance(value, Mapping) else {name: keras.ops.convert_to_numpy(value)})
    return found


def scalars(logs: Mapping[str, Any]) -> dict[str, float]:
    """Metrics with several values, such as an F1 score per class, are reduced to their mean."""
    return {name: float(np.mean(value)) for name, value in flat(logs).items()}


def same(first: np.ndarray, second: np.ndarray) -> bool:
    return first.shape == second.shape and np.allclose(first, second, rtol=1e-4, equal_nan=True)


def values_of(model: keras.Model) -> list[np.ndarray]:
    """In float64, since a count in float32 stops rising at 16 million."""
    return [np.array(variable.numpy(), np.float64) for variable in model.metrics_variables]


def take_sums(model: keras.Model) -> list[np.ndarray]:
    """What rows have added to the metrics' variables, which need not start at zero. It resets them."""
    values = values_of(model)
    model.reset_metrics()
    return [value - start for value, start in zip(values, values_of(model), strict=True)]


def set_sums(model: keras.Model, sums: Sequence[np.ndarray]) -> None:
    model.reset_metrics()
    for variable, start, added in zip(model.metrics_variables, values_of(model), sums, strict=True):
        variable.assign((start + added).astype(variable.dtype))


class StateReader:
    def __init__(self, model: keras.Model, signature: Signature) -> None:
        self._model = model
        self._variables: list[keras.Variable] = []
        self._blank: np.ndarray | None = None  # The variables after a reset, which must not be counted once a push.
        # For each logged name, the positions of the results that it has always equalled. Names would not do: Keras
        # numbers those of unnamed metrics anew in each process.
        self._sources: dict[str, list[int]] = {}
        self._logs_results = all(
            getattr(getattr(model, name), "__module__", "").startswith("keras.")
            for name in ("train_step", "compute_metrics")
        )
        # Metrics make their variables at first use, and the driver may never see a row.
        fields = zip(signature.fed, signature.batch_shapes(), strict=True)
        forms = [" ".join([field.dtype, *map(str, shape)]) for field, shape in fields]
        self._batch = signature.batch(forms)

    def read(self, logs: Mapping[str, float]) -> Tensors:
        """At the end of a round whose last step gave `logs`. It may reset the metrics."""
        self._find_sources(logs)
        self._variables = self._variables or self._model.metrics_variables  # Finding them takes a walk over all layers.
        values = self._flat_values()
        if self._blank is None:
            self._model.reset_metrics()
            self._blank = self._flat_values()
        description = {
            "shapes": [list(map(int, variable.shape)) for variable in self._variables],
            "sources": {name: found[0] for name, found in self._sources.items() if found},
            "batch": self._batch,
        }
        return {
            STATE: values - self._blank if values.size <= MAX_STATE_VALUES else np.zeros(0),
            DESCRIPTION: np.frombuffer(json.dumps(description).encode(), np.uint8),
        }

    def _find_sources(self, logs: Mapping[str, float]) -> None:
        """A step of one's own may log a metric under any name, or a value that no metric holds."""
        if self._logs_results and self._sources:
            return
        results = scalars(self._model.get_metrics_result())
        names, values = list(results), list(results.values())
        for name, value in logs.items():
            candidates = self._sources.get(name, sorted(range(len(names)), key=lambda one: names[one] != name))
            self._sources[name] = [one for one in candidates if np.isclose(values[one], value, 1e-4, equal_nan=True)]
            if self._logs_results and name in names:
                self._sources[name] = [names.index(name)]

    def _flat_values(self) -> np.ndarray:
        return np.concatenate([np.zeros(0), *(np.ravel(variable.numpy()) for variable in self._variables)])


class Results:
    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._failed = False

    def __call__(self, state: Tensors) -> Tensors:
        """By the names that the steps logged.

        If they cannot be had, which is no reason to lose a run, all but the loss are NaN. A mean over pushes would be
        wrong for a count or an AUC.
        """
        description: dict[str, Any] = {}
        try:
            description = json.loads(state[DESCRIPTION].tobytes())
            if not self._failed:
                return self._results(state[STATE], description)
        except Exception as error:
            self._failed = True
            logger.warning(
                "The training metrics are left out of the history, but for the loss; evaluate gives them. "
                "The driver could not work out the epochs' own: %s",
                str(error)[:300],
            )
        return {name: np.array(np.nan) for name in description.get("sources", ()) if name != "loss"}

    def _results(self, values: np.ndarray, description: Mapping[str, Any]) -> Tensors:
        model, shapes = self._model, description["shapes"]
        sizes = [math.prod(shape) for shape in shapes]
        if sum(sizes) != values.size:
            raise ValueError(f"their variables hold more than {MAX_STATE_VALUES} values.")
        if not description["sources"]:
            return {}
        if _shapes(model) != shapes:
            with batches.states_restored(model):
                self._build(description["batch"], shapes)
        set_sums(model, list(map(np.reshape, np.split(values, np.cumsum(sizes)[:-1]), shapes)))
        results = list(flat(model.get_metrics_result()).values())
        return {name: np.asarray(results[source], np.float64) for name, source in description["sources"].items()}

    def _build(self, forms: Sequence[Any], shapes: list[list[int]]) -> None:
        # The features are ones, since zeros would be masked.
        features = keras.tree.map_structure(lambda form: _filled(form, 1), forms[0])
        model, batch = self._model, (features, *keras.tree.map_structure(_filled, forms[1:]))
        with contextlib.suppress(Exception):  # This way spares the driver a call of the model.
            x, y, weight = keras.utils.unpack_x_y_sample_weight(batch)
            symbolic = keras.tree.map_structure(lambda one: keras.KerasTensor(one.shape, one.dtype), x)
            outputs = model.compute_output_spec(symbolic)
            y_pred = keras.tree.map_structure(lambda one: keras.ops.zeros(one.shape, one.dtype), outputs)
            model.compute_metrics(x, y, y_pred, weight)
            if _shapes(model) != shapes:  # The loss of each output has a metric too.
                keras_private.build_loss_metrics(model, y, y_pred, weight)
        if _shapes(model) != shapes:  # A step of one's own may give its metrics anything.
            if keras.backend.backend() == "tensorflow":  # A single step is not worth a trace.
                model.test_step(batch[0] if len(batch) == 1 and not isinstance(batch[0], list | tuple) else batch)
            else:
                batches.without_preprocessing(model, "test_on_batch")(*batch)
        if _shapes(model) != shapes:
            raise ValueError("test_step does not use the metrics that train_step does.")


def _shapes(model: keras.Model) -> list[list[int]]:
    return [list(map(int, variable.shape)) for variable in model.metrics_variables]


def _filled(form: str | None, value: int = 0) -> Any:
    if form is None:
        return None
    dtype, *lengths = form.split()
    array = blank(tuple(map(int, lengths)), dtype)
    return keras.ops.convert_to_tensor(batches.to_tensor(array if dtype in TEXT else np.full_like(array, value)))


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
        if fault := self.check_additive(batch, "partitions")[0]:
            raise ModelError(f"{fault}\nEvaluate on arrays, or compile the model without it.")

    def check_additive(self, batch: list[np.ndarray], parts: str) -> tuple[str | None, set[str]]:
        """Returns why a metric cannot be added up over `parts`, if one cannot.

        Keras's own keep sums. One that keeps a maximum, say, would come out wrong without a sign.
        Also gives the names of those that this batch cannot judge: it leaves them blank, or sets them at random.
        """
        model = self._model
        sums, blanks, losses, unchecked = [], [], [], set()
        for times in (1, 1, 2):
            losses.append(flat(self.score(_repeated(model, batch, times), times)).get("loss", 0.0))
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


def own_metrics(model: keras.Model) -> list[keras.Metric]:
    """Those that are not Keras's. Before their first use, the compiled ones are only in the arguments of compile."""
    found = [one for metric in model.metrics for one in getattr(metric, "metrics", None) or [metric]]
    if not keras_private.metrics_are_built(model):
        found += keras.tree.flatten(keras_private.compiled_metrics(model))
    return [one for one in found if isinstance(one, keras.Metric) and not type(one).__module__.startswith("keras.")]


def _repeated(model: keras.Model, batch: list[np.ndarray], times: int) -> Iterator[list[np.ndarray]]:
    """With the same recurrent states each time, and on TensorFlow the same random draws."""
    seeds = keras_private.seed_states(model) if keras.backend.backend() == "tensorflow" else []
    before = [(one, np.array(one.numpy())) for one in (*seeds, *batches.state_variables(model))]
    for _ in range(times):
        yield batch
        for one, value in before:
            one.assign(value)
