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

from sparktrain.advice import marked
from sparktrain.driver.checkpointing import frozen_weights, snapshots
from sparktrain.driver.checkpointing.claim import Claim
from sparktrain.driver.checkpointing.frozen_weights import FrozenWeights
from sparktrain.errors import CheckpointError, StorageError
from sparktrain.protocol.layout import BUFFER_SUFFIX, Layout
from sparktrain.protocol.spool import Spool
from sparktrain.protocol.tensors import Readable, Tensors, WireError
from sparktrain.state.snapshot import NewerFormatError, Snapshot
from sparktrain.storage import Location

logger = logging.getLogger(__name__)

KEEP = 3
_NAME = r"checkpoint-(\d{8,})-([0-9a-f]{8})\.safetensors"
# What `Location.publish` leaves when its process is killed.
_UNFINISHED = r"\.(?:checkpoint|frozen)-(\d{8,})-([0-9a-f]{8})\.safetensors\.\w+\.tmp"


@dataclass(frozen=True, order=True)
class _File:
    number: int
    # Shared by a run and its resumptions. A run started afresh neither falls back to another's, nor prunes it.
    series: str

    @property
    def name(self) -> str:
        return f"checkpoint-{self.number:08d}-{self.series}.safetensors"


class Checkpoints:
    def __init__(self, folder: Location, layout: Layout, own: Tensors | None = None, *, kept: int = KEEP) -> None:
        """`own` are the model's weights."""
        self.folder, self._layout, self._own_weights, self._kept = folder, layout, own or {}, kept
        self._series = secrets.token_hex(4)
        self._damaged: set[_File] = set()
        self._claim: Claim | None = None
        self._frozen: FrozenWeights | None = None  # The file that was last read or written.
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
                f"Every checkpoint in {self.folder} is damaged ({faults[0]}).",
                *marked("\nRestore one, or pass `resume=False` to train from the start."),
            )
        return None

    def write(self, snapshot: Snapshot, *, prune: bool = True) -> int:
        """Returns the bytes of the tensors that it wrote."""
        names = self._names()
        files = sorted(_matching(_NAME, names).values())
        file, size = _File(files[-1].number + 1 if files else 1, self._series), 0
        frozen = self._frozen if self._frozen and self._frozen.name in names else None
        stored = frozen.keys_in(snapshot) if frozen else set()
        if frozen_weights.are_worth_a_file(snapshot, stored):
            frozen = FrozenWeights.of(snapshot, file.number, file.series)
            self.folder.child(frozen.name).write(frozen.encode().pieces)
            self._frozen, stored, size = frozen, set(frozen.tensors), sum(one.nbytes for one in frozen.tensors.values())
        if frozen and stored:
            snapshot = frozen.taken_from(snapshot, stored)
        self.folder.child(file.name).write(snapshot.encode(checksum=True).pieces)
        self.can_resume = True
        try:
            if prune:
                self._prune(file)
        except StorageError as error:
            logger.warning("The checkpoint is written, but an old one could not be removed. %s", error)
        return size + sum(one.nbytes for one in snapshot.tensors.values())

    def _prune(self, newest: _File) -> None:
        names = self._names()
        own = self._own(sorted(_matching(_NAME, names).values()))
        # Damaged files do not count among those kept, so they never push out a whole one.
        oldest_kept = min([one for one in own if one not in self._damaged][-self._kept :], default=newest)
        stale = [one.name for one in own if one < oldest_kept]
        stale += [name for name, one in _matching(_UNFINISHED, names).items() if one.number <= newest.number]
        frozen = {
            name: one for name, one in _matching(frozen_weights.NAME, names).items() if one.series == self._series
        }
        # Once every checkpoint that is kept came after the file in use, none needs an earlier one.
        if self._frozen and (in_use := frozen.get(self._frozen.name)) and in_use <= oldest_kept:
            stale += [name for name, one in frozen.items() if one < in_use]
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
        try:
            with _opened(source) as (stream, size):
                snapshot = snapshots.read(stream, size, checksum=True)
        except NewerFormatError as version:
            raise CheckpointError(f"{source} has format version {version}. Upgrade sparktrain to read it.") from None
        layout = self._layout
        if not any(
            one.path.endswith(BUFFER_SUFFIX) for one in snapshot.layout.weights
        ):  # Before format 8, none had any.
            layout = replace(
                layout, weights=tuple(one for one in layout.weights if not one.path.endswith(BUFFER_SUFFIX))
            )
        if difference := layout.difference(snapshot.layout):
            raise CheckpointError(
                f"{source} belongs to another model, {snapshot.layout.name!r}: {difference}.",
                *marked("\nGive this model its own `checkpoint_dir`, or pass `resume=False`."),
            )
        if snapshot.frozen:
            snapshot = self._read_frozen(snapshot.frozen).given_to(snapshot)
        if layout != self._layout:
            moved = {one.key: snapshot.weights[str(at)] for at, one in enumerate(layout.weights)}
            snapshot = replace(snapshot, weights=self._own_weights | moved, good={})
        if weight := self._layout.first_non_finite(snapshot.weights):
            raise WireError(f"{weight} is not finite")
        return replace(snapshot, layout=self._layout)

    def _read_frozen(self, reference: dict[str, str]) -> FrozenWeights:
        name = reference["name"]
        if name not in self._names():
            raise WireError(f"its frozen weights are in {name}, which is missing")
        try:
            with _opened(self.folder.child(name)) as (stream, size):
                self._frozen = FrozenWeights.decode(stream, size, reference, Spool().keep)
        except WireError as error:
            self._frozen = None
            raise WireError(f"its frozen weights are in {name}, and {error}") from None
        return self._frozen


@contextlib.contextmanager
def _opened(source: Location) -> Iterator[tuple[Readable, int]]:
    with tempfile.TemporaryDirectory(prefix="sparktrain-") as folder:
        source.fetch(path := Path(folder, "checkpoint"))
        with path.open("rb") as stream:
            yield stream, path.stat().st_size


def _matching(pattern: str, names: list[str]) -> dict[str, _File]:
    return {name: _File(int(match[1]), match[2]) for name in names if (match := re.fullmatch(pattern, name))}
