"""Work out what a model takes: from the model where it says so, and from a few rows where not."""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from sparktrain.data import feeding
from sparktrain.data.feeding import Transform
from sparktrain.data.samples import Sample, by_key, nest_of, samples_of
from sparktrain.data.signature import TEXT, Field, Signature
from sparktrain.errors import DataError, ModelError
from sparktrain.model import batches, ids, labels, lengths, specs
from sparktrain.model.keras_private import all_layers, layer_list
from sparktrain.model.specs import Spec, Specs

logger = logging.getLogger(__name__)

SPARSE_SIZE = 2048


def require_model(model: Any) -> None:
    if not isinstance(model, keras.Model):
        kind = f"{type(model).__module__}.{type(model).__name__}"
        raise ModelError(f"SparkModel needs a Keras 3 model, not a {kind}. To open a file, use sparktrain.load.")


def signature_of(
    model: keras.Model,
    samples: Sequence[Sample],
    transform: Transform | None = None,
    class_weight: Mapping[int, float] | None = None,
) -> Signature:
    """For training and evaluation. It builds the model if that is not built yet."""
    with batches.states_restored(model):
        features, sources = _features(model, samples, transform)
        outputs = _outputs(model, features, sources, predicting=False)
    stored, fed, nest = labels.fields(model, outputs, [one for one in samples if one.kind == "label"], features.fed)
    if transform:
        _require_labels_in_step(features, samples, sources)
    weights, weight_nest = labels.weight_fields(outputs, [one for one in samples if one.kind == "weight"], stored)
    fed_weights = weights
    if class_weight:
        labels.check_class_weight(class_weight, fed)
        fed_weights = weights or [Field("weight", (), keras.config.floatx())]
    return Signature(
        (*(_compact(field, samples) for field in features.fields), *stored, *weights),
        (*features.fed, *fed, *fed_weights),
        {**features.nests, "label": nest, "weight": weight_nest},
        class_weight,
        features.batch_size,
        features.stateful,
    )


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
        features, sources = _features(model, samples, transform)
        outputs = _outputs(model, features, sources, predicting=True)
    assert outputs
    return features, outputs


def _features(
    model: keras.Model, samples: Sequence[Sample], transform: Transform | None
) -> tuple[Signature, list[Sample]]:
    """Also gives the sample behind each fed field."""
    sources, declared = [one for one in samples if one.kind == "features"], specs.inputs_of(model)
    stored, batch_size = None, batches.declared_size(model)
    if transform:
        stored = [replace(labels.as_found(one), dtype=one.text_type() or one.rows()[0].dtype.name) for one in sources]
        stored = [replace(field, unpadded=field.varies) for field in stored]
        sources = _transformed(transform, stored, sources, len(declared.items) > 1 if declared else None)
    if not declared and isinstance(model, keras.Sequential) and [one.key for one in sources] == [None]:
        declared = _give_input(model, labels.as_found(sources[0]))
    if declared:
        sources = [one for one in specs.match(declared, sources, "input") if one]
        fed = [_as_declared(spec, sources[n], ids.use_of(model, n)) for n, spec in enumerate(declared.items)]
        nest = declared.nest
    else:
        fed = [replace(field, shape=field.shape or (1,)) for field in map(labels.as_found, sources)]
        nest = nest_of(sources)
    if any(field.dtype in TEXT for field in fed) and keras.backend.backend() != "tensorflow":
        raise ModelError("Keras takes strings only on TensorFlow. Turn them into numbers in a transform.")
    if not any(map(ids.masks_zeros, all_layers(model))):
        for field, one in zip(fed, sources, strict=True):
            if field.varies and one.varies():
                logger.warning(
                    "%s varies in length, and the model does not mask the zeros that fill up a batch's shorter rows. "
                    "Use mask_zero=True or a Masking layer.",
                    one.name,
                )
    stateful = batches.stateful_layer(model)
    signature = Signature(tuple(stored or fed), tuple(fed), {"features": nest}, None, batch_size, stateful)
    if not transform or any(field.unpadded for field in signature.fields):
        signature = _with_shortest(model, signature, sources)
        signature = signature if transform else replace(signature, fields=signature.fed)
    if batch_size and not stateful and _takes_other_batches(model, signature, sources):
        signature = replace(signature, batch_size=None)
    return signature, sources


def _transformed(
    transform: Transform, stored: Sequence[Field], sources: Sequence[Sample], several: bool | None
) -> list[Sample]:
    """What the transform makes of the longest of the first rows. Then, where lengths vary, of the shortest."""
    results = []
    for pick in (max, min) if any(field.varies for field in stored) else (max,):
        examples = [_example(field, one, pick=pick) for field, one in zip(stored, sources, strict=True)]
        results.append(by_key(feeding.transformed(transform, stored, examples, training=False), several))
    if len(results) > 1:
        results[0] = {key: [row for result in results for row in result[key]] for key in results[0]}
    return samples_of("features", "The transform's result", results[0])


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
    examples = _ones(features, sources, rows)
    try:
        outputs = model(batches.as_input(features, examples))
    except Exception:
        return False
    return all(tuple(output.shape)[:1] == (rows,) for output in keras.tree.flatten(outputs))


