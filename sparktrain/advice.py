"""Errors recommend the arguments of the Python API. A command has flags for those, and a Spark ML stage has Params."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from sparktrain.errors import SparkTrainError


class Argument(str):
    """The part of an error's message that names an option as Python spells it: `num_workers`, or `resume=False`."""

    @property
    def name(self) -> str:
        return self.partition("=")[0]

    @property
    def value(self) -> str:
        return self.partition("=")[2]


Spelling = Callable[[Argument], str | None]  # None leaves the argument as it is.


@contextlib.contextmanager
def rewording(change: Callable[[SparkTrainError], str]) -> Iterator[None]:
    """Change the message of any error of ours that the block raises."""
    try:
        yield
    except SparkTrainError as error:
        replace_message(error, change(error))
        raise


def replace_message(error: SparkTrainError, *parts: str) -> None:
    error.args, error.parts = ("".join(parts),), parts


def arguments_in(error: SparkTrainError) -> list[Argument]:
    """The arguments that an error marks. If it marks none, they are those of its words that look like one."""
    marked = [part for part in error.parts if isinstance(part, Argument)]
    if marked or error.column:
        return marked
    words = dict.fromkeys(word.partition("[")[0].rstrip(".,;") for word in str(error).split())
    return [Argument(word) for word in words if "_" in word or "=" in word]


def reworded(error: SparkTrainError, spell: Spelling) -> str:
    """An error's message with its marked arguments spelled anew. No other text changes, since it may be the user's.

    Arguments that are not marked are translated in a line at the end.
    """
    if any(isinstance(part, Argument) for part in error.parts):
        parts = [(isinstance(part, Argument) and spell(part)) or str(part) for part in error.parts]
        return str(error).replace("".join(map(str, error.parts)), "".join(parts), 1)  # A note may have been added.
    notes = [f"{one} is {spelled}" for one in arguments_in(error) if (spelled := spell(one)) and spelled != one]
    return f"{error}\nHere, {', and '.join(notes)}." if notes else str(error)
