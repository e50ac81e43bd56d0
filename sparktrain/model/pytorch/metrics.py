"""The loss and the metrics of torchmetrics over many batches, as states that add up across workers."""

import copy
import json
import math
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from sparktrain import checks
from sparktrain.errors import ModelError
from sparktrain.protocol.metrics import DESCRIPTION, STATE
from sparktrain.protocol.tensors import Tensors


def by_name(given: Any) -> dict[str, Any]:
    """One with no name gets its class's, so `MulticlassAccuracy` is "accuracy"."""
    if hasattr(given, "items"):
        found = dict(given.items())
    else:
        found = {}
        for one in given if isinstance(given, list | tuple) else [] if given is None else [given]:
            words = re.sub("^(Binary|Multiclass|Multilabel)", "", type(one).__name__)
            if found.setdefault(name := re.sub("(?<=[a-z0-9])(?=[A-Z])", "_", words).lower(), one) is not one:
                raise ModelError(f"Two metrics would be named {name!r}. Pass metrics as a dict.")
    for one in found.values():
        if not hasattr(one, "metric_state") or isinstance(one, type):
            raise checks.refuse("Each of metrics", one, "a metric of torchmetrics")
    return found


class Meter:
    def __init__(self, metrics: Mapping[str, Any], device: Any = "cpu") -> None:
        self._metrics = {name: copy.deepcopy(one).to(device) for name, one in metrics.items()}
        self.reset()

    def reset(self) -> None:
        self._loss: Any = 0.0  # Times the rows. It stays on the device, so that no step waits for it.
        self.rows = 0
        for one in self._metrics.values():
            one.reset()

    def add(self, rows: int, loss: torch.Tensor, predictions: Any, labels: Any) -> None:
        self._loss, self.rows = torch.add(self._loss, loss.detach().float(), alpha=rows), self.rows + rows
        for one in self._metrics.values():
            is_class = torch.is_tensor(labels) and "torchmetrics.classification" in type(one).__module__
            outputs = predictions.detach() if torch.is_tensor(predictions) else predictions
            one.update(outputs, labels.round().long() if is_class else labels)  # A binary loss has them as floats.

    def require_additive(self, *batch: Any) -> None:
        """Raises ModelError unless the same batch again doubles every state."""
        self.reset()
        self.add(*batch)
        once = {name: copy.deepcopy(one.metric_state) for name, one in self._metrics.items()}
        self.add(*batch)
        for name, one in self._metrics.items():
            pairs = [(once[name][key], state) for key, state in one.metric_state.items()]
            if not (pairs and all(torch.is_tensor(b) and torch.allclose(2 * a, b, equal_nan=True) for a, b in pairs)):
                raise ModelError(
                    f"The state of the metric {name!r} does not add up across workers.\n"
                    "For a curve such as AUROC, pass it thresholds=200. Work out others from what predict gives."
                )
        self.reset()

    def states(self) -> list[np.ndarray]:
        found = [state for one in self._metrics.values() for state in one.metric_state.values()]
        return [np.array([float(self._loss), self.rows]), *(one.cpu().numpy(force=True) for one in map(_wide, found))]

    def load(self, states: Sequence[np.ndarray]) -> None:
        self.reset()
        (self._loss, self.rows), rest = states[0], iter(states[1:])
        for one in self._metrics.values():
            for key, blank in one.metric_state.items():
                value = torch.tensor(next(rest))
                setattr(one, key, (value if blank.is_floating_point() else value.round().long()).to(blank.device))

    def result(self) -> dict[str, Any]:
        found: dict[str, Any] = {"loss": float(self._loss / self.rows)}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # As of a class that a round lacks, or of states that were set.
            for name, one in self._metrics.items():
                try:
                    value = _wide(one.compute()).numpy(force=True)
                except ValueError:  # Too few rows for it.
                    value = np.array(math.nan)
                found[name] = value if value.ndim else float(value)
        return found

    def to_push(self) -> Tensors:
        states = self.states()
        shapes = json.dumps([one.shape for one in states]).encode()
        return {STATE: np.concatenate(states, axis=None), DESCRIPTION: np.frombuffer(shapes, np.uint8)}

    def from_pushes(self, sums: Tensors) -> Tensors:
        """An epoch's results, from the sums of `to_push`."""
        shapes = json.loads(sums[DESCRIPTION].tobytes())
        parts = np.split(sums[STATE], np.cumsum([math.prod(shape) for shape in shapes])[:-1])
        self.load(list(map(np.reshape, parts, shapes)))
        return {name: np.array(value, np.float64) for name, value in self.result().items()}


def _wide(tensor: Any) -> torch.Tensor:
    if not torch.is_tensor(tensor):
        raise ModelError(f"A metric must give one tensor, and one gives a {type(tensor).__name__}.")
    return tensor.double()
