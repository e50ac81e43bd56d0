"""One live run to a folder of checkpoints.

A run shows that it is alive by a file there, whose name holds a count that it raises every few seconds. That needs
only a listing, so it works on every store, and compares no two machines' clocks. A run also locks a file in its
temporary folder, so that the next one on the same machine can tell at once whether it has crashed.
"""

import contextlib
import fcntl
import logging
import os
import random
import re
import secrets
import socket
import tempfile
import threading
import time
import weakref
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

from sparktrain.advice import marked
from sparktrain.errors import CheckpointError, StorageError
from sparktrain.storage import Location

logger = logging.getLogger(__name__)

BEAT_SECONDS = 10.0
DEAD_SECONDS = 35.0  # A claim whose count has stood this long is that of a run that has crashed.
POLL_SECONDS = 0.5
TRIES = 20

_locks: weakref.WeakSet[IO[str]] = weakref.WeakSet()


def _close_locks() -> None:
    """A forked child, such as a callback's, would keep the lock of a run that has crashed."""
    for lock in _locks:
        lock.close()


os.register_at_fork(after_in_child=_close_locks)


@dataclass(frozen=True)
class _Mark:
    run: str
    beat: int  # 0 while the run asks for the folder, and more once it has it.
    host: str

    @property
    def name(self) -> str:
        return f".claim-{self.run}-{self.beat}-{self.host}"

    @property
    def lock(self) -> Path:
        return Path(tempfile.gettempdir(), f"sparktrain-claim-{self.run}")


def _marks(names: list[str]) -> list[_Mark]:
    matches = (re.fullmatch(r"\.claim-([0-9a-f]{16})-(\d+)-(.*)", name) for name in names)
    return [_Mark(match[1], int(match[2]), match[3]) for match in matches if match]


class Claim:
    """Raises CheckpointError if a live run has the folder. Otherwise this one has it, until `release`."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._mark = _Mark(secrets.token_hex(8), 0, re.sub(r"[^\w.-]", "_", socket.gethostname()))
        self._released, self._lost = threading.Event(), False
        self._renewing = threading.Lock()
        self._lock_path = self._mark.lock
        try:
            self._lock = self._lock_path.open("x")
        except OSError as error:
            raise StorageError(
                f"Cannot write to {tempfile.gettempdir()}: {error.strerror}. Free space, or set TMPDIR."
            ) from None
        _locks.add(self._lock)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX)
        except OSError:  # A mount without locks. The count alone will tell.
            self._lock_path.unlink()
        try:
            self._take()
        except BaseException:
            self.release()
            raise
        threading.Thread(target=self._beat, name="sparktrain-claim", daemon=True).start()

    def require(self, names: list[str]) -> None:
        """Given a listing of the folder, raises CheckpointError once another run has taken this one for dead."""
        marks = _marks(names)
        if len(self._others(marks)) == len(marks):
            # That run may have ended since. Only a folder that somebody has emptied is sure to be nobody's.
            self._lost |= bool(marks) or any(name.startswith("checkpoint-") for name in names)
            if not (self._lost or self._released.is_set()):
                self._write(self._mark)
        if self._lost:
            raise CheckpointError(f"Another run has taken {self._folder} over, or this run's claim was deleted there.")

    def release(self) -> None:
        if self._released.is_set():
            return
        self._released.set()
        # If the store has gone, the lock file stays, to tell the next run that this claim is dead.
        with self._renewing, self._lock, contextlib.suppress(StorageError):
            self._remove(self._mark.run)
            self._lock_path.unlink(missing_ok=True)

    def _take(self) -> None:
        """Write, then list: of two runs that do so together, at least one sees the other, and steps back."""
        for _ in range(TRIES):
            self._outlast_others()
            self._write(self._mark)
            if not self._others(_marks(self._folder.names())):
                self._renew()
                return
            self._remove(self._mark.run)
            time.sleep(random.SystemRandom().uniform(0, 2 * POLL_SECONDS))
        raise CheckpointError(
            f"Other runs keep starting on {self._folder}.", *marked("\nGive each its own `checkpoint_dir`.")
        )

    def _outlast_others(self) -> None:
        first_seen: dict[str, tuple[int, float]] = {}
        while others := self._others(_marks(self._folder.names())):
            # While a run renews its claim, it has two.
            for mark in {one.run: one for one in sorted(others, key=lambda one: one.beat)}.values():
                locked = _is_locked(mark.lock)
                if locked is None and not first_seen:
                    logger.warning(
                        "%s is claimed by a run on %s. Waiting up to %g s for a sign that it is alive.",
                        *(self._folder, mark.host, DEAD_SECONDS),
                    )
                beat, since = first_seen.setdefault(mark.run, (mark.beat, time.monotonic()))
                overdue = time.monotonic() - since > DEAD_SECONDS
                if locked is not False and (mark.beat > beat or (locked and (mark.beat or overdue))):
                    raise CheckpointError(
                        f"{self._folder} is in use by another run, on {mark.host}.",
                        *marked("\nGive each run its own `checkpoint_dir`, or wait for that one to end."),
                    )
                if locked is False or overdue:
                    self._remove(mark.run)
                    with contextlib.suppress(OSError):  # It may be another user's, or on another machine.
                        mark.lock.unlink()
                else:
                    time.sleep(POLL_SECONDS)

    def _beat(self) -> None:
        while not self._released.wait(BEAT_SECONDS) and not self._lost:
            with self._renewing:
                try:
                    if not self._released.is_set():
                        self.require(self._folder.names())
                        self._renew()
                except StorageError as error:  # The next checkpoint meets the same, and warns of it.
                    logger.info("The claim on %s was not renewed: %s", self._folder, error)

    def _renew(self) -> None:
        self._mark = replace(self._mark, beat=self._mark.beat + 1)
        self._write(self._mark)
        names = [name for name in self._folder.names() if name != self._mark.name]
        try:
            self.require(names)  # The write may have stalled for so long that another run came meanwhile.
        except CheckpointError:
            self._remove(self._mark.run)
            raise
        for mark in _marks(names):
            if mark.run == self._mark.run:
                self._folder.child(mark.name).delete()

    def _others(self, marks: list[_Mark]) -> list[_Mark]:
        return [mark for mark in marks if mark.run != self._mark.run]

    def _write(self, mark: _Mark) -> None:
        self._folder.child(mark.name).write([])

    def _remove(self, run: str) -> None:
        """With any temporary file that a write of a claim has left."""
        for name in self._folder.names():
            if name.lstrip(".").startswith(f"claim-{run}-"):
                self._folder.child(name).delete()


def _is_locked(path: Path) -> bool | None:
    """None if this machine cannot tell."""
    try:
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        return None
    return False
