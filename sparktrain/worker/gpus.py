"""The NVIDIA GPUs of this host, and which processes hold them. Nothing here starts CUDA.

A process holds a GPU by binding a name among Linux's abstract sockets, on which nobody listens. Such names need no
disk, all users of a host share them, only one process can have each, and they go when their process does.
"""

import errno
import functools
import glob
import os
import re
import shutil
import socket
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from sparktrain.advice import marked
from sparktrain.errors import DeviceError

LINGER_SECONDS = 2.0  # A process that has been idle for less is between two tasks of one job.
SETTLE_SECONDS = 0.5  # Tasks that start together have all reached their processes within this.
LEAVE_SECONDS = 10.0
POLL_SECONDS = 0.1
SMI_SECONDS = 60
_NONE_FOR_US, _BROKEN = (6, 12), (15, 18)  # Exit codes of nvidia-smi: no device or library; a lost GPU, or two drivers.

Seats = defaultdict[tuple[str, str], set[int]]  # The numbers that are taken, by GPU and by "busy" or "idle".


@functools.cache
def on_host() -> dict[str, str]:
    """The UUID of each GPU, by its number. DeviceError if there is one and its driver does not answer."""
    files = [name for name in glob.glob("/dev/nvidia[0-9]*") if os.access(name, os.R_OK | os.W_OK)]
    if not shutil.which("nvidia-smi"):
        return {str(number): str(number) for number in range(len(files))}
    try:
        command = ["nvidia-smi", "--query-gpu=index,uuid", "--format=csv,noheader"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=SMI_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        said, code = str(error), 1
    else:
        if done.returncode == 0:
            return {number: uuid or number for number, uuid in re.findall(r"(?m)^(\d+)(?:, *(GPU-\S+))?", done.stdout)}
        said, code = " ".join(f"{done.stdout} {done.stderr}".split())[:400], done.returncode
    # Hosts with no GPU often have the same software as those with one.
    if not (files or code in _BROKEN or (code not in _NONE_FOR_US and _has_card())):
        return {}
    raise DeviceError(
        f"The GPUs of {socket.gethostname()} do not work. nvidia-smi says: {said}\n",
        *marked('Repair the NVIDIA driver there, or pass `device="cpu"`.'),
    )


def _has_card() -> bool:
    """Whether the PCI bus has a display controller of NVIDIA's."""
    cards = Path("/sys/bus/pci/devices").glob("*/modalias")
    return any(re.match(r"pci:v000010DE.*bc03sc", card.read_text()) for card in cards)


class Hold:
    """This process's hold on the GPU of `pool` that has the fewest others. A tie goes to the earlier one.

    GPUs are named as in CUDA_VISIBLE_DEVICES. The hold is busy during a task, and idle between two.
    """

    gpu: str

    def __init__(self, pool: Sequence[str]) -> None:
        self.pool, self._socket, self._uuids = list(pool), socket.socket(socket.AF_UNIX), {}
        with suppress(DeviceError):  # The GPU that Spark has assigned may work though another does not.
            self._uuids = on_host()
        self._sit("busy", lambda seats: min(pool, key=lambda gpu: [len(seats[key]) for key in self._keys(gpu)]))

    def position_in(self, gpus: Sequence[str]) -> int | None:
        """Each may be named by its number or by its UUID."""
        return next((at for at, gpu in enumerate(gpus) if self._keys(gpu) == self._keys(self.gpu)), None)

    def wait_for_memory(self) -> None:
        """Until the idle processes on this GPU have left it."""
        deadline = time.monotonic() + LEAVE_SECONDS
        while _seats()[self._keys(self.gpu)[1]] and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)

    def keep_until(self, task_arrives: Callable[[float], bool]) -> bool:
        """Be idle until the next task. Returns False if this process must first give its GPU up.

        That is so if another process has the same GPU, or if the task would share it while another GPU has room.
        `task_arrives` waits for at most the seconds that it is given.
        """
        self._sit("idle", lambda _: self.gpu)
        busy, idle = self._keys(self.gpu)
        task_arrives(LINGER_SECONDS)
        while not task_arrives(POLL_SECONDS):
            seats = _seats()
            if seats[busy] or any(number < self._number for number in seats[idle]):
                return False

        def own_unless_crowded(seats: Seats) -> str | None:
            return self.gpu if all(len(seats[busy]) <= len(seats[self._keys(gpu)[0]]) for gpu in self.pool) else None

        deadline = time.monotonic() + SETTLE_SECONDS
        while not self._sit("busy", own_unless_crowded):
            if time.monotonic() > deadline:
                return False
            time.sleep(POLL_SECONDS)
        return True

    def release(self) -> None:
        self._socket.close()

    def _sit(self, state: str, choose: Callable[[Seats], str | None]) -> bool:
        """Take the first free number on the chosen GPU. If another process is faster, choose again."""
        seats = _seats()
        while gpu := choose(seats):
            taken = seats[uuid := self._uuids.get(gpu, gpu), state]
            number, new = min(set(range(len(taken) + 1)) - taken), socket.socket(socket.AF_UNIX)
            try:
                new.bind(f"\0sparktrain-gpu {uuid} {state} {number}")
            except OSError as error:
                new.close()
                if error.errno != errno.EADDRINUSE:
                    raise
                taken.add(number)
            else:
                self.release()
                self.gpu, self._socket, self._number = gpu, new, number
                return True
        return False

    def _keys(self, gpu: str) -> list[tuple[str, str]]:
        """By UUID, since two containers can each have a GPU 0."""
        return [(self._uuids.get(gpu, gpu), state) for state in ("busy", "idle")]


def _seats() -> Seats:
    seats: Seats = defaultdict(set)
    listing = Path("/proc/net/unix").read_text(errors="replace")
    for uuid, state, number in re.findall(r"sparktrain-gpu (\S+) (busy|idle) (\d+)", listing):
        seats[uuid, state].add(int(number))
    return seats
