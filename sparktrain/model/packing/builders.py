"""Models that come from a function. Each worker calls it again, so they need not survive a `.keras` file."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import numbers
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from sparktrain.data.signature import Signature
from sparktrain.errors import ModelError, SparkTrainError
from sparktrain.model import batches, keras_private
from sparktrain.model.keras_private import all_layers, attributes_of, graph_of
from sparktrain.model.signature import probing

Build = Callable[[], keras.Model]

REMEDY = "pass SparkModel a function that builds and compiles the model"
OUTPUT_TOLERANCE = 0.03  # Of the largest value. A GPU rounds otherwise than the driver's CPU.
_ATTRIBUTE = "_sparktrain_builder"
_LOOKUPS = (keras.layers.StringLookup, keras.layers.IntegerLookup)
_INCIDENTAL = ("name", "seed", "trainable", "vocabulary", "vocabulary_size", "idf_weights", "lora_rank", "lora_alpha")


@dataclass
class Builder:
    """What a model remembers of the function that made it."""

    function: Build
    policy: str  # Keras's global one, when it was called.
    compile_call: Any
    features: Signature | None = None  # What the model was last seen to take.

    def compiled_since(self, model: keras.Model) -> bool:
        return keras_private.compile_call(model) is not self.compile_call


def of(model: keras.Model) -> Builder | None:
    return attributes_of(model).get(_ATTRIBUTE)


def is_function(value: Any) -> bool:
    """A model of another library is callable too."""
    return inspect.isroutine(value) or inspect.isclass(value) or isinstance(value, functools.partial)


def is_model(value: Any) -> bool:
    return isinstance(value, keras.Model)


def set_seed(seed: int) -> None:
    """Seed the weights of the models that are built from now on."""
    keras.utils.set_random_seed(seed % 2**32)


def model_from(value: Any, taker: str) -> keras.Model:
    """`value` is a model, or a function that returns one."""
    if is_function(value):
        return _call(value)
    if not isinstance(value, keras.Model):
        kind = f"{type(value).__module__}.{type(value).__name__}"
        raise ModelError(
            f"{taker} needs a Keras 3 model, not a {kind}. To open a file, use sparktrain.load. "
            "A function that returns a model will do too."
        )
    return value


def remember(model: keras.Model, function: Build, policy: str) -> None:
    attributes_of(model)[_ATTRIBUTE] = Builder(function, policy, keras_private.compile_call(model))


def note_features(model: keras.Model, features: Signature | None) -> None:
    if builder := of(model):
        builder.features = features


def require_own_weights(model: keras.Model, copy: keras.Model) -> None:
    """For a copy that stays in this process. One that reaches a worker is cut loose by pickling."""
    changing = [one for one in all_layers(model) if one.trainable]
    own = {id(one) for layer in changing for one in keras_private.own_variables(layer, trainable=False)}
    own |= set(map(id, model.trainable_weights))
    if shared := [one.path for one in copy.weights if id(one) in own]:
        raise ModelError(
            f"The function's models share the weight {shared[0]}, so training one would change the others.\n"
            "Make or load its layer inside the function, or freeze it."
        )


def layer_options(model: keras.Model) -> dict[str, str]:
    """Those of Keras's layers, such as a dropout's rate. Precision is left out: it may change with the hardware."""
    layers = enumerate(map(_options, all_layers(model)[1:]))
    return {f"the {name} of layer {at}": own[name] for at, own in layers for name in own if name != "dtype"}


def another_model(difference: str) -> ModelError:
    return ModelError(
        f"The function builds another model on a worker than on the driver: {difference}.\n"
        "It must give the same layers on every call, and they must not be changed afterwards. Only weights may differ."
    )


@dataclass(frozen=True)
class Blueprint:
    """How to finish the function's model in another process, and tell that it is the driver's."""

    policy: str
    features: Signature | None
    sequential_input: tuple[tuple[Any, ...], str] | None  # The shape of a row, and its type.
    vocabularies: dict[int, dict[str, Any]]  # The arguments of `set_vocabulary`, by the layer's position.
    description: dict[str, str]
    outputs: list[np.ndarray]  # On made-up rows. Empty if they cannot be had, or are random.

    @classmethod
    def of(cls, model: keras.Model, builder: Builder) -> Blueprint:
        graph = graph_of(model) if isinstance(model, keras.Sequential) else None
        first = graph.inputs[0] if graph and len(graph.inputs) == 1 else None
        outputs, again = (_outputs(model, builder.features) for _ in range(2))
        return cls(
            builder.policy,
            builder.features,
            None if first is None else (tuple(first.shape[1:]), first.dtype),
            {at: found for at, layer in enumerate(all_layers(model)) if (found := _vocabulary(layer))},
            _description(model),
            outputs if all(map(np.array_equal, outputs, again)) else [],
        )

    def build(self, function: Build) -> keras.Model:
        try:
            with _global_policy(self.policy):
                model = _call(function)
        except (SparkTrainError, ImportError):  # The second is about the worker's Python.
            raise
        except Exception as error:
            raise ModelError(
                f"The function that builds the model failed on a later call, with {type(error).__name__}: "
                f"{' '.join(str(error).split())[:500]}\nEach worker calls it, so it must need nothing of the driver's."
            ) from error
        for at, layer in enumerate(all_layers(model)):
            if (wanted := self.vocabularies.get(at)) and isinstance(layer, _LOOKUPS) and _vocabulary(layer) != wanted:
                with contextlib.suppress(ValueError):  # Its options, or the next layer's shape, will show why.
                    layer.set_vocabulary(**wanted)
        if self.sequential_input and isinstance(model, keras.Sequential) and not graph_of(model):
            probing.give_input(model, *self.sequential_input)
        if not all(layer.built for layer in all_layers(model)):
            _outputs(model, self.features)
        note_features(model, self.features)
        return model

    def require_same(self, model: keras.Model) -> None:
        """The `model` has the driver's layout and weights by now."""
        there = _description(model)
        for path in self.description | there:
            # Another release of Keras may give a layer other options.
            is_optional = " of layer " in path and not path.startswith("the vocabulary")
            ours, theirs = self.description.get(path), there.get(path)
            if ours != theirs and not (is_optional and None in (ours, theirs)):
                raise another_model(f"{path} is {theirs} there and {ours} here")
        pairs = zip(self.outputs, _outputs(model, self.features) if self.outputs else [], strict=False)
        if not all(probing.agree(*pair, OUTPUT_TOLERANCE) for pair in pairs):
            raise another_model(
                "it has the same layers and weights, yet gives other outputs, as when a constant is drawn at random"
            )


