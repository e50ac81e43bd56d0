"""Only model/keras_private.py may touch Keras's private parts. The sources are read, and neither is imported."""

import ast
import functools
import importlib.util
import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "sparktrain"
HOME = PACKAGE / "model" / "keras_private.py"
# In these folders, what a file that imports Keras passes to vars() is a Keras object.
NO_VARS = ("driver", "embeddings", "model", "worker")
ALSO_IN_PYSPARK = {"_path"}


def private_names_defined_in(files):
    text = "\n".join(path.read_text(encoding="utf-8") for path in files)
    return {*re.findall(r"\.(_[a-z]\w*)(?=(?:, [\w., ]+|: .+?)? = )", text), *re.findall(r"def (_[a-z]\w*)", text)}


@functools.cache
def private_to_keras():
    root = Path(importlib.util.find_spec("keras").origin).parent / "src"
    return private_names_defined_in(root.rglob("*.py")) - ALSO_IN_PYSPARK


def private_uses(text, *, own=frozenset(), vars_allowed=False):
    """`own` are the private names that our own classes define."""
    foreign = private_to_keras() - own
    for node in ast.walk(ast.parse(text)):
        match node:
            case ast.Attribute(attr=name) | ast.Constant(str(name)):
                if name in foreign or name.startswith("keras.src") or (name == "__dict__" and not vars_allowed):
                    yield node.lineno, name
            case ast.ImportFrom(module=str(name)) | ast.alias(name) if name.startswith("keras.src"):
                yield node.lineno, name
            case ast.Name("vars") if not vars_allowed:
                yield node.lineno, "vars"


def test_no_other_file_touches_the_private_parts_of_keras():
    found, own_in = [], functools.cache(lambda folder: private_names_defined_in({*folder.glob("*.py")} - {HOME}))
    for path in sorted({*PACKAGE.rglob("*.py")} - {HOME}):
        text, relative = path.read_text(encoding="utf-8"), path.relative_to(PACKAGE)
        vars_allowed = relative.parts[0] not in NO_VARS or "import keras" not in text
        uses = private_uses(text, own=own_in(path.parent), vars_allowed=vars_allowed)
        found += [f"{relative}:{line} {name}" for line, name in uses]
    assert not found, f"Give each a function in {HOME.name}: {found}"


@pytest.mark.parametrize(
    "line",
    [
        "optimizer._iterations.assign(0)",
        "self._get_variable_index(variable)",
        "getattr(model, '_compile_metrics', None)",
        "from keras.src import backend",
        "import keras.src.backend",
        "vars(layer)",
    ],
)
def test_each_way_in_is_seen(line):
    assert list(private_uses(line))
