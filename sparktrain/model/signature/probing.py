"""Try a model or a transform on a few rows, real or made up, to see what it gives."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from sparktrain.data import feeding
from sparktrain.data.feeding import Transform
from sparktrain.data.samples import Sample, by_key, samples_of
from sparktrain.data.signature import TEXT, Field, Signature
from sparktrain.errors import DataError, ModelError
from sparktrain.framework.inference import Specs
from sparktrain.model import batches, tables
from sparktrain.model.keras_private import layer_list
from sparktrain.model.signature import labels, specs

MADE_UP_ROWS = 16
COMPARED_VALUES, TOLERANCE = 256, 1e-3


def outputs_of(model: keras.Model, features: Signature, sources: Sequence[Sample], *, predicting: bool) -> Specs | None:
    declared = specs.outputs_of(model)
    varies = any(field.varies for field in features.fed)
    if predicting and type(model).predict_step is not keras.Model.predict_step:
        declared, call = None, batches.without_preprocessing(model, "predict_on_batch")
    elif declared and all(None not in spec.shape[varies:] for spec in declared.items):
        return declared
    elif not (predicting or labels.has_stock_loss(model)) and (model.built or type(model).call is keras.Model.call):
        model.built = True  # A model with its own train_step need not be callable at all.
        return None
    else:
        call = model

    def outputs(longer: int) -> Specs:
        fed = zip(features.fed, sources, strict=True)
        tensors = [example(field, one, longer, features.batch_size or 2) for field, one in fed]
        try:
            x = batches.as_input(features, tensors)
            with tables.own_errors():
                return specs.of(call(x), declared.names if declared else ())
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


def transformed(
    transform: Transform, stored: Sequence[Field], sources: Sequence[Sample], several: bool | None
) -> list[Sample]:
    """What the transform makes of the longest of the first rows. Then, where lengths vary, of the shortest."""
    results = []
    for pick in (max, min) if any(field.varies for field in stored) else (max,):
        examples = [example(field, one, pick=pick) for field, one in zip(stored, sources, strict=True)]
        results.append(by_key(feeding.transformed(transform, stored, examples, training=False), several))
    if len(results) > 1:
        results[0] = {key: [row for result in results for row in result[key]] for key in results[0]}
    return samples_of("features", "The transform's result", results[0])


def ones(features: Signature, sources: Sequence[Sample], count: int) -> list[np.ndarray]:
    """A batch with ones in place of the rows' numbers, which may hold an invalid id. Zeros would be masked."""
    examples = [example(field, one, count=count) for field, one in zip(features.fed, sources, strict=True)]
    return [
        one if field.dtype in TEXT else np.ones_like(one) for field, one in zip(features.fed, examples, strict=True)
    ]


def example(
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


def unconverted(sample: Sample) -> Field:
    """The field of rows that a transform or a preprocessor is to get as they are."""
    found = replace(labels.as_found(sample), dtype=sample.text_type() or sample.rows()[0].dtype.name)
    return replace(found, unpadded=found.varies)


def made_up_batch(signature: Signature, count: int = MADE_UP_ROWS) -> list[np.ndarray]:
    """A sequence of ids has any zeros at its end, and not at its start: cuDNN refuses any other mask."""
    rng = np.random.default_rng(0)

    def rows(field: Field, shape: tuple[int, ...]) -> np.ndarray:
        if field.dtype in TEXT:
            return np.full(shape, b"a", object)
        if field.classes or field.exact or "float" not in field.dtype:
            ids = rng.integers(0, field.classes or 2, shape)
            if field.kind == "features" and len(shape) > 1 and field.classes != 1:
                ids = np.flip(np.sort(ids, axis=1), axis=1)
                ids[:, 0] = np.maximum(ids[:, 0], 1)
            return ids.astype(field.dtype, order="C")
        values = rng.random(shape)
        if field.kind == "label" and not (field.unit or field.one_hot):  # A metric may count only large ones.
            values[1::2] *= 1000
        return values.astype(field.dtype)

    return list(map(rows, signature.fed, signature.batch_shapes(count)))


def give_input(model: keras.Sequential, shape: tuple[Any, ...], dtype: str) -> Specs | None:
    layer_list(model).insert(0, keras.layers.InputLayer(shape, dtype=dtype))
    with contextlib.suppress(Exception):  # Calling it will fail too, and say more.
        model.build((None, *shape))
    if not (declared := specs.inputs_of(model)):
        del layer_list(model)[0]
    return declared


def sample(tensor: Any) -> np.ndarray:
    """Enough of a tensor's values to compare it by."""
    flat = np.ravel(tensor if isinstance(tensor, np.ndarray) else keras.ops.convert_to_numpy(tensor))
    return np.nan_to_num(flat[:: max(1, flat.size // COMPARED_VALUES) | 1].astype(np.float64), posinf=0, neginf=0)


def agree(first: np.ndarray, second: np.ndarray, tolerance: float = TOLERANCE) -> bool:
    """`tolerance` is a share of the largest value."""
    first, second = first.astype(np.float64), second.astype(np.float64)
    gap = tolerance * np.abs(first).max(initial=0) + 1e-6
    return first.shape == second.shape and np.allclose(first, second, 0, gap, equal_nan=True)
