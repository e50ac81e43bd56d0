"""Training metrics per epoch: means by rows, until the driver has worked out the results from their variables."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sparktrain.protocol.metrics import DESCRIPTION, STATE
from sparktrain.protocol.tensors import Tensors, prefixed, under

MAX_METRICS = 256
MAX_EPOCHS = 5000  # Of a run with no planned end. One with a plan keeps what was planned: a fit returns it all.
# A state up to this size is kept for each worker apart, so that a node that starts an epoch again can replace its
# part. A larger one would take too much memory that way.
SMALL_STATE_VALUES = 1 << 14
_ALL_WORKERS = "*"  # Not a valid name of a worker.

Logs = dict[str, Any]  # As Keras's: a float for each metric, or an array for one with several values.


@dataclass
class MetricState:
    """The sums of the metrics' variables over one epoch's pushes."""

    description: np.ndarray
    parts: Tensors = field(default_factory=dict)  # By worker.

    def add(self, worker: str, values: np.ndarray) -> None:
        worker = _ALL_WORKERS if values.size > SMALL_STATE_VALUES else worker
        with np.errstate(all="ignore"):
            self.parts[worker] = self.parts.get(worker, 0.0) + values

    @property
    def tensors(self) -> Tensors:
        with np.errstate(all="ignore"):
            return {STATE: np.sum(list(self.parts.values()), axis=0), DESCRIPTION: self.description}


@dataclass
class History:
    # Epoch -> metric -> (mean, rows behind it).
    means: dict[int, dict[str, tuple[float, int]]] = field(default_factory=dict)
    vectors: dict[int, Tensors] = field(default_factory=dict)  # Results with several values. `means` has their mean.
    states: dict[int, MetricState] = field(default_factory=dict)  # Of the epochs whose results are still to come.

    def add(self, epoch: int, metrics: Mapping[str, float], rows: int) -> None:
        for name, value in metrics.items():
            means = self.means.setdefault(epoch, {})
            if name in means or len(means) < MAX_METRICS:
                mean, count = means.get(name, (0.0, 0))
                share = rows / (count + rows)
                means[name] = (mean * (1 - share) + value * share, count + rows)

    def add_state(self, epoch: int, worker: str, pushed: Tensors) -> None:
        """Call before `add`.

        A state must cover all of its epoch. After a push with none, as a plain HTTP client sends, the means stand.
        """
        state = self.states.pop(epoch, None)
        if not {STATE, DESCRIPTION} <= pushed.keys() or (state is None and epoch in self.means):
            return
        state = state or MetricState(pushed[DESCRIPTION])
        if all(part.shape == pushed[STATE].shape for part in state.parts.values()):
            state.description = pushed[DESCRIPTION]
            state.add(worker, pushed[STATE])
            self.states[epoch] = state

    def set_results(self, epoch: int, results: Tensors) -> None:
        """In place of the means; NaN leaves one out. It needs the epoch's state, and so is safe to repeat."""
        if self.states.pop(epoch, None) is None:
            return
        means = self.means.setdefault(epoch, {})
        for name, value in list(results.items())[:MAX_METRICS]:
            if value.ndim:
                self.vectors.setdefault(epoch, {})[name] = value
            if value.size and np.isfinite(value).all():
                means[name] = (float(value.mean()), means.get(name, (0.0, 1))[1])
            else:
                means.pop(name, None)

    def metrics(self, epoch: int) -> dict[str, float]:
        return {name: mean for name, (mean, _) in self.means.get(epoch, {}).items()}

    def between(self, after: int, through: int) -> list[dict[str, Any]]:
        epochs = sorted(epoch for epoch in self.means if after < epoch <= through)
        return [{"epoch": epoch, "metrics": self.metrics(epoch)} for epoch in epochs]

    def logs(self, through: int) -> dict[int, Logs]:
        return {one["epoch"]: one["metrics"] | self.vectors.get(one["epoch"], {}) for one in self.between(0, through)}

    def add_within(self, planned: int | None, epoch: int, metrics: Mapping[str, float], rows: int) -> None:
        """Like `add`, but no sequence of pushes can make the history grow without end."""
        if planned is None or epoch <= planned:
            self.add(epoch, metrics, rows)
        while planned is None and len(self.means) > MAX_EPOCHS:
            del self.means[min(self.means)]

    def forget_after(self, epoch: int) -> None:
        for by_epoch in (self.means, self.vectors, self.states):
            for later in [number for number in by_epoch if number > epoch]:
                del by_epoch[later]

    def forget_worker(self, worker: str, after: int) -> None:
        for epoch, state in self.states.items():
            if epoch > after and worker in state.parts:
                state.parts[worker] = np.zeros_like(state.parts[worker])

    @property
    def tensors(self) -> Tensors:
        """What a checkpoint holds beside `means`."""
        tensors: Tensors = {}
        for epoch, vectors in self.vectors.items():
            tensors |= prefixed(f"vectors/{epoch}", vectors)
        for epoch, state in self.states.items():
            tensors |= prefixed(f"states/{epoch}", state.parts) | {f"descriptions/{epoch}": state.description}
        return tensors

    @classmethod
    def of(cls, means: dict[int, dict[str, tuple[float, int]]], tensors: Tensors) -> "History":
        history = cls(means)
        for key, vector in under("vectors", tensors).items():
            epoch, _, name = key.partition("/")
            history.vectors.setdefault(int(epoch), {})[name] = vector
        for epoch, description in under("descriptions", tensors).items():
            history.states[int(epoch)] = MetricState(description, under(f"states/{epoch}", tensors))
        return history


def scalars(logs: Mapping[str, Any]) -> dict[str, float]:
    """For a chart or a line of text. A metric with several values, such as an F1 score per class, gives their mean."""
    return {name: float(np.mean(value)) for name, value in logs.items()}
