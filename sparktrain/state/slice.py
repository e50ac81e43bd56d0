"""The tensors that one server holds: all of them, unless the run has several servers. Nothing here decides."""

import contextlib
from dataclasses import replace

from sparktrain.embeddings.server.tables import Tables
from sparktrain.protocol.layout import Layout
from sparktrain.protocol.quantization import CODECS
from sparktrain.protocol.tensors import Tensors
from sparktrain.state.merging import guards
from sparktrain.state.merging.groups import Group, Member
from sparktrain.state.merging.guards import Squares, square
from sparktrain.state.merging.keyframes import Keyframes
from sparktrain.state.merging.rules import TAME_NORM, Step, rule_for
from sparktrain.state.merging.weights import Version, Weights
from sparktrain.state.plan import Plan
from sparktrain.state.snapshot import Snapshot


class Slice:
    def __init__(self, plan: Plan, start: Snapshot, layout: Layout) -> None:
        """`layout` is this server's part of the model's, and `start` has only that part's tensors."""
        self.layout, self._optimizer = layout, plan.optimizer
        slots: dict[str, Tensors] = {}
        if start.optimizer == type(plan.optimizer).__name__:
            for name, tensor in start.slots.items():
                key, _, slot = name.partition("/")
                slots.setdefault(key, {})[slot] = tensor
        good = Version.of(layout, start.version - 1, start.weights | start.good, {}) if start.good else None
        self.weights = Weights(Version.of(layout, start.version, start.weights, slots), good)
        self.tables = Tables(layout.tables, start.tables, start.table_version, plan.tables, plan.optimizer)
        self.group = Group()  # The open one.
        self._keyframes = {codec: Keyframes(layout, codec) for codec in CODECS}
        # The optimizer's state is overwritten where that is safe, which saves two copies of the model, and time.
        self.slots_shared, self._slots_lent = True, 0  # With a snapshot: for good, or while it is being sent.
        self._tame = (
            rule_for(plan.optimizer).cannot_overflow
            and all(weight.dtype == "float32" for weight in layout.trainable)
            and all(square(tensor) < TAME_NORM**2 for tensor in start.slots.values() if tensor.ndim)
        )

    def measure(self, pushed: Tensors, *, verified: bool) -> Squares:
        """Decode a push, and refuse values that are bad by themselves. Returns each delta's squared norm."""
        guards.decode(self.layout, pushed)
        return guards.check_values(self.layout, pushed, self.weights.current.tensors, verified=verified)

    def plus(self, worker: str, member: Member, pushed: Tensors, squares: Squares, clip: float) -> Group:
        """The open group with a push, scaled by `clip`. It is built in the memory of `pushed`."""
        if clip < 1:
            pushed = pushed | {key: guards.widen(pushed[key]) * clip for key in squares}
            squares = {key: value * clip**2 for key, value in squares.items()}
        self._tame &= sum(squares.values()) < TAME_NORM**2
        return self.group.plus(self.layout, worker, member, pushed, squares)

    def merged(self, group: Group, step: Step) -> Version:
        """The next version, built in the memory of `group`. Raises Refusal if it would not be finite."""
        current = self.weights.current
        is_safe = self._tame and current.square < TAME_NORM**2 and not (self.slots_shared or self._slots_lent)
        return current.merged(self.layout, self._optimizer, group, replace(step, in_place=step.in_place and is_safe))

    def commit(self, version: Version) -> None:
        self.slots_shared &= any(one is version.slots.get(key) for key, one in self.weights.current.slots.items())
        self.weights.commit(version)

    def in_few_bits(
        self, version: Version, tensors: Tensors, codec: str, held: int, rounds: float
    ) -> tuple[Tensors, int]:
        """A reply for a worker that holds a keyframe, and the keyframe that the reply counts from."""
        keyframes = self._keyframes[codec]
        return keyframes.reply(version, tensors, held, rounds, self.weights.jumped), keyframes.number

    def snapshot(self, version: Version, held: contextlib.ExitStack | None, *, slots: bool) -> Snapshot:
        """Only the tensors. With `held`, the tables are not copied, and it can be encoded only until that ends."""
        if slots and held:
            self._slots_lent += 1
            held.callback(lambda: setattr(self, "_slots_lent", self._slots_lent - 1))
        elif slots:
            self.slots_shared = True
        good, moments = self.weights.good.tensors, version.slots if slots else {}
        return Snapshot(
            layout=self.layout,
            weights=version.tensors,
            good={key: one for key, one in good.items() if one is not version.tensors[key]},
            optimizer=type(self._optimizer).__name__,
            slots={f"{key}/{name}": value for key, some in moments.items() for name, value in some.items()},
            tables=self.tables.contents(held, slots=slots),
        )
