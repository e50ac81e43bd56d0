"""Choose a worker's GPU and threads. `claim` comes before the framework is imported, and `start` then tries the GPU."""

import itertools
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass

from sparktrain import heap
from sparktrain.advice import marked
from sparktrain.errors import DeviceError
from sparktrain.model import devices
from sparktrain.worker import gpus

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_REUSED = "Set spark.python.worker.reuse=false, so that each task starts in a new process."
GPU_SETTINGS = (
    "Set spark.executor.resource.gpu.amount, spark.task.resource.gpu.amount and "
    "spark.executor.resource.gpu.discoveryScript"
)


class SpentProcessError(DeviceError):
    """This process cannot use the device, but a new one can."""


@dataclass(frozen=True)
class Assignment:
    wanted: str
    gpu: str | None  # As CUDA names it, if it is one that Spark assigned.
    framework: str | None = None  # None where the program has started Keras itself, and claimed nothing.


@dataclass
class _Claim:
    """A framework cannot change its device, so the first claim of a process stands for all of its tasks."""

    visible: str | None  # CUDA_VISIBLE_DEVICES as it was before.
    hold: gpus.Hold | None
    is_assigned: bool
    has_started: bool = False


_claim: _Claim | None = None


def cuda_name(address: str, visible: str | None) -> str:
    """Where the process is already limited to some GPUs, a numbered address counts among those."""
    if visible is None:
        return address
    names = _entries(visible)
    if address.isdecimal() and int(address) < len(names):
        return names[int(address)]
    # A UUID cannot be compared with a list of numbers. A number never stands for itself, or two could name one GPU.
    if not address.isdecimal() and (address in names or (names and all(map(str.isdecimal, names)))):
        return address
    raise DeviceError(
        f"Spark assigned GPU {address} to this task, but {_VISIBLE} is {visible!r}.\n"
        "Unset that variable on the executors, or make the discovery script number the visible GPUs from 0."
    )


def visible_gpus() -> list[str]:
    """Those of the host's that this process could use before its claim."""
    if (visible := _visible()) is None:
        return list(gpus.on_host())
    present = gpus.on_host() if _entries(visible) else {}
    return list(itertools.takewhile(lambda one: one in present if one.isdecimal() else present, _entries(visible)))


def claim(wanted: str, assigned: Sequence[str], threads: int, framework: str, own: Sequence[str] = ()) -> Assignment:
    """`assigned` are the addresses of the task's GPUs, and `own` those of its executor's, if they are known."""
    global _claim
    visible, allowed = _visible(), [] if wanted == "cpu" else [*assigned, *own]
    if allowed and len(assigned) > 1:
        raise DeviceError(
            f"Spark assigned {len(assigned)} GPUs to one task, and a worker trains on one.\n"
            "Set spark.task.resource.gpu.amount=1, so that each GPU gets a worker."
        )
    pool = [] if wanted == "cpu" else [cuda_name(address, visible) for address in allowed] or visible_gpus()
    if _claim is None:
        _claim = _Claim(visible, gpus.Hold(pool) if pool else None, bool(allowed))
        _set_visible(_claim.hold.gpu if _claim.hold else "-1" if wanted == "cpu" else visible)
        if wanted == "cpu":  # JAX fails if its CUDA plug-in finds no GPU, and Keras may be imported after `start`.
            os.environ.update(JAX_PLATFORMS="cpu", KERAS_TORCH_DEVICE="cpu")
        for name, value in {
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # The order of nvidia-smi, which discovery scripts use.
            "TF_FORCE_GPU_ALLOW_GROWTH": "true",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            "TF_NUM_INTRAOP_THREADS": str(threads),
            "TF_NUM_INTEROP_THREADS": str(min(threads, 2)),
            "TF_CPP_MIN_LOG_LEVEL": "3",
        }.items():
            os.environ.setdefault(name, value)
    elif pool:
        # A GPU that Spark assigned to an earlier task is this executor's too.
        if not _claim.hold or not (_claim.is_assigned or _claim.hold.gpu in pool):
            had = f"GPU {_claim.hold.gpu}" if _claim.hold else "the CPU"
            raise SpentProcessError(f"This Python worker has run on {had}, and cannot take GPU {pool[0]}.\n{_REUSED}")
        _claim.hold.pool += [gpu for gpu in pool if gpu not in _claim.hold.pool]
    os.environ["KERAS_BACKEND"] = framework
    return Assignment(wanted, _claim.hold.gpu if allowed and _claim.hold else None, framework)


