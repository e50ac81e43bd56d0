"""The few operations that a back end provides. `Location` builds the safe protocols out of them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

CHUNK_BYTES = 2**20


@dataclass(frozen=True)
class FileStatus:
    is_folder: bool
    size: int
    mode: int | None = field(default=None, compare=False)  # Its permissions, where the store has any.


class Store(Protocol):
    """One operation's access to a file system. Paths are absolute; failures are `StoreFault` or `OSError`."""

    def stat(self, path: str) -> FileStatus | None:
        """The status of a file or folder, or None if there is nothing at `path`."""

    def names(self, folder: str) -> list[str]: ...

    def make_folders(self, folder: str) -> None: ...

    def upload(self, source: Path, path: str, mode: int | None = None) -> None:
        """Write a new file in one pass from start to end, reporting progress. It is never more open than its `mode`."""

    def put(self, source: Path, path: str) -> bool:
        """Write a file that appears whole or not at all, over any other. Or return False, having changed nothing."""
        return False

    def download(self, path: str, target: Path) -> None: ...

    def replace(self, source: str, target: str) -> bool:
        """Atomically rename a file over its sibling, or return False, having changed nothing."""

    def rename(self, source: str, target: str) -> None:
        """Rename a file to a name that is free."""

    def delete(self, path: str) -> None:
        """Remove a file, if it is there."""
