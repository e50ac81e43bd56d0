"""Send code to the executors: this package, and the classes and functions that the user's model is made of."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.resources
import io
import pickle
import sys
import sysconfig
import threading
import weakref
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

from pyspark import cloudpickle

from sparktrain import heap
from sparktrain.errors import ModelError
from sparktrain.framework.training import PackedModel

# Executors have these, wherever the driver has them from.
_EVERYWHERE = {"__main__", "sparktrain", "pyspark", "py4j", "keras", "keras_hub", "tensorflow", "jax", "torch", "numpy"}

_sent: weakref.WeakSet[Any] = weakref.WeakSet()
_lock = threading.Lock()


class ShippedModel(Protocol):
    """What a task is given of a model. `digest` is the same for as long as the model does not change."""

    @property
    def digest(self) -> str: ...

    def open(self) -> PackedModel: ...


@dataclass(frozen=True)
class PickledModel:
    """A serialized model that stays pickled until it is opened, since opening it imports Keras."""

    serialized: bytes
    custom_objects: bytes  # With the transform. Those of importable modules go by name.
    custom_code: bytes | None  # The same with their code, for executors that lack the user's modules.
    digest: str

    @classmethod
    def of(cls, serialized: PackedModel) -> PickledModel:
        objects, code = (serialized.custom_objects, serialized.transform), None
        with _lock:
            try:
                by_name = cloudpickle.dumps(objects)
            except Exception as error:
                named = {**serialized.custom_objects, "transform": serialized.transform}
                culprits = ", ".join(name for name, item in named.items() if not _can_pickle(item))
                raise ModelError(
                    f"The model's own code ({culprits}) cannot be sent to the executors: {error}.\n"
                    "It must not refer to a Spark session, an open file or a lock."
                ) from error
            if any(objects):
                # A module that cannot be pickled can still be installed on the executors.
                with contextlib.suppress(Exception), _by_value(_users_modules()):
                    code = cloudpickle.dumps(objects)
        bare = serialized.bare()
        return cls(
            pickle.dumps(bare), by_name, code, hashlib.sha256(bare.digest() + by_name + (code or b"")).hexdigest()
        )

    @property
    def nbytes(self) -> int:
        return len(self.serialized) + len(self.custom_objects) + len(self.custom_code or b"")

    @heap.importing()
    def open(self) -> PackedModel:
        try:
            objects = pickle.loads(self.custom_objects)
        except (ImportError, AttributeError):  # No such module, or another one by that name.
            if self.custom_code is None:
                raise
            objects = pickle.loads(self.custom_code)
        return replace(pickle.loads(self.serialized), custom_objects=objects[0], transform=objects[1])


def with_code(item: Any, name: str) -> bytes:
    """Pickled with the code of the user's modules that it refers to, or else with their names."""
    with _lock:
        with contextlib.suppress(Exception), _by_value(_users_modules()):
            return cloudpickle.dumps(item)
        try:
            return cloudpickle.dumps(item)
        except Exception as error:
            raise ModelError(f"{name} has code that cannot be sent to the executors: {error}.") from error


def send_package(session: Any, add: Callable[[str, bytes], None]) -> None:
    """Once for each session, call `add` with the name and the contents of this package's zip file."""
    with _lock:
        if session not in _sent:
            archive, before = _package_archive(), list(sys.path)
            add(f"sparktrain-{hashlib.sha256(archive).hexdigest()[:12]}.zip", archive)
            sys.path[:] = before  # PySpark puts the file there, and the driver has the package already.
            _sent.add(session)


def _can_pickle(item: Any) -> bool:
    try:
        cloudpickle.dumps(item)
    except Exception:
        return False
    return True


def _users_modules() -> Iterator[ModuleType]:
    """The loaded modules that no installer put there, such as a file beside the script."""
    standard = sysconfig.get_path("stdlib")
    for name, module in list(sys.modules.items()):
        # Not getattr, which makes a lazy module load.
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if file and file.endswith(".py") and name == module.__name__ and name.partition(".")[0] not in _EVERYWHERE:
            installed = file.startswith(standard) or {"site-packages", "dist-packages"} & set(Path(file).parts)
            if not installed:
                yield module


@contextlib.contextmanager
def _by_value(modules: Iterator[ModuleType]) -> Iterator[None]:
    registered = cloudpickle.cloudpickle.list_registry_pickle_by_value()
    with contextlib.ExitStack() as undo:
        for module in modules:
            if module.__name__ not in registered:
                cloudpickle.register_pickle_by_value(module)
                undo.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _package_archive() -> bytes:
    def sources(folder: Any, prefix: str) -> Iterator[tuple[str, bytes]]:
        # Through importlib, because the driver may itself have imported the package from a zip file.
        for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
            if entry.is_dir():
                yield from sources(entry, f"{prefix}/{entry.name}")
            elif entry.name.endswith(".py"):
                yield f"{prefix}/{entry.name}", entry.read_bytes()

    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, text in sources(importlib.resources.files("sparktrain"), "sparktrain"):
            archive.writestr(zipfile.ZipInfo(name), text)
    return buffer.getvalue()
