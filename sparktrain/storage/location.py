"""A file or folder on any store, and the steps that keep a failed write from doing harm."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import posixpath
import secrets
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from sparktrain.errors import StorageError
from sparktrain.storage.address import WEB_SCHEMES, ParsedUri, parse
from sparktrain.storage.deadline import Watch
from sparktrain.storage.faults import CHECK_PATH, StoreFault, local_fault
from sparktrain.storage.hadoop import HadoopStore, spark_speaks_webhdfs
from sparktrain.storage.local import LocalStore
from sparktrain.storage.store import FileStatus, Store

logger = logging.getLogger(__name__)

T = TypeVar("T")


def locate(uri: str | os.PathLike[str]) -> Location:
    """Name a file or folder, without touching it. Raises `StorageError` if `uri` is empty or malformed."""
    return Location(parse(uri))


@dataclasses.dataclass(frozen=True, repr=False)
class Location:
    """A file or a folder, which need not exist. Safe to share between threads.

    Every method that does I/O raises `StorageError` if it fails or makes no progress for a minute.
    """

    _address: ParsedUri

    @property
    def uri(self) -> str:
        """The URI as messages show it, without any password or token."""
        return str(self._address)

    @property
    def name(self) -> str:
        return posixpath.basename(self._path)

    @property
    def is_local(self) -> bool:
        return self._address.scheme == "file"

    @property
    def parent(self) -> Location:
        return Location(dataclasses.replace(self._address, path=posixpath.dirname(self._path)))

    def __str__(self) -> str:
        return self.uri

    def __repr__(self) -> str:
        return f"Location({self.uri!r})"

    def child(self, name: str) -> Location:
        if name in ("", ".", "..") or "/" in name or "\0" in name:
            raise StorageError(f"{name!r} cannot be the name of an entry in {self.uri}.")
        return Location(dataclasses.replace(self._address, path=posixpath.join(self._path, name)))

    def check_writable(self) -> None:
        """Rehearse `publish` beside this file, which is left as it is. Makes the parent folders."""

        def rehearse(store: Store, watch: Watch) -> None:
            self._prepare(store)
            with (
                tempfile.NamedTemporaryFile(prefix="sparktrain-", buffering=0) as sample,
                _temporary(store, self._path) as old,
                _temporary(store, self._path) as new,
            ):
                sample.write(b"sparktrain")
                _upload(store, watch, Path(sample.name), old)
                _upload(store, watch, Path(sample.name), new)
                _replace(store, watch, new, old)
                store.delete(old)

        self._run("write", rehearse)

    def publish(self, source: Path) -> None:
        """Make this file a copy of the local file `source`, all at once or not at all. It keeps its permissions."""

        def write(store: Store, watch: Watch) -> None:
            old = self._prepare(store)
            if store.put(Path(source).absolute(), self._path):
                return
            with _temporary(store, self._path) as temporary:
                _upload(store, watch, Path(source).absolute(), temporary, old.mode if old else None)
                _replace(store, watch, temporary, self._path)

        self._run("write", write)

    def write(self, pieces: Iterable[bytes | memoryview]) -> None:
        """Make this file hold these bytes, as `publish` does."""
        try:
            with tempfile.NamedTemporaryFile(prefix="sparktrain-") as staged:
                staged.writelines(pieces)
                staged.flush()
                self.publish(Path(staged.name))
        except OSError as error:
            raise StorageError(
                f"Cannot stage {self.name} in {tempfile.gettempdir()}: {error.strerror}. Free space, or set TMPDIR."
            ) from None

    def fetch(self, target: Path) -> None:
        """Make the local file `target` a copy of this file, all at once or not at all."""

        def read(store: Store, watch: Watch) -> None:
            entry = self._stat_file(store)
            if entry is None:
                raise StoreFault("there is no such file", CHECK_PATH)
            destination = Path(target).absolute()
            destination.parent.mkdir(parents=True, exist_ok=True)
            with _temporary(LocalStore(watch), str(destination)) as temporary:
                store.download(self._path, Path(temporary))
                size = os.path.getsize(temporary)
                # The second look allows for a file that was replaced just before it was opened.
                if size != entry.size and store.stat(self._path) != FileStatus(is_folder=False, size=size):
                    raise StoreFault(f"{size} bytes arrived, of {entry.size}", "Try again.")
                watch.tick()
                os.replace(temporary, destination)

        self._run("read", read)

    def names(self) -> list[str]:
        """This folder's entries in sorted order, hidden ones included; none if it does not exist."""

        def list_folder(store: Store, watch: Watch) -> list[str]:
            if (entry := store.stat(self._path)) and not entry.is_folder:
                raise StoreFault("it is a file", "Give the path of a folder.")
            return sorted(store.names(self._path)) if entry else []

        return self._run("list", list_folder)

    def delete(self) -> None:
        """Remove this file, if it exists."""

        def remove(store: Store, watch: Watch) -> None:
            if self._stat_file(store) is not None:
                watch.tick()
                store.delete(self._path)

        self._run("delete", remove)

    @property
    def _path(self) -> str:
        return self._address.path

    def _stat_file(self, store: Store) -> FileStatus | None:
        entry = store.stat(self._path)
        if entry is not None and entry.is_folder:
            raise StoreFault("it is a folder", "Give the path of a file.")
        return entry

    def _prepare(self, store: Store) -> FileStatus | None:
        if (entry := self._stat_file(store)) is None:
            store.make_folders(posixpath.dirname(self._path))
        return entry

    def _run(self, verb: str, work: Callable[[Store, Watch], T]) -> T:
        watch = Watch()
        try:
            return watch.run(lambda: work(_open_store(self._address, watch), watch))
        except StoreFault as error:
            fault = error
        except OSError as error:
            fault = local_fault(error)
        raise StorageError(f"Cannot {verb} {self.uri}: {fault}")


