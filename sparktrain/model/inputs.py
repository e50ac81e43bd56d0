"""Work out what a model takes: from the model where it says so, and from a few rows where not."""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from sparktrain.errors import DataError, ModelError
from sparktrain.model import feeding, labels, lengths, ports, scoring, tables
from sparktrain.model.feeding import Transform
from sparktrain.model.ports import Port, Ports
from sparktrain.model.samples import Sample, by_key, nest_of, samples_of
from sparktrain.model.signature import TEXT, Field, Signature
from sparktrain.model.weights import all_layers

logger = logging.getLogger(__name__)


def require_model(model: Any) -> None:
    if not isinstance(model, keras.Model):
        kind = f"{type(model).__module__}.{type(model).__name__}"
        raise ModelError(f"SparkModel needs a Keras 3 model, not a {kind}. To open a file, use sparktrain.load.")


def require_compiled(model: keras.Model) -> None:
    if not getattr(model, "compiled", False) or getattr(model, "optimizer", None) is None:
        raise ModelError("The model is not compiled. Call model.compile(optimizer=..., loss=...) first.")


def signature_of(
    model: keras.Model,
    samples: Sequence[Sample],
    transform: Transform | None = None,
    class_weight: Mapping[int, float] | None = None,
) -> Signature:
    """For training and evaluation. It builds the model if that is not built yet."""
    features, given = _features(model, samples, transform)
    outputs = _outputs(model, features, given, predicting=False)
    stored, fed, nest = labels.fields(model, outputs, [one for one in samples if one.kind == "label"], features.fed)
    weight = Field("weight", (), keras.config.floatx())
    weighted = any(one.kind == "weight" for one in samples)
    if class_weight:
        labels.check_class_weight(class_weight, fed)
    return Signature(
        (*features.fields, *stored, *[weight] * weighted),
        (*features.fed, *fed, *[weight] * bool(weighted or class_weight)),
        {**features.nests, "label": nest},
        class_weight,
    )


def for_arrays(model: keras.Model, x: np.ndarray, y: np.ndarray) -> Signature:
    return signature_of(model, [*samples_of("features", "x", {None: x}), *samples_of("label", "y", {None: y})])


def for_prediction(
    model: keras.Model, samples: Sequence[Sample], transform: Transform | None
) -> tuple[Signature, Ports]:
    features, given = _features(model, samples, transform)
    outputs = _outputs(model, features, given, predicting=True)
    assert outputs
    return features, outputs


def _features(
    model: keras.Model, samples: Sequence[Sample], transform: Transform | None
) -> tuple[Signature, list[Sample]]:
    """Also gives the sample behind each fed field."""
    given, declared = [one for one in samples if one.kind == "features"], ports.inputs_of(model)
    stored = None
    if transform:
        stored = [replace(labels.as_found(one), dtype=one.text_type() or one.rows()[0].dtype.name) for one in given]
        tried = feeding.transformed(transform, stored, list(map(_example, stored, given)), training=False)
        given = samples_of(
            "features", "The transform's result", by_key(tried, len(declared.items) > 1 if declared else None)
        )
    if not declared and isinstance(model, keras.Sequential) and [one.key for one in given] == [None]:
        declared = _give_input(model, labels.as_found(given[0]))
    if declared:
        given = [one for one in ports.match(declared, given, "input") if one]
        fed = [_as_declared(port, given[n], ports.use_of(model, n)) for n, port in enumerate(declared.items)]
        nest = declared.nest
    else:
        fed = [replace(field, shape=field.shape or (1,)) for field in map(labels.as_found, given)]
        nest = nest_of(given)
    if any(field.dtype in TEXT for field in fed) and keras.backend.backend() != "tensorflow":
        raise ModelError("Keras takes strings only on TensorFlow. Turn them into numbers in a transform.")
    if not transform and not any(map(ports.masks_zeros, all_layers(model))):
        for field, one in zip(fed, given, strict=True):
            if field.varies and one.varies():
                logger.warning(
                    "%s varies in length, and the model does not mask the zeros that fill up a batch's shorter rows. "
                    "Use mask_zero=True or a Masking layer.",
                    one.name,
                )
    signature = Signature(tuple(stored or fed), tuple(fed), {"features": nest})
    return signature if transform else _with_shortest(model, signature, given), given


