"""A model's weights as the server knows them: position, shape, type, and how each one is merged."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import zip_longest
from typing import Any, Literal

import numpy as np

from sparktrain.embeddings.contents import Table
from sparktrain.protocol.tensors import Tensors, dtype_named

# trainable: pushed as a delta or a gradient.
# statistic, variance: pushed and blended as values; a variance is never negative.
# counter: pushed as a delta, and added whole.
# fixed: not changed by training, and never merged.
Role = Literal["trainable", "statistic", "variance", "counter", "fixed"]
BUFFER_SUFFIX = "/buffer"  # Ends the path of a torch module's buffer.


@dataclass(frozen=True)
class Weight:
    key: str  # The position in `model.weights`. Keras's own names are neither unique nor stable.
    path: str
    shape: tuple[int, ...]
    dtype: str
    role: Role

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"tensor {self.key} ({self.path})"


@dataclass(frozen=True)
class Layout:
    name: str
    layers: tuple[str, ...]  # Each layer's kind, to tell apart models whose weights have the same shapes.
    weights: tuple[Weight, ...]
    tables: tuple[Table, ...] = ()

    @cached_property
    def by_key(self) -> dict[str, Weight]:
        return {weight.key: weight for weight in self.weights}

    @cached_property
    def merged(self) -> tuple[Weight, ...]:
        return tuple(weight for weight in self.weights if weight.role != "fixed")

    @cached_property
    def trainable(self) -> tuple[Weight, ...]:
        return tuple(weight for weight in self.weights if weight.role == "trainable")

    @cached_property
    def statistics(self) -> tuple[Weight, ...]:
        return tuple(weight for weight in self.merged if weight.role in ("statistic", "variance"))

    @cached_property
    def counters(self) -> tuple[Weight, ...]:
        return tuple(weight for weight in self.weights if weight.role == "counter")

    @property
    def trains_tables(self) -> bool:
        return any(table.trainable for table in self.tables)

    @cached_property
    def nbytes(self) -> int:
        return sum(weight.size * dtype_named(weight.dtype).itemsize for weight in self.weights)

    def first_non_finite(self, tensors: Tensors) -> Weight | None:
        """Fixed weights are not looked at: a mask may hold infinities on purpose."""
        return next((w for w in self.merged if not np.isfinite(tensors[w.key]).all()), None)

    def difference(self, other: Layout) -> str | None:
        """The first way in which `other` is another model, or None. Names and freezing do not count."""
        for index, (mine, theirs) in enumerate(zip_longest(self.layers, other.layers, fillvalue="missing")):
            if mine != theirs:
                return f"layer {index} is {theirs} there and {mine} here"
        if len(self.weights) != len(other.weights):
            return f"it has {len(other.weights)} weights, and this model has {len(self.weights)}"
        for here, there in zip(self.weights, other.weights, strict=True):
            if (here.shape, here.dtype) != (there.shape, there.dtype):
                return f"{here} is {there.dtype}{list(there.shape)} there and {here.dtype}{list(here.shape)} here"
        for table, other_table in zip(self.tables, other.tables, strict=True):  # The layers are the same.
            ours, others = ((one.input_dim, one.output_dim) for one in (table, other_table))
            if ours != others:
                return f"{table} is {others} there and {ours} here"
        return None

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Layout:
        weights = tuple(Weight(**{**weight, "shape": tuple(weight["shape"])}) for weight in fields["weights"])
        tables = tuple(map(Table.from_json, fields.get("tables", ())))
        return cls(fields["name"], tuple(fields["layers"]), weights, tables)
