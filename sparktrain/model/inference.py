"""A Keras model as rows see it. `framework.inference.Inference` describes each method."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from sparktrain.data import ragged
from sparktrain.data.arrays import Several
from sparktrain.data.feeding import Transform
from sparktrain.data.samples import Sample
from sparktrain.data.signature import Signature
from sparktrain.framework.inference import Group, Inference, Scorer, Spec, Specs
from sparktrain.model import batches, keras_private, notes, tables, tasks
from sparktrain.model.metrics import KerasScorer
from sparktrain.model.signature import inputs, specs

# By Keras's own predict function, which is dropped whenever a trace goes stale.
_traced: weakref.WeakKeyDictionary[Any, Callable[[Any], Any]] = weakref.WeakKeyDictionary()


class KerasInference(Inference):
    def __init__(
        self, model: keras.Model, transform: Transform | None = None, *, keeps_nan: bool = False, pads: bool = False
    ) -> None:
        """With `pads`, a short batch may be filled up. That is for executors, where rows meet in a batch by chance."""
        self.model, self.transform, self._keeps_nan, self._pads = model, transform, keeps_nan, pads

    @property
    def preprocesses(self) -> bool:
        return tasks.has_preprocessor(self.model)

    @property
    def is_stateful(self) -> bool:
        return bool(batches.stateful_layer(self.model))

    def several(self) -> Several:
        """A transform or a preprocessor may take a pair of sentences, and make three tensors of one."""
        return specs.several(self.model) | ({"features": None} if self.transform or self.preprocesses else {})

    def specs_of(self, kind: str) -> Sequence[Spec]:
        if kind == "features" and (self.transform or self.preprocesses):
            return []
        found = specs.inputs_of(self.model) if kind == "features" else specs.outputs_of(self.model)
        return found.items if found else []

    def signature(self, samples: Sequence[Sample], class_weight: Mapping[int, float] | None = None) -> Signature:
        return self._with_nan(inputs.signature_of(self.model, samples, self.transform, class_weight))

    def prediction_signature(self, samples: Sequence[Sample]) -> tuple[Signature, Specs]:
        features, outputs = inputs.for_prediction(self.model, samples, self.transform)
        return self._with_nan(features), outputs

    def predict(self, signature: Signature, records: np.ndarray, batch_size: int | None) -> Iterator[Group]:
        """Sequences are batched by their length. With padding, a result could depend on other rows."""
        model, feeder = self.model, tasks.feeder_for(self.model, signature, self.transform)
        fixed, varies = signature.batch_size, any(field.varies for field in signature.fed)
        run, backend = batches.without_preprocessing(model, "predict_on_batch"), keras.backend.backend()
        if backend == "tensorflow" and model.jit_compile and (varies or keras_private.auto_jit_compile(model)):
            run = _without_xla(model)
        pads = self._pads and backend == "jax" and model.jit_compile  # JAX compiles once for each size.
        size = fixed or batch_size or signature.inference_rows
        for rows in ragged.by_length(signature, records):
            for start in range(0, len(rows), size):
                chosen = rows[start : start + size]
                batch = records[chosen] if records.dtype == object else records[start : start + size]
                filled = fixed or (min(size, 1 << (len(batch) - 1).bit_length()) if pads else len(batch))
                short = len(batch) < filled
                arrays = feeder.from_records(batch[np.arange(filled) % len(batch)] if short else batch)
                tables.require_ids_fit(model, arrays)
                x = batches.as_input(signature, arrays)
                with tables.own_errors(), batches.short_batch(model, len(batch)) if short else contextlib.nullcontext():
                    outputs = list(map(np.asarray, keras.tree.flatten(run(x))))
                yield chosen, [output[: len(batch)] for output in outputs] if short else outputs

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


def _without_xla(model: keras.Model) -> Callable[[Any], Any]:
    """Keras turns XLA on wherever there is a GPU. XLA lacks some operations, and compiles once for each shape."""
    model.make_predict_function()
    if (key := model.predict_function) not in _traced:
        import tensorflow as tf

        step = weakref.WeakMethod(model.predict_step)  # Or the model would never leave the dictionary.
        _traced[key] = tf.function(lambda x: step()((x,)), reduce_retracing=True)  # type: ignore[misc]
    return _traced[key]
