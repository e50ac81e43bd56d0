"""Work out what a module takes, by running it on the first rows, and feed it batches of that."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from sparktrain.advice import marked
from sparktrain.data import feeding
from sparktrain.data.feeding import Transform
from sparktrain.data.samples import Sample, by_key, nest_of, samples_of
from sparktrain.data.signature import TEXT, Field, Signature
from sparktrain.errors import DataError, ModelError, SettingError, SparkTrainError
from sparktrain.model.pytorch import weights
from sparktrain.model.pytorch.model import IGNORED, TorchModel, call, evaluating, is_causal, predictions, stock_name

EXAMPLE_ROWS = 2  # Batch normalization trains on no fewer.
_CLASS_LOSSES = ("CrossEntropyLoss", "NLLLoss", "MultiMarginLoss", "cross_entropy", "nll_loss")


@dataclass(frozen=True)
class Tokenizing:
    """A tokenizer of transformers as a transform. Two columns are a pair of texts."""

    tokenizer: Any

    def __call__(self, texts: np.ndarray) -> Any:
        columns = texts.reshape(len(texts), -1).T.tolist()
        return self.tokenizer(*columns, padding=True, truncation=True, return_tensors="np")


def on_device(model: TorchModel, signature: Signature, arrays: Sequence[np.ndarray]) -> tuple[Any, ...]:
    """Fed arrays as (x,) or (x, y)."""
    return signature.batch(tensors_of(model, signature, arrays))


def tensors_of(model: TorchModel, signature: Signature, arrays: Sequence[np.ndarray]) -> list[torch.Tensor]:
    """On the module's device. Features of floats get the type of its weights."""
    device, dtype = weights.placement(model.module)
    pairs = zip(signature.fed, map(weights.to_tensor, arrays), strict=True)
    tensors = [
        one.to(device, dtype if field.kind == "features" and one.is_floating_point() else None) for field, one in pairs
    ]
    if _pads(signature):  # Zeros fill up the shorter rows, and zero may be a real token or class.
        filled = tensors[[one.key for one in signature.fed].index("attention_mask")] == 0
        pad = getattr(getattr(model.module, "config", None), "pad_token_id", None) or 0
        for at, field in enumerate(signature.fed):
            if field.varies and (_is_label(field) or field.key == "input_ids"):
                if tensors[at].shape != filled.shape:
                    raise DataError(f"The rows of {field.key or 'the labels'} and of attention_mask differ in length.")
                tensors[at] = tensors[at].masked_fill(filled, IGNORED if _is_label(field) else pad)
    return tensors


def _pads(signature: Signature) -> bool:
    return any(one.key == "attention_mask" and one.varies and not one.unpadded for one in signature.fields)


def _is_label(one: Field | Sample) -> bool:
    return one.kind == "label" or one.key == "labels"


@contextlib.contextmanager
def tried(what: str) -> Iterator[None]:
    """The user's code may raise anything."""
    try:
        yield
    except SparkTrainError:
        raise
    except Exception as error:
        raise ModelError(f"{what}: {type(error).__name__}: {' '.join(str(error).split())[:500]}") from error


