"""Everything needed to go on with a run, and its form as a safetensors file. See docs/reference/formats.md."""

from __future__ import annotations

import hashlib
import json
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from sparktrain.embeddings.contents import Contents
from sparktrain.protocol import tensors as wire
from sparktrain.protocol.layout import Layout
from sparktrain.protocol.spool import Spool, on_disk
from sparktrain.protocol.tensors import Tensors, WireError, prefixed, under
from sparktrain.state.history import History
from sparktrain.state.migrations import migrated
from sparktrain.state.scheduling.account import ShardProgress

FORMAT = "sparktrain-checkpoint"
FORMAT_VERSION = 9
SPOOLED = ("weights", "good", "slots", "local_state")
COUNTERS = ("applied", "duplicate", "rejected", "clipped", "rollbacks")
WORSE_MERGED = "worse_merged"  # A failure's code, and a counter in the last checkpoint of a run that failed with it.


class NewerFormatError(Exception):
    """The file was written by a later release."""


@dataclass
class WorkerProgress:
    """The part of a worker's record that a checkpoint keeps."""

    seq: int = 0  # Of its last applied push.
    epoch: int = 0  # Epochs done.
    offset: int = 0  # Rows done of the next epoch.
    rows: int | None = None
    rows_skipped: int = 0
    rows_trained: int = 0  # In all its applied pushes.
    # The same as the first three, for its pushes of vectors.
    row_seq: int = 0
    row_epoch: int = 0
    row_offset: int = 0
    rows_digest: str | None = None  # From the join of a client that has rows of its own.

    @property
    def epochs_done(self) -> float:
        return self.epoch + (self.offset / self.rows if self.rows else 0.0)


@dataclass(frozen=True)
class Origin:
    """What a fit's model was when its run began."""

    recipe: dict[str, str]  # The options of its loss, its optimizers and its layers, in words.
    first_steps: list[int]  # Each optimizer's count of steps.
    epochs: int  # That the latest fit was to end with.
    steps: int = 0  # Of the run, where `progress` and `shards` no longer tell.
    returned: int | None = None  # A checksum of the trainable weights that the fit left in the model, if it ended well.


