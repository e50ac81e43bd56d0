"""Errors recommend the arguments of the Python API. A command has flags for those, and a Spark ML stage has Params."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator

from sparktrain.errors import SparkTrainError

# What a message repeats of the user's own words, or of another library's.
_VERBATIM = [
    r"""(?<![\w=])'(?:[^'\\\n]|\\.)*'|(?<![\w=])"(?:[^"\\\n]|\\.)*"|`[^`\n]*`""",
    r"(?m:^  (?:df =|from pyspark).*)",  # A line of Spark.
    r"; it has .*|\d (?:in|out)puts? \(.*?\)",  # Their columns; their model's inputs.
    r"(?:\bwith \w+|\w(?:Error|Exception)|Keras cannot [^\n]*?|Spark job failed|sent to the executors): .*",
]
_ARGUMENT = r"""(?<![\w/'"`.=-])(?P<name>[a-z_]+)(?:=(?P<value>"\w+"|True|False))?(?![\w/'"`-]|\.\w)"""
_FOR_ARRAYS = r"(?P<arrays>, or [xy],)"


@contextlib.contextmanager
def rewording(change: Callable[[str], str]) -> Iterator[None]:
    """Change the message of any error of ours that the block raises."""
    try:
        yield
    except SparkTrainError as error:
        error.args = (change(str(error)),)
        raise


def reworded(message: str, reword: Callable[[str, str | None], str | None], verbatim: Iterable[str] = ()) -> str:
    """`reword` gets each word that may be an argument, and the value after its `=`. It gives new text, or None.

    `verbatim` is more text to leave alone, such as paths, which may hold spaces.
    """

    def replace(match: re.Match[str]) -> str:
        if match["arrays"]:
            return ""
        return (match["name"] and reword(match["name"], match["value"])) or match[0]

    kept = [rf"(?<!\w){re.escape(text)}(?!\w)" for text in sorted(filter(None, verbatim), key=len, reverse=True)]
    return re.sub("|".join([*kept, *_VERBATIM, _FOR_ARRAYS, _ARGUMENT]), replace, message)
