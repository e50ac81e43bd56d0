"""Errors recommend the arguments of the Python API. A command has flags for those, and a Spark ML stage has Params."""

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


def marked(literal: str) -> tuple[str, ...]:
    """The parts of a message whose arguments stand in backticks. Paths, names and values go in other parts."""
    return tuple(Argument(part) if at % 2 else part for at, part in enumerate(literal.split("`")))


@contextlib.contextmanager
def rewording(change: Callable[[SparkTrainError], str]) -> Iterator[None]:
    """Change the message of any error of ours that the block raises."""
    try:
        yield
    except SparkTrainError as error:
        replace_message(error, change(error))
        raise


def replace_message(error: SparkTrainError, *parts: object) -> None:
    error.args, error.parts = ("".join(map(str, parts)),), parts


def arguments_in(error: SparkTrainError) -> list[Argument]:
    return [part for part in error.parts if isinstance(part, Argument)]


def reworded(error: SparkTrainError, spell: Spelling) -> str:
    """An error's message with its marked arguments spelled anew. No other text changes, since it may be the user's."""
    return "".join((isinstance(part, Argument) and spell(part)) or str(part) for part in error.parts)