class Probe:
    """The features of a module's rows, and what it makes of an example of them."""

    def __init__(self, model: TorchModel, samples: Sequence[Sample], transform: Transform | None) -> None:
        self._model, self._samples = model, samples
        self._floats = "float64" if weights.placement(model.module)[1] == torch.float64 else "float32"
        sources, stored = [one for one in samples if one.kind == "features"], []
        if transform:
            stored = [replace(one := _as_found(source), unpadded=one.varies) for source in sources]
            result = feeding.transformed(transform, stored, list(map(_example, sources)), training=False)
            arrays = {key: np.asarray(one) for key, one in by_key(result, None).items()}
            sources = samples_of("features", "The transform's result", arrays)
        fed = [self._numeric(one) for one in sources]
        if transform:  # It may pad each batch to its own longest row.
            fed = [replace(one, shape=(None, *one.shape[1:])) if one.shape else one for one in fed]
        elif "attention_mask" not in [one.key for one in fed]:
            _require_one_shape(sources, "Pad them to one length, or give the module an attention_mask column.")
        self._ids: set[int] = set()  # The positions of the features that have gone straight to a table.
        self._settle_types(fed, sources, stored)

    def _settle_types(self, fed: list[Field], sources: Sequence[Sample], stored: Sequence[Field]) -> None:
        """Integers may be ids, or else counts or pixels, which layers take only as floats, and perhaps as a column."""
        floats = [replace(one, dtype=self._floats) for one in fed]
        choices, errors = [fed, floats, [replace(one, shape=one.shape or (1,)) for one in floats]], []
        while choices:
            ids = set(self._ids)
            try:
                return self._run([fed[at] if at in ids else one for at, one in enumerate(choices[0])], sources, stored)
            except ModelError as error:
                if ids == self._ids:  # Otherwise one more feature has proved to be ids, so the choice is tried again.
                    errors.append(error)
                    del choices[0]
        raise errors[1] if "dtype" in str(errors[0]) else errors[0]

    def _run(self, fed: list[Field], sources: Sequence[Sample], stored: Sequence[Field]) -> None:
        nests, module = {"features": nest_of(sources)}, self._model.module
        self.example = [_shaped(field, _example(one)) for field, one in zip(fed, sources, strict=True)]
        x = on_device(self._model, Signature(tuple(fed), nests=nests), self.example)[0]
        inputs = list(x.values()) if isinstance(x, Mapping) else x if isinstance(x, list) else [x]

        def note_ids(table: Any, arguments: Any) -> None:
            for at, one in enumerate(inputs):
                if arguments and (arguments[0].data_ptr(), arguments[0].numel()) == (one.data_ptr(), one.numel()):
                    fed[at] = replace(fed[at], classes=table.num_embeddings, exact=True)
                    self._ids.add(at)

        rows = ", and ".join(f"{one.name} with shape {one.shape()}" for one in sources)
        with tried(f"The module fails on {rows}"), evaluating(module), contextlib.ExitStack() as hooks:
            for table in (one for one in module.modules() if type(one) in (torch.nn.Embedding, torch.nn.EmbeddingBag)):
                hooks.enter_context(table.register_forward_pre_hook(note_ids))
            self.outputs = predictions(self._call(x))
        self.features = Signature(tuple(stored or fed), tuple(fed), nests)

    def _call(self, x: Any) -> Any:
        """A module that works out its own loss may not run without labels."""
        labels = [one for one in self._samples if one.kind == "label"]
        try:
            return call(self._model, x)
        except (TypeError, ValueError):
            if self._model.loss is not None or len(labels) != 1:
                raise
        y = weights.to_tensor(_shaped(self._numeric(labels[0]), _example(labels[0])))
        return call(self._model, x, labels=y.to(weights.placement(self._model.module)[0]))

    def with_labels(self) -> Signature:
        """Their examples are added to the features'."""
        labels = [one for one in self._samples if one.kind == "label"]
        if any(one.kind == "weight" for one in self._samples):
            raise SettingError("A TorchModel takes no sample weights. Make them one of the labels, for your loss.")
        if stock_name(self._model.loss) and not labels:
            raise DataError(*marked("The model's loss needs labels. Pass y with arrays, or set `label_col`."))
        if not _pads(self.features) or getattr(getattr(self._model.module, "config", 0), "is_encoder_decoder", False):
            _require_one_shape([*filter(_is_label, self._samples)], f"Pad them to one length with {IGNORED}.")
        fields = [self._for_loss(one) if len(labels) == 1 else self._numeric(one) for one in labels]
        for field, sample in zip(fields, labels, strict=True):  # The first label may be invalid, and skipped later.
            is_open = field == self._numeric(sample)
            self.example.append(
                _shaped(field, _example(sample)) if is_open else np.zeros((EXAMPLE_ROWS, *field.shape), field.dtype)
            )
        nests = {**self.features.nests, "label": nest_of(labels) if labels else 0}
        return Signature((*self.features.fields, *fields), (*self.features.fed, *fields), nests)

    def _for_loss(self, sample: Sample) -> Field:
        """Spark's labels are often doubles, and PyTorch would broadcast a label of the wrong shape to a square."""
        found, loss, outputs = self._numeric(sample), self._model.loss, self.outputs
        if found.varies or not torch.is_tensor(outputs):
            return found
        if loss is None and is_causal(self._model.module) and not found.shape:
            raise DataError(
                f"{sample.name} has one value for each row, and a causal language model takes one for each token.\n",
                *marked("To have it learn its own tokens, pass `label_col=None`, or with arrays no y."),
            )
        shape, name = tuple(outputs.shape[1:]), stock_name(loss)
        has_head = loss is None and hasattr(self._model.module, "num_labels") and len(shape) == 1
        if math.prod(found.shape) == math.prod(shape) and (name or has_head):
            return replace(found, shape=shape, dtype=self._floats, unit=name.lower().startswith(("bce", "binary")))
        if shape and (name in _CLASS_LOSSES or (has_head and math.prod(found.shape) == 1)):
            ignored = getattr(loss, "keywords", {}).get("ignore_index", getattr(loss, "ignore_index", IGNORED))
            return Field("label", shape[1:], "int64", shape[0], ignored, sample.key)
        if name and outputs.shape[1:] != found.shape:
            raise DataError(f"{sample.name} has shape {found.shape}, and {name} takes the module's outputs of {shape}.")
        return found

    def _numeric(self, sample: Sample) -> Field:
        if (field := _as_found(sample)).dtype in TEXT:
            remedy = (
                marked("Pass a tokenizer as `transform`.") if field.kind == "features" else ("Number the classes.",)
            )
            raise DataError(f"{sample.name} holds strings, and PyTorch takes numbers.\n", *remedy)
        return replace(
            field, dtype="int64" if "int" in field.dtype else field.dtype if field.dtype == "bool" else self._floats
        )


def _as_found(sample: Sample) -> Field:
    row = sample.rows()[0]
    shape = (None, *row.shape[1:]) if sample.varies() else row.shape
    return Field(sample.kind, shape, sample.text_type() or row.dtype.name, key=sample.key)


def _example(sample: Sample) -> np.ndarray:
    return np.repeat(sample.rows()[0][None], EXAMPLE_ROWS, axis=0)


def _shaped(field: Field, rows: np.ndarray) -> np.ndarray:
    return np.nan_to_num(rows).astype(field.dtype).reshape(len(rows), *(length or -1 for length in field.shape))


def _require_one_shape(samples: Sequence[Sample], remedy: str) -> None:
    for sample in samples:
        if sample.varies():
            raise DataError(f"The rows of {sample.name} differ in length.\n{remedy}")
