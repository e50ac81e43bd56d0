"""What callbacks have made of a run so far, in the form that a checkpoint keeps."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from sparktrain.embeddings.contents import Contents
from sparktrain.embeddings.model import write as write_tables
from sparktrain.protocol.tensors import Tensors, prefixed, under
from sparktrain.state.snapshot import Snapshot

# The attributes in which Keras's callbacks count their patience. Their `on_train_begin` resets them.
_COUNTERS = {
    keras.callbacks.EarlyStopping: ("best", "wait", "best_epoch"),
    keras.callbacks.ReduceLROnPlateau: ("best", "wait", "cooldown_counter"),
}


@dataclass(frozen=True)
class Best:
    """The weights that an EarlyStopping would restore, and the tables of the same epoch."""

    weights: list[np.ndarray]
    tables: Mapping[str, Contents]

    @classmethod
    def of(cls, weights: list[np.ndarray], merged: Snapshot) -> Best:
        return cls(weights, merged.tables)

    def restore(self, model: keras.Model, *, weights: bool = True) -> None:
        """EarlyStopping itself restores only the `weights`."""
        if weights:
            model.set_weights(self.weights)
        write_tables(model, self.tables)


@dataclass(frozen=True)
class CallbackState:
    """As of the end of `epoch`. Nothing in it is ever written to, so another thread may encode it."""

    epoch: int
    history: Mapping[int, Mapping[str, Any]] = field(default_factory=dict)  # With what validation and callbacks added.
    learning_rate: float | None = None  # If a callback has had a say in it.
    counters: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # By `stateful`'s keys, as is `best`.
    best: Mapping[str, Best] = field(default_factory=dict)
    assigned: Tensors = field(default_factory=dict)  # The weights that callbacks set and training does not.

    def to_tensors(self) -> Tensors:
        """Weights and tables are not copied."""
        fields = {
            "epoch": self.epoch,
            "history": self.history,
            "learning_rate": self.learning_rate,
            "counters": self.counters,
            "best": {key: {table: one.seed for table, one in best.tables.items()} for key, best in self.best.items()},
        }
        text = json.dumps(fields, default=lambda value: np.asarray(value).tolist())
        tensors = {"json": np.frombuffer(text.encode(), np.uint8)} | prefixed("assigned", self.assigned)
        for number, best in enumerate(self.best.values()):
            for position, weight in enumerate(best.weights):
                tensors[f"best/{number}/weights/{position}"] = np.asarray(weight, order="C")
            for table, contents in best.tables.items():
                tensors |= prefixed(f"best/{number}/tables/{table}", contents.without_slots().tensors)
        return tensors

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, np.ndarray]) -> CallbackState:
        fields, best = json.loads(tensors["json"].tobytes()), {}
        for number, (key, seeds) in enumerate(fields["best"].items()):
            own = under(f"best/{number}", tensors)
            weights = under("weights", own)
            tables = {table: Contents.of(seed, under(f"tables/{table}", own)) for table, seed in seeds.items()}
            best[key] = Best([weights[str(position)] for position in range(len(weights))], tables)
        history = {
            int(epoch): {name: np.array(value) if isinstance(value, list) else value for name, value in logs.items()}
            for epoch, logs in fields["history"].items()
        }
        return cls(
            fields["epoch"], history, fields["learning_rate"], fields["counters"], best, under("assigned", tensors)
        )


def stateful(callbacks: Iterable[keras.callbacks.Callback]) -> dict[str, keras.callbacks.Callback]:
    """Those that count patience, by a key that holds in a later call with other callbacks around them."""
    found, seen = {}, Counter[str]()
    for item in callbacks:
        for kind in _COUNTERS:
            if isinstance(item, kind):
                name = f"{kind.__name__} {item.monitor}"
                found[f"{name} {seen[name]}"] = item
                seen[name] += 1
    return found


def counters_of(item: keras.callbacks.Callback) -> dict[str, Any]:
    names = next(names for kind, names in _COUNTERS.items() if isinstance(item, kind))
    return {name: getattr(item, name) for name in names if hasattr(item, name)}
