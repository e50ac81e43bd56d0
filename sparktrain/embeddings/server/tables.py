"""A run's embedding tables: what a prefetch gets, how a push of vectors is merged, and the cap on their memory."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from sparktrain import optimizers
from sparktrain.embeddings.contents import Contents, Table
from sparktrain.embeddings.server.guards import Sums, VectorGuard, check_entries, check_ids
from sparktrain.embeddings.server.store import Change, VectorStore
from sparktrain.protocol.messages import Refusal, RowPush
from sparktrain.protocol.tensors import TensorInfo, Tensors, prefixed, under
from sparktrain.state.merging import guards, rules

OUTCOMES = ("applied", "duplicate", "rejected", "clipped")
MAX_REQUEST_BYTES = 1 << 30  # For a push, and for the reply to a prefetch.


@dataclass(frozen=True)
class TablePlan:
    memory: int = 4 << 30
    # The state that the model's optimizer has for each value, by name, with its initial value.
    slots: dict[str, float] = field(default_factory=dict)


def gradient_slots(optimizer: optimizers.GradientOptimizer) -> dict[str, float]:
    """`TablePlan.slots` for a run in which workers push gradients, and the server's rule steps the vectors."""
    return rules.rule_for(optimizer).moments


class _Part(NamedTuple):
    """One table's part of a push, and its vectors as they are."""

    pushed: Tensors
    positions: np.ndarray
    now: Tensors
    sums: Sums