def _call(function: Build) -> keras.Model:
    name, policy = getattr(function, "__name__", "The function"), keras.config.dtype_policy().name
    try:
        inspect.signature(function).bind()
    except TypeError as error:
        raise ModelError(f"{name} must build the model with no arguments: {error}. Use functools.partial.") from None
    if not isinstance(model := function(), keras.Model):
        raise ModelError(f"{name} must return a Keras 3 model, and returned {type(model).__name__}.")
    if (builder := of(model)) and builder.function is function:
        raise ModelError(f"{name} returns the same model on every call. It must make a new one.")
    remember(model, function, policy)
    return model


@contextlib.contextmanager
def _global_policy(name: str) -> Iterator[None]:
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(name)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)


def _vocabulary(layer: keras.Layer) -> dict[str, Any] | None:
    """What `adapt` has found is no weight, yet belongs with them."""
    if not isinstance(layer, _LOOKUPS) or not layer.vocabulary_size():
        return None
    idf = getattr(layer, "idf_weights", None) if layer.output_mode == "tf_idf" else None
    return {"vocabulary": list(layer.get_vocabulary()), "idf_weights": None if idf is None else idf.numpy().tolist()}


def _options(layer: keras.Layer) -> dict[str, str]:
    """The plain ones of Keras's own layers. Those of the user's are set to the driver's."""
    found = {"dtype": layer.dtype_policy.name}
    if type(layer).__module__.startswith("keras.") and not isinstance(layer, keras.Model):
        with contextlib.suppress(Exception):  # It holds something that Keras cannot save.
            for name, value in layer.get_config().items():
                if name.endswith(("regularizer", "constraint")) and isinstance(value, dict):
                    value = [value["class_name"], *(f"{key}={one}" for key, one in _plain(value["config"]))]
                parts = value if isinstance(value, list | tuple) else [value]
                if name not in _INCIDENTAL and all(isinstance(one, numbers.Real | str | None) for one in parts):
                    # A function's name may have been numbered, to tell it from others.
                    found[name] = ", ".join(re.sub(r"_\d+$", "", str(one)) for one in parts)
    if isinstance(layer, keras.Model) and (optimizer := getattr(layer, "optimizer", None)):  # A train_step may use it.
        with contextlib.suppress(Exception):
            found |= {f"optimizer's {name}": value for name, value in _plain(optimizer.get_config())}
    return found


def _description(model: keras.Model) -> dict[str, str]:
    """The options and vocabularies of the model's layers and of its preprocessor, by their names in a message."""
    found: dict[str, str] = {}
    for at, layer in enumerate(all_layers(model)[1:]):
        own = _options(layer)
        if learned := _vocabulary(layer):
            own["vocabulary"] = _summed_up(list(map(str, learned["vocabulary"])), learned["idf_weights"])
        found |= {f"the {name} of layer {at} ({type(layer).__name__})": words for name, words in own.items()}
    layers, own = keras_private.preprocessor_layers(model), {}
    for preprocessor in layers[:1]:
        own["class"] = type(preprocessor).__name__
        with contextlib.suppress(Exception):
            own |= _plain(preprocessor.get_config())
    for number, tokenizer in enumerate(one for one in layers if hasattr(one, "token_to_id")):
        with contextlib.suppress(Exception):  # It has none.
            words = getattr(tokenizer, "vocabulary", None) or tokenizer.get_vocabulary()
            words = sorted(words.items()) if isinstance(words, dict) else list(words)
            own[f"vocabulary {number + 1}"] = _summed_up(words, list(getattr(tokenizer, "merges", None) or ()))
    return found | {f"the preprocessor's {name}": words for name, words in own.items()}


def _summed_up(tokens: list[Any], more: Any) -> str:
    return f"{len(tokens)} tokens with the checksum {hashlib.sha256(ascii((tokens, more)).encode()).hexdigest()[:8]}"


def _plain(config: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """The numbers and texts in a nested config, by their paths."""
    if isinstance(config, dict):
        for name, value in (config["config"] if "class_name" in config else config).items():
            if name not in _INCIDENTAL:
                yield from _plain(value, f"{path}.{name}" if path else name)
    elif all(isinstance(one, numbers.Real | str | None) for one in keras.tree.flatten(config)):
        yield path, ", ".join(map(str, keras.tree.flatten(config)))


def _outputs(model: keras.Model, features: Signature | None) -> list[np.ndarray]:
    """A call that also builds the model."""
    if features is None:
        return []
    try:
        with batches.states_restored(model):
            outputs = model(batches.as_input(features, probing.made_up_batch(features, 2)))
        return list(map(probing.sample, keras.tree.flatten(outputs)))
    except Exception:  # A model with its own train_step need not be callable at all.
        return []
