"""In cluster deploy mode the driver runs in a container, whose disk goes with the job."""

import os
from collections.abc import Callable

from sparktrain.errors import SettingError
from sparktrain.storage.hadoop import jvm_property
from sparktrain.storage.location import Location, locate

USE_A_URI = "Give a URI such as hdfs:///models/name, or file:///... for a shared mount."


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


def lasting(writer: str, uri: str | os.PathLike[str], remedy: str = USE_A_URI) -> Location:
    """The location that `writer` is to write to. Raises SettingError if it would not outlive the job."""
    if is_on_own_disk(uri) and disk_vanishes():
        raise SettingError(
            f"{writer} would write to {os.fspath(uri)}, on the driver's disk, which vanishes in cluster deploy mode.\n"
            f"{remedy}"
        )
    return locate(uri)
