"""The checks of a request for rows, or a push of rows. The limits are those of `guards`."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Mapping

import numpy as np

from sparktrain.embeddings.contents import Table
from sparktrain.embeddings.server.store import Store
from sparktrain.protocol.messages import Refusal, RowPush
from sparktrain.protocol.tensors import Entry, Tensors
from sparktrain.state import guards

# The optimizer state, by Keras's names, that is a sum of squares. A worker takes its root.
_SQUARES = {"accumulated_delta_var", "accumulated_grad", "accumulator", "velocity", "velocity_hat"}


def check_entries(stores: Mapping[str, Store], entries: Iterable[Entry], *, pushed: bool, slots: bool = True) -> None:
    """Refuse tensors that are not those of a prefetch, or of a push, for some of the tables."""
    by_table: dict[str, dict[str, Entry]] = {}
    for entry in entries:
        key, _, name = entry.name.partition("/")
        if key not in stores:
            raise Refusal("wrong_tensors", f"{entry.name[:80]!r} names no table: the model has {len(stores)}")
        by_table.setdefault(key, {})[name] = entry
    for key, given in by_table.items():
        table, state = stores[key].table, stores[key].slots if slots else []
        if "ids" not in given or len(given["ids"].shape) != 1:
            raise _refusal("wrong_tensors", table, f"needs {key}/ids, with one dimension")
        if pushed and not table.trainable:
            raise _refusal("wrong_tensors", table, "is frozen")
        each, rows = given["ids"].shape, (*given["ids"].shape, table.output_dim)
        wanted: dict[str, tuple[str, tuple[int, ...]]] = {"ids": ("int64", each)}
        if pushed:
            wanted |= {"decays": ("float32", each)} if slots else {}
            wanted |= dict.fromkeys(["deltas", *state], ("float32", rows))
        for name, entry in given.items():
            if name not in wanted:
                raise _refusal("wrong_tensors", table, f"takes no {name[:80]!r} here, only {', '.join(wanted)}")
            if (entry.dtype.name, entry.shape) != wanted[name]:
                dtype, shape = wanted[name]
                found = f"{entry.dtype.name}{list(entry.shape)}"
                raise _refusal("wrong_tensors", table, f"needs {name} as {dtype}{list(shape)}, not {found}")
        needed = ["deltas", *(state if given.keys() & set(state) else ())] if pushed else []
        for name in needed:
            if name not in given:
                raise _refusal("wrong_tensors", table, f"needs {key}/{name}")


def check_ids(table: Table, ids: np.ndarray, *, rising: bool) -> None:
    if stranger := table.stranger(ids):
        raise Refusal("wrong_id", stranger[0].lower() + stranger[1:], str(table))
    if rising and not (ids[1:] > ids[:-1]).all():
        raise _refusal("wrong_id", table, "needs the ids of a push in rising order, each once")


class RowGuard:
    """Judges a push to one table by the rows that it moves, and by the pushes before it. Sizes are per value."""

    def __init__(self, table: Table, *, gradients: bool) -> None:
        self._table, self._gradients = table, gradients
        self._recent: deque[tuple[float, int]] = deque(maxlen=guards.RECENT_PUSHES)

    def inspect(self, push: RowPush, pushed: Tensors, current: np.ndarray) -> tuple[float, float]:
        """Refuse the push, or turn its deltas into the moves to make. Returns their size, and any clip's factor."""
        for name, tensor in pushed.items():
            if tensor.dtype.kind != "f":
                continue
            if not math.isfinite(guards.square(tensor)) and not np.isfinite(tensor).all():
                raise self._blame("not_finite", pushed, name, ~np.isfinite(tensor), "NaN or infinity")
            if name == "decays" and (outside := (tensor < 0) | (tensor > 1)).any():
                raise self._blame("wrong_tensors", pushed, name, outside, "no number from 0 to 1")
            if name.removeprefix("slots/") in _SQUARES and tensor.min() < 0:
                raise self._blame("negative_variance", pushed, name, tensor < 0, "a negative value")
        deltas = pushed["deltas"]
        if "decays" in pushed:
            deltas -= pushed["decays"][:, None] * current
        size, scale = guards.root_mean_square(deltas), max(guards.root_mean_square(current), guards.SMALLEST_SCALE)
        limit = guards.CEILING if push.verified or self._gradients else min(guards.CEILING, guards.ABSURD_NORM * scale)
        if size > limit:
            largest = float(np.abs(deltas).max())
            what = f"{largest:.3g} (their root mean square may be {limit:.3g} at most)"
            raise self._blame("absurd", pushed, "deltas", np.abs(deltas) >= largest, what)
        floor = scale * (guards.ABSURD_NORM if self._gradients else guards.NEVER_CLIPPED)
        clip = 1.0 if push.verified else guards.clip_factor(size, push.rows, self._recent, floor)
        if clip < 1:
            deltas *= clip
        return size * clip, clip

    def remember(self, size: float, rows: int) -> None:
        self._recent.append((size, rows))

    def _blame(self, code: str, pushed: Tensors, name: str, flags: np.ndarray, what: str) -> Refusal:
        culprit = pushed["ids"][np.nonzero(flags)[0][0]]
        return _refusal(code, self._table, f"was sent {what} as the {name} of id {culprit}")


def _refusal(code: str, table: Table, fault: str) -> Refusal:
    return Refusal(code, f"{table} {fault}", str(table))
