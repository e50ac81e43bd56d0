"""Choose a worker's GPU and threads. `claim` must run before the Keras back end is imported."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass

from sparktrain.advice import marked
from sparktrain.errors import DeviceError
from sparktrain.model import devices

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_ORIGINAL = "SPARKTRAIN_ORIGINAL_VISIBLE_DEVICES"  # Kept in the environment, which outlives a task.
_UNSET, _NONE = "unset", "-1"
_REUSED = "Set spark.python.worker.reuse=false, so that each task starts in a new process."
GPU_SETTINGS = (
    "Set spark.executor.resource.gpu.amount, spark.task.resource.gpu.amount and "
    "spark.executor.resource.gpu.discoveryScript"
)

_started_with: list[str] = []  # The visible devices, once a task has started the back end in this process.


class SpentProcessError(DeviceError):
    """This process cannot use the device, but a new one can."""


@dataclass(frozen=True)
class Assignment:
    wanted: str
    gpu: str | None  # As CUDA names it, if one was assigned.


def cuda_name(address: str, visible: str | None) -> str:
    """Where the process is already limited to some GPUs, a numbered address counts among those."""
    if visible is None:
        return address
    gpus = [device.strip() for device in visible.split(",") if device.strip() not in ("", "-1")]
    if address.isdecimal() and int(address) < len(gpus):
        return gpus[int(address)]
    # A UUID cannot be compared with a list of numbers. A number never stands for itself, or two could name one GPU.
    if not address.isdecimal() and (address in gpus or (gpus and all(map(str.isdecimal, gpus)))):
        return address
    raise DeviceError(
        f"Spark assigned GPU {address} to this task, but {_VISIBLE} is {visible!r}.\n"
        "Unset that variable on the executors, or make the discovery script number the visible GPUs from 0."
    )


def claim(wanted: str, assigned: Sequence[str], threads: int, backend: str) -> Assignment:
    visible = _original()
    gpu = cuda_name(assigned[0], visible) if assigned and wanted != "cpu" else None
    choice = _NONE if wanted == "cpu" else gpu or visible

    for started in _started_with:
        # An earlier task has started the back end in this process, and its choice cannot be undone.
        if gpu is not None and started != gpu:
            raise SpentProcessError(f"Spark assigned GPU {gpu} to a Python worker that started without it.\n{_REUSED}")
        if started == _NONE != choice and wanted == "gpu":
            raise SpentProcessError(
                *marked('This Python worker has run with `device="cpu"`, and can use no GPU.\n'), _REUSED
            )
        return Assignment(wanted, gpu)

    # Other code may have imported the back end. CUDA reads this only when it is first used, which `start` verifies.
    _set_visible(choice)
    os.environ["KERAS_BACKEND"] = backend
    for name, value in {
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # The order of nvidia-smi, which discovery scripts use.
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "TF_NUM_INTRAOP_THREADS": str(threads),
        "TF_NUM_INTEROP_THREADS": str(min(threads, 2)),
        "TF_CPP_MIN_LOG_LEVEL": "3",
    }.items():
        os.environ.setdefault(name, value)
    return Assignment(wanted, gpu)


def start(assignment: Assignment, index: int) -> str:
    """Start the back end, and name the device that it will train on. Worker `index` spreads over unassigned GPUs."""
    backend = devices.start_backend()
    found = devices.usable_gpu(backend, index)
    _started_with[:] = _started_with or [os.environ.get(_VISIBLE, _UNSET)]
    if assignment.wanted == "cpu":
        _set_visible(_original())  # The back end has read it. Later tasks, and their children, get it back.
    if assignment.gpu is not None and found and devices.gpus_seen(backend) > 1:
        raise SpentProcessError(
            f"Spark assigned GPU {assignment.gpu} to a Python worker in which other code had already started {backend} "
            "on all GPUs.\nCreate no tensor or model when a module is imported, or in a function that makes the rows."
        )
    if assignment.wanted == "cpu" and found:
        raise SpentProcessError(*marked('`device="cpu"`, but this Python worker already uses a GPU.\n'), _REUSED)
    if found:
        return f"gpu:{assignment.gpu or found[0]} ({found[1]})"
    if assignment.gpu is None and assignment.wanted != "gpu":
        return "cpu"
    why = devices.why_no_gpu(backend)
    if assignment.gpu is not None:
        raise DeviceError(
            f"Spark assigned GPU {assignment.gpu} to this task, but {backend} cannot use it.{why}\n"
            "Install the NVIDIA driver and sparktrain's gpu extra (TensorFlow with CUDA) on the executors, ",
            *marked('or pass `device="cpu"`.'),
        )
    raise DeviceError(
        *marked('`device="gpu"`, but Spark assigned no GPU to this task, '),
        f"and {backend} sees none.{why}\n{GPU_SETTINGS}, and install sparktrain's gpu extra on the executors.",
    )


def _original() -> str | None:
    original = os.environ.setdefault(_ORIGINAL, os.environ.get(_VISIBLE, _UNSET))
    return None if original == _UNSET else original


def _set_visible(gpus: str | None) -> None:
    if gpus is None:
        os.environ.pop(_VISIBLE, None)
    else:
        os.environ[_VISIBLE] = gpus
