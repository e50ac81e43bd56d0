"""What the three commands share: how they end, and how they write and read their small files."""

import argparse
import contextlib
import json
import os
import secrets
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from sparktrain import SparkTrainError


def run(main: Callable[[], None]) -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        main()
    except (SparkTrainError, OSError) as error:
        sys.exit(f"{Path(sys.argv[0]).name}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def positive(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"must be a whole number of 1 or more, not {text!r}")
    return int(text)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A name to write under. The file then replaces `path` all at once, so a reader never meets half of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    staged = path.with_name(f".{secrets.token_hex(4)}.{path.name}")
    try:
        yield staged
        os.replace(staged, path)
    finally:
        staged.unlink(missing_ok=True)


def write_json(path: Path, version: int, fields: dict[str, Any]) -> None:
    with replacing(path) as staged:
        staged.write_text(json.dumps({"format_version": version, **fields}) + "\n")


def read_json(path: Path, version: int, names: set[str], optional: set[str] = frozenset()) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())
        if (found := fields["format_version"]) > version:
            raise SparkTrainError(f"{path} has format version {found}. Use a newer copy of this example.")
        return {name: fields[name] for name in names | (optional & fields.keys())}
    except (ValueError, KeyError, TypeError):
        raise SparkTrainError(f"{path} is damaged, or was not written by this example.") from None
