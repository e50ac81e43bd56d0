"""Rows that differ in length are filled up with zeros to make a batch. A model that does not mask those sees them.

Its result for a row would then depend on the rest of the batch. So it gets all rows filled up to one length, that of
its longest training row, as it would from Keras's `pad_sequences`.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import keras
import numpy as np

from sparktrain.data.feeding import Feeder, Transform
from sparktrain.data.samples import Sample
from sparktrain.data.signature import Padding, Signature, blank
from sparktrain.errors import ModelError
from sparktrain.model import notes
from sparktrain.model.feeding import batches
from sparktrain.model.keras_private import all_layers
from sparktrain.model.signature import ids, probing
from sparktrain.model.variables import weights

FILLER_STEPS = 16


def observed(model: keras.Model, features: Signature, sources: Sequence[Sample]) -> Signature:
    """With what the filler does to the model, and the lengths that earlier fits have settled."""
    if not any(field.varies for field in features.fed) or features.stateful:
        return features
    lengths = notes.of(model).lengths or [1] * len(features.fed)
    fed = tuple(
        replace(one, shortest=max(one.shortest, length)) for one, length in zip(features.fed, lengths, strict=True)
    )
    if (own := notes.of(model)).padding is None:
        own.padding = _effect(model, features, sources)
    return replace(features, fed=fed, padding=own.padding)


def lengths_needed(signature: Signature, transform: Transform | None, rows: np.ndarray) -> list[int]:
    """What each input must be filled up to, given the extremes of the training rows. Empty if those are alike."""
    feeder, count = Feeder(signature, transform), sum(one.kind == "features" for one in signature.fed)
    fed = [feeder.from_records(rows[at : at + 1])[:count] for at in range(len(rows))]
    lengths = np.array(
        [[one.shape[1] if field.varies else 1 for field, one in zip(signature.fed, row, strict=False)] for row in fed]
    )
    if not len(rows) or (lengths == lengths[0]).all():
        return []
    if signature.padding == "changes steps":
        raise ModelError(
            "The rows vary in length, and the model's output for a step changes with the zeros that fill up a batch's "
            "shorter rows.\nUse mask_zero=True or a Masking layer, with layers that honour it; or pad all rows to one "
            "length."
        )
    return lengths.max(axis=0).tolist()


def _effect(model: keras.Model, features: Signature, sources: Sequence[Sample]) -> Padding:
    rows = probing.ones(features, sources, features.batch_size or 2)
    filled = [
        np.concatenate([one, blank((len(one), FILLER_STEPS, *one.shape[2:]), field.dtype)], axis=1)
        if field.varies
        else one
        for field, one in zip(features.fed, rows, strict=True)
    ]
    masks = any(map(ids.masks_zeros, all_layers(model)))
    try:
        model(batches.as_input(features, rows))  # It may not be built yet.
        with _stirred(model):
            plain, again, longer = (
                list(map(keras.ops.convert_to_numpy, keras.tree.flatten(model(batches.as_input(features, batch)))))
                for batch in (rows, rows, filled)
            )
    except Exception:  # It is tried for its outputs next, which says more.
        return "masked"
    stepwise = any(one.shape != other.shape for one, other in zip(plain, longer, strict=True))
    cut = [other[tuple(map(slice, one.shape))] for one, other in zip(plain, longer, strict=True)]
    tolerance = 2e-2 if any(one.itemsize == 2 for one in plain) else 1e-3  # Half precision rounds by the length.
    alike = functools.partial(probing.agree, tolerance=tolerance)
    changes = all(map(alike, plain, again)) and not all(map(alike, plain, cut))
    if stepwise and changes:
        return "changes steps"
    if masks and not changes:
        return "masked"
    return "adds steps" if stepwise else "changes rows"


@contextlib.contextmanager
def _stirred(model: keras.Model) -> Iterator[None]:
    """A new model's weights are so small, or zero, that the filler's effect would not show until it is trained."""
    rng = np.random.default_rng(0)
    with weights.restored(lambda: model.trainable_weights) as saved:
        for variable, value in zip(model.trainable_weights, saved, strict=True):
            inputs = min(max(math.prod(value.shape[:-1]), 4), 256)
            variable.assign(
                (value + rng.standard_normal(value.shape, np.float32) / math.sqrt(inputs)).astype(value.dtype)
            )
        yield
