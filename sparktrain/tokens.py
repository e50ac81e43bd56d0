"""Where a process gets the server's token. Never from a flag, which other users can see in the process list."""

from __future__ import annotations

import contextlib
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path

from sparktrain.errors import SettingError


def from_environment() -> str | None:
    return os.environ.get("SPARKTRAIN_TOKEN") or None


def read(file: Path) -> str:
    with _using(file):
        return file.read_text(encoding="utf-8-sig", errors="replace").strip()


def for_server(file: Path | None) -> str | None:
    """The token in `file`, which is made if it is missing; or else SPARKTRAIN_TOKEN, if that is set."""
    if file is None:
        return from_environment()
    with _using(file):
        if not file.exists():
            _write_new(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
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
        with contextlib.suppress(FileNotFoundError):
            status = file.lstat()
            if status.st_uid == os.getuid() and not status.st_mode & 0o077 and (token := read(file)):
                return token
        # Renamed into place, because others may be waiting to read it.
        descriptor, staged = tempfile.mkstemp(prefix=f".{file.name}.", dir=file.parent)
        _write_new(descriptor)
        os.replace(staged, file)
    return read(file)


def _write_new(descriptor: int) -> None:
    with open(descriptor, "w") as stream:
        stream.write(f"{secrets.token_urlsafe(32)}\n")


@contextlib.contextmanager
def _using(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SettingError(f"Cannot use {file} as the token file: {error.strerror}.") from None
