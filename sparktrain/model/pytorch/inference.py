"""A `TorchModel` as rows see it. `framework.inference` describes each method."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from sparktrain.advice import marked
from sparktrain.data import ragged
from sparktrain.data.arrays import Several
from sparktrain.data.feeding import Feeder, Transform
from sparktrain.data.samples import Sample
from sparktrain.data.signature import Signature
from sparktrain.errors import ModelError, SettingError
from sparktrain.framework.inference import Group, Inference, Pieces, Scorer, Spec, Specs, Tally
from sparktrain.model.pytorch import weights
from sparktrain.model.pytorch.metrics import Meter
from sparktrain.model.pytorch.model import TorchModel, call, evaluating, left_as_it_was, loss_of, predictions
from sparktrain.model.pytorch.signature import EXAMPLE_ROWS, Probe, Tokenizing, on_device, tried

SCORED_ROWS = 32  # In a batch whose size is not set.


class TorchInference(Inference):
    is_stateful = False

    def __init__(self, model: TorchModel, transform: Any = None, *, keeps_nan: bool = False) -> None:
        self.model, self._keeps_nan = model, keeps_nan
        self.transform: Transform | None = Tokenizing(transform) if hasattr(transform, "tokenize") else transform

    @property
    def preprocesses(self) -> bool:
        """A module with a loss of its own may do without a label column."""
        return self.model.loss is None

    def several(self) -> Several:
        return {"features": None, "label": None}

    def signature(self, samples: Sequence[Sample], class_weight: Mapping[int, float] | None = None) -> Signature:
        if class_weight:
            raise SettingError(*marked("A TorchModel takes no `class_weight`. Give its loss the weights, as weight=."))
        with left_as_it_was(self.model.module):
            signature = (probe := Probe(self.model, samples, self.transform)).with_labels()
            self.example = on_device(self.model, signature, probe.example)
            with tried("The loss or a metric fails on the first row"), evaluating(self.model.module):
                labels, meter = (*self.example, None)[1], _meter(self.model)
                meter.require_additive(EXAMPLE_ROWS, *loss_of(self.model, *self.example), labels)
        return signature.keeping_nan() if self._keeps_nan else signature

    def prediction_signature(self, samples: Sequence[Sample]) -> tuple[Signature, Specs]:
        with left_as_it_was(self.model.module):
            probe = Probe(self.model, samples, self.transform)
        found = _by_name(probe.outputs, EXAMPLE_ROWS)
        specs = tuple(Spec(name, one.shape[1:], one.dtype.name) for name, one in found.items())
        nest: Any = {name: at for at, name in enumerate(found)}
        nest = 0 if len(found) == 1 else nest if isinstance(probe.outputs, Mapping) else list(nest.values())
        return probe.features.keeping_nan() if self._keeps_nan else probe.features, Specs(specs, nest)

    def predict(self, signature: Signature, records: np.ndarray, batch_size: int | None) -> Iterator[Group]:
        feeder, size = Feeder(signature, self.transform), batch_size or signature.inference_rows
        for rows in ragged.by_length(signature, records):
            for chosen in (rows[start : start + size] for start in range(0, len(rows), size)):
                x = on_device(self.model, signature, feeder.from_records(records[chosen]))[0]
                with evaluating(self.model.module):
                    outputs = _by_name(predictions(call(self.model, x)), len(chosen))
                yield chosen, list(outputs.values())

    def scorer(self, signature: Signature, batch_size: int | None = None) -> Scorer:
        return TorchScorer(self.model, Feeder(signature, self.transform), batch_size or SCORED_ROWS)

    def as_list(self, results: dict[str, Any]) -> Any:
        return list(results.values()) if len(results) > 1 else results["loss"]


class TorchScorer(Scorer):
    def __init__(self, model: TorchModel, feeder: Feeder, batch_size: int) -> None:
        self._model, self._feeder, self._batch_size, self._meter = model, feeder, batch_size, _meter(model)

    def whole_result(self, pieces: Pieces) -> dict[str, Any]:
        self._meter.reset()
        for records in pieces():
            self._score(records)
        return self._meter.result()

    def validator(self, pieces: Pieces) -> Callable[[], dict[str, Any]]:
        with left_as_it_was(self._model.module):
            self.tally(next(one for one in pieces() if len(one))[: self._batch_size])
        return lambda: self.whole_result(pieces)

    def tally(self, records: np.ndarray) -> Tally:
        self._meter.reset()
        self._score(records)
        return Tally(len(records), self._meter.states(), {}, frozenset(), [])

    def result(self, tally: Tally) -> dict[str, Any]:
        self._meter.load(tally.states)
        return self._meter.result()

    def require_additive(self, records: np.ndarray) -> None:
        """The driver has tried that, with the signature."""

    def _score(self, records: np.ndarray) -> None:
        with evaluating(self._model.module):
            for start in range(0, len(records), self._batch_size):
                batch = records[start : start + self._batch_size]
                x, y, *_ = *on_device(self._model, self._feeder.signature, self._feeder.from_records(batch)), None
                self._meter.add(len(batch), *loss_of(self._model, x, y), y)


def _meter(model: TorchModel) -> Meter:
    return Meter(model.metrics, weights.placement(model.module)[0])


def _by_name(outputs: Any, rows: int) -> dict[str, np.ndarray]:
    """Those that have a value for each row."""
    if not isinstance(outputs, Mapping):
        listed = outputs if isinstance(outputs, list | tuple) else [outputs]
        outputs = {f"output_{number}": one for number, one in enumerate(listed, 1)}
    if rows == 1:  # A module that ends in `squeeze()` has then lost the batch's axis.
        tensors = {name: one for name, one in outputs.items() if torch.is_tensor(one) and name != "loss"}
        outputs = {name: one if one.shape[:1] == (1,) else one[None] for name, one in tensors.items()}
    if not (found := {name: one for name, one in outputs.items() if torch.is_tensor(one) and one.ndim}):
        raise ModelError("The module returns no tensor with a value for each row.")
    return {name: weights.to_array(one.float() if one.dtype == torch.bfloat16 else one) for name, one in found.items()}
