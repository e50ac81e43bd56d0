"""Statistics of each tensor. They take a pass over the weights, so they are worked out only when asked for."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from sparktrain.protocol.layout import Layout, Weight
from sparktrain.protocol.replies import TensorsReply, TensorStatus
from sparktrain.state.merging.guards import square, widen
from sparktrain.state.merging.rules import PIECE
from sparktrain.state.merging.weights import Version


class TensorStatistics:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._known: dict[str, TensorStatus] = {}

    def of(self, version: Version) -> TensorsReply:
        """The statistics of a version. A tensor that has not changed since the last call is not read again."""
        return TensorsReply(version.number, [self._status(one, version) for one in self._layout.weights])

    def _status(self, weight: Weight, version: Version) -> TensorStatus:
        changed, change = version.changes.get(weight.key, (None, None))
        if weight.key not in self._known or self._known[weight.key].changed_version != changed:
            norm, largest = _measure(version.tensors[weight.key])
            self._known[weight.key] = TensorStatus(
                name=weight.key,
                path=weight.path,
                shape=list(weight.shape),
                dtype=weight.dtype,
                role=weight.role,
                norm=norm,
                largest=largest,
                change=change,
                changed_version=changed,
            )
        return self._known[weight.key]


def joined(layout: Layout, pieces: list[TensorStatus]) -> list[TensorStatus]:
    """The statistics of whole tensors, from those of the pieces that several servers hold."""
    by_key: dict[str, list[TensorStatus]] = {one.key: [] for one in layout.weights}
    for piece in pieces:
        by_key[piece.name.partition(".")[0]].append(piece)

    def whole(key: str, some: list[TensorStatus]) -> TensorStatus:
        def over(combine: Callable[..., Any], name: str) -> Any:
            values = [value for one in some if (value := getattr(one, name)) is not None]
            return combine(0, *values) if values else None

        how: dict[str, Any] = {"norm": math.hypot, "largest": max, "change": math.hypot, "changed_version": max}
        figures = {name: over(combine, name) for name, combine in how.items()}
        return replace(some[0], name=key, shape=list(layout.by_key[key].shape), **figures)

    return [whole(key, some) for key, some in by_key.items() if some]


def _measure(tensor: np.ndarray) -> tuple[float | None, float | None]:
    """The norm and the largest magnitude. A fixed tensor, such as a mask, may hold infinities; then it has neither."""
    flat, total, largest = tensor.reshape(-1), 0.0, 0.0
    for start in range(0, flat.size, PIECE):  # Three passes over a piece that stays in the cache.
        piece = widen(flat[start : start + PIECE])
        extreme = max(float(piece.max()), -float(piece.min()))
        if not math.isfinite(extreme):
            return None, None
        total += square(piece.astype(np.float64) if extreme > 1e15 else piece)
        largest = max(largest, extreme)
    return math.sqrt(total), largest
