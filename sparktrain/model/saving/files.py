"""Plain `.keras` files, wherever `storage` reaches. Keras itself reads and writes only local paths."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras

from sparktrain import quiet
from sparktrain.advice import marked
from sparktrain.errors import ModelError, SettingError, StorageError
from sparktrain.model import notes
from sparktrain.model.keras_private import overridden
from sparktrain.model.optimizers import own_optimizers
from sparktrain.model.packing import builders
from sparktrain.model.variables import weights
from sparktrain.model.vectors import tables
from sparktrain.storage import Location

WEIGHTS_ONLY = "build_the_model_and_call_load_weights"  # The whole config of such a file. Keras's error shows it.
WEIGHTS_SUFFIX = ".weights.h5"
LARGE_BYTES, HEADER_BYTES = 32 << 20, 4096  # Of a model's tensors; and at most, of HDF5's own for each.
NOTES = "sparktrain.json"  # In the archive, beside Keras's own entries. Keras passes over it.


def require_keras_name(target: Location) -> None:
    if not target.name.endswith((".keras", WEIGHTS_SUFFIX)):
        raise SettingError(f"{target.uri} must end in .keras, or for the weights alone in {WEIGHTS_SUFFIX}.")


def is_for_weights(name: str) -> bool:
    return name.endswith(WEIGHTS_SUFFIX)


@contextlib.contextmanager
def staging_path() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="sparktrain-") as folder:
        yield Path(folder, "model.keras")


@contextlib.contextmanager
def staged(model: keras.Model, *, as_it_is: bool = False) -> Iterator[Path]:
    """The model as a local file that has been read back whole."""
    with staging_path() as path:
        write(model, path, as_it_is=as_it_is)
        yield path


def publish(model: keras.Model, target: Location) -> None:
    require_keras_name(target)
    layout = weights.layout_of(model)
    for weight in layout.merged:  # One at a time, to make no copy of the whole model.
        weights.require_finite(replace(layout, weights=(weight,)), weights.read(model, [weight]))
    try:
        with staging_path() as path:
            write(model, path := path.with_suffix(WEIGHTS_SUFFIX) if is_for_weights(target.name) else path)
            target.publish(path)
    except OSError as error:
        raise StorageError(f"Cannot stage the model in {tempfile.gettempdir()}: {error.strerror}.") from None


def write(model: keras.Model, path: Path, *, as_it_is: bool = False) -> None:
    """`as_it_is` gives just what Keras writes, even if that is known to load as another model."""
    try:
        tables.forget_stale_state(model)
        if is_for_weights(path.name):
            _try_space(path.parent, _size_of(model))
            return model.save_weights(path)
        own = notes.Notes() if as_it_is else notes.of(model)
        (_save_weights if own.file_fault else _save)(model, path)
        _add_notes(own, path)
        with zipfile.ZipFile(path) as archive:
            if damaged := archive.testzip():
                raise OSError(f"{damaged} did not read back as it was written")
    except (OSError, zipfile.BadZipFile) as error:
        raise StorageError(f"Cannot write the model to {path.parent}: {error}. Free space, or set TMPDIR.") from error
    except Exception as error:
        raise ModelError(f"Keras cannot save the model: {gist(error)}") from error


def saving_notes(model: keras.Model) -> contextlib.AbstractContextManager[None]:
    """Meanwhile `model.save` adds them to a local file, as when a callback calls it."""
    return overridden(model, "save", functools.partial(_save_with_notes, model))


def _save_with_notes(model: keras.Model, filepath: Any, *args: Any, **options: Any) -> Any:
    result = type(model).save(model, filepath, *args, **options)
    if isinstance(filepath, str | Path) and zipfile.is_zipfile(filepath):
        _add_notes(notes.of(model), Path(filepath))
    return result


def _add_notes(own: notes.Notes, path: Path) -> None:
    if own.columns or own.transform or own.lengths:
        with zipfile.ZipFile(path, "a") as archive:
            if NOTES not in archive.namelist():
                archive.writestr(NOTES, own.to_json())


def _save(model: keras.Model, path: Path) -> None:
    """A model from a function may have no config. Its file then serves `load_weights` alone."""
    try:
        _save_archive(model, path)
    except Exception as error:
        if isinstance(error, OSError) or not builders.of(model):
            raise
        _save_weights(model, path)


def _save_weights(model: keras.Model, path: Path) -> None:
    with contextlib.ExitStack() as undo:
        for name, config in {"get_config": {WEIGHTS_ONLY: True}, "get_compile_config": {}}.items():
            undo.enter_context(overridden(model, name, config.copy))
        _save_archive(model, path)


def _save_archive(model: keras.Model, path: Path) -> None:
    """Keras builds an archive in memory, with the optimizer's state. A folder has the same entries, and is streamed."""
    if (size := _size_of(model)) < LARGE_BYTES:
        return model.save(path)
    try:
        _try_space(path.parent, 2 * size)
    except OSError:  # The archive alone may fit.
        return model.save(path)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        model.save(folder, zipped=False)
        with zipfile.ZipFile(path, "w") as archive:
            for entry in sorted(filter(Path.is_file, Path(folder).rglob("*"))):
                archive.write(entry, entry.relative_to(folder))