class Tables:
    """No method waits or does I/O, so on the server's one thread each sees whole vectors, and whole pushes."""

    def __init__(
        self,
        tables: Iterable[Table],
        start: Mapping[str, Contents],
        version: int,
        plan: TablePlan,
        optimizer: optimizers.Optimizer,
    ) -> None:
        self.version = version  # Rises with every push of vectors.
        self._plan, self._rule = plan, rules.rule_for(optimizer)
        self._gradients = isinstance(optimizer, optimizers.GradientOptimizer)
        self.stores = {table.key: VectorStore(table, start[table.key].seed, plan.slots) for table in tables}
        self._guards = {key: VectorGuard(store.table, gradients=self._gradients) for key, store in self.stores.items()}
        self.pushes = dict.fromkeys(OUTCOMES, 0)
        self._fetched: Counter[str] = Counter()
        self._pushed: Counter[str] = Counter()
        for key, store in self.stores.items():
            store.load(start[key])

    @property
    def nbytes(self) -> int:
        return sum(store.nbytes for store in self.stores.values())

    def check_prefetch(self, entries: list[TensorInfo]) -> None:
        check_entries(self.stores, entries, pushed=False)
        size = sum(entry.shape[0] * self.stores[entry.name.partition("/")[0]].vector_bytes for entry in entries)
        if size > MAX_REQUEST_BYTES:
            raise Refusal("too_large", f"these vectors take {size} bytes, and a prefetch may have {MAX_REQUEST_BYTES}")

    def check_push(self, entries: list[TensorInfo]) -> None:
        check_entries(self.stores, entries, pushed=True, slots=not self._gradients)

    def prefetch(self, asked: Tensors, *, slots: bool) -> Tensors:
        """`asked` has passed `check_prefetch`. Nothing is stored, so looking costs the server no memory."""
        found: Tensors = {}
        for key, store, part in self._parts(asked):
            ids = part["ids"]
            check_ids(store.table, ids, rising=False)
            names = ["vectors", *(store.slots if slots and not self._gradients else ())]
            found |= prefixed(key, store.gather(ids, store.find(ids), names))
            self._fetched[key] += len(ids)
        return found

    def push(self, push: RowPush, pushed: Tensors, others: Sequence[Mapping[str, Sums]] = ()) -> dict[str, float]:
        """Apply it to all its tables or to none. `pushed` has passed `check_push`, and is overwritten.

        `others` are what `try_out` gave on the other servers. Returns what the guards have scaled each table's by.
        """
        parts, sizes, clips = self._measured(pushed, may_wait=True), {}, {}
        all_sums = [{key: part.sums for key, part in parts.items()}, *others]
        for key, guard in self._guards.items():
            if sums := [one[key] for one in all_sums if key in one]:
                sizes[key], clips[key] = guard.judge(push, parts[key].pushed if key in parts else {}, sums)
        self._require_room(parts)
        self._write(parts, clips)
        for key, size in sizes.items():
            self._guards[key].remember(size, push.rows)
        self.pushes["applied"] += 1
        self.pushes["clipped"] += min(clips.values(), default=1) < 1
        return clips

    def try_out(self, pushed: Tensors) -> dict[str, Sums]:
        """On a follower: the checks of `push` that need no other server. It changes nothing."""
        self._require_room(parts := self._measured(pushed, may_wait=True))
        return {key: part.sums for key, part in parts.items()}

    def apply(self, pushed: Tensors, clips: Mapping[str, float]) -> None:
        """On a follower, once the leader has decided. Pushes that were tried out together may exceed the cap."""
        self._write(self._measured(pushed, may_wait=False), clips)

    def _measured(self, pushed: Tensors, *, may_wait: bool) -> dict[str, _Part]:
        parts = {}
        for key, store, part in self._parts(pushed):
            if not len(ids := part["ids"]):
                continue
            if may_wait and store.held_up:
                raise Refusal("busy", "a snapshot of the tables is being read; try again")
            check_ids(store.table, ids, rising=True)
            positions = store.find(ids)
            now = store.gather(ids, positions, ["vectors", *(store.slots if self._gradients else ())])
            parts[key] = _Part(part, positions, now, self._guards[key].measure(part, now["vectors"]))
        return parts

    def _write(self, parts: Mapping[str, _Part], clips: Mapping[str, float]) -> None:
        changes = {}
        for key, (part, positions, now, _) in parts.items():
            if clips[key] < 1:
                part["deltas"] *= clips[key]
            values = self._with_gradients(now, part) if self._gradients else _with_deltas(now, part)
            if not math.isfinite(guards.square(values["vectors"])):
                table = self.stores[key].table
                raise Refusal("not_finite", f"this push would make {table} overflow", str(table))
            changes[key] = Change(part["ids"], positions, values)
        try:
            for key, change in changes.items():
                self.stores[key].reserve(change)
        except (OSError, MemoryError):
            raise self._full("the machine has no more memory to give") from None

        # Nothing above changed a vector, and nothing below can fail.
        for key, change in changes.items():
            self.stores[key].write(change)
            self._pushed[key] += len(change.ids)
        self.version += 1

    def contents(self, held: ExitStack | None, *, slots: bool) -> dict[str, Contents]:
        """All tables as they are now: to be streamed until `held` ends, or without that, as copies."""
        with ExitStack() as briefly:
            found = {}
            for key, store in self.stores.items():
                view = (held or briefly).enter_context(closing(store.view(slots=slots)))
                found[key] = contents = view.contents()
                if held is None:
                    found[key] = Contents.of(store.seed, {k: np.asarray(v) for k, v in contents.tensors.items()})
            return found

    def describe(self) -> dict[str, Any]:
        """The tables' part of the status."""
        return {
            "table_version": self.version,
            "row_pushes": dict(self.pushes),
            "tables": [
                {
                    "table": key,
                    **{name: getattr(store.table, name) for name in ("name", "input_dim", "output_dim", "trainable")},
                    "slots": [name.removeprefix("slots/") for name in store.slots],
                    "rows": store.count,
                    "bytes": store.nbytes,
                    "rows_prefetched": self._fetched[key],
                    "rows_pushed": self._pushed[key],
                }
                for key, store in self.stores.items()
            ],
        }

    def _parts(self, tensors: Tensors) -> Iterator[tuple[str, VectorStore, Tensors]]:
        return ((key, store, part) for key, store in self.stores.items() if (part := under(key, tensors)))

    def _with_gradients(self, now: Tensors, pushed: Tensors) -> Tensors:
        """The server's own Adam or Adagrad on a gradient. Vectors that it leaves out keep their moments."""
        shape, new = now["vectors"].shape, pushed["deltas"].reshape(-1)
        slots = {name: values.reshape(-1) for name, values in under("slots", now).items()}
        slots["steps"] = np.array(float(self.version))
        slots = self._rule.update(now["vectors"].reshape(-1), new, slots, rules.Step(1.0))[2]
        moments = {name: slots[name].reshape(shape) for name in self._plan.slots}
        return {"vectors": new.reshape(shape), **prefixed("slots", moments)}

    def _require_room(self, parts: Mapping[str, _Part]) -> None:
        added = sum(np.count_nonzero(one.positions < 0) * self.stores[key].vector_bytes for key, one in parts.items())
        if added and self.nbytes + added > self._plan.memory:
            raise self._full(f"table_memory is {size_text(self._plan.memory)}")

    def _full(self, why: str) -> Refusal:
        largest = max(self.stores.values(), key=lambda store: store.nbytes)
        return Refusal(
            "tables_full",
            f"The tables have no room for new vectors: {why}, and they take {size_text(self.nbytes)} "
            f"(the largest, {largest.table.name!r}, has {largest.count:,} vectors of {largest.vector_bytes} bytes)",
            str(largest.table),
        )


def _with_deltas(now: Tensors, pushed: Tensors) -> Tensors:
    """The optimizer's state is that of the last push. A blend of two would be state that no run of it can reach."""
    return {
        "vectors": np.add(pushed["deltas"], now["vectors"], out=pushed["deltas"]),
        **prefixed("slots", under("slots", pushed)),
    }


def size_text(size: int) -> str:
    return f"{size / 2**30:.3g} GiB" if size >= 1000 << 20 else f"{size / 2**20:.3g} MiB"
