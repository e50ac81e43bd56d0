"""Keeps a recent copy of the run outside the server, on a thread, so that slow storage holds nobody up."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from sparktrain.driver.checkpointing import snapshots
from sparktrain.driver.checkpoints import Checkpoints
from sparktrain.driver.server_process import ServerProcess
from sparktrain.errors import SparkTrainError
from sparktrain.protocol.client import Client
from sparktrain.protocol.messages import Checkpoint, Refusal
from sparktrain.protocol.status import Status
from sparktrain.protocol.tensors import Tensors
from sparktrain.state.snapshot import WORSE_MERGED, Snapshot

logger = logging.getLogger(__name__)

SHORTEST_INTERVAL_SECONDS, INTERVAL_SECONDS = 10.0, 60.0  # The bounds on the time between copies within an epoch.
SHARE = 0.05  # Within those bounds: the share of the run that a crash may lose, and of the time that copies may take.
REST = 4  # After a copy, wait this many times as long as it took, but no longer than the interval unless it is huge.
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
        self._copy_seconds, self._initial_epoch, self._origin = 0.0, start.initial_epoch, start.origin
        self.rewind(start, stored=True)

    @property
    def newest(self) -> Snapshot:
        """With checkpoints, a run can go on from it."""
        return self._final or self._copy

    def rewind(self, start: Snapshot, *, stored: bool) -> None:
        """`stored` tells whether a file holds `start`."""
        self._copy, self._epoch = snapshots.model_in(start), start.epoch
        self._final: Snapshot | None = None  # After the flush. It has the optimizers' state until that is written.
        self._written = start.changes if stored else None
        self._finished = start.finished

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
        with_slots = self._checkpoints or self._copy.tables
        self._final = self._whole(snapshots.fetch(client) if with_slots else snapshots.fetch_final(client))

    def give_up_newest(self) -> Snapshot:
        """The newest state, for the last checkpoint. From here on only its weights are kept."""
        self.settle()
        newest, self._final = self.newest, snapshots.model_in(self.newest)
        return newest

    def settle(self) -> None:
        if self._thread:
            self._thread.join(SETTLE_SECONDS)

    def write(self, snapshot: Snapshot, server: ServerProcess | None, *, last: bool = False) -> None:
        """A checkpoint that fails is a warning: days of training should not end over a moment's outage."""
        new = snapshot.changes != self._written or snapshot.finished not in (None, self._finished)
        # Workers send their optimizers' state after their last push.
        new |= WORSE_MERGED in snapshot.counters or (last and bool(snapshot.local_state))
        if not (self._checkpoints and snapshot.changes and new):
            return
        started, note = time.monotonic(), Checkpoint(version=snapshot.version, epoch=snapshot.epoch)
        snapshot = replace(
            snapshot,
            callbacks=self._callbacks(),
            initial_epoch=self._initial_epoch,
            origin=snapshot.origin or self._origin,
        )
        try:
            size = self._checkpoints.write(snapshot)
            self._written, self._finished = snapshot.changes, snapshot.finished
            note = replace(note, bytes=size, write_seconds=time.monotonic() - started)
        except SparkTrainError as error:
            logger.warning("A checkpoint was not written; earlier ones are intact. %s", error)
            note = replace(note, error=str(error))
        if server:
            with contextlib.suppress(SparkTrainError, Refusal):  # It is only for the dashboard.
                server.client(TELL_SECONDS).checkpointed(note)

    def _busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def _fetch(self, client: Client) -> Snapshot:
        found = snapshots.fetch(client) if self._checkpoints else snapshots.fetch_model(client, self._copy.layout)
        return self._whole(found)

    def _whole(self, found: Snapshot) -> Snapshot:
        return replace(found, weights=self._copy.weights | found.weights)

    def _take_copy(self, server: ServerProcess) -> None:
        started = time.monotonic()
        try:
            snapshot = self._fetch(server.client(PATIENCE_SECONDS))
            self._copy = snapshots.model_in(snapshot)
            self.write(snapshot, server)
        except (SparkTrainError, Refusal) as error:
            logger.info("Could not copy the server's state: %s", error)  # The run watches for a dead server.
        self._last = time.monotonic()
        self._copy_seconds = self._last - started
        rest = REST * self._copy_seconds
        self._not_before = self._last + (rest if snapshots.may_be_huge(self._copy) else min(INTERVAL_SECONDS, rest))
