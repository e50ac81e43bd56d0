"""Hooks for batches are never called, since callbacks run on the driver. One that would steer training is refused.

Here alone a callback's code is read: a trial call would have its side effects, and would miss what is under an `if`.
"""

from __future__ import annotations

import dis
import inspect
import itertools
import logging
from types import CodeType
from typing import Any

from sparktrain.errors import SettingError
from sparktrain.model.packing.users_code import is_users

logger = logging.getLogger(__name__)

_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
_TEST_HOOKS = ("on_test_batch_begin", "on_test_batch_end")
_WRITES = {"assign", "assign_add", "assign_sub", "set_value", "set_weights", "load_weights"}


def check(callback: Any) -> None:
    for name in (*_HOOKS, *_TEST_HOOKS):
        hook, title = getattr(callback, name), f"{type(callback).__name__}.{name}"
        if name in _HOOKS and _changes_training(callback, hook, set()):
            raise SettingError(
                f"{title} stops training, or sets a weight or the learning rate, and callbacks run once per epoch.\n"
                "Do it in an epoch hook, or give the optimizer a LearningRateSchedule and the weight a constraint."
            )
        if not (getattr(hook, "__module__", None) or "").startswith("keras."):
            logger.warning("%s will not be called: callbacks run beside the server, once per epoch.", title)


def _changes_training(callback: Any, hook: Any, seen: set[str]) -> bool:
    """By the hook's code, and that of the methods and functions that it calls."""
    if not inspect.isfunction(getattr(hook, "__func__", hook)) or not is_users(hook.__module__):
        return False
    names = _names_in(hook.__code__) - seen
    steers = any(
        one.opname == "STORE_ATTR" and one.argval in ("learning_rate", "stop_training") and owner.argval != "self"
        for owner, one in itertools.pairwise(dis.get_instructions(hook.__code__))
    )
    seen |= names
    called = (inspect.getattr_static(callback, name, hook.__globals__.get(name)) for name in names)
    return steers or bool(names & _WRITES) or any(_changes_training(callback, one, seen) for one in called)


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
