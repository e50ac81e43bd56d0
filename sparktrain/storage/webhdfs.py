"""HDFS over HTTP, through the `hdfs` package, for a process that has no JVM."""

import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeVar
from urllib.parse import urlsplit

import hdfs
import requests

from sparktrain.storage.address import ParsedUri
from sparktrain.storage.deadline import Watch
from sparktrain.storage.faults import CHECK_DATA_NODES, CHECK_NAME_NODE, StoreFault, hadoop_fault, login_name
from sparktrain.storage.store import CHUNK_BYTES, FileStatus, Store

T = TypeVar("T")

_FAILING_OVER = ("StandbyException", "RetriableException")
_CHECK_PORT = "Check that the port is the name node's HTTP port, 9870 by default (9871 for swebhdfs://)."


class _Client(hdfs.Client):
    def resolve(self, hdfs_path: str) -> str:
        return hdfs_path  # already absolute, and "#LATEST" in it is a name like any other


class WebHdfsStore(Store):
    def __init__(self, address: ParsedUri, watch: Watch) -> None:
        self._address = address
        self._watch = watch
        options = dict(address.options)
        self._user = options.get("user.name") or address.user or os.environ.get("HADOOP_USER_NAME") or login_name()
        if "delegation" not in options:
            options["user.name"] = self._user

        protocol, port = ("https", 9871) if address.scheme == "swebhdfs" else ("http", 9870)
        self._name_nodes = [host if re.search(r":\d+$", host) else f"{host}:{port}" for host in address.hosts]
        session = requests.Session()
        session.params = options
        session.headers["Connection"] = "close"  # so that no socket outlives the operation
        self._client = _Client(
            ";".join(f"{protocol}://{host}" for host in self._name_nodes),
            session=session,
            # Silent name nodes must leave time to ask the last one.
            timeout=watch.patience / (len(self._name_nodes) + 1),
        )

    def stat(self, path: str) -> FileStatus | None:
        def ask() -> FileStatus | None:
            try:
                status = self._client.status(path)  # strict=False would also hide a denied permission
            except hdfs.HdfsError as error:
                if error.exception == "FileNotFoundException":
                    return None
                raise
            mode = int(status["permission"], 8) if status.get("permission") else None
            return FileStatus(status["type"] == "DIRECTORY", status["length"], mode)

        return self._call(ask)

    def names(self, folder: str) -> list[str]:
        return self._call(lambda: self._client.list(folder))

    def make_folders(self, folder: str) -> None:
        self._call(lambda: self._client.makedirs(folder))

    def upload(self, source: Path, path: str, mode: int | None = None) -> None:
        permission = None if mode is None else f"{mode & 0o777:03o}"
        # Not Client.upload, which overwrites by deleting the old file first.
        with source.open("rb") as reader:
            self._call(
                lambda: self._client.write(path, data=self._chunks(reader), overwrite=True, permission=permission)
            )

    def download(self, path: str, target: Path) -> None:
        def receive() -> None:
            with self._client.read(path, chunk_size=CHUNK_BYTES) as chunks, target.open("wb") as writer:
                for chunk in chunks:
                    writer.write(chunk)
                    self._watch.tick()

        self._call(receive)

    def replace(self, source: str, target: str) -> bool:
        def send() -> bool:
            # Client.rename has no way to pass the option.
            reply = self._client._rename(source, destination=target, renameoptions="OVERWRITE")
            # A name node answers with no body. A gateway that ignores the option answers true or false.
            return not reply.content or bool(reply.json()["boolean"])

        return self._call(send)

    def rename(self, source: str, target: str) -> None:
        self._call(lambda: self._client.rename(source, target))

    def delete(self, path: str) -> None:
        self._call(lambda: self._client.delete(path))

    def _chunks(self, reader: BinaryIO) -> Iterator[bytes]:
        reader.seek(0)
        while chunk := reader.read(CHUNK_BYTES):
            yield chunk
            self._watch.tick()

    def _call(self, request: Callable[[], T]) -> T:
        """Make a request, and repeat it during a fail-over: the client asks each name node only once."""
        give_up = time.monotonic() + self._watch.patience / 2
        while True:
            try:
                return request()
            except hdfs.HdfsError as error:
                if error.exception not in _FAILING_OVER or time.monotonic() > give_up:
                    raise self._refusal(error) from None
            except (requests.JSONDecodeError, KeyError, TypeError):
                raise StoreFault("the server's answer is not WebHDFS", _CHECK_PORT) from None
            except requests.RequestException as error:
                raise self._unreachable(error) from None
            time.sleep(self._watch.patience / 60)
            self._watch.tick()

    def _refusal(self, error: Any) -> StoreFault:
        if isinstance(error.message, bytes):  # the body of a reply that was not JSON
            return StoreFault("the server's answer is not WebHDFS", _CHECK_PORT)
        message = self._address.without_secrets(error.message or "")
        return hadoop_fault(error.exception or "", message, self._user)

    def _unreachable(self, error: Any) -> StoreFault:
        # The outer messages quote the whole URL; the innermost says what happened.
        root = error
        # urllib3 1.26 makes every request while it handles a TypeError of its own.
        while (inner := root.__cause__ or root.__context__) is not None and not isinstance(inner, TypeError):
            root = inner
        reason = self._address.without_secrets(str(root))[:200]
        if error.request is None:
            return StoreFault(f"the transfer broke off: {reason}", CHECK_DATA_NODES)
        host = urlsplit(error.request.url).netloc
        if host.lower() not in map(str.lower, self._name_nodes):
            return StoreFault(f"the connection to data node {host} failed: {reason}", CHECK_DATA_NODES)
        tls = isinstance(error, requests.exceptions.SSLError)
        remedy = f"{_CHECK_PORT} For a private CA, set REQUESTS_CA_BUNDLE." if tls else CHECK_NAME_NODE
        return StoreFault(f"the connection to name node {host} failed: {reason}", remedy)