def _size_of(model: keras.Model) -> int:
    variables = [*model.weights, *(one for optimizer in own_optimizers.of(model) for one in optimizer.variables)]
    sizes = (HEADER_BYTES + math.prod(one.shape) * (8 if "64" in one.dtype else 4) for one in variables)
    return sum(sizes) + sum(one.nbytes for one in tables.read(model).values())


def _try_space(folder: Path, size: int) -> None:
    """Raises OSError if there is none. HDF5 cannot close a file whose write has failed, and crashes at exit."""
    with tempfile.TemporaryFile(dir=folder) as file:
        os.posix_fallocate(file.fileno(), 0, size + (1 << 20))


def load(source: Location, **options: Any) -> keras.Model:
    with staging_path() as path:
        source.fetch(path)
        if not zipfile.is_zipfile(path):
            raise ModelError(f"{source.uri} is not a .keras file, or is cut short.")
        model = read(path, source.uri, **options)
        with zipfile.ZipFile(path) as archive:
            try:
                if NOTES in archive.namelist():
                    notes.give(model, notes.Notes.from_json(archive.read(NOTES)))
            except (ValueError, LookupError, TypeError, zipfile.BadZipFile) as error:
                raise ModelError(f"Cannot read {NOTES} in {source.uri}: {error}.") from None
        return model


def read(
    path: Path, name: str, *, custom_objects: Mapping[str, Any] | None, safe_mode: bool, compile: bool = True
) -> keras.Model:
    try:
        with quiet.ignoring(quiet.NO_OPTIMIZER_STATE):
            return keras.saving.load_model(path, dict(custom_objects or {}), compile=compile, safe_mode=safe_mode)
    except Exception as error:
        cause = gist(error)
        remedy: tuple[str, ...] = ()
        if WEIGHTS_ONLY in str(error):
            cause = "it holds only weights. Build the model again, and call load_weights on the file."
        elif "safe_mode" in cause or "unsafe" in cause:
            cause = "it holds Python code, such as a Lambda layer."
            remedy = marked(" If you trust it, pass `safe_mode=False`.")
        elif match := re.search(r"Could not locate (\w+) '([^']+)'", cause):
            cause, remedy = f"it uses the {match[1]} {match[2]}.", marked(" Pass that in `custom_objects`.")
        raise ModelError(f"Keras cannot load {name}: {cause}", *remedy) from error


def gist(error: BaseException) -> str:
    """Keras nests its errors, and prints the model's whole config at each level. The innermost says most."""
    text = str(error).rpartition("Exception encountered: ")[2]
    return " ".join(text.split())[:600] or type(error).__name__
