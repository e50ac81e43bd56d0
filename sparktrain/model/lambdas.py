"""Python lambdas in a model. Keras saves their code without their globals, so the copy fails at its first call."""

from __future__ import annotations

import contextlib
import inspect
import logging
import threading
import types
from collections.abc import Iterator
from typing import Any

import keras

from sparktrain.errors import ModelError
from sparktrain.model.keras_private import all_layers, attributes_of, compiled_metrics, overridden
from sparktrain.model.users_code import globals_of

logger = logging.getLogger(__name__)

_lock = threading.RLock()


@contextlib.contextmanager
def named(model: keras.Model) -> Iterator[None]:
    """Meanwhile each layer's lambda has a name, so Keras saves that, and the function travels as custom objects do."""
    with _lock, contextlib.ExitStack() as undo:
        if found := next(filter(None, map(_global_in, _compiled_with(model))), None):
            raise ModelError(f"{found}, which Keras cannot save with it.\nWrite it as a named function, with def.")
        for number, (layer, attribute, function) in enumerate(_of_layers(model)):
            copy = types.FunctionType(
                function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
            )
            copy.__kwdefaults__ = function.__kwdefaults__
            copy.__name__ = copy.__qualname__ = f"lambda_{number}_of_{layer.name}"
            undo.enter_context(overridden(layer, attribute, copy))
        yield


def warn_if_unloadable(model: keras.Model) -> None:
    for layer, _, function in _of_layers(model):
        if found := _global_in(function):
            logger.warning(
                "%s, which a .keras file does not keep. To load the saved model, write the function of layer %r with "
                "def; or build the model again and call load_weights on the file.",
                found,
                layer.name,
            )


def _of_layers(model: keras.Model) -> list[tuple[keras.Layer, str, Any]]:
    pairs = ((layer, attributes_of(layer)) for layer in all_layers(model))
    return [(layer, name, value) for layer, own in pairs for name, value in own.items() if _is_lambda(value)]


def _compiled_with(model: keras.Model) -> list[Any]:
    metrics, _ = compiled_metrics(model)
    return list(filter(_is_lambda, keras.tree.flatten([getattr(model, "loss", None), metrics])))


def _is_lambda(value: Any) -> bool:
    own = inspect.isfunction(value) and not value.__globals__.get("__name__", "").startswith("keras.")
    return own and value.__name__ == "<lambda>"


def _global_in(function: Any) -> str | None:
    code, name = function.__code__, next(iter(globals_of(function)), None)
    return name and f"The lambda at {code.co_filename}:{code.co_firstlineno} uses {name}"
