"""A model's frozen weights in a file of their own, so that checkpoints do not write them again and again."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sparktrain.protocol import tensors as wire
from sparktrain.protocol.tensors import Tensors, WireError, prefixed, under
from sparktrain.state.snapshot import Snapshot, digest

FORMAT, FORMAT_VERSION = "sparktrain-frozen-weights", "1"
NAME = r"frozen-(\d{8,})-([0-9a-f]{8})\.safetensors"  # The number and the series of the first checkpoint to use it.
SMALLEST_BYTES = 1 << 20  # Fewer stay in the checkpoint, which then needs no other file.


@dataclass(frozen=True)
class FrozenWeights:
    name: str
    sha256: str
    tensors: Tensors

    @classmethod
    def of(cls, snapshot: Snapshot, number: int, series: str) -> FrozenWeights:
        tensors = {key: snapshot.weights[key] for key in _frozen_keys(snapshot)}
        return cls(f"frozen-{number:08d}-{series}.safetensors", _digest(tensors), tensors)

    @classmethod
    def decode(cls, source: wire.Readable, size: int, reference: dict[str, str], keep: wire.Keep) -> FrozenWeights:
        tensors = under("weights", wire.decode(source, size, keep=keep)[0])
        if _digest(tensors) != reference["sha256"]:
            raise WireError("its checksum does not match")
        return cls(reference["name"], reference["sha256"], tensors)

    @property
    def reference(self) -> dict[str, str]:
        """What a checkpoint holds in their place."""
        return {"name": self.name, "sha256": self.sha256}

    def encode(self) -> wire.Encoded:
        return wire.encode(prefixed("weights", self.tensors), {"format": FORMAT, "format_version": FORMAT_VERSION})

    def keys_in(self, snapshot: Snapshot) -> set[str]:
        """The snapshot's frozen weights that this file has as they are. A callback may have set others."""
        pairs = ((key, self.tensors.get(key), snapshot.weights[key]) for key in _frozen_keys(snapshot))
        return {key for key, old, new in pairs if old is new or (old is not None and np.array_equal(old, new))}


def are_worth_a_file(snapshot: Snapshot, stored: set[str]) -> bool:
    return sum(snapshot.weights[key].nbytes for key in _frozen_keys(snapshot) if key not in stored) >= SMALLEST_BYTES


def _frozen_keys(snapshot: Snapshot) -> list[str]:
    return [weight.key for weight in snapshot.layout.weights if weight.role == "fixed"]


def _digest(tensors: Tensors) -> str:
    return digest("", prefixed("weights", tensors), FORMAT_VERSION)
