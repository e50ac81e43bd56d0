"""The checks of a prefetch, and of a push of vectors. The limits are those of `state/guards.py`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from sparktrain.embeddings.contents import Table
from sparktrain.embeddings.server.store import VectorStore
from sparktrain.protocol.messages import Refusal, RowPush
from sparktrain.protocol.tensors import TensorInfo, Tensors
from sparktrain.state.merging import guards
from sparktrain.state.merging.guards import refusal_of

Sums = tuple[
    float, float, int
]  # The squared norms of a push's moves and of the vectors that they move, and their size.

# The optimizer state, by Keras's names, that is a sum of squares. A worker takes its root.
_SQUARES = {"accumulated_delta_var", "accumulated_grad", "accumulator", "velocity", "velocity_hat"}


def check_entries(
    stores: Mapping[str, VectorStore], entries: Iterable[TensorInfo], *, pushed: bool, slots: bool = True
) -> None:
    """Refuse tensors that are not those of a prefetch, or of a push, for some of the tables."""
    by_table: dict[str, dict[str, TensorInfo]] = {}
    for entry in entries:
        key, _, name = entry.name.partition("/")
        if key not in stores:
            raise Refusal("wrong_tensors", f"{entry.name[:80]!r} names no table: the model has {len(stores)}")
        by_table.setdefault(key, {})[name] = entry
    for key, sent in by_table.items():
        table, state = stores[key].table, stores[key].slots if slots else []
        if "ids" not in sent or len(sent["ids"].shape) != 1:
            raise refusal_of("wrong_tensors", table, f"needs {key}/ids, with one dimension")
        if pushed and not table.trainable:
            raise refusal_of("wrong_tensors", table, "is frozen")
        per_id, per_value = sent["ids"].shape, (*sent["ids"].shape, table.output_dim)
        wanted: dict[str, tuple[str, tuple[int, ...]]] = {"ids": ("int64", per_id)}
        if pushed:
            wanted |= {"decays": ("float32", per_id)} if slots else {}
            wanted |= dict.fromkeys(["deltas", *state], ("float32", per_value))
        for name, entry in sent.items():
            if name not in wanted:
                raise refusal_of("wrong_tensors", table, f"takes no {name[:80]!r} here, only {', '.join(wanted)}")
            if (entry.dtype.name, entry.shape) != wanted[name]:
                dtype, shape = wanted[name]
                found = f"{entry.dtype.name}{list(entry.shape)}"
                raise refusal_of("wrong_tensors", table, f"needs {name} as {dtype}{list(shape)}, not {found}")
        needed = ["deltas", *(state if sent.keys() & set(state) else ())] if pushed else []
        for name in needed:
            if name not in sent:
                raise refusal_of("wrong_tensors", table, f"needs {key}/{name}")


def check_ids(table: Table, ids: np.ndarray, *, rising: bool) -> None:
    if problem := table.out_of_range(ids):
        raise Refusal("wrong_id", problem[0].lower() + problem[1:], str(table))
    if rising and not (ids[1:] > ids[:-1]).all():
        raise refusal_of("wrong_id", table, "needs the ids of a push in rising order, each once")


class VectorGuard(guards.Clipper):
    """Judges a push to one table by the vectors that it moves, and by the pushes before it. Sizes are per value."""

    def __init__(self, table: Table, *, gradients: bool) -> None:
        super().__init__(gradients=gradients)
        self._table = table

    def measure(self, pushed: Tensors, current: np.ndarray) -> Sums:
        """Refuse values that are bad by themselves, and replace the deltas with the moves to make."""
        for name, tensor in pushed.items():
            if tensor.dtype.kind != "f":
                continue
            if not math.isfinite(guards.square(tensor)) and not np.isfinite(tensor).all():
                raise self._blame("not_finite", pushed, name, ~np.isfinite(tensor), "NaN or infinity")
            if name == "decays" and (outside := (tensor < 0) | (tensor > 1)).any():
                raise self._blame("wrong_tensors", pushed, name, outside, "no number from 0 to 1")
            if name.removeprefix("slots/") in _SQUARES and tensor.min() < 0:
                raise self._blame("negative_variance", pushed, name, tensor < 0, "a negative value")
        if "decays" in pushed:
            decayed = pushed["decays"][:, None] * current
            pushed["deltas"] = np.subtract(pushed["deltas"], decayed, out=decayed)
        return guards.square(pushed["deltas"]), guards.square(current), current.size

    def judge(self, push: RowPush, pushed: Tensors, sums: Sequence[Sums]) -> tuple[float, float]:
        """Refuse the push, or return its size and any clip's factor. `pushed` is this server's part of all `sums`."""
        moved, current, count = map(sum, zip(*sums, strict=True))
        size, scale = math.sqrt(moved / count), max(math.sqrt(current / count), guards.SMALLEST_SCALE)
        if size > (limit := self._limit(scale, verified=push.verified)):
            bound = f"(their root mean square may be {limit:.3g} at most)"
            if not (moves := np.abs(pushed.get("deltas", ()))).size or moves.max() <= limit:
                raise refusal_of("absurd", self._table, f"was sent deltas of about {size:.3g} {bound}")
            raise self._blame("absurd", pushed, "deltas", moves >= moves.max(), f"{moves.max():.3g} {bound}")
        clip = self._clip_factor(size, scale, push.rows, verified=push.verified)
        return size * clip, clip

    def _blame(self, code: str, pushed: Tensors, name: str, flags: np.ndarray, what: str) -> Refusal:
        culprit = pushed["ids"][np.nonzero(flags)[0][0]]
        return refusal_of(code, self._table, f"was sent {what} as the {name} of id {culprit}")
