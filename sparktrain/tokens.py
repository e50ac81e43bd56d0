"""Where a process gets the server's token. Never from a flag, which other users can see in the process list."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from sparktrain import certificates, decoding
from sparktrain.errors import SettingError


def from_environment() -> str | None:
    return os.environ.get("SPARKTRAIN_TOKEN") or None


def read(file: Path) -> str:
    with _using(file):
        return str(decoding.decode(file.read_bytes(), file)).strip()


def for_server(file: Path | None) -> str | None:
    """The token in `file`, which is made if it is missing; or else SPARKTRAIN_TOKEN, if that is set."""
    if file is None:
        return from_environment()
    with _using(file):
        if not file.exists():
            with open(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as stream:
                stream.write(_new_token())
    return read(file)


def for_viewer(file: Path | None, in_link: str) -> str:
    """The token in `file`, or else the one in the dashboard's link, or else SPARKTRAIN_TOKEN."""
    token = (read(file) if file else in_link) or from_environment()
    if not (token and token.isascii() and token.isprintable()):
        raise SettingError("Give the dashboard's whole link, set SPARKTRAIN_TOKEN, or pass --token-file PATH.")
    return token


def kept_private(file: Path) -> str:
    """The token in a file that is this process's to manage. It is replaced unless only this user can have seen it."""
    with _using(file):
        if not (certificates.is_private(file) and read(file)):
            certificates.write_whole(file, _new_token(), 0o600)
    return read(file)


def _new_token() -> str:
    return f"{secrets.token_urlsafe(32)}\n"


@contextlib.contextmanager
def _using(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SettingError(f"Cannot use {file} as the token file: {error.strerror}.") from None
