"""A run's `save_dir`, and how a model gets into it without ever replacing a newer one."""

import contextlib
import json
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sparktrain import checks
from sparktrain.errors import CheckpointError, StorageError
from sparktrain.nodes.handshake import Handshake, difference, must_match_difference, upgraded
from sparktrain.storage import locate

logger = logging.getLogger(__name__)

FINISHED_FORMAT = 1
RUN_FORMAT = 1


class Folder:
    def __init__(self, path: Any) -> None:
        if not (isinstance(path, str | os.PathLike) and str(path).strip()) or ":/" in str(path):
            raise checks.refuse("save_dir", path, "the path of a folder on a local or mounted disk")
        self.path = Path(path).expanduser().absolute()
        self.model, self.token = self.path / "model.keras", self.path / "token"
        self.certificate, self.key = self.path / "certificate.pem", self.path / "key.pem"
        self.checkpoints = self.path / "checkpoints"
        self._drafts = self.path / ".drafts"
        self._finished = self.checkpoints / "finished.json"  # Whoever deletes those to start again deletes this too.
        self._run = self.checkpoints / "run.json"

    def draft(self, lease: str) -> Path:
        """Where the holder of a lease writes."""
        return self._drafts / f"{lease}.keras"

    def publish(self, lease: str, approved: Callable[[], bool]) -> bool:
        """Make a finished draft the model, if the server approves. Returns whether it did.

        Approval alone would not do: a holder can stall for any time between that and its rename. So each holder
        first deletes the drafts of earlier ones, which leaves a stalled holder nothing to rename. The drafts that
        are listed before an approval are all of earlier leases, and every draft that was approved earlier is
        among them unless it has been renamed already.
        """
        draft = self.draft(lease)
        try:
            earlier = [path for path in self._drafts.iterdir() if path != draft]
            if not approved():
                return False
            for path in earlier:
                path.unlink(missing_ok=True)
            os.replace(draft, self.model)
            return True
        except FileNotFoundError:  # A later holder has been here.
            return False
        except OSError as error:
            raise StorageError(f"Cannot write {self.model}: {error.strerror}.") from None
        finally:
            with contextlib.suppress(OSError):
                draft.unlink(missing_ok=True)

    def fence(self) -> None:
        """Once the server approves no more drafts: see to it that none replaces the final model."""
        try:
            for path in self._drafts.iterdir() if self._drafts.exists() else ():
                path.unlink(missing_ok=True)
        except OSError as error:
            logger.warning("Could not clear %s: %s.", self._drafts, error.strerror)

    def note_finished(self, handshake: Handshake) -> None:
        """For a worker that comes when the ps has gone."""
        try:
            _write(self._finished, {"format_version": FINISHED_FORMAT, "terms": handshake})
        except StorageError as error:
            logger.warning("The model is saved, but a late worker will not learn that. %s", error)

    def note_unfinished(self, handshake: Handshake) -> None:
        """Before the first checkpoint, so that none is ever there without the record of whose it is."""
        _write(self._run, {"format_version": RUN_FORMAT, "must_match": handshake["must_match"]})
        locate(self._finished).delete()

    def require_same_run(self, handshake: Handshake) -> None:
        """Settings may change from one start to the next. `must_match` says what the weights mean, so it may not."""
        stored = self._stored_must_match() if any(self.checkpoints.glob("checkpoint-*")) else None
        if stored is not None and (differs := must_match_difference(handshake["must_match"], stored)):
            raise CheckpointError(
                f"The run in {self.path} has another must_match: {differs}.\n"
                "Give the same must_match to go on with that run, or give this one a save_dir of its own."
            )

    def _stored_must_match(self) -> dict[str, Any] | None:
        """A folder from before run.json has it only if its run has finished."""
        if not self._run.exists():
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                return dict(json.loads(self._finished.read_bytes())["terms"]["must_match"])
            return None
        try:
            note = json.loads(self._run.read_bytes())
            if (version := note["format_version"]) > RUN_FORMAT:
                raise CheckpointError(f"{self._run} has format version {version}. Upgrade sparktrain to read it.")
            return dict(note["must_match"])
        except (OSError, ValueError, KeyError, TypeError):
            raise CheckpointError(
                f"{self._run} cannot be read, so this may be another run's save_dir.\n"
                "If it is this run's, delete that file."
            ) from None

    def has_finished(self, handshake: Handshake) -> bool:
        """Whether a ps with this handshake would find no epoch left to train here."""
        try:
            note = json.loads(self._finished.read_bytes())
            if note["format_version"] != FINISHED_FORMAT:
                return False
            return not difference(handshake, upgraded(note["terms"], handshake)) and self.model.is_file()
        except (OSError, ValueError, KeyError, TypeError):
            return False


def _write(path: Path, note: dict[str, Any]) -> None:
    locate(path).write([json.dumps(note).encode()])
