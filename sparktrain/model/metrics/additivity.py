"""Whether a user's metrics can be added up over rows that were scored apart.

Keras's own keep sums. One that keeps a maximum, say, would come out wrong without a sign.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from sparktrain.model import keras_private
from sparktrain.model.feeding import batches
from sparktrain.model.metrics.metric_state import flat, same, set_sums, take_sums, values_of

Score = Callable[[Iterator[list[np.ndarray]], int], Mapping[str, Any]]  # From fed batches and their number, to logs.


def own_metrics(model: keras.Model) -> list[keras.Metric]:
    """Those that are not Keras's. Before their first use, the compiled ones are only in the arguments of compile."""
    found = [one for metric in model.metrics for one in getattr(metric, "metrics", None) or [metric]]
    if not keras_private.metrics_are_built(model):
        found += keras.tree.flatten(keras_private.compiled_metrics(model))
    return [one for one in found if isinstance(one, keras.Metric) and not type(one).__module__.startswith("keras.")]


def check(model: keras.Model, score: Score, batch: list[np.ndarray], parts: str) -> tuple[str | None, set[str]]:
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
