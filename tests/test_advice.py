"""The command and the stages can respell only the options that a message marks."""

import ast
import re
from pathlib import Path

import pytest

import sparktrain
from sparktrain.settings import OPTIONS

ROOT = Path(sparktrain.__file__).parent
# A name such as `mode` is also a word, so it counts only with a value.
OPTION = re.compile("|".join(rf"\b{name}\b" if "_" in name else rf"\b{name}=" for name in OPTIONS))
OWN_WORDS = ("cli/", "ml/", "nodes/", "spark/keras_arguments.py", "spark/bundle.py")  # Not respelled, or only Python's.
NO_ERRORS = re.compile(r"logger\.|warnings\.|.*\.say$|.*_warn_once$|Annotated$")
UNMARKED = (
    # These are about what only a caller in Python can pass.
    "class_weight ",
    "max_staleness is for",
    "As in Keras, epochs is",
    "validation_data must be",
    "set output_col",
    "load(uri, transform=",
    "gives each of the data's",
    "Pass validation_data to fit, or give the callback",
    # No errors' advice: an argument of a model, a link, the server's account of a failure, part of a warning.
    "model.compile(optimizer=",
    "sparktrain.TorchModel(module,",
    "?token=",
    "table_memory is ",
    "or if it is sized for one worker",
)


def unmarked(node):
    """The texts under `node` that name an option without marking it, and any marking that could meet a user's text."""
    callee = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
    subject = ast.unparse(node.value) if isinstance(node, ast.Subscript) else callee
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    if is_docstring or callee == "Argument" or NO_ERRORS.match(subject):
        return
    if callee.rpartition(".")[2] == "marked":
        pieces = node.args[0].value.split("`") if isinstance(node.args[0], ast.Constant) else []
        names = {piece.partition("=")[0] for piece in pieces[1::2]}
        if len(pieces) % 2 == 0 or names - {*OPTIONS, "safe_mode"} or any(map(OPTION.search, pieces[::2])):
            yield ast.unparse(node)
    elif isinstance(node, ast.Constant | ast.JoinedStr):
        pieces = node.values if isinstance(node, ast.JoinedStr) else [node]
        text = "".join(str(piece.value) if isinstance(piece, ast.Constant) else "{}" for piece in pieces)
        if " " in text and OPTION.search(text):
            yield text
    else:
        for child in ast.iter_child_nodes(node):
            yield from unmarked(child)


def test_every_error_marks_the_options_that_it_names():
    files = [path for path in ROOT.rglob("*.py") if not path.relative_to(ROOT).as_posix().startswith(OWN_WORDS)]
    found = [(path.name, text) for path in files for text in unmarked(ast.parse(path.read_text()))]
    assert [(name, text) for name, text in found if not any(words in text for words in UNMARKED)] == []
    assert [words for words in UNMARKED if not any(words in text for _, text in found)] == []


@pytest.mark.parametrize(
    "source",
    [
        'raise DataError(f"{path} is taken. Pass resume=False.")',
        'hint = "Lower batch_size."',
        'marked("Lower `batch_size` or num_workers.")',
        'marked("Lower `batch_sise`.")',
        'marked("Lower `batch_size.")',
        'marked(f"{path} needs `resume=False`.")',
    ],
)
def test_that_check_finds_each_kind_of_slip(source):
    assert list(unmarked(ast.parse(source)))
