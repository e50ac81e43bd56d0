"""A folder of checkpoints: write the next, keep the last few, find the newest that is whole."""

from __future__ import annotations

import contextlib
import logging
import re
import secrets
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from sparktrain.driver.claim import Claim
from sparktrain.driver.spool import Spool
from sparktrain.errors import CheckpointError, StorageError
from sparktrain.protocol.layout import Layout
from sparktrain.protocol.tensors import WireError
from sparktrain.state.snapshot import NewerFormatError, Snapshot
from sparktrain.storage import Location

logger = logging.getLogger(__name__)

KEEP = 3
_NAME = r"checkpoint-(\d{8,})-([0-9a-f]{8})\.safetensors"
_UNFINISHED = rf"\.{_NAME}\.\w+\.tmp"  # What `Location.publish` leaves when its process is killed.


@dataclass(frozen=True, order=True)
class _File:
    number: int
    # Shared by a run and its resumptions. A run started afresh neither falls back to another's, nor prunes it.
    series: str

    @property
    def name(self) -> str:
        return f"checkpoint-{self.number:08d}-{self.series}.safetensors"


class Checkpoints:
    def __init__(self, folder: Location, layout: Layout) -> None:
        self.folder, self._layout = folder, layout
        self._series = secrets.token_hex(4)
        self._damaged: set[_File] = set()
        self._claim: Claim | None = None
        self.can_resume = False  # Whether this run has read or written a checkpoint.
        self._files()  # Refuses a path that is a file.
        folder.child("checkpoint").check_writable()

    @contextlib.contextmanager
    def claimed(self) -> Iterator[Checkpoints]:
        """Within the block no other run uses the folder. Raises CheckpointError if one does now."""
        self._claim = Claim(self.folder)
        try:
            yield self
        finally:
            claim, self._claim = self._claim, None
            claim.release()

    def resume(self) -> Snapshot | None:
        """The newest checkpoint in the folder, whose series this run then continues."""
        if files := self._files():
            self._series = files[-1].series
        found = self.latest()
        self.can_resume = found is not None
        return found

    def latest(self, wanted: Callable[[Snapshot], bool] = lambda _: True) -> Snapshot | None:
        """This run's newest whole checkpoint. A file that cannot be fetched is an error, not damage."""
        faults, passed_over = [], False
        for file in reversed(self._own(self._files())):
            try:
                if wanted(snapshot := self._read(self.folder.child(file.name))):
                    return snapshot
                passed_over = True
                del snapshot
            except WireError as error:
                logger.warning("The checkpoint %s is damaged: %s.", self.folder.child(file.name), error)
                faults.append(f"{file.name}: {error}")
                self._damaged.add(file)
        if faults and not passed_over:
            raise CheckpointError(
                f"Every checkpoint in {self.folder} is damaged ({faults[0]}).\n"
                "Restore one, or pass resume=False to train from the start."
            )
        return None

    def write(self, snapshot: Snapshot, *, prune: bool = True) -> None:
        files = self._files()
        file = _File(files[-1].number + 1 if files else 1, self._series)
        try:
            with tempfile.NamedTemporaryFile(prefix="sparktrain-") as staged:
                staged.writelines(snapshot.encode(checksum=True).pieces)
                staged.flush()
                self.folder.child(file.name).publish(Path(staged.name))
        except OSError as error:
            raise StorageError(f"Cannot stage a checkpoint in {tempfile.gettempdir()}: {error.strerror}.") from None
        self.can_resume = True
        try:
            if prune:
                self._prune(file)
        except StorageError as error:
            logger.warning("The checkpoint is written, but an old one could not be removed. %s", error)

    def _prune(self, newest: _File) -> None:
        names = self._names()
        own = self._own(sorted(_matching(_NAME, names).values()))
        # Damaged files do not count among those kept, so they never push out a whole one.
        oldest_kept = min([one for one in own if one not in self._damaged][-KEEP:], default=newest)
        stale = [one.name for one in own if one < oldest_kept]
        stale += [name for name, one in _matching(_UNFINISHED, names).items() if one.number <= newest.number]
        for name in stale:
            self.folder.child(name).delete()

    def _files(self) -> list[_File]:
        return sorted(_matching(_NAME, self._names()).values())

    def _names(self) -> list[str]:
        names = self.folder.names()
        if self._claim:
            self._claim.require(names)
        return names

    def _own(self, files: list[_File]) -> list[_File]:
        return [file for file in files if file.series == self._series]

    def _read(self, source: Location) -> Snapshot:
        with tempfile.TemporaryDirectory(prefix="sparktrain-") as folder:
            source.fetch(path := Path(folder, "checkpoint"))
            try:
                with path.open("rb") as stream:
                    snapshot = Snapshot.decode(stream, path.stat().st_size, checksum=True, keep=Spool().keep)
            except NewerFormatError as version:
                raise CheckpointError(
                    f"{source} has format version {version}. Upgrade sparktrain to read it."
                ) from None
        if difference := self._layout.difference(snapshot.layout):
            raise CheckpointError(
                f"{source} belongs to another model, {snapshot.layout.name!r}: {difference}.\n"
                "Give this model its own checkpoint_dir, or pass resume=False."
            )
        if weight := self._layout.first_non_finite(snapshot.weights):
            raise WireError(f"{weight} is not finite")
        return replace(snapshot, layout=self._layout)


def _matching(pattern: str, names: list[str]) -> dict[str, _File]:
    return {name: _File(int(match[1]), match[2]) for name in names if (match := re.fullmatch(pattern, name))}
