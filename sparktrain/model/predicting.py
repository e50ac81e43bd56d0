"""A model's outputs for packed rows."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from sparktrain.data import ragged
from sparktrain.data.feeding import Feeder
from sparktrain.framework.inference import Group
from sparktrain.model import batches, ids, tasks

_traced: weakref.WeakKeyDictionary[keras.Model, Callable[[Any], Any]] = weakref.WeakKeyDictionary()


def predict(model: keras.Model, feeder: Feeder, records: np.ndarray, batch_size: int | None) -> Iterator[Group]:
    """Sequences are batched with those of their own length. With padding, a result could depend on other rows."""
    fixed, varies = feeder.signature.batch_size, any(field.varies for field in feeder.signature.fed)
    run = tasks.without_preprocessing(model, "predict_on_batch")
    if varies and keras.backend.backend() == "tensorflow" and model.jit_compile:
        run = _without_xla(model)
    size = fixed or batch_size or feeder.signature.inference_rows
    for rows in ragged.by_length(feeder.signature, records):
        for start in range(0, len(rows), size):
            chosen = rows[start : start + size]
            batch = records[chosen] if records.dtype == object else records[start : start + size]
            short = bool(fixed) and len(batch) < size
            arrays = feeder.from_records(batch[np.arange(size) % len(batch)] if short else batch)
            ids.require_ids_fit(model, arrays)
            x = batches.as_input(feeder.signature, arrays)
            with ids.own_errors(), batches.short_batch(model, len(batch)) if short else contextlib.nullcontext():
                outputs = list(map(np.asarray, keras.tree.flatten(run(x))))
            yield chosen, [output[: len(batch)] for output in outputs] if short else outputs


def _without_xla(model: keras.Model) -> Callable[[Any], Any]:
    """Keras turns XLA on wherever there is a GPU, and XLA compiles once for each length."""
    if model not in _traced:
        import tensorflow as tf

        step = weakref.WeakMethod(model.predict_step)  # Or the model would never leave the dictionary.
        _traced[model] = tf.function(lambda x: step()((x,)), reduce_retracing=True)  # type: ignore[misc]
    return _traced[model]
