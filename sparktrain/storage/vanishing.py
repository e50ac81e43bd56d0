"""In cluster deploy mode the driver runs in a container, whose disk goes with the job."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable

from sparktrain.storage.hadoop import jvm_property
from sparktrain.storage.location import locate

logger = logging.getLogger(__name__)


def driver_is_remote(setting: Callable[[str, str], str]) -> bool:
    """Whether the driver runs on the cluster. `setting` takes the name of a Spark property, and a default."""
    # On Kubernetes, the driver's pod submits the job a second time, in client mode.
    in_pod = setting("spark.kubernetes.submitInDriver", "false").lower() == "true"
    return in_pod or setting("spark.submit.deployMode", "client") == "cluster"


def is_on_own_disk(uri: str | os.PathLike[str]) -> bool:
    """Whether `uri` is on the driver's own disk. An explicit file: URI is taken for a shared mount."""
    return locate(uri).is_local and not str(uri).lower().startswith("file:")


def disk_vanishes() -> bool:
    """Whether the driver's disk goes with the job, by the JVM's settings, which outlast the session."""
    return driver_is_remote(jvm_property)


def warn_of(what: str, uri: str | os.PathLike[str]) -> None:
    """Warn of a write to a disk that vanishes. It is no error, since the program may go on to copy the file."""
    if disk_vanishes() and "://" not in str(uri) and is_on_own_disk(uri):
        logger.warning(
            "%s writes to %s, on the driver's disk, which vanishes with the job in cluster deploy mode. "
            "Write to a shared store, or copy it there before the job ends.",
            what,
            os.fspath(uri),
        )
