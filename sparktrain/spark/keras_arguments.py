"""The arguments of Keras's methods that `SparkModel`'s do not take, each with what to do instead."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from sparktrain.checks import UnknownArgumentError

F = TypeVar("F", bound=Callable[..., Any])

_FIRST = "Pass the rows as the first argument, `data`."
_STEPS = "Pass fewer rows instead, as df.limit(steps * batch_size) or df.sample(share)."
_NO_CALLBACKS = "Only fit calls callbacks. Use the result instead."
_INSTEAD = {
    "fit": {"x": _FIRST, "validation_steps": _STEPS.replace("fewer rows", "fewer rows as validation_data")},
    "evaluate": {"x": _FIRST, "steps": _STEPS, "callbacks": _NO_CALLBACKS},
    "predict": {"x": _FIRST, "steps": _STEPS, "callbacks": _NO_CALLBACKS},
}


def named(method: F) -> F:
    """An argument that only Keras's method of this name takes is an error with a remedy, unless it is None."""
    instead = _INSTEAD[method.__name__]

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        for name in sorted(kwargs.keys() & instead.keys()):
            if kwargs.pop(name) is not None:
                raise UnknownArgumentError(
                    f"SparkModel.{method.__name__} does not take Keras's {name}.\n{instead[name]}"
                )
        return method(*args, **kwargs)

    return cast(F, call)