def _open_store(address: ParsedUri, watch: Watch) -> Store:
    if address.scheme == "file":
        return LocalStore(watch)
    # Hadoop's client brings Kerberos and name services, but cannot read these parts of a URI.
    beyond_hadoop = len(address.hosts) > 1 or address.user or address.options
    if address.scheme in WEB_SCHEMES and (beyond_hadoop or not spark_speaks_webhdfs()):
        from sparktrain.storage.webhdfs import WebHdfsStore

        return WebHdfsStore(address, watch)
    return HadoopStore(address, watch)


def _hidden_sibling(path: str, suffix: str) -> str:
    folder, name = posixpath.split(path)
    # Cut, because the name itself may be as long as the file system allows.
    return posixpath.join(folder, f".{name[:48]}.{secrets.token_hex(6)}.{suffix}")


@contextlib.contextmanager
def _temporary(store: Store, beside: str) -> Iterator[str]:
    """A free name, whose file is removed if the block fails."""
    path = _hidden_sibling(beside, "tmp")
    try:
        yield path
    except BaseException:
        try:
            store.delete(path)
        except (StoreFault, OSError) as error:
            logger.debug("Could not remove %s: %s", path, error)
        raise


def _upload(store: Store, watch: Watch, source: Path, path: str, mode: int | None = None) -> None:
    size = source.stat().st_size
    watch.tick()
    store.upload(source, path, mode)
    watch.tick()
    entry = store.stat(path)
    if entry is None or entry.size != size:
        stored = entry.size if entry else 0
        raise StoreFault(f"{stored} bytes were stored, of {size}", "Check the store's space, and try again.")


def _replace(store: Store, watch: Watch, source: str, target: str) -> None:
    # A write whose caller has given up ends here, or it could land on top of a later one.
    watch.tick()
    if store.replace(source, target):
        return

    # With no atomic rename, the old file steps aside, and is deleted only once the new one is in place.
    # An object store renames by copying, which takes time.
    old, new = store.stat(target), store.stat(source)
    watch.tick(unseen_bytes=sum(entry.size for entry in (old, new) if entry))
    if old is None:
        store.rename(source, target)
        return
    aside = _hidden_sibling(target, "old")
    try:
        store.rename(target, aside)
        watch.tick(unseen_bytes=new.size if new else 0)
        store.rename(source, target)
    except BaseException:
        _put_back(store, aside, target)
        raise
    try:
        store.delete(aside)
    except (StoreFault, OSError) as error:
        logger.warning("Could not remove %s, the previous version of %s: %s", aside, target, error)


def _put_back(store: Store, aside: str, target: str) -> None:
    try:
        if store.stat(target) is None:
            store.rename(aside, target)
    except (StoreFault, OSError) as error:
        cause = str(error).partition("\n")[0]
        raise StoreFault(cause, f"If the previous file is missing, rename {aside} back.") from None
