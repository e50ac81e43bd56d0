"""The local disk, and whatever is mounted on it."""

import contextlib
import errno
import functools
import os
import stat
from pathlib import Path
from typing import BinaryIO

from sparktrain.storage.deadline import Watch
from sparktrain.storage.faults import CHECK_PATH, StoreFault
from sparktrain.storage.store import CHUNK_BYTES, FileStatus, Store


class LocalStore(Store):
    def __init__(self, watch: Watch) -> None:
        self._watch = watch

    def stat(self, path: str) -> FileStatus | None:
        try:
            status = os.stat(path)
        except FileNotFoundError:
            return None
        if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
            # A rename would replace /dev/null itself.
            raise StoreFault("it is a device, pipe or socket", CHECK_PATH)
        return FileStatus(stat.S_ISDIR(status.st_mode), status.st_size, stat.S_IMODE(status.st_mode))

    def names(self, folder: str) -> list[str]:
        return os.listdir(folder)

    def make_folders(self, folder: str) -> None:
        os.makedirs(folder, exist_ok=True)

    def upload(self, source: Path, path: str, mode: int | None = None) -> None:
        opener = functools.partial(os.open, mode=0o666 if mode is None else mode)
        with source.open("rb") as reader, open(path, "xb", opener=opener) as writer:
            if mode is not None:
                with contextlib.suppress(OSError):  # Some mounts have no modes. At worst the umask has narrowed it.
                    os.fchmod(writer.fileno(), mode)
            self._copy(reader, writer)
            writer.flush()
            self._watch.tick(unseen_bytes=reader.tell())
            _sync(writer.fileno())

    def download(self, path: str, target: Path) -> None:
        with open(path, "rb") as reader, target.open("wb") as writer:
            self._copy(reader, writer)

    def replace(self, source: str, target: str) -> bool:
        try:
            os.replace(source, target)
        except FileExistsError:  # some mounted object stores never overwrite
            return False
        # The new file is in place by now, so a folder that cannot be synced is no reason to fail.
        with contextlib.suppress(OSError):
            folder = os.open(os.path.dirname(target), os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
        return True

    def rename(self, source: str, target: str) -> None:
        os.rename(source, target)

    def delete(self, path: str) -> None:
        Path(path).unlink(missing_ok=True)

    def _copy(self, reader: BinaryIO, writer: BinaryIO) -> None:
        while chunk := reader.read(CHUNK_BYTES):
            writer.write(chunk)
            self._watch.tick()


def _sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # a mount without fsync
            raise