def _give_input(model: keras.Sequential, found: Field) -> Ports | None:
    """Keras would build it for floats, and for sequences of just the length of the first that it meets."""
    ids = bool(model.layers) and ports.looks_up(model.layers[0])
    dtype = "string" if found.dtype in TEXT else found.dtype if ids else keras.config.floatx()
    shape = found.shape or (1,)
    model._layers.insert(0, keras.layers.InputLayer(shape, dtype=dtype))
    with contextlib.suppress(Exception):  # Calling it will fail too, and say more.
        model.build((None, *shape))
    if not (declared := ports.inputs_of(model)):
        del model._layers[0]
    return declared


def _with_shortest(model: keras.Model, features: Signature, given: Sequence[Sample]) -> Signature:
    """A convolution or a pooling window fails on a batch of sequences that are all shorter than it is."""
    if not (any(field.varies for field in features.fed) and lengths.has_windows(model)):
        return features
    # Ones in place of the rows' numbers, which may hold an invalid id. Zeros would be masked.
    examples = [
        one if field.dtype in TEXT else np.ones_like(one)
        for field, one in zip(features.fed, map(_example, features.fed, given), strict=True)
    ]

    def batch_of(length: int) -> Any:
        pairs = zip(features.fed, examples, strict=True)
        tensors = [np.resize(one, (2, length, *field.shape[1:])) if field.varies else one for field, one in pairs]
        return features.batch(list(map(scoring.to_tensor, tensors)))[0]

    shortest = lengths.shortest(model, batch_of)
    fields = tuple(replace(field, shortest=shortest) for field in features.fed)
    return replace(features, fields=fields, fed=fields)


def _as_declared(port: Port, sample: Sample, use: ports.Use) -> Field:
    shape = port.shape
    if None in shape[1:]:
        shape = _fill_in(shape, sample)
    return Field(
        "features",
        shape,
        labels.held_as(port.dtype),
        classes=use.vocabulary,
        key=sample.key,
        padded=use.masks and len(shape) > 0 and shape[0] not in (None, 1),
        exact=use.ids,
    )


def _fill_in(declared: tuple[Any, ...], sample: Sample) -> tuple[int, ...]:
    """Only a row's first dimension can vary. Others that the model leaves open are as in the first valid row."""
    found = sample.shape()
    if len(found) == len(declared) and all(want in (None, got) for want, got in zip(declared, found, strict=True)):
        return found
    length, rest = divmod(math.prod(found), math.prod(filter(None, declared)))
    if declared.count(None) > 1 or rest or not length:
        raise DataError(f"{sample.name} has shape {found}, where the model takes {declared}.")
    return tuple(want or length for want in declared)


def _outputs(model: keras.Model, features: Signature, given: Sequence[Sample], *, predicting: bool) -> Ports | None:
    declared = ports.outputs_of(model)
    varies = any(field.varies for field in features.fed)
    if predicting and type(model).predict_step is not keras.Model.predict_step:
        declared, call = None, model.predict_on_batch
    elif declared and all(None not in port.shape[varies:] for port in declared.items):
        return declared
    elif not (predicting or labels.is_stock(model)) and (model.built or type(model).call is keras.Model.call):
        model.built = True  # A model with its own train_step need not be callable at all.
        return None
    else:
        call = model

    def outputs(longer: int) -> Ports:
        tensors = [_example(field, one, longer) for field, one in zip(features.fed, given, strict=True)]
        try:
            x = features.batch([scoring.to_tensor(tensor) for tensor in tensors])[0]
            with tables.own_errors():
                return Ports.of(call(x), declared.names if declared else ())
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
    longer = max(16, *(field.shortest for field in features.fed))  # A wide window needs that many for one more step.
    pairs = zip(found.items, outputs(longer).items, strict=True)
    opened = [
        replace(a, shape=tuple(m if m == n else None for m, n in zip(a.shape, b.shape, strict=True))) for a, b in pairs
    ]
    return replace(found, items=tuple(opened))


def _example(field: Field, sample: Sample, longer: int = 0) -> np.ndarray:
    """A batch of two like rows: one row alone would hide a squeeze of the wrong axis."""
    rows = [row for row in sample.rows() if field.takes(row.shape)]
    if not rows:
        raise DataError(f"{sample.name} has shape {sample.shape()}, where the model takes {field.shape}.")
    if (field.dtype in TEXT) != (sample.text_type() is not None):
        raise DataError(f"{sample.name} holds {sample.text_type() or 'numbers'}, where the model takes {field.dtype}.")
    row = max(rows, key=np.size)
    shape = (max(row.size // field.size, field.shortest) + longer, *field.shape[1:]) if field.varies else field.shape
    with np.errstate(all="ignore"):
        return np.resize(row if field.dtype in TEXT else np.nan_to_num(row).astype(field.dtype), (2, *shape))
