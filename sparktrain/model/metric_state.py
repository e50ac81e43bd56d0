"""A model's metric variables as sums over rows: a worker reads a round's, and the driver gives an epoch's results."""

import contextlib
import json
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from sparktrain.data.signature import TEXT, Signature, blank
from sparktrain.model import batches, keras_private
from sparktrain.protocol.metrics import DESCRIPTION, MAX_STATE_VALUES, STATE
from sparktrain.protocol.tensors import Tensors

logger = logging.getLogger(__name__)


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
