"""A cluster behind Spark Connect, where there is no SparkContext: no RDD, accumulator or JVM."""

import contextlib
import os
import re
import secrets
import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pyspark.errors import PySparkException

from sparktrain.advice import Argument, marked
from sparktrain.data.signature import Signature
from sparktrain.errors import ServerError, SettingError
from sparktrain.protocol.client import Address, Client, UnreachableError
from sparktrain.settings import Listen
from sparktrain.spark import devices, failures, sessions, shipping
from sparktrain.spark.broadcasts import SentFile
from sparktrain.spark.cluster import is_own
from sparktrain.spark.fitting.frame_store import FrameStore, silence_allowed
from sparktrain.spark.fitting.job import Handle, SparkJob
from sparktrain.spark.fitting.store import Store
from sparktrain.spark.fitting.triage import Fault
from sparktrain.storage import Location, locate
from sparktrain.worker.config import WorkerConfig

PROBE_SECONDS = 5.0
_REMEDY = "Give SparkModel a host, and if need be a port, at which the executors reach this machine."


class ConnectCluster:
    is_dynamic = False  # As far as a client can tell.

    def __init__(self, session: Any) -> None:
        sessions.require_running(session)
        self.session = session

    def listen(self, asked: Listen) -> Listen:
        """spark.driver.host names the Spark server, and the weight server runs here, with the client."""
        host = asked.host
        if host is None:
            server = urlsplit(f"//{self.session.client.host}").hostname or ""
            if not re.fullmatch(r"localhost|127(\.\d+){3}|::1", server):
                raise SettingError(f"Under Spark Connect, fit runs its weight server here and needs host.\n{_REMEDY}")
            host = "127.0.0.1"
        if not (asked.bind_host or is_own(host)):
            raise SettingError(
                Argument("host"), f"={host!r}", *marked(" is not an address of this machine, so give `bind_host` too.")
            )
        return replace(asked, host=host, bind_host=asked.bind_host or host)

    def lasting(self, name: str, uri: str | os.PathLike[str]) -> Location:
        return locate(uri)

    def slots(self, patience: float) -> int:
        """A client cannot see the executors. Spark splits a range into as many parts as they have cores."""
        parts = sessions.count_partitions(self.session.range(100_000))
        slots = parts / float(self._setting("spark.task.cpus", "1"))
        if per_executor := devices.tasks_per_executor(self._setting):
            executors = parts / (int(self._setting("spark.executor.cores", "0")) or 1)
            slots = min(slots, executors * per_executor)
        return max(1, int(slots + 1e-6))

    def slots_now(self) -> int:
        return self.slots(0)

    def prepare(self) -> None:
        def add(name: str, archive: bytes) -> None:
            self._add_artifact(name, lambda path: path.write_bytes(archive), pyfile=True)

        shipping.send_package(self.session, add)

    def preflight(self) -> None:
        """It needs RDDs."""

    def proxy_path(self) -> None:
        """The server runs with the client."""

    def send_file(self, name: str, write: Callable[[Path], None]) -> SentFile:
        self._add_artifact(name, write, file=True)
        return SentFile(name)

    def ship(self, pickled: shipping.PickledModel, undo: contextlib.ExitStack) -> shipping.PickledModel:
        """There are no broadcasts. The model is sent in the plan, and leaves no file."""
        return pickled

    def ui_url(self) -> str | None:
        """Spark Connect does not tell its client."""

    def store(self, signature: Signature) -> Store:
        return FrameStore(signature)

    def run_apart(self, task: Callable[[Iterator[Any]], Iterator[Any]], count: int) -> None:
        """A client cannot choose hosts. Spark deals the tasks of one job to the executors in turn."""
        with silence_allowed(self.session):
            self.session.range(count, numPartitions=count).mapInArrow(task, "id long").collect()

    def handle(self, description: str) -> Handle:
        return _Tags(self.session)

    def abort(self) -> failures.AbortSignal:
        return failures.AbortSignal(None)

    def start(
        self, action: Callable[[], Any], abort: failures.AbortSignal, config: WorkerConfig, description: str
    ) -> SparkJob:
        def run() -> None:
            self._probe(config.address)
            action()

        return SparkJob(self.handle(description), run, abort)

    def _add_artifact(self, name: str, write: Callable[[Path], Any], **kind: bool) -> None:
        with tempfile.TemporaryDirectory(prefix="sparktrain-") as folder:
            write(path := Path(folder, name))
            self.session.addArtifacts(str(path), **kind)

    def _probe(self, address: Address) -> None:
        """Try the weight server from one task. It returns its error, since Spark would retry a failed task."""

        def reach(_: Iterator[Any]) -> Iterator[str]:
            try:
                Client(address, PROBE_SECONDS).health()
            except UnreachableError as error:
                yield str(error)

        for error in sessions.map_partitions(self.session.range(1, numPartitions=1), reach):
            raise ServerError(f"The executors cannot reach this Spark Connect client. {error}\n{_REMEDY}")

    def _setting(self, name: str, default: str) -> str:
        with contextlib.suppress(PySparkException):  # A managed service may hide it.
            return self.session.conf.get(name, default)
        return default


class _Tags:
    def __init__(self, session: Any) -> None:
        self.session, self._tag = session, f"sparktrain-{secrets.token_hex(8)}"

    def thread(self, target: Callable[[], None]) -> Any:
        return threading.Thread(target=target)

    def mark(self) -> None:
        self.session.addTag(self._tag)

    def cancel(self) -> None:
        self.session.interruptTag(self._tag)

    def is_stopped(self) -> bool:
        return sessions.is_stopped(self.session)

    def running_tasks(self) -> int:
        """Spark Connect does not tell, so reading and partitioning the rows must fit in the idle deadline."""
        return 0

    def fault(self, error: Exception | None = None) -> Fault | None:
        """Spark Connect tells only what the error says."""
        if not isinstance(error, PySparkException):
            return None
        host = getattr((translated := failures.translate(error)).__cause__, "host", None)
        return Fault(translated, host) if host else None