def held() -> gpus.Hold | None:
    return _claim.hold if _claim else None


def restore_visible() -> None:
    """For code that comes after the framework has read CUDA_VISIBLE_DEVICES, or after this process."""
    _set_visible(_visible())


def start(assignment: Assignment, index: int = 0) -> str:
    """Start the framework, and name the device that it will train on. `index` breaks ties between GPUs."""
    framework, wanted = assignment.framework or devices.keras_backend(), assignment.wanted
    mine = _claim if _claim and assignment.framework else _Claim(_visible(), None, False)
    if mine.hold and not mine.has_started:
        mine.hold.wait_for_memory()
    mine.has_started, found = True, devices.FRAMEWORKS[framework]()
    try:
        with heap.importing():
            seen = found.count()
        if not seen:
            if wanted != "cpu" and (wanted == "gpu" or assignment.gpu or visible_gpus()):
                raise devices.UnusableError(found.why_none())
            restore_visible()
            return "cpu"
        if wanted == "cpu":
            raise SpentProcessError(*marked('`device="cpu"`, but this Python worker already uses a GPU.\n'), _REUSED)
        # It sees several if they are not NVIDIA's, or if CUDA started before the claim, as with Keras on PyTorch.
        names, position = _entries(mine.visible or "") or list(map(str, range(seen))), None
        if chooses := seen > 1 and assignment.framework:
            mine.hold = mine.hold or gpus.Hold([names[(index + ahead) % seen] for ahead in range(seen)])
            position = mine.hold.position_in(names)
        used, model = found.use(position)
    except devices.UnusableError as error:
        raise _unusable(assignment, mine, framework, str(error)) from None
    if chooses and mine.hold and used != position:
        if assignment.gpu:
            raise SpentProcessError(
                f"Spark assigned GPU {assignment.gpu} to a Python worker in which other code had already started "
                f"{framework} on all GPUs.\n"
                "Create no tensor or model when a module is imported, or in a function that makes the rows."
            )
        mine.hold.release()
        mine.hold = gpus.Hold([names[used]])
    return f"gpu:{mine.hold.gpu if mine.hold else names[used]} ({model})"


def _unusable(assignment: Assignment, mine: _Claim, framework: str, why: str) -> DeviceError:
    host, why = socket.gethostname(), why and f" It says: {why}"
    install = f"on {host}, install the NVIDIA driver and {devices.FRAMEWORKS[framework].with_cuda}"
    if assignment.gpu:
        fault = f"Spark assigned GPU {assignment.gpu} to this task, but {framework} cannot use it."
    elif some := [mine.hold.gpu] if mine.hold else visible_gpus():
        fault = f"{host} has GPU {some[0]}, but {framework} cannot use it."
    elif assignment.wanted != "gpu":
        fault = f"{framework} cannot start on {host}."
    else:
        return DeviceError(
            *marked('`device="gpu"`, but Spark assigned no GPU to this task, '),
            f"and {framework} sees none.{why}\n{GPU_SETTINGS}, and {install}.",
        )
    cpu = marked('pass `device="cpu"`.') if assignment.framework else (f"set {_VISIBLE}=-1.",)
    return DeviceError(f"{fault}{why}\nTo use the GPU {install}. To use the CPU, ", *cpu)


def _entries(visible: str) -> list[str]:
    """CUDA reads the list only up to its first entry that is no GPU."""
    return list(itertools.takewhile(lambda one: one and one[0] != "-", map(str.strip, visible.split(","))))


def _visible() -> str | None:
    return _claim.visible if _claim else os.environ.get(_VISIBLE)


def _set_visible(names: str | None) -> None:
    if names is None:
        os.environ.pop(_VISIBLE, None)
    else:
        os.environ[_VISIBLE] = names
