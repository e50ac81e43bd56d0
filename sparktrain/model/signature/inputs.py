"""Work out what a model takes: from the model where it says so, and from a few rows where not."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from sparktrain.data.feeding import Transform
from sparktrain.data.samples import Sample, nest_of, samples_of
from sparktrain.data.signature import TEXT, Field, Signature
from sparktrain.errors import DataError, ModelError, SettingError
from sparktrain.framework.inference import Spec, Specs
from sparktrain.model import batches, tasks
from sparktrain.model.dtypes import held_as
from sparktrain.model.keras_private import all_layers, built_shapes
from sparktrain.model.packing import builders
from sparktrain.model.signature import labels, probing, sequences, specs
from sparktrain.model.tasks import Preprocessing

SPARSE_SIZE = 2048


def signature_of(
    model: keras.Model,
    samples: Sequence[Sample],
    transform: Transform | None = None,
    class_weight: Mapping[int, float] | None = None,
) -> Signature:
    """For training and evaluation. It builds the model if that is not built yet."""
    given = [one for one in samples if one.kind == "label"]
    with batches.states_restored(model):
        features, sources, preprocessing = _prepared(model, samples, transform)
        if preprocessing and not preprocessing.keeps(given):
            if class_weight:
                raise SettingError("class_weight needs labels that the model's preprocessor leaves as they are.")
            return preprocessing.with_its_labels(samples)
        outputs = probing.outputs_of(model, features, sources, predicting=False)
    stored, fed, nest = labels.fields(model, outputs, given, features.fed)
    if transform and not preprocessing:
        _require_labels_in_step(features, samples, sources)
    weights, weight_nest = labels.weight_fields(outputs, [one for one in samples if one.kind == "weight"], stored)
    fed_weights = weights
    if class_weight:
        labels.check_class_weight(class_weight, fed)
        fed_weights = weights or [Field("weight", (), keras.config.floatx())]
    signature = Signature(
        (*(_compact(field, samples) for field in features.fields), *stored, *weights),
        (*features.fed, *fed, *fed_weights),
        {**features.nests, "label": nest, "weight": weight_nest},
        class_weight,
        features.batch_size,
        features.stateful,
        padding=features.padding,
    )
    return preprocessing.around(signature) if preprocessing else signature


def _compact(field: Field, samples: Sequence[Sample]) -> Field:
    """Sparse vectors stay sparse until a batch is made. For short ones that is not worth a look at the rows."""
    plain = not (field.ragged or field.padded or field.classes or field.exact) and field.dtype in ("float32", "float64")
    if not (plain and field.size >= SPARSE_SIZE):
        return field
    return replace(
        field, sparse=any((one.kind, one.key) == (field.kind, field.key) and one.is_sparse() for one in samples)
    )


def for_arrays(model: keras.Model, x: np.ndarray, y: np.ndarray) -> Signature:
    return signature_of(model, [*samples_of("features", "x", {None: x}), *samples_of("label", "y", {None: y})])


def for_prediction(
    model: keras.Model, samples: Sequence[Sample], transform: Transform | None
) -> tuple[Signature, Specs]:
    with batches.states_restored(model):
        features, sources, _ = _prepared(model, samples, transform)
        outputs = probing.outputs_of(model, features, sources, predicting=True)
    assert outputs
    return features, outputs


def _prepared(
    model: keras.Model, samples: Sequence[Sample], transform: Transform | None
) -> tuple[Signature, list[Sample], Preprocessing | None]:
    found = Preprocessing(model, samples, transform) if tasks.has_preprocessor(model) else None
    features, sources = (found.features, found.sources) if found else _features(model, samples, transform)
    builders.note_features(model, features)
    return features, sources, found


def _features(
    model: keras.Model, samples: Sequence[Sample], transform: Transform | None
) -> tuple[Signature, list[Sample]]:
    """Also gives the sample behind each fed field."""
    sources, declared = [one for one in samples if one.kind == "features"], specs.inputs_of(model)
    stored, batch_size = None, batches.declared_size(model)
    if transform:
        stored = list(map(probing.unconverted, sources))
        sources = probing.transformed(transform, stored, sources, len(declared.items) > 1 if declared else None)
    if not declared and isinstance(model, keras.Sequential) and [one.key for one in sources] == [None]:
        declared = _give_input(model, labels.as_found(sources[0]))
    if declared:
        sources = [one for one in specs.match(declared, sources, "input") if one]
        fed = [_as_declared(spec, sources[n], specs.use_of(model, n)) for n, spec in enumerate(declared.items)]
        nest = declared.nest
    else:
        nest = nest_of(sources)
        fed = [_as_built(labels.as_found(one), model) for one in sources]
    if any(field.dtype in TEXT for field in fed) and keras.backend.backend() != "tensorflow":
        raise ModelError("Keras takes strings only on TensorFlow. Turn them into numbers in a transform.")
    stateful = batches.stateful_layer(model)
    signature = Signature(tuple(stored or fed), tuple(fed), {"features": nest}, None, batch_size, stateful)
    if not transform or any(field.unpadded for field in signature.fields):
        signature = sequences.observed(model, signature, sources)
        signature = signature if transform else replace(signature, fields=signature.fed)
    if batch_size and not stateful and _takes_other_batches(model, signature, sources):
        signature = replace(signature, batch_size=None)
    return signature, sources


def _as_built(field: Field, model: keras.Model) -> Field:
    """A single value has shape (1,), which a Dense layer needs, unless the model was built on batches of (rows,).

    A model that looks up ids and is not built yet gets the data's own shape, as it would from Keras.
    """
    if field.shape not in ((), (1,)) or (not model.built and any(map(specs.looks_up, all_layers(model)))):
        return field
    try:
        shape = built_shapes(model) if field.key is None else built_shapes(model)[field.key]
        is_flat = len(shape) == 1 and not isinstance(shape[0], list | tuple)
    except (LookupError, TypeError):
        is_flat = False
    return replace(field, shape=() if is_flat else (1,))


def _require_labels_in_step(features: Signature, samples: Sequence[Sample], results: Sequence[Sample]) -> None:
    """Labels with a value for each step are padded at the end, so the transform must not pad their rows in front."""
    if not any(field.unpadded for field in features.fields):
        return
    for field, result in zip(features.fed, results, strict=True):
        longest, shortest = result.rows()[0], result.rows()[-1]
        in_front = field.padded and longest.shape == shortest.shape and not shortest[0].any() and shortest[-1].any()
        for label in samples if in_front else ():
            if label.kind == "label" and label.varies():
                raise DataError(
                    f"The transform pads rows in front, and the rows of {label.name} would be padded at the end.\n"
                    "Pad both at the end, or give the labels at their full length."
                )


def _takes_other_batches(model: keras.Model, features: Signature, sources: Sequence[Sample]) -> bool:
    """Keras does not hold a model to the batch size of its Input. Only a layer that relies on the size does."""
    rows = (features.batch_size or 1) + 1
    examples = probing.ones(features, sources, rows)
    try:
        outputs = model(batches.as_input(features, examples))
    except Exception:
        return False
    return all(tuple(output.shape)[:1] == (rows,) for output in keras.tree.flatten(outputs))


def _give_input(model: keras.Sequential, found: Field) -> Specs | None:
    """Keras would build it for floats, and for sequences of just the length of the first that it meets."""
    dtype = found.dtype if model.layers and specs.looks_up(model.layers[0]) else keras.config.floatx()
    return probing.give_input(model, found.shape or (1,), "string" if found.dtype in TEXT else dtype)


def _as_declared(spec: Spec, sample: Sample, use: specs.Use) -> Field:
    shape = _fill_in(spec.shape, sample) if None in spec.shape[1:] else spec.shape
    padded, dtype = use.masks and len(shape) > 0 and shape[0] not in (None, 1), held_as(spec.dtype)
    return Field("features", shape, dtype, classes=use.vocabulary, key=sample.key, padded=padded, exact=use.ids)


def _fill_in(declared: tuple[Any, ...], sample: Sample) -> tuple[int, ...]:
    """Only a row's first dimension can vary. Others that the model leaves open are as in the first valid row."""
    found = sample.shape()
    if len(found) == len(declared) and all(want in (None, got) for want, got in zip(declared, found, strict=True)):
        return found
    length, rest = divmod(math.prod(found), math.prod(filter(None, declared)))
    if declared.count(None) > 1 or rest or not length:
        raise DataError(f"{sample.name} has shape {found}, where the model takes {declared}.")
    return tuple(want or length for want in declared)
