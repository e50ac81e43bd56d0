"""The merged weights: one immutable value per version, and the last one known to train well."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass, field, replace

import numpy as np

from sparktrain.optimizers import Optimizer
from sparktrain.protocol.layout import Layout
from sparktrain.protocol.messages import Refusal
from sparktrain.protocol.tensors import Tensors
from sparktrain.state.merging import rules
from sparktrain.state.merging.groups import Group
from sparktrain.state.merging.guards import square, widen


@dataclass(frozen=True)
class Version:
    """No array in here is ever written to again, so a pull or a checkpoint can stream it without a lock."""

    number: int
    tensors: Tensors
    slots: dict[str, Tensors]  # The optimizer's state, by weight.
    square: float  # The squared norm of the trainable weights.
    # For each tensor that has moved on this server: the version in which it last did, and the norm of that move.
    changes: dict[str, tuple[int, float]] = field(default_factory=dict)
    step: float = 0.0  # The norm of the trainable weights' move from the version before.

    @classmethod
    def of(cls, layout: Layout, number: int, tensors: Tensors, slots: dict[str, Tensors]) -> Version:
        return cls(number, tensors, slots, sum(square(tensors[weight.key]) for weight in layout.trainable))

    def merged(self, layout: Layout, optimizer: Optimizer, group: Group, step: rules.Step) -> Version:
        """The next version, built in the memory of `group`. Raises Refusal if it would not be finite."""
        pushed, gains = group.mean()
        tensors, slots, total = dict(self.tensors), dict(self.slots), 0.0
        changes, total_moved, rule = dict(self.changes), 0.0, rules.rule_for(optimizer)
        for weight in layout.counters:
            with np.errstate(all="ignore"):
                tensors[weight.key] = np.asarray(self.tensors[weight.key] + pushed[weight.key].reshape(weight.shape))
            if not np.isfinite(tensors[weight.key]).all():
                raise Refusal("not_finite", f"this push would make {weight} overflow", str(weight))
            if moved := square(pushed[weight.key].astype(np.float64)):
                changes[weight.key] = self.number + 1, math.sqrt(moved)
        for weight in (*layout.statistics, *layout.trainable):  # What can fail comes before any slot changes.
            old, new = widen(self.tensors[weight.key]), widen(pushed[weight.key])
            size = 0.0
            with np.errstate(all="ignore"):
                if weight.role == "trainable":
                    moments, own = slots.get(weight.key, {}), replace(step, gain=gains.get(weight.key, 1.0))
                    size, moved, slots[weight.key] = rule.update(old, new, moments, own, weight.shape)
                    total_moved += moved
                else:
                    # In this form an unchanged value stays exact, and a variance cannot go below zero.
                    new -= old
                    new *= step.share
                    moved = square(new.astype(np.float64))  # The square of a variance can overflow float32.
                    new += old
                result = new.astype(weight.dtype, copy=False).reshape(weight.shape)
            unchecked = weight.role != "trainable" or result.dtype != new.dtype
            if not math.isfinite(size) or (unchecked and not np.isfinite(result).all()):
                raise Refusal("not_finite", f"this push would make {weight} or its moments overflow", str(weight))
            tensors[weight.key] = result
            total += size
            if moved:
                changes[weight.key] = self.number + 1, math.sqrt(moved)
        return Version(self.number + 1, tensors, slots, total, changes, math.sqrt(total_moved))

    def assigned(self, layout: Layout, values: Tensors, number: int) -> Version:
        """With `values` in place of its tensors. As in Keras, the optimizer's state stays as it is."""
        version = Version.of(layout, number, self.tensors | values, self.slots)
        moves = {key: math.sqrt(square(widen(value) - widen(self.tensors[key]))) for key, value in values.items()}
        return replace(version, changes=self.changes | {key: (number, move) for key, move in moves.items() if move})

    def without_slots(self) -> Version:
        return replace(self, slots={})


class Weights:
    """Keeps two earlier versions: `good`, from which a worker has trained well, and the next one, on trial."""

    def __init__(self, current: Version, good: Version | None = None) -> None:
        self.current = current
        self.good = good or current.without_slots()
        self._on_trial = current.without_slots() if good else None
        self._discarded: deque[range] = deque(maxlen=64)
        self.jumped = -1  # The last version that a rollback or a callback has made.

    def commit(self, version: Version) -> None:
        self.current = version
        self._on_trial = self._on_trial or version.without_slots()

    def assign(self, layout: Layout, values: Tensors) -> None:
        """For a callback. A rollback undoes training, so it leaves the weights that are not trained as it set them."""
        untrained = {key: value for key, value in values.items() if layout.by_key[key].role != "trainable"}
        self.good = replace(self.good, tensors=self.good.tensors | untrained)
        if self._on_trial:
            self._on_trial = replace(self._on_trial, tensors=self._on_trial.tensors | untrained)
        self.commit(self.current.assigned(layout, values, self.current.number + 1))
        self.jumped = self.current.number

    def trained_well_from(self, base: int) -> bool:
        """Returns whether `good` moved on."""
        if self._on_trial is None or base < self._on_trial.number:
            return False
        self.good, self._on_trial = self._on_trial, None
        return True

    def roll_back(self) -> None:
        """Publish `good` as a new version. The optimizer starts afresh: its moments hold the bad pushes."""
        self._discarded.append(range(self.good.number + 1, self.current.number + 1))
        number, changes = self.current.number + 1, dict(self.current.changes)
        for key, good in self.good.tensors.items():
            if good is not (bad := self.current.tensors[key]) and (moved := square(widen(good) - widen(bad))):
                changes[key] = number, math.sqrt(moved)
        self.current = self.good = replace(self.good, number=number, changes=changes)
        self._on_trial, self.jumped = None, number

    def discarded(self, number: int) -> bool:
        return any(number in span for span in self._discarded)
