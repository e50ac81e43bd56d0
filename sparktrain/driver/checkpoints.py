"""A folder of checkpoints: write the next, keep the last few, find the newest that is whole.

A model's frozen weights go into a file of their own, so that checkpoints do not write them again and again.
"""

import contextlib
import logging
import re
import secrets
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from sparktrain.advice import marked
from sparktrain.driver.checkpointing import snapshots
from sparktrain.driver.checkpointing.claim import Claim
from sparktrain.errors import CheckpointError, StorageError
from sparktrain.protocol import tensors as wire
from sparktrain.protocol.layout import BUFFER_SUFFIX, Layout
from sparktrain.protocol.spool import Spool
from sparktrain.protocol.tensors import Readable, Tensors, WireError, prefixed, under
from sparktrain.state.snapshot import NewerFormatError, Snapshot, digest
from sparktrain.storage import Location

logger = logging.getLogger(__name__)

KEEP = 3
_NAME = r"checkpoint-(\d{8,})-([0-9a-f]{8})\.safetensors"
# What `Location.publish` leaves when its process is killed.
_UNFINISHED = r"\.(?:checkpoint|frozen)-(\d{8,})-([0-9a-f]{8})\.safetensors\.\w+\.tmp"
# It has the number and the series of the first checkpoint to use it.
_FROZEN_NAME = r"frozen-(\d{8,})-([0-9a-f]{8})\.safetensors"
_FROZEN_FORMAT = {"format": "sparktrain-frozen-weights", "format_version": "1"}
SMALLEST_FROZEN_BYTES = 1 << 20  # Fewer stay in the checkpoint, which then needs no other file.
_BEST = r"best/\d+/weights/(\d+)"  # As `CallbackState` names them.


@dataclass(frozen=True, order=True)
class _File:
    number: int
    # Shared by a run and its resumptions. A run started afresh neither falls back to another's, nor prunes it.
    series: str

    @property
    def name(self) -> str:
        return f"checkpoint-{self.number:08d}-{self.series}.safetensors"


@dataclass(frozen=True)
class _FrozenFile:
    name: str
    sha256: str
    tensors: Tensors

    def unchanged(self, frozen: Tensors) -> set[str]:
        """The keys of the weights that this file has as they are. A callback may have set others."""
        pairs = ((key, self.tensors.get(key), new) for key, new in frozen.items())
        return {key for key, old, new in pairs if old is new or (old is not None and np.array_equal(old, new))}

    def taken_from(self, snapshot: Snapshot, stored: set[str]) -> Snapshot:
        """Without the `stored` weights, also where an EarlyStopping holds them among its best."""

        def is_stored(name: str, tensor: np.ndarray) -> bool:
            match = re.fullmatch(_BEST, name)
            return bool(match and match[1] in stored and np.array_equal(tensor, self.tensors[match[1]]))

        weights = {key: tensor for key, tensor in snapshot.weights.items() if key not in stored}
        callbacks = {name: tensor for name, tensor in snapshot.callbacks.items() if not is_stored(name, tensor)}
        return replace(
            snapshot, weights=weights, callbacks=callbacks, frozen={"name": self.name, "sha256": self.sha256}
        )

    def given_to(self, snapshot: Snapshot) -> Snapshot:
        groups = {name.split("/")[1] for name in snapshot.callbacks if name.startswith("best/")}
        best = {f"best/{group}/weights/{key}": tensor for group in groups for key, tensor in self.tensors.items()}
        weights = self.tensors | snapshot.weights
        return replace(snapshot, weights=weights, callbacks=best | snapshot.callbacks, frozen=None)


class Checkpoints:
    def __init__(self, folder: Location, layout: Layout, own: Tensors | None = None, *, kept: int = KEEP) -> None:
        """`own` are the model's weights."""
        self.folder, self._layout, self._own_weights, self._kept = folder, layout, own or {}, kept
        self._series = secrets.token_hex(4)
        self._damaged: set[_File] = set()
        self._claim: Claim | None = None
        self._frozen: _FrozenFile | None = None  # The file that was last read or written.
        self.can_resume = False  # Whether this run has read or written a checkpoint.
        self._files()  # Refuses a path that is a file.
        folder.child("checkpoint").check_writable()

    @contextlib.contextmanager
    def claimed(self) -> Iterator["Checkpoints"]:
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
        frozen = {one.key: snapshot.weights[one.key] for one in snapshot.layout.weights if one.role == "fixed"}
        stored = self._frozen.unchanged(frozen) if self._frozen and self._frozen.name in names else set()
        if sum(frozen[key].nbytes for key in frozen.keys() - stored) >= SMALLEST_FROZEN_BYTES:
            name = f"frozen-{file.number:08d}-{file.series}.safetensors"
            self.folder.child(name).write(wire.encode(prefixed("weights", frozen), _FROZEN_FORMAT).pieces)
            self._frozen, stored = _FrozenFile(name, _frozen_digest(frozen), frozen), set(frozen)
            size = sum(one.nbytes for one in frozen.values())
        if self._frozen and stored:
            snapshot = self._frozen.taken_from(snapshot, stored)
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
        frozen = {name: one for name, one in _matching(_FROZEN_NAME, names).items() if one.series == self._series}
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
        if _without_buffers(snapshot.layout) == snapshot.layout:  # Before format 8, no checkpoint had any.
            layout = _without_buffers(layout)
        if difference := layout.difference(snapshot.layout):
            raise CheckpointError(
                f"{source} belongs to another model, {snapshot.layout.name!r}: {difference}.",
                *marked("\nGive this model its own `checkpoint_dir`, or pass `resume=False`."),
            )
        if snapshot.frozen:
            snapshot = self._read_frozen(snapshot.frozen["name"], snapshot.frozen["sha256"]).given_to(snapshot)
        if layout != self._layout:
            moved = {one.key: snapshot.weights[str(at)] for at, one in enumerate(layout.weights)}
            snapshot = replace(snapshot, weights=self._own_weights | moved, good={})
        if weight := self._layout.first_non_finite(snapshot.weights):
            raise WireError(f"{weight} is not finite")
        return replace(snapshot, layout=self._layout)

    def _read_frozen(self, name: str, sha256: str) -> _FrozenFile:
        if name not in self._names():
            raise WireError(f"its frozen weights are in {name}, which is missing")
        try:
            with _opened(self.folder.child(name)) as (stream, size):
                tensors = under("weights", wire.decode(stream, size, keep=Spool().keep)[0])
            if _frozen_digest(tensors) != sha256:
                raise WireError("its checksum does not match")
        except WireError as error:
            self._frozen = None
            raise WireError(f"its frozen weights are in {name}, and {error}") from None
        self._frozen = _FrozenFile(name, sha256, tensors)
        return self._frozen


def _frozen_digest(tensors: Tensors) -> str:
    return digest("", prefixed("weights", tensors), _FROZEN_FORMAT["format_version"])


def _without_buffers(layout: Layout) -> Layout:
    return replace(layout, weights=tuple(one for one in layout.weights if not one.path.endswith(BUFFER_SUFFIX)))


@contextlib.contextmanager
def _opened(source: Location) -> Iterator[tuple[Readable, int]]:
    with tempfile.TemporaryDirectory(prefix="sparktrain-") as folder:
        source.fetch(path := Path(folder, "checkpoint"))
        with path.open("rb") as stream:
            yield stream, path.stat().st_size


def _matching(pattern: str, names: list[str]) -> dict[str, _File]:
    return {name: _File(int(match[1]), match[2]) for name in names if (match := re.fullmatch(pattern, name))}