@dataclass(frozen=True)
class Snapshot:
    layout: Layout
    weights: Tensors
    good: Tensors = field(default_factory=dict)  # The last weights that trained well, where they differ.
    optimizer: str = ""  # The kind of optimizer that `slots` belong to.
    slots: Tensors = field(default_factory=dict)
    local_state: Tensors = field(default_factory=dict)  # Of the workers' own optimizers.
    version: int = 0
    seed: int = 0
    workers: int = 0
    epoch: int = 0  # The last epoch that every worker has pushed.
    progress: dict[str, WorkerProgress] = field(default_factory=dict)
    shards: ShardProgress | None = None  # In a fit, it says what is trained. `progress` does not.
    history: History = field(default_factory=History)
    counters: dict[str, int] = field(default_factory=dict)
    tables: dict[str, Contents] = field(default_factory=dict)
    table_version: int = 0
    fingerprint: str | None = None  # Of the run's rows.
    # The driver adds these to a file. A server never has them.
    frozen: dict[str, str] | None = None  # The name and checksum of the file that has the rest of `weights`.
    callbacks: Tensors = field(default_factory=dict)  # Their patience and best weights.
    finished: int | None = None  # The `epochs` of a fit whose callbacks saw it end. `weights` are what it returned.
    initial_epoch: int = 0  # Of the run's first fit. Every other epoch here counts from there.
    origin: Origin | None = None

    @property
    def changes(self) -> int:
        """It rises whenever weights or vectors change, and is 0 only before any have."""
        return self.version + self.table_version

    @property
    def tensors(self) -> Tensors:
        groups = {"weights": self.weights, "good": self.good, "slots": self.slots, "callbacks": self.callbacks}
        groups |= {"history": self.history.tensors, "local_state": self.local_state}
        groups |= {f"tables/{key}": contents.tensors for key, contents in self.tables.items()}
        return {name: tensor for group, some in groups.items() for name, tensor in prefixed(group, some).items()}

    def encode(self, *, checksum: bool) -> wire.Encoded:
        """The checksum is for files. It takes a pass over every byte, which the server must not wait for."""
        tensors = self.tensors
        state = json.dumps(
            {
                "layout": self.layout.to_json(),
                "progress": {name: asdict(progress) for name, progress in self.progress.items()},
                "shards": self.shards and vars(self.shards),
                "origin": self.origin and vars(self.origin),
                "history": self.history.means,
                "table_seeds": {key: contents.seed for key, contents in self.tables.items()},
                **{name: getattr(self, name) for name in _PLAIN},
            }
        )
        metadata = {"format": FORMAT, "format_version": str(FORMAT_VERSION), "state": state}
        if checksum:
            metadata["sha256"] = digest(state, tensors, metadata["format_version"])
        return wire.encode(tensors, metadata)

    @classmethod
    def decode(
        cls, source: wire.Readable, size: int, *, checksum: bool, spooled: bool = False, mapped: bool = False
    ) -> Snapshot:
        """Raises WireError if the bytes are damaged. Weights may be `spooled` to disk, and tables `mapped` from it."""
        spool = Spool()

        def keep(name: str, tensor: np.ndarray) -> Any:
            return spool.keep(name, tensor) if spooled and name.partition("/")[0] in SPOOLED else tensor

        def allocate(entry: wire.TensorInfo) -> np.ndarray:
            return (on_disk if mapped and entry.name.startswith("tables/") else np.empty)(entry.shape, entry.dtype)

        tensors, metadata = wire.decode(source, size, keep=keep, allocate=allocate)
        version = metadata.get("format_version", "")
        if metadata.get("format") != FORMAT or not version.isdecimal() or "state" not in metadata:
            raise WireError("it is not a sparktrain checkpoint")
        # The checksum comes first, and so is the same in every format: a damaged version number is not a newer one.
        if checksum and metadata.get("sha256") != digest(metadata["state"], tensors, version):
            raise WireError("its checksum does not match")
        if int(version) > FORMAT_VERSION:
            raise NewerFormatError(version)

        state = migrated(json.loads(metadata["state"]), int(version))
        means = {
            int(epoch): {name: (mean, rows) for name, (mean, rows) in metrics.items()}
            for epoch, metrics in state["history"].items()
        }
        return cls(
            layout=Layout.from_json(state["layout"]),
            weights=under("weights", tensors),
            good=under("good", tensors),
            slots=under("slots", tensors),
            local_state=under("local_state", tensors),
            origin=Origin(**state["origin"]) if state["origin"] else None,
            callbacks=under("callbacks", tensors),
            tables={
                key: Contents.of(seed, under(f"tables/{key}", tensors)) for key, seed in state["table_seeds"].items()
            },
            progress={name: WorkerProgress(**fields) for name, fields in state["progress"].items()},
            shards=ShardProgress.from_json(state["shards"]) if state["shards"] else None,
            history=History.of(means, under("history", tensors)),
            **{name: state[name] for name in _PLAIN},
        )


_PLAIN = (
    "optimizer",
    "version",
    "seed",
    "workers",
    "epoch",
    "counters",
    "table_version",
    "fingerprint",
    "finished",
    "frozen",
    "initial_epoch",
)


def digest(state: str, tensors: Tensors, version: str) -> str:
    hashed = hashlib.sha256(f"{version}\n{state}\n".encode(errors="replace"))
    for name, tensor in sorted(tensors.items()):
        hashed.update(f"{name} {tensor.dtype.name} {list(tensor.shape)}\n".encode(errors="replace"))
        for piece in tensor.pieces() if isinstance(tensor, wire.Streamed) else [wire.raw(tensor)]:
            hashed.update(piece)
    return hashed.hexdigest()
