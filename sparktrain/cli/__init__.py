"""The `sparktrain` command. Each module with an `add_to` is one of its commands."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import sparktrain
from sparktrain import checks, yarn
from sparktrain.cli import server, status, train
from sparktrain.errors import SettingError, SparkTrainError


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    try:
        options.command(options)
    except SparkTrainError as error:
        sys.stderr.write(f"sparktrain: {error}\n")
        yarn.report(error)
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        _drop_unwritable_output()
    return 0


def _drop_unwritable_output() -> None:
    """Python would fail to flush such output at exit, and end a run that went well with status 120."""
    try:
        print(end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="sparktrain", description=sparktrain.__doc__)
    parser.add_argument("--version", action="version", version=f"%(prog)s {sparktrain.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    train.add_to(commands.add_parser("train", help="train a model on Spark"))
    server.add_to(commands.add_parser("server", help="run the weight server alone"))
    status.add_to(commands.add_parser("status", help="show a running server"))
    return parser


class _Parser(argparse.ArgumentParser):
    """A parser that names a mistyped word, with the nearest right one."""

    def __init__(self, **options: Any) -> None:
        # No abbreviations: --token must not pass for --token-file.
        super().__init__(allow_abbrev=False, **options)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        # First, since argparse would say of --modle only that --model is missing. Only a command gets `args` whole.
        if self._subparsers is None:
            for flag in (word.partition("=")[0] for word in args or () if word.startswith("--") and word != "--"):
                if flag not in self._option_string_actions:
                    known = [name[2:] for name in self._option_string_actions if name.startswith("--")]
                    near = checks.nearest(flag[2:], known).replace(" '", " '--")
                    self.error(f"there is no flag {flag}.{near or ' See --help.'}")
        return super().parse_known_args(args, namespace)

    def error(self, message: str) -> NoReturn:
        try:
            super().error(message)
        finally:
            yarn.report(SettingError(message))

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        try:
            super()._check_value(action, value)
        except argparse.ArgumentError as error:
            error.message += f".{checks.nearest(value, list(action.choices or ()))}"
            raise
