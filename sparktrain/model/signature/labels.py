"""What each loss takes as its labels, and how the data's labels become that."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import keras

from sparktrain.advice import marked
from sparktrain.data.samples import Sample, nest_of
from sparktrain.data.signature import Field
from sparktrain.errors import DataError, SettingError
from sparktrain.framework.inference import Spec, Specs
from sparktrain.model.dtypes import held_as
from sparktrain.model.signature import specs

_ONE_HOT = ("categoricalcrossentropy", "categoricalfocalcrossentropy", "categoricalhinge")
_BINARY = ("binarycrossentropy", "binaryfocalcrossentropy")
_OWN_SHAPE = ("sparse", "ctc", "circle", "categoricalgeneralized")  # Their labels are not shaped like the output.


def fields(
    model: keras.Model, outputs: Specs | None, samples: Sequence[Sample], features: Sequence[Field]
) -> tuple[list[Field], list[Field], Any]:
    """The labels as they are stored, as they are fed, and their nest."""
    if not samples:
        if model.loss is not None and has_stock_loss(model):
            raise DataError(*marked("The model's loss needs labels. Pass y with arrays, or set `label_col`."))
        return [], [], 0
    if outputs is None or not has_stock_loss(model):
        found, nest = list(map(as_found, samples)), nest_of(samples)
        if outputs and len(outputs.items) == len(samples) == 1 and model.loss is not None:
            found = [_in_shape_of(outputs.items[0], found[0])]
        return found, found, nest

    losses = _losses(model, outputs)
    matched = specs.match(outputs, samples, "output", [name for name, loss in losses.items() if loss is None])
    pairs: list[tuple[Field, Field]] = []
    positions = []
    for output, sample in zip(outputs.items, matched, strict=True):
        positions.append(len(pairs) if sample else None)
        if sample:
            stored, fed = _for_loss(losses[output.name], output, sample)
            padded = (
                any(field.padded and field.shape[:1] == output.shape[:1] for field in features)
                and len(output.shape) > 1
            )
            pairs.append((replace(stored, padded=padded), fed))
    nest = keras.tree.pack_sequence_as(outputs.nest, positions)
    return [stored for stored, _ in pairs], [fed for _, fed in pairs], nest


def weight_fields(outputs: Specs | None, samples: Sequence[Sample], labels: Sequence[Field]) -> tuple[list[Field], Any]:
    """The sample weights, and their nest. As in Keras, there may be one for each output, and one for each step."""
    if not samples:
        return [], 0
    if outputs is None or samples[0].key is None or not labels:
        return [_weight_field(one, labels[0] if labels else None) for one in samples], nest_of(samples)
    by_key = {one.key: one for one in samples}
    if unknown := by_key.keys() - {*outputs.names, *range(len(outputs.items))}:
        raise DataError(
            f"sample_weight has an entry for {unknown.pop()!r}, and the model's outputs are {', '.join(outputs.names)}."
        )
    # An output that has none is not weighted.
    fields: list[Field] = []
    positions = []
    for at, name in enumerate(outputs.names):
        sample = by_key.get(name) or by_key.get(at)
        positions.append(len(fields) if sample else None)
        if sample:
            label = labels[at] if len(labels) == len(outputs.items) else None
            fields.append(_weight_field(sample, label))
    return fields, keras.tree.pack_sequence_as(outputs.nest, positions)


def _weight_field(sample: Sample, label: Field | None) -> Field:
    field = Field("weight", (), keras.config.floatx(), key=sample.key)
    if sample.scalar or all(row.size == 1 for row in sample.rows()):
        return field
    if label and (label.varies or label.padded):  # Steps that only fill up a row get no weight.
        return replace(field, shape=label.shape[:1], padded=label.padded)
    if label and sample.shape()[:1] != label.shape[:1]:
        return field  # Its rows will be refused as not being one number.
    return replace(field, shape=sample.shape())


def check_class_weight(class_weight: Mapping[int, float], fed: Sequence[Field]) -> None:
    if len(fed) != 1:
        raise SettingError(f"class_weight needs one label, and there are {len(fed)}. Use sample_weight_col.")
    classes = fed[0].classes or (fed[0].shape[-1] if fed[0].shape and fed[0].shape[-1] != 1 else None)
    if classes and max(class_weight) >= classes:
        raise SettingError(f"class_weight names class {max(class_weight)}, but the classes are 0 to {classes - 1}.")


def has_stock_loss(model: keras.Model) -> bool:
    """Whether labels meet outputs in the usual way."""
    return all(getattr(type(model), name) is getattr(keras.Model, name) for name in ("train_step", "compute_loss"))


def as_found(sample: Sample) -> Field:
    """The field that the data's own shape and type make, for features too."""
    row = sample.rows()[0]
    shape = (None, *row.shape[1:]) if sample.varies() else row.shape
    number_type = held_as("int64") if row.dtype.kind in "iu" else keras.config.floatx()
    return Field(sample.kind, shape, sample.text_type() or number_type, key=sample.key)


def _losses(model: keras.Model, outputs: Specs) -> dict[str, Any]:
    if isinstance(model.loss, Mapping):
        return {name: model.loss.get(name) for name in outputs.names}
    flat = keras.tree.flatten(model.loss)
    return dict(
        zip(outputs.names, flat if len(flat) == len(outputs.items) else flat[:1] * len(outputs.items), strict=True)
    )


def _for_loss(loss: Any, output: Spec, sample: Sample) -> tuple[Field, Field]:
    loss = keras.losses.get(loss) if isinstance(loss, str) else loss
    name = getattr(loss, "__name__", type(loss).__name__).lower().replace("_", "")
    if callable(loss) and loss.__module__.startswith("keras.") and None not in output.shape[1:]:
        options = loss.get_config() if hasattr(loss, "get_config") else {}
        whole = Field("label", output.shape, keras.config.floatx(), key=sample.key)
        if output.shape and output.shape[-1] and options.get("axis", -1) == -1:
            index = Field(
                "label", output.shape[:-1], "int32", output.shape[-1], options.get("ignore_class"), sample.key
            )
            if name == "sparsecategoricalcrossentropy":
                return (replace(whole, one_hot=True) if _is_one_hot(sample, output) else index), index
            if name in _ONE_HOT and output.shape[-1] > 1:
                return (whole if _is_one_hot(sample, output) else index), whole
        if not name.startswith(_OWN_SHAPE):
            return replace(whole, unit=name in _BINARY), whole
    found = as_found(sample)
    if callable(loss) and not name.startswith(_OWN_SHAPE):
        found = _in_shape_of(output, found)
    return found, found


def _in_shape_of(output: Spec, label: Field) -> Field:
    """One number for an output of one unit. A user's loss would broadcast (batch,) with (batch, 1) to a square."""
    return replace(label, shape=(1,)) if output.shape == (1,) and not label.shape else label


def _is_one_hot(sample: Sample, output: Spec) -> bool:
    shape = sample.shape()
    if len(output.shape) == 1:
        return math.prod(shape) > 1 or sample.vector
    if len(shape) == 1 and output.shape[0]:  # Flat.
        return shape[0] > math.prod(output.shape[:-1])
    return len(shape) == len(output.shape) and shape[-1] > 1
