"""What a run needs to know about its cluster, and what it needs to put there."""

import functools
import logging
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from sparktrain import certificates, spark_private
from sparktrain.advice import Argument
from sparktrain.data.signature import Signature
from sparktrain.errors import ClusterError, SettingError
from sparktrain.settings import Deadlines, Listen
from sparktrain.spark import broadcasts, devices, failures, sessions, shipping
from sparktrain.spark.fitting.job import Handle, JobTag, SparkJob
from sparktrain.spark.fitting.store import RddStore, Store, run_long
from sparktrain.spark.preflight import Preflight
from sparktrain.storage import Location, locate, vanishing
from sparktrain.worker.config import WorkerConfig

logger = logging.getLogger(__name__)

_ENCRYPTED = ("spark.network.crypto.enabled", "spark.ssl.rpc.enabled", "spark.authenticate.enableSaslEncryption")
SETTLE_SECONDS = 3.0  # Executors register one by one. The count is taken once it has stood this long.


class Cluster:
    def __init__(self, context: Any) -> None:
        sessions.require_running(context)
        self.context = self.session = context  # Sent files last as long as `session`.
        self._conf = context.getConf()
        self._is_local, self.is_dynamic = sessions.is_local(context), sessions.allocates_dynamically(context)

    def listen(self, asked: Listen) -> Listen:
        """Executors already reach the driver at spark.driver.host, which a guess from the host name may not."""
        driver = self._conf.get("spark.driver.host").strip("[]")
        bind = asked.bind_host or self._conf.get("spark.driver.bindAddress", None)
        if self._is_local and not (asked.hosts or certificates.is_loopback(bind or driver)):
            driver = bind = "127.0.0.1"  # No other machine takes part.
        if bind is None and asked.host and is_own(asked.host):
            bind = asked.host
        listen = replace(asked, host=asked.host or driver, bind_host=(bind or driver).strip("[]"))
        encrypted = self._is_local or any(self._conf.get(one, "").lower() == "true" for one in _ENCRYPTED)
        if (listen.credentials or listen.lacks_certificate) and not encrypted:
            _warn_of_sparks_traffic(self._conf.get("spark.app.id"))
        return listen

    def lasting(self, name: str, uri: str | os.PathLike[str]) -> Location:
        """A location that outlives the job."""
        target = locate(uri)
        if vanishing.driver_is_remote(self._conf.get) and vanishing.is_on_own_disk(uri):
            raise SettingError(
                Argument(name),
                f"={target.uri!r} is on the driver's disk, which vanishes in cluster deploy mode.\n"
                "Give a URI such as hdfs:///models/name, or file:///... for a shared mount.",
            )
        return target

    def slots(self, patience: float) -> int:
        """How many tasks can run at once, waiting up to `patience` for the first executor."""
        promised, now = self._promised_slots(), time.monotonic()
        count, since, deadline = spark_private.task_slots(self.context), now, now + patience
        if self._is_local or (count and promised and count >= promised):
            return count
        if self.is_dynamic:
            slots = max(count, promised or 1)
            logger.warning(
                "Under dynamic allocation, only %d task slots are sure. For more workers, set num_workers.", slots
            )
            return slots
        while not 0 < promised <= count:
            if count and time.monotonic() - since > SETTLE_SECONDS * (10 if promised else 1):
                break
            if time.monotonic() > deadline:
                raise ClusterError(
                    f"No executor has started in {patience:g} s. Check that the cluster has room for one."
                )
            time.sleep(0.2)
            if (found := spark_private.task_slots(self.context)) != count:
                count, since = found, time.monotonic()
        return count

    def slots_now(self) -> int:
        """At least one, since a task that waits is what makes dynamic allocation ask for an executor."""
        return max(1, spark_private.task_slots(self.context))

    def prepare(self) -> None:
        """Make sure that executors import this very sparktrain, whether or not they have one installed."""
        if self._is_local and not os.environ.get("PYSPARK_PYTHON"):
            # PySpark would start whichever python3 is first on PATH, and that need not be this environment's.
            self.context.pythonExec = sys.executable
        shipping.send_package(self.context, self._add_py_file)
        devices.prepare(self.context, "auto")

    def preflight(self) -> Preflight | None:
        """None in local mode, where there is one machine."""
        if clash := sessions.clash(self.context.version):
            logger.warning("%s", clash)
        if self._is_local:
            return None
        self.prepare()
        return Preflight(self.context, self.slots_now(), Deadlines.from_environment().idle)

    def proxy_path(self) -> str | None:
        """Databricks serves a driver's ports below this path of the workspace's address."""
        tags = "spark.databricks.clusterUsageTags"
        organization, cluster = (self._conf.get(f"{tags}.{one}", None) for one in ("clusterOwnerOrgId", "clusterId"))
        return f"/driver-proxy/o/{organization}/{cluster}" if organization and cluster else None

    def _add_py_file(self, name: str, archive: bytes) -> None:
        (path := spark_private.served_folder(self.context) / name).write_bytes(archive)
        self.context.addPyFile(str(path))

    def send_file(self, name: str, write: Callable[[Path], None]) -> broadcasts.SentFile:
        return broadcasts.file_while_used(self.context, name, write)

    def ship(self, pickled: shipping.PickledModel, undo: ExitStack) -> shipping.ShippedModel:
        """Send a model for a fit, which ends by closing `undo`."""
        return broadcasts.until_closed(self.context, pickled, undo)

    def ui_url(self) -> str | None:
        with failures.translated(self.context):
            return self.context.uiWebUrl

    def store(self, signature: Signature) -> Store:
        return RddStore(signature, self.context)

    def run_apart(self, task: Callable[[Iterator[Any]], Iterator[Any]], count: int) -> None:
        """Run `count` tasks, each on another host as far as there are any, and on the driver's last."""
        hosts = [one.host() for one in spark_private.java_context(self.context).sc().statusTracker().getExecutorInfos()]
        if (driver := self._conf.get("spark.driver.host")) in hosts:
            hosts.remove(driver)  # The driver is listed among the executors.
        hosts = sorted(set(hosts), key=lambda host: (host == driver, host)) or [driver]
        anchors = spark_private.on_hosts(self.context, [hosts[at % len(hosts)] for at in range(count)])
        run_long(anchors, range(count), task)

    def handle(self, description: str) -> Handle:
        return JobTag(self.context, description)

    def abort(self) -> failures.AbortSignal:
        sessions.require_running(self.context)
        return failures.AbortSignal(self.context)

    def start(
        self, action: Callable[[], Any], abort: failures.AbortSignal, config: WorkerConfig | None, description: str
    ) -> SparkJob:
        with failures.translated(self.context):
            if config:
                devices.prepare(self.context, config.training.device)
            return SparkJob(self.handle(description), action, abort)

    def _promised_slots(self) -> int:
        """From the settings, for executors that may not have registered yet; 0 if they do not say."""
        names = ["spark.executor.instances"]
        if self.is_dynamic:
            names += ["spark.dynamicAllocation.initialExecutors", "spark.dynamicAllocation.minExecutors"]
        return max(int(self._conf.get(name, "0")) for name in names) * self._slots_per_executor()

    def _slots_per_executor(self) -> int:
        """0 on a standalone cluster whose executors take whatever cores there are."""
        cores = self._conf.get("spark.executor.cores", "1" if self.context.master.startswith(("yarn", "k8s")) else "0")
        slots = int(int(cores) / float(self._conf.get("spark.task.cpus", "1")) + 1e-6)
        return min(slots, devices.tasks_per_executor(self._conf.get) or slots)


@functools.cache
def _warn_of_sparks_traffic(_application: str) -> None:
    logger.warning(
        "TLS covers the weight server, but Spark brings the token and the first weights to the executors, and "
        "its traffic is not encrypted. Set spark.authenticate and spark.network.crypto.enabled to true."
    )


def is_own(host: str) -> bool:
    """Whether this machine can listen on `host`. Behind NAT or in a container, it cannot. Sends nothing."""
    try:
        family, *_, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
        with socket.socket(family) as probe:
            probe.bind(address)
    except (OSError, UnicodeError):
        return False
    return True
