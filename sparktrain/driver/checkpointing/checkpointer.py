"""Keeps a recent copy of the whole run on the driver, and writes it as a checkpoint if the run has a folder.

It works on a thread, so that slow storage holds nobody up.
"""

import contextlib
import logging
import shutil
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from sparktrain.driver.checkpointing import snapshots
from sparktrain.driver.checkpoints import Checkpoints
from sparktrain.driver.finishing import export
from sparktrain.driver.server_process import ServerProcess
from sparktrain.errors import SparkTrainError
from sparktrain.protocol.client import Client
from sparktrain.protocol.messages import Checkpoint, Refusal
from sparktrain.protocol.status import Status
from sparktrain.protocol.tensors import Tensors
from sparktrain.state.snapshot import WORSE_MERGED, Snapshot
from sparktrain.storage import locate

logger = logging.getLogger(__name__)

SHORTEST_INTERVAL_SECONDS, INTERVAL_SECONDS = 10.0, 60.0  # The bounds on the time between copies within an epoch.
SHARE = 0.05  # Within those bounds: the share of the run that a crash may lose, and of the time that copies may take.
REST = 4  # After a checkpoint, wait this many times as long as it took, but at most the interval unless it is huge.
PATIENCE_SECONDS = 60.0  # A copy waits in line behind pushes.
SETTLE_SECONDS = 600.0
TELL_SECONDS = 5.0


def interval(run_seconds: float, copy_seconds: float) -> float:
    """Seconds between copies within an epoch."""
    return min(INTERVAL_SECONDS, max(SHORTEST_INTERVAL_SECONDS, SHARE * run_seconds, copy_seconds / SHARE))


class Checkpointer:
    def __init__(self, checkpoints: Checkpoints | None, start: Snapshot, callbacks: Callable[[], Tensors]) -> None:
        self._checkpoints, self._callbacks = checkpoints, callbacks
        self._thread: threading.Thread | None = None
        self._began = self._last = self._not_before = time.monotonic()
        self._copy_seconds, self._origin = 0.0, start.origin
        self._spare: Checkpoints | None = None  # On the driver's disk, for as long as the run's folder takes none.
        self._spare_folder: Path | None = None
        self.written, self._finished = start.changes, start.finished  # As of the newest file in the run's folder.
        self.rewind(start)

    @property
    def newest(self) -> Snapshot:
        """A run can go on from it. No file of the run is newer."""
        return self._final or self._copy

    def rewind(self, start: Snapshot) -> None:
        self._copy, self._epoch, self.written = start, start.epoch, min(self.written, start.changes)
        self._final: Snapshot | None = None  # After the flush.

    def consider(self, server: ServerProcess, status: Status) -> None:
        """Start a copy if one is due."""
        now = time.monotonic()
        due = status.epoch > self._epoch or now - self._last > interval(now - self._began, self._copy_seconds)
        changed = status.changes != self._copy.changes
        if due and changed and not status.may_be_spoiled and now >= self._not_before and not self._busy():
            self._epoch = status.epoch
            self._thread = threading.Thread(target=self._take_copy, args=(server,), daemon=True)
            self._thread.start()

    def make_room(self) -> None:
        """For the final copy. Two at once could take more memory than the driver has."""
        if snapshots.may_be_huge(self._copy):
            self.settle()

    def take_final(self, client: Client) -> None:
        self._copy = self._final = self._fetch(client)

    def settle(self) -> None:
        if self._thread:
            self._thread.join(SETTLE_SECONDS)

    def write(self, snapshot: Snapshot, server: ServerProcess | None, *, last: bool = False) -> None:
        """A checkpoint that fails is a warning: days of training should not end over a moment's outage."""
        new = snapshot.changes != self.written or snapshot.finished not in (None, self._finished)
        # Workers send their optimizers' state after their last push.
        new |= WORSE_MERGED in snapshot.counters or (last and bool(snapshot.local_state))
        if not (self._checkpoints and snapshot.changes and new):
            return
        started, note = time.monotonic(), Checkpoint(version=snapshot.version, epoch=snapshot.epoch)
        snapshot = replace(snapshot, callbacks=self._callbacks())
        try:
            size = self._checkpoints.write(snapshot)
            self.written, self._finished = snapshot.changes, snapshot.finished
            note = replace(note, bytes=size, write_seconds=time.monotonic() - started)
            self._remove_spare()
        except SparkTrainError as error:
            logger.warning("A checkpoint was not written. %s\n%s", error, self._write_spare(snapshot))
            note = replace(note, error=str(error))
        if server:
            with contextlib.suppress(SparkTrainError, Refusal):  # It is only for the dashboard.
                server.client(TELL_SECONDS).checkpointed(note)

    def _write_spare(self, snapshot: Snapshot) -> str:
        """Returns a sentence that says where the checkpoint is."""
        try:
            self._spare_folder = self._spare_folder or export.new_local_folder()
            self._spare = self._spare or Checkpoints(locate(self._spare_folder), snapshot.layout, kept=1)
            self._spare.write(snapshot)
        except (OSError, SparkTrainError):
            return "The driver's disk could not take it either. Earlier ones are intact."
        return f"Meanwhile it is on the driver's disk, in a folder that a run can resume from: {self._spare_folder}"

    def _remove_spare(self) -> None:
        if self._spare_folder:
            shutil.rmtree(self._spare_folder, ignore_errors=True)
        self._spare = self._spare_folder = None

    def _busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def _fetch(self, client: Client) -> Snapshot:
        """With what a server is never told of, or does not send."""
        found, known = snapshots.fetch(client), self._copy
        weights = known.weights | found.weights
        return replace(found, weights=weights, initial_epoch=known.initial_epoch, origin=self._origin)

    def _take_copy(self, server: ServerProcess) -> None:
        started = time.monotonic()
        try:
            self._copy = self._fetch(server.client(PATIENCE_SECONDS))
            self.write(self._copy, server)
        except (SparkTrainError, Refusal) as error:
            logger.info("Could not copy the server's state: %s", error)  # The run watches for a dead server.
        self._last = time.monotonic()
        self._copy_seconds = self._last - started
        rest = self._copy_seconds * (REST if self._checkpoints else 1 / SHARE)
        self._not_before = self._last + (rest if snapshots.may_be_huge(self._copy) else min(INTERVAL_SECONDS, rest))
