"""The model that `--model` names: a `.keras` file, or a function in a Python file."""

from __future__ import annotations

import contextlib
import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import sparktrain
from sparktrain import advice, checks
from sparktrain.cli.job import TORCH_SUFFIX, Columns, names_in
from sparktrain.errors import ModelError, SettingError
from sparktrain.model.frameworks import handle_of, is_torch_model
from sparktrain.storage import locate

if TYPE_CHECKING:
    import keras

    from sparktrain.model.pytorch.model import TorchModel

# Not the file's own name, which may be that of an installed module, here or on an executor.
_MODULE = "sparktrain_user_model"


def check_name(name: str) -> None:
    """What can be told without importing Keras."""
    file, function = _split(name)
    source = locate(file)
    if function is None and not source.name.endswith(".keras"):
        example = f"{source.name}:build" if source.name.endswith(".py") else "model.py:build"
        raise SettingError(f"model must be a .keras file, or a file and a function as in {example}, not {source}.")
    if function is not None and not source.is_local:
        raise SettingError(f"{source} must be on the driver's disk. On a cluster, spark-submit --files puts it there.")
    if source.is_local and not (path := Path(source.uri)).is_file():
        beside = [one.name for one in path.parent.glob(f"*{path.suffix}")]
        raise ModelError(f"There is no model file {source}.{checks.nearest(path.name, beside)}")


def load(name: str, seed: int | None, output: str = "") -> keras.Model | TorchModel:
    if output.endswith(TORCH_SUFFIX):
        return _load_pytorch(name, seed)
    from sparktrain.model.packing import builders
    from sparktrain.model.packing.serialized import able_to_travel

    if seed is not None:
        builders.set_seed(seed)
    file, function = _split(name)
    model = _open(file) if function is None else _build(Path(locate(file).uri), function, able_to_travel)
    if is_torch_model(model):
        raise SettingError(f"{name} returns a TorchModel, so --output must end in {TORCH_SUFFIX}.")
    if not builders.is_model(model):
        raise ModelError(f"{name} must return a Keras 3 model, and returned {type(model).__name__}.")
    if not getattr(model, "compiled", False):
        before = "saving" if function is None else "returning"
        raise ModelError(f"The model is not compiled. Call model.compile(optimizer=..., loss=...) before {before} it.")
    return model


def _load_pytorch(name: str, seed: int | None) -> TorchModel:
    file, function = _split(name)
    with contextlib.suppress(ImportError):  # Then the function will fail too, or return another kind of model.
        from sparktrain.model.pytorch.model import set_seed

        set_seed(seed)
    model: Any = _build(Path(locate(file).uri), function, lambda build: build()) if function else None
    if not is_torch_model(model):
        raise ModelError(
            f"An --output that ends in {TORCH_SUFFIX} needs a function that returns a TorchModel, unlike {name}.\n"
            "For a Keras model, it must end in .keras."
        )
    return model


def features_for(model: keras.Model | TorchModel, features: Columns) -> Columns:
    """Where the model has several inputs, columns that are named like them need no mapping."""
    inputs = _input_types(model)
    if isinstance(features, dict):
        for key in features:
            if inputs and key not in inputs:
                hint = checks.nearest(key, list(inputs)) or f" It has {', '.join(map(repr, inputs))}."
                raise SettingError(f"The model has no input {key!r}.{hint}")
    elif len(inputs) > 1:
        asked = set(map(str.lower, names_in(features)))
        if asked not in ({"features"}, set(map(str.lower, inputs))):
            raise SettingError(
                f"The model has {len(inputs)} inputs ({', '.join(inputs)}). Give each its columns in the file of "
                f'--config, as in features = {{ {next(iter(inputs))} = ["a", "b"], ... }}.'
            )
        return {name: name for name in inputs}
    return features


def text_columns(model: keras.Model | TorchModel, features: Columns) -> set[str]:
    """The columns that feed inputs of type string. In a CSV, only the model can say that 01234 is no number."""
    strings = [name for name, dtype in _input_types(model).items() if dtype == "string"]
    if isinstance(features, dict):
        return {column for name in strings for column in names_in(features.get(name))}
    return set(names_in(features)) if strings else set()


def _input_types(model: keras.Model | TorchModel) -> dict[str, str]:
    return {spec.name: spec.dtype for spec in handle_of(model).specs_of("features")}


def _split(name: str) -> tuple[str, str | None]:
    match = re.fullmatch(r"(.+\.py):(\w+)(?:\(\))?", name)
    return (match[1], match[2]) if match else (name, None)


def _open(uri: str) -> keras.Model:
    from sparktrain.model import notes

    try:
        model = sparktrain.load(uri).model
    except ModelError as error:
        if not any(one.name in ("custom_objects", "safe_mode") for one in advice.arguments_in(error)):
            raise
        raise ModelError(
            f"{error}\nTo do so, call sparktrain.load in a function that returns its .model, and give --model "
            "FILE.py:FUNCTION."
        ) from None
    if notes.of(model).transform:
        raise ModelError(f"{uri} was trained through a transform, which only Python can give: see sparktrain.load.")
    return model


def _build(path: Path, name: str, call: Callable[[Any], Any]) -> Any:
    try:
        module = _import(path)
        if not callable(function := getattr(module, name, None)):
            own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == _MODULE]
            raise ModelError(f"{path} has no function {name!r}.{checks.nearest(name, own)}")
        if inspect.isroutine(function) or inspect.isclass(function):
            return call(function)
        return function  # A model that the file builds as it is imported.
    except sparktrain.SparkTrainError:
        raise
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f"{path}, line {frames[-1].lineno}" if frames else f"{path}:{name}"
        gist = " ".join(re.sub(r"\x1b\[\d+m", "", str(error)).split())[:600]
        raise ModelError(f"{where}: {type(error).__name__}: {gist}") from error


def _import(path: Path) -> ModuleType:
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # For the modules beside it.
    spec = importlib.util.spec_from_file_location(_MODULE, path)
    assert spec
    assert spec.loader
    sys.modules[_MODULE] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
