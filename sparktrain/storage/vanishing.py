"""In cluster deploy mode the driver runs in a container, whose disk goes with the job."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
from collections.abc import Callable

from sparktrain.storage.location import locate

logger = logging.getLogger(__name__)


def driver_is_remote(setting: Callable[[str, str], str]) -> bool:
    """`setting` takes the name of one of Spark's, and a default."""
    # On Kubernetes, the driver's pod submits the job a second time, in client mode.
    in_pod = setting("spark.kubernetes.submitInDriver", "false").lower() == "true"
    return in_pod or setting("spark.submit.deployMode", "client") == "cluster"


def is_on_own_disk(uri: str | os.PathLike[str]) -> bool:
    """An explicit file: URI is taken at its word, as for a shared mount."""
    return locate(uri).is_local and not str(uri).lower().startswith("file:")


def disk_vanishes() -> bool:
    """By the JVM's settings, which outlast the session. It starts no JVM."""
    jvm = getattr(getattr(sys.modules.get("pyspark"), "SparkContext", None), "_jvm", None)
    with contextlib.suppress(Exception):  # The JVM is gone.
        return jvm is not None and driver_is_remote(jvm.java.lang.System.getProperty)
    return False


def warn_of(what: str, uri: str | os.PathLike[str]) -> None:
    """Not an error, since the program may go on to copy the file."""
    if disk_vanishes() and "://" not in str(uri) and is_on_own_disk(uri):
        logger.warning(
            "%s writes to %s, on the driver's disk, which vanishes with the job in cluster deploy mode. "
            "Write to a shared store, or copy it there before the job ends.",
            what,
            os.fspath(uri),
        )
