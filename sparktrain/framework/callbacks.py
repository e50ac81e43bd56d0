"""A fit's callbacks as the driver sees them, and what they have made of a run, as a checkpoint keeps that."""

from __future__ import annotations

import json
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from sparktrain.embeddings.contents import Contents
from sparktrain.protocol.tensors import Tensors, prefixed, under
from sparktrain.state.history import Logs

Validate = Callable[[], Logs]  # The model's metrics on the validation rows.


@dataclass(frozen=True)
class Best:
    """The weights that an EarlyStopping would restore, and the tables of the same epoch."""

    weights: list[np.ndarray]
    tables: Mapping[str, Contents]


@dataclass(frozen=True)
class CallbackState:
    """As of the end of `epoch`. Nothing in it is ever written to, so another thread may encode it."""

    epoch: int
    history: Mapping[int, Mapping[str, Any]] = field(default_factory=dict)  # With what validation and callbacks added.
    learning_rate: float | None = None  # If a callback has had a say in it.
    counters: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # By callback, as is `best`.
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


class Callbacks(Protocol):
    """The callbacks of a fit, checked, and what they need of its run."""

    items: Sequence[Any]
    validated: Container[int]  # The epochs after which the model is validated, from 1.
    own_names: str  # Of those that may do anything to the model, joined by "or". Empty if there are none.
    may_steer: bool
    sets_rate: bool
    saves_model: bool
    keeps_best: bool

    def paths(self) -> list[tuple[str, str]]:
        """Each callback that is known to write files: its name, and the path."""
