"""A Keras model as rows see it. `framework.inference.Inference` describes each method."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from sparktrain.data.arrays import Several
from sparktrain.data.feeding import Transform
from sparktrain.data.samples import Sample
from sparktrain.data.signature import Signature
from sparktrain.framework.inference import Group, Inference, Scorer, Specs
from sparktrain.model import batches, inputs, keras_private, notes, predicting, specs, tasks
from sparktrain.model.scoring import KerasScorer


class KerasInference(Inference):
    def __init__(self, model: keras.Model, transform: Transform | None = None, *, keeps_nan: bool = False) -> None:
        self.model, self.transform, self._keeps_nan = model, transform, keeps_nan

    @property
    def preprocesses(self) -> bool:
        return tasks.has_preprocessor(self.model)

    @property
    def is_stateful(self) -> bool:
        return bool(batches.stateful_layer(self.model))

    def several(self) -> Several:
        """A transform or a preprocessor may take a pair of sentences, and make three tensors of one."""
        return specs.several(self.model) | ({"features": None} if self.transform or self.preprocesses else {})

    def names_of(self, kind: str) -> list[str]:
        if kind == "features" and (self.transform or self.preprocesses):
            return []
        found = specs.inputs_of(self.model) if kind == "features" else specs.outputs_of(self.model)
        return found.names if found else []

    def signature(self, samples: Sequence[Sample], class_weight: Mapping[int, float] | None = None) -> Signature:
        return self._with_nan(inputs.signature_of(self.model, samples, self.transform, class_weight))

    def prediction_signature(self, samples: Sequence[Sample]) -> tuple[Signature, Specs]:
        features, outputs = inputs.for_prediction(self.model, samples, self.transform)
        return self._with_nan(features), outputs

    def predict(self, signature: Signature, records: np.ndarray, batch_size: int | None) -> Iterator[Group]:
        feeder = tasks.feeder_for(self.model, signature, self.transform)
        return predicting.predict(self.model, feeder, records, batch_size)

    def scorer(self, signature: Signature, batch_size: int | None = None) -> Scorer:
        feeder = tasks.feeder_for(self.model, signature, self.transform)
        return KerasScorer(self.model, feeder, signature.batch_size or batch_size)

    def as_list(self, results: dict[str, Any]) -> Any:
        return keras_private.as_list(self.model, results)

    def read_states(self) -> list[np.ndarray]:
        return batches.read_states(self.model)

    def write_states(self, states: Sequence[np.ndarray]) -> None:
        batches.write_states(self.model, states)

    def new_entropy(self) -> list[int] | None:
        own, seeds = notes.of(self.model), keras_private.seed_states(self.model)
        own.predictions += 1
        return [own.predictions, *(int(one.numpy()[0]) % 2**32 for one in seeds)] if seeds else None

    def reseed(self, rng: np.random.Generator) -> None:
        for seed in keras_private.seed_states(self.model):
            seed.assign(np.array([rng.integers(2**30), 0], seed.dtype))

    def _with_nan(self, signature: Signature) -> Signature:
        return signature.keeping_nan() if self._keeps_nan else signature
