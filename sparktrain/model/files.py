"""Plain `.keras` files, wherever `storage` reaches. Keras itself reads and writes only local paths."""

import contextlib
import inspect
import logging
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
from sparktrain.data.signature import Signature
from sparktrain.errors import ModelError, SettingError, StorageError
from sparktrain.model import embedding, notes, own_optimizers, tables, trial, weights
from sparktrain.model.keras_private import gist, overridden, unwrapped
from sparktrain.model.packing import builders, users_code
from sparktrain.storage import Location

WEIGHTS_ONLY = "build_the_model_and_call_load_weights"  # The whole config of such a file. Keras's error shows it.
WEIGHTS_SUFFIX = ".weights.h5"
LARGE_BYTES, HEADER_BYTES = 32 << 20, 4096  # Of a model's tensors; and at most, of HDF5's own for each.
NOTES = "sparktrain.json"  # In the archive, beside Keras's own entries. Keras passes over it.

logger = logging.getLogger(__name__)

REMEDY = (
    "Build the model again, and call load_weights on the file. "
    f"To save only the weights on purpose, give a name that ends in {WEIGHTS_SUFFIX}."
)


def require_keras_name(target: Location) -> None:
    if not target.name.endswith((".keras", WEIGHTS_SUFFIX)):
        raise SettingError(f"{target.uri} must end in .keras, or for the weights alone in {WEIGHTS_SUFFIX}.")


@contextlib.contextmanager
def staging_path() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="sparktrain-") as folder:
        yield Path(folder, "model.keras")


@contextlib.contextmanager
def bare_file(model: keras.Model) -> Iterator[Path]:
    """A local file for a copy of the model, which gets its tables' vectors and its optimizers' state apart."""
    with contextlib.ExitStack() as undo, embedding.without_vectors(), staging_path() as path:
        for optimizer in {one for outer in own_optimizers.of(model) for one in (outer, unwrapped(outer))}:
            undo.enter_context(overridden(optimizer, "save_own_variables", lambda _store: None))
        write(model, path, as_it_is=True)
        yield path


def publish(model: keras.Model, target: Location) -> None:
    require_keras_name(target)
    layout = weights.layout_of(model)
    for weight in layout.merged:  # One at a time, to make no copy of the whole model.
        weights.require_finite(replace(layout, weights=(weight,)), weights.read(model, [weight]))
    try:
        with staging_path() as path:
            write(model, path := path.with_suffix(WEIGHTS_SUFFIX) if target.name.endswith(WEIGHTS_SUFFIX) else path)
            target.publish(path)
    except OSError as error:
        raise StorageError(f"Cannot stage the model in {tempfile.gettempdir()}: {error.strerror}.") from None


def write(model: keras.Model, path: Path, *, as_it_is: bool = False) -> None:
    """`as_it_is` gives just what Keras writes, even if that is known to load as another model."""
    try:
        tables.forget_stale_state(model)
        if path.name.endswith(WEIGHTS_SUFFIX):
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


def save_with_notes(model: keras.Model, filepath: Any, *args: Any, **options: Any) -> Any:
    """Takes the place of `model.save` for callbacks, and adds the notes to a local file."""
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
    with overridden(model, "get_config", lambda: {WEIGHTS_ONLY: True}), overridden(model, "get_compile_config", dict):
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


# Whether a model comes back from its `.keras` file as it is. One save and one load answer every question.


def reloaded(model: keras.Model, custom_objects: Mapping[str, Any]) -> keras.Model:
    """The model as its file gives it back, but for the optimizers' state. Raises ModelError if it does not."""
    objects = users_code.by_name(users_code.in_model(model)) | dict(custom_objects)
    with quiet.ignoring(f"{quiet.NOT_BUILT}|{quiet.NOT_COMPILED}"), bare_file(model) as path:
        copy = read(path, "it", custom_objects=objects, safe_mode=False)
    tables.write(copy, tables.read(model))
    return copy


def fault_of(model: keras.Model, custom_objects: Mapping[str, Any], signature: Signature | None = None) -> str | None:
    """Why the model's file would not give it back.

    With a `signature` the two are also run. If they then differ, the model's files hold only weights from now on.
    """
    own = notes.of(model)
    if own.file_fault or not (builders.of(model) or trial.has_own_code(model)):  # Keras's own parts come back.
        return own.file_fault
    try:
        copy = reloaded(model, custom_objects)
    except ModelError as error:
        return "\n".join(filter(None, [str(error), _lambda_fault(model)]))
    if signature and (what := trial.difference(model, copy, signature, training=False)):
        own.file_fault = f"The model would come back from its .keras file as another, which differs in {what}."
    changed = None if weights.lora_adapters(model) else weights.own_layout(model).difference(weights.own_layout(copy))
    return own.file_fault or _lambda_fault(model, copy) or (changed and f"It comes back changed: {changed}.")


def try_before_fit(model: keras.Model, custom_objects: Mapping[str, Any], signature: Signature, *, saves: bool) -> None:
    """A fit that `saves` a model which would come back as another is refused, unless a function can build that."""
    notes.of(model).file_fault, has_own_code = None, trial.has_own_code(model)
    fault = fault_of(model, custom_objects, signature if has_own_code else None) if saves or has_own_code else None
    if saves and notes.of(model).file_fault and not builders.of(model):
        raise ModelError(f"{fault}\nGive each of your layers and losses a get_config that holds every argument.")
    if saves:
        warn_of(fault)


def warn_of(fault: str | None) -> None:
    """Say before training that the model's file will not serve."""
    if fault:
        logger.warning("The .keras file will hold the weights, but load_model will not open it. %s\n%s", fault, REMEDY)


def _lambda_fault(model: keras.Model, copy: keras.Model | None = None) -> str | None:
    """A file keeps a lambda's code and not its globals. With no `copy` from the file, any lambda may be the cause."""
    in_copy = filter(inspect.isfunction, users_code.reachable(copy) if copy else ())
    globals_there = {one.__code__: one.__globals__ for one in in_copy}
    for one in users_code.in_model(model):
        if one.__name__ != "<lambda>":
            continue
        there = globals_there.get(one.__code__, one.__globals__) if copy else {}
        if used := [name for name in users_code.globals_of(one) if name not in there]:
            return (
                f"The lambda at {one.__code__.co_filename}:{one.__code__.co_firstlineno} uses {used[0]}, which a "
                ".keras file does not keep. Write the function with def."
            )
    return None
