"""A model's frozen weights in a file of their own, so that checkpoints do not write them again and again."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

import numpy as np

from sparktrain.protocol import tensors as wire
from sparktrain.protocol.tensors import Tensors, WireError, prefixed, under
from sparktrain.state.snapshot import Snapshot, digest

FORMAT, FORMAT_VERSION = "sparktrain-frozen-weights", "1"
NAME = r"frozen-(\d{8,})-([0-9a-f]{8})\.safetensors"  # The number and the series of the first checkpoint to use it.
_BEST = r"best/\d+/weights/(\d+)"  # As `CallbackState` names them.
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

    def taken_from(self, snapshot: Snapshot, stored: set[str]) -> Snapshot:
        """Without the `stored` weights, also where an EarlyStopping holds them among its best."""

        def is_stored(name: str, tensor: np.ndarray) -> bool:
            match = re.fullmatch(_BEST, name)
            return bool(match and match[1] in stored and np.array_equal(tensor, self.tensors[match[1]]))

        weights = {key: tensor for key, tensor in snapshot.weights.items() if key not in stored}
        callbacks = {name: tensor for name, tensor in snapshot.callbacks.items() if not is_stored(name, tensor)}
        return replace(snapshot, weights=weights, callbacks=callbacks, frozen=self.reference)

    def given_to(self, snapshot: Snapshot) -> Snapshot:
        groups = {name.split("/")[1] for name in snapshot.callbacks if name.startswith("best/")}
        best = {f"best/{group}/weights/{key}": tensor for group in groups for key, tensor in self.tensors.items()}
        weights = self.tensors | snapshot.weights
        return replace(snapshot, weights=weights, callbacks=best | snapshot.callbacks, frozen=None)


def are_worth_a_file(snapshot: Snapshot, stored: set[str]) -> bool:
    return sum(snapshot.weights[key].nbytes for key in _frozen_keys(snapshot) if key not in stored) >= SMALLEST_BYTES


def _frozen_keys(snapshot: Snapshot) -> list[str]:
    return [weight.key for weight in snapshot.layout.weights if weight.role == "fixed"]


def _digest(tensors: Tensors) -> str:
    return digest("", prefixed("weights", tensors), FORMAT_VERSION)
