"""A follower's state: its slice, the uploads that await a decision, and the parts of replies that await a reader."""

import contextlib
import copy
from collections.abc import Callable
from dataclasses import dataclass, field

from sparktrain.protocol import tensors as wire
from sparktrain.protocol.followers import Decision, Kind, Report
from sparktrain.protocol.messages import Refusal
from sparktrain.protocol.slicing import Slicing
from sparktrain.protocol.tensors import TensorInfo, Tensors
from sparktrain.state.merging import guards
from sparktrain.state.merging.groups import Group, Member
from sparktrain.state.merging.rules import Step
from sparktrain.state.merging.weights import Version
from sparktrain.state.plan import Plan
from sparktrain.state.slice import Slice
from sparktrain.state.snapshot import Snapshot

ARRIVAL_SECONDS = 20.0  # For an upload or a download to begin, once the leader has announced it.


@dataclass
class Staged:
    kind: Kind
    verified: bool
    due: float | None  # None once the upload has begun.
    tensors: Tensors = field(default_factory=dict)
    squares: guards.Squares = field(default_factory=dict)


@dataclass
class Offer:
    encoded: wire.Encoded
    due: float
    held: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)  # To be closed once it has been sent.


class Replica:
    def __init__(self, plan: Plan, start: Snapshot, server: int, clock: Callable[[], float]) -> None:
        self.run, self._clock = plan.run, clock
        self.slice = Slice(plan, start, Slicing(start.layout, plan.servers).layouts[server])
        self.applied = 0  # Of the leader's decisions.
        self.staged: dict[str, Staged] = {}
        self.offers: dict[int, Offer] = {}  # By the number of their decision.
        self.steps: dict[int, float] = {}  # How far the versions of the latest decisions have moved this slice.
        self._epochs: dict[int, Version] = {}

    def apply(self, decisions: list[Decision]) -> None:
        self.steps = {}
        for method, arguments in decisions:
            self.applied += 1
            getattr(self, method)(**arguments)

    def check_entries(self, upload: Staged, entries: list[TensorInfo]) -> None:
        if upload.kind == "vectors":
            return self.slice.tables.check_push(entries)
        (guards.check_entries if upload.kind == "weights" else guards.check_assigned)(self.slice.layout, entries)

    def stage(self, upload: Staged, tensors: Tensors) -> Report:
        """Raises Refusal for whatever would keep this server from applying the upload."""
        own, upload.tensors = self.slice, tensors
        if upload.kind == "vectors":
            return Report(tables=own.tables.try_out(tensors))
        if upload.kind == "weights":
            upload.squares = own.measure(tensors, verified=upload.verified)
        else:
            guards.require_finite(own.layout, tensors)
        return Report(squares=upload.squares, square=own.weights.current.square)

    def expire(self) -> dict[str, Report]:
        """Drop the offers that nobody has come for. Returns reports on the uploads that have not come."""
        now = self._clock()
        for number in [number for number, offer in self.offers.items() if offer.due < now]:
            self.offers.pop(number).held.close()
        missing = Report(Refusal("too_slow", "its part of the upload never came").args)
        return {name: missing for name, one in self.staged.items() if one.due is not None and one.due < now}

    # The decisions.

    def admit(self, upload: str, kind: Kind, verified: bool) -> None:
        self.staged[upload] = Staged(kind, verified, self._clock() + ARRIVAL_SECONDS)

    def discard(self, upload: str) -> None:
        self.staged.pop(upload, None)

    def add(self, upload: str, worker: str, rows: int, clip: float) -> None:
        staged, member = self.staged.pop(upload), Member(rows, 0.0, False, None, None)
        self.slice.group = self.slice.plus(worker, member, staged.tensors, staged.squares, clip)

    def add_vectors(self, upload: str, clips: dict[str, float]) -> None:
        self.slice.tables.apply(self.staged.pop(upload).tensors, clips)

    def merge(self, share: float, last: bool) -> None:
        """The leader does not wait to hear whether this works.

        It holds the tensors that a push within the guards' limits can overflow: float16, statistics and counters.
        Should another overflow all the same, this server ends, and the run goes back to its last snapshot.
        """
        own = self.slice
        own.commit(version := own.merged(own.group, Step(share, len(own.group.members), last=last, in_place=True)))
        self.steps[version.number] = version.step

    def drop(self) -> None:
        self.slice.group = Group()

    def trained_well_from(self, base: int) -> None:
        self.slice.weights.trained_well_from(base)

    def roll_back(self) -> None:
        self.slice.weights.roll_back()

    def assign(self, upload: str) -> None:
        self.slice.weights.assign(self.slice.layout, self.staged.pop(upload).tensors)

    def keep_epoch(self, epoch: int) -> None:
        self._epochs[epoch] = self.slice.weights.current.without_slots()

    def release_epochs(self, last: int) -> None:
        self._epochs = {epoch: version for epoch, version in self._epochs.items() if epoch > last}

    def offer_weights(self, epoch: int | None, few_bits: tuple[str, int, float] | None) -> None:
        version = self.slice.weights.current if epoch is None else self._epochs[epoch]
        tensors = self.slice.in_few_bits(version, version.tensors, *few_bits)[0] if few_bits else version.tensors
        self.offers[self.applied] = Offer(wire.encode(tensors), self._clock() + ARRIVAL_SECONDS)

    def offer_snapshot(self, slots: bool, preview: tuple[float, bool] | None) -> None:
        """With `preview`, the weights hold the open group, as if it were merged by that share and `last`."""
        own, held, version = self.slice, contextlib.ExitStack(), self.slice.weights.current
        if preview:
            version = own.merged(copy.deepcopy(own.group), Step(preview[0], len(own.group.members), last=preview[1]))
        encoded = own.snapshot(version, held, slots=slots).encode(checksum=False)
        self.offers[self.applied] = Offer(encoded, self._clock() + ARRIVAL_SECONDS, held)