def _give_input(model: keras.Sequential, found: Field) -> Specs | None:
    """Keras would build it for floats, and for sequences of just the length of the first that it meets."""
    dtype = found.dtype if model.layers and ids.looks_up(model.layers[0]) else keras.config.floatx()
    if found.dtype in TEXT:
        dtype = "string"
    shape = found.shape or (1,)
    layer_list(model).insert(0, keras.layers.InputLayer(shape, dtype=dtype))
    with contextlib.suppress(Exception):  # Calling it will fail too, and say more.
        model.build((None, *shape))
    if not (declared := specs.inputs_of(model)):
        del layer_list(model)[0]
    return declared


def _with_shortest(model: keras.Model, features: Signature, sources: Sequence[Sample]) -> Signature:
    """A convolution or a pooling layer fails on a batch of sequences that are all shorter than it is."""
    if not (any(field.varies for field in features.fed) and lengths.can_shorten(model)):
        return features
    rows = features.batch_size or 2
    examples = _ones(features, sources, rows)

    def batch_of(length: int) -> Any:
        pairs = zip(features.fed, examples, strict=True)
        tensors = [np.resize(one, (rows, length, *field.shape[1:])) if field.varies else one for field, one in pairs]
        return batches.as_input(features, tensors)

    shortest = lengths.shortest(model, batch_of)
    return replace(features, fed=tuple(replace(field, shortest=shortest) for field in features.fed))


def _as_declared(spec: Spec, sample: Sample, use: ids.Use) -> Field:
    shape = _fill_in(spec.shape, sample) if None in spec.shape[1:] else spec.shape
    padded, dtype = use.masks and len(shape) > 0 and shape[0] not in (None, 1), labels.held_as(spec.dtype)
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


def _outputs(model: keras.Model, features: Signature, sources: Sequence[Sample], *, predicting: bool) -> Specs | None:
    declared = specs.outputs_of(model)
    varies = any(field.varies for field in features.fed)
    if predicting and type(model).predict_step is not keras.Model.predict_step:
        declared, call = None, model.predict_on_batch
    elif declared and all(None not in spec.shape[varies:] for spec in declared.items):
        return declared
    elif not (predicting or labels.has_stock_loss(model)) and (model.built or type(model).call is keras.Model.call):
        model.built = True  # A model with its own train_step need not be callable at all.
        return None
    else:
        call = model

    def outputs(longer: int) -> Specs:
        fed = zip(features.fed, sources, strict=True)
        tensors = [_example(field, one, longer, features.batch_size or 2) for field, one in fed]
        try:
            x = batches.as_input(features, tensors)
            with ids.own_errors():
                return Specs.of(call(x), declared.names if declared else ())
        except DataError:
            raise
        except Exception as error:
            shapes = ", ".join(f"{field.shape} of {field.dtype}" for field in features.fed)
            raise ModelError(
                f"The model cannot be called on features of shape {shapes}. "
                "Start it with keras.Input to say what it takes."
            ) from error

    found = outputs(0)
    if not varies:
        return found
    longer = max(16, *(field.shortest for field in features.fed))  # A wide kernel needs that many for one more step.
    pairs = zip(found.items, outputs(longer).items, strict=True)
    opened = [
        replace(a, shape=tuple(m if m == n else None for m, n in zip(a.shape, b.shape, strict=True))) for a, b in pairs
    ]
    return replace(found, items=tuple(opened))


def _ones(features: Signature, sources: Sequence[Sample], count: int) -> list[np.ndarray]:
    """A batch with ones in place of the rows' numbers, which may hold an invalid id. Zeros would be masked."""
    examples = [_example(field, one, count=count) for field, one in zip(features.fed, sources, strict=True)]
    return [
        one if field.dtype in TEXT else np.ones_like(one) for field, one in zip(features.fed, examples, strict=True)
    ]


def _example(
    field: Field, sample: Sample, longer: int = 0, count: int = 2, pick: Callable[..., np.ndarray] = max
) -> np.ndarray:
    """A batch of like rows. Two by default: one row alone would hide a squeeze of the wrong axis."""
    rows = [row for row in sample.rows() if field.takes(row.shape)]
    if not rows:
        raise DataError(f"{sample.name} has shape {sample.shape()}, where the model takes {field.shape}.")
    if (field.dtype in TEXT) != (sample.text_type() is not None):
        raise DataError(f"{sample.name} holds {sample.text_type() or 'numbers'}, where the model takes {field.dtype}.")
    row = pick(rows, key=np.size)
    shape = (max(row.size // field.size, field.shortest) + longer, *field.shape[1:]) if field.varies else field.shape
    with np.errstate(all="ignore"):
        return np.resize(row if field.dtype in TEXT else np.nan_to_num(row).astype(field.dtype), (count, *shape))
