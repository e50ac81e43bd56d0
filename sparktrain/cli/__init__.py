"""The `sparktrain` command. Each module with an `add_to` is one of its commands."""

import logging
import os
import sys
from collections.abc import Sequence

import sparktrain
from sparktrain import yarn
from sparktrain.cli import server, status, train
from sparktrain.cli.parser import Parser
from sparktrain.errors import SparkTrainError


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
    """Or Python would fail to flush it at exit, and end a run that went well with status 120."""
    try:
        print(end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _parser() -> Parser:
    parser = Parser(prog="sparktrain", description=sparktrain.__doc__)
    parser.add_argument("--version", action="version", version=f"%(prog)s {sparktrain.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    train.add_to(commands)
    server.add_to(commands)
    status.add_to(commands)
    return parser
