"""A node's arguments, checked."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sparktrain import checks, settings
from sparktrain.errors import SettingError
from sparktrain.framework.handle import ModelHandle
from sparktrain.nodes.folder import Folder
from sparktrain.nodes.handshake import Handshake
from sparktrain.settings import Schedule, Training

PROBE_SECONDS = 3.0  # The patience for a request that is made again and again anyway.


@dataclass(frozen=True)
class NodeConfig:
    model: ModelHandle
    host: str
    port: int
    workers: int
    folder: Folder
    training: Training
    schedule: Schedule
    handshake: Handshake
    skip: bool
    verbose: int | str
    workers_save: bool  # Workers elect one that saves the model during the run.
    tls: bool | str | tuple[Path, Path]


def addresses(ps: Any) -> list[tuple[str, int]]:
    listed = ps.split(",") if isinstance(ps, str) else ps if isinstance(ps, list | tuple) and ps else [ps]
    if len(set(found := [_host_and_port(one) for one in listed])) < len(found):
        raise SettingError(f"ps names an address twice: {ps!r}. Each server needs its own.")
    return found


def _host_and_port(ps: Any) -> tuple[str, int]:
    host, _, port = ps.strip().rpartition(":") if isinstance(ps, str) else ("", "", "")
    if not (host and "/" not in host and port.isdecimal() and 0 < int(port) < 65536):
        raise checks.refuse("ps", ps, "HOST:PORT, such as 10.0.0.5:8000")
    return str(settings.listen(host=host, bind_host=None, port=None, token=None).host), int(port)
