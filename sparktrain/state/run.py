"""One run's state, and what each request does to it. A request that is refused changes only counters."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from sparktrain import optimizers
from sparktrain.embeddings.server import pushes as vector_pushes
from sparktrain.embeddings.server.tables import Tables
from sparktrain.protocol import int8
from sparktrain.protocol.layout import Weight
from sparktrain.protocol.messages import (
    Beat,
    EpochDecision,
    Failure,
    Guidance,
    Join,
    Pull,
    Push,
    Refusal,
    RowPush,
    Update,
)
from sparktrain.protocol.metrics import DESCRIPTION, STATE
from sparktrain.protocol.shards import Claim, Grant, ShardsReady
from sparktrain.protocol.tensors import Tensors
from sparktrain.state.barriers import Round, within_bound
from sparktrain.state.epoch_barrier import EpochBarrier
from sparktrain.state.guards import Guard, square
from sparktrain.state.keyframes import Keyframes
from sparktrain.state.ledger import Ledger, Record
from sparktrain.state.plan import Plan
from sparktrain.state.rounds import RoundPlanner, drift_of
from sparktrain.state.rules import TAME_NORM, Step, rule_for
from sparktrain.state.schedule import ScheduleClock
from sparktrain.state.shard_ledger import ShardLedger
from sparktrain.state.snapshot import COUNTERS, Snapshot
from sparktrain.state.weights import Version, Weights

MAX_STRIKES = 6  # Failed rounds in a row, each at half the rate of the one before, that end the run.
MAX_ROLLBACKS = 5  # Returns to the same weights that end the run.
MAX_EVENTS = 100


class Observer:
    """Hears what a run has done, and cannot steer it. This one ignores it all; the server's is a `Monitor`."""

    def beat(self, beat: Beat, record: Record) -> None: ...

    def applied(
        self, push: Push, record: Record, loss: float | None, *, norm: float, step: float | None, seconds: float
    ) -> None:
        """`step` is how far the weights moved, or None if the push only joined a synchronous round."""

    def refused(self, refusal: Refusal) -> None: ...


class RunState:
    def __init__(self, plan: Plan, start: Snapshot, clock: Callable[[], float]) -> None:
        self.plan, self.layout, self.clock = plan, start.layout, clock
        slots: dict[str, Tensors] = {}
        if start.optimizer == type(plan.optimizer).__name__:
            for name, tensor in start.slots.items():
                key, _, slot = name.partition("/")
                slots.setdefault(key, {})[slot] = tensor
        good = Version.of(self.layout, start.version - 1, start.weights | start.good, {}) if start.good else None
        self.weights = Weights(Version.of(self.layout, start.version, start.weights, slots), good)
        self.tables = Tables(self.layout.tables, start.tables, start.table_version, plan.tables, plan.optimizer)
        progress = copy.deepcopy(start.progress)
        self.ledger = (
            ShardLedger(plan, start, progress, self.note)
            if plan.sharded
            else Ledger(plan.run, plan.workers, plan.epochs, progress, self.note)
        )
        self.history = copy.deepcopy(start.history)
        self.counters = dict.fromkeys(COUNTERS, 0) | start.counters
        self.observer = Observer()
        self.events = deque(plan.background.events, maxlen=MAX_EVENTS)
        self._began = clock() - plan.background.seconds
        self.ended: float | None = None  # When the driver told the run's ending.
        self.closed = False
        self.failure: str | None = None
        self.failure_code: str | None = None  # If it is the server that gave up: "diverged" or "tables_full".
        self._seed, self._fingerprint = start.seed, start.fingerprint
        self._round, self._keyframes = Round(), Keyframes(self.layout)
        self._guard = Guard(self.layout, gradients=isinstance(plan.optimizer, optimizers.GradientOptimizer))
        self._rollbacks_here = 0
        # The optimizer's state is overwritten where that is safe, which saves two copies of the model, and time.
        self._slots_shared, self._slots_lent = True, 0  # With a snapshot: for good, or while it is being sent.
        self._tame = (
            rule_for(plan.optimizer).cannot_overflow
            and all(weight.dtype == "float32" for weight in self.layout.trainable)
            and all(square(tensor) < TAME_NORM**2 for tensor in start.slots.values() if tensor.ndim)
        )
        self.epoch_barrier = EpochBarrier(plan.barrier_plan)
        self.epoch_barrier.keep(self.ledger, self.weights.current)
        self.rounds = RoundPlanner(plan.workload, plan.workers, functools.partial(self.note, "long_rounds", None))
        self.schedule = ScheduleClock(plan.workload, self.ledger, functools.partial(self.note, "schedule_over", None))
        self._shortfall_noted = False

    @property
    def changing(self) -> list[Weight]:
        """The weights that a worker cannot take from its own copy of the model."""
        return [one for one in self.layout.weights if one.role != "fixed" or one.key in self.epoch_barrier.assigned]

    @property
    def seconds(self) -> float:
        """Since the run began, and until its ending."""
        return (self.clock() if self.ended is None else self.ended) - self._began

    @property
    def shard_ledger(self) -> ShardLedger:
        if not isinstance(self.ledger, ShardLedger):
            raise Refusal("bad_field", "this run has no shards: its workers have their own rows")
        return self.ledger

    def set_shards(self, ready: ShardsReady, sizes: Sequence[int]) -> None:
        if self.shard_ledger.set_shards(ready, sizes):
            self.history.forget_after(self.ledger.closed_epoch())
        self._fingerprint = self._fingerprint or ready.fingerprint
        self.rounds.joined(self.ledger.records["0"].progress.rows or 0, self.plan.epochs or 0)

    def claim(self, claim: Claim, *, again: bool = False) -> Grant:
        self.check_open()
        if not again:
            self.ledger.heard(self.clock())
        return self.shard_ledger.claim(claim, self.clock(), self.epoch_barrier.last_open_epoch)

    def join(self, join: Join) -> Record:
        self.check_open()
        record = self.ledger.join(join, self.clock())
        self._fingerprint = self._fingerprint or join.fingerprint
        if join.rows and self.plan.epochs:
            self.rounds.joined(join.rows, self.plan.epochs)
        if self._round.complete(self.ledger, self.epoch_barrier.ahead):  # It was waiting for a worker that has no rows.
            self._close_round()
        self.epoch_barrier.keep(self.ledger, self.weights.current)
        return record

    def beat(self, beat: Beat) -> None:
        record = self.ledger.saw(beat.worker, self.ledger.identify(beat), self.clock())
        self.ledger.heard(record.seen)
        record.beat = beat
        if beat.merged_loss is not None and beat.loss is not None:
            self._note_shortfall(beat.merged_loss, beat.loss)
        self.observer.beat(beat, record)

    def pull(self, pull: Pull, *, again: bool = False) -> Version | None:
        """The weights for the worker to train from, or None while it must wait for the others.

        `again` is for a request that the server holds, here and in `claim`.
        """
        self.check_open()
        if not again:
            self.ledger.heard(self.clock())
        record, now, current = self.ledger.identify(pull), self.clock(), self.weights.current
        if pull.base is not None:
            self._check_base(pull.base)
        self.ledger.saw(pull.worker, record, now).asked = now
        if self.ledger.finished(record):
            record.held, record.base = 0, None
            return current
        if pull.base is None and self.epoch_barrier.holds(record):
            # Not in the line of the staleness bound, where others would wait for it.
            record.held, record.base = 0, None
            return None
        bound = self.plan.max_staleness
        free = pull.base is not None or bound is None or within_bound(self.ledger, record, current.number, bound, now)
        if pull.worker in self._round.members or not free:
            self.ledger.hold(record)
            return None
        record.held, record.base = 0, current.number
        self.schedule.settle()
        return current

    def tensors_of(self, version: Version, *, fixed: bool, keyframe: int | None) -> tuple[Tensors, int | None]:
        """What a reply holds. If a `keyframe` asks for 8 bits, also the keyframe that they count from."""
        tensors = {one.key: version.tensors[one.key] for one in (self.layout.weights if fixed else self.changing)}
        if keyframe is None:
            return tensors, None
        versions = 1 if self.plan.synchronous else max(1, self.ledger.count_running(self.clock()))
        return self._keyframes.reply(version, tensors, keyframe, versions, self.weights.jumped), self._keyframes.number

    def guidance(self, worker: str | None) -> Guidance:
        """What goes with the weights."""
        round_steps = self.rounds.steps
        if self.plan.synchronous and worker is not None:
            round_steps = self.rounds.synchronous_steps(self.ledger, worker, self.weights.current.number)
        elif round_steps:
            round_steps = math.ceil(round_steps * self.ledger.round_share(worker))
        step, tick = self.schedule.read() or (None, None)
        return Guidance(
            running=self.ledger.count_running(self.clock()),
            learning_rate=self.epoch_barrier.learning_rate,
            round_steps=round_steps,
            schedule_step=step,
            schedule_tick=tick,
        )

    def push(self, push: Push, tensors: Tensors, metrics: Mapping[str, float]) -> None:
        """Apply a push whole, once. `tensors` have passed `guards.check_entries`, and are overwritten."""
        record = self.ledger.identify(push)
        if 1 <= push.seq <= record.progress.seq:
            self.counters["duplicate"] += 1
            return
        staleness, first = self._check_turn(push, record), self.ledger.begins_epoch(record)
        metric_state = {name: tensors.pop(name) for name in (STATE, DESCRIPTION) if name in tensors}
        for key in [key for key in self.layout.by_key if int8.SCALES.format(key) in tensors]:
            tensors[key] = int8.decode(key, tensors)
        current, now = self.weights.current, self.clock()
        norm, clip = self._guard.inspect(push, tensors, current.tensors, current.square)

        last = not push.offset and push.epoch is not None and push.epoch == self.plan.epochs
        version, round_ = None, self._round
        self._tame &= norm < TAME_NORM
        in_place = self._tame and current.square < TAME_NORM**2 and not (self._slots_shared or self._slots_lent)
        share, workers = self.ledger.share(push, record, now)
        if self.plan.synchronous:
            round_ = round_.plus(self.layout, push.worker, tensors, push.rows, last)
            if round_.complete(self.ledger, self.epoch_barrier.ahead):
                version, round_ = self._merge_round(round_, round_.mean, in_place=in_place), Round()
        else:
            damping = min(1.0, 2 * workers / max(staleness, 1))
            step = Step(share, workers, damping, last=last or self._lone, in_place=in_place)
            if len(self.layout.merged) > len(self.layout.trainable):  # It has moving statistics.
                step = replace(step, recent_share=self.ledger.share(push, record, now, recent=True)[0])
            version = current.merged(self.layout, self.plan.optimizer, tensors, step)

        # Nothing above changed any state, and nothing below can fail.
        if self.weights.trained_well_from(push.base):
            self._rollbacks_here = 0
        if version:
            self._slots_shared &= any(slots is version.slots.get(key) for key, slots in current.slots.items())
            self.weights.commit(version)
        self._round = round_
        self.ledger.count(push, record, now)
        record.staleness = staleness
        self._guard.remember(norm, push.rows)
        if workload := self.plan.workload:
            planned = workload.steps(record.progress.rows or push.rows) * (self.plan.epochs or 1)
            done, drift = workload.steps_done(record.progress), drift_of(norm, current.square)
            self.rounds.pushed(push, drift=drift, share=share, done=done, planned=planned)
        if push.epoch is not None:
            if self.plan.workload and push.epoch <= (self.plan.epochs or 0):  # Otherwise no driver will ask for it.
                self.history.add_state(push.epoch, push.worker, metric_state, first=first)
            self.history.add_within(self.plan.epochs, push.epoch, metrics, push.rows)
        self.epoch_barrier.keep(self.ledger, self.weights.current)
        moved = version.step if version else None
        self.observer.applied(push, record, metrics.get("loss"), norm=norm, step=moved, seconds=self.clock() - now)
        self.counters["applied"] += 1
        if clip < 1:
            self.counters["clipped"] += 1
            self.note("clipped", push.worker, f"its push was scaled by {clip:.2g}: far larger than recent ones")

    def push_rows(self, push: RowPush, tensors: Tensors) -> None:
        vector_pushes.apply(self, push, tensors)

    def release_epoch(
        self, epoch: int, decision: EpochDecision, metrics: Mapping[str, float], assigned: Tensors | None = None
    ) -> None:
        """The driver is done with an epoch. It adds `metrics`, such as the validation loss, and callbacks' weights."""
        if self.epoch_barrier.accept(epoch, decision.learning_rate):
            self.history.add(epoch, metrics, 1)
            if assigned:
                self.weights.assign(self.layout, assigned)
                self.epoch_barrier.assigned |= assigned.keys()
            self.closed |= decision.stop

    def reject(self, worker: str | None, refusal: Refusal) -> None:
        self.counters["rejected"] += 1
        self.observer.refused(refusal)
        self.note(refusal.code, worker, f"its push was refused: {refusal}", refusal.tensor)

    def note(self, kind: str, worker: str | None, message: str, tensor: str | None = None) -> None:
        """Add an event, which the driver shows as a warning."""
        when = {"number": self.events[-1]["number"] + 1 if self.events else 1, "seconds": round(self.seconds, 3)}
        self.events.append({**when, "kind": kind, "worker": worker, "message": message, "tensor": tensor})

    def fail(self, failure: Failure) -> None:
        """A worker threw a round away. Decide whether the merged weights are to blame, and whether to go on."""
        self.check_open()
        record = self.ledger.identify(failure)
        self._check_exists(failure.base)
        if failure.once is not None and failure.once == record.last_failure:
            return
        self.ledger.saw(failure.worker, record, self.clock())
        record.base, record.last_failure, record.failed = None, failure.once, self.clock()
        what = f"epoch {failure.epoch}: {failure.reason}"
        self.note("round_failed", failure.worker, f"it lost a round of {what}", failure.tensor)
        if self.weights.discarded(failure.base):
            return
        record.strikes += 1
        if failure.base > self.weights.good.number and (failure.untouched or record.strikes >= 2):
            self._roll_back(failure.worker)
        if record.strikes >= MAX_STRIKES or self._rollbacks_here >= MAX_ROLLBACKS:
            if self.weights.current.number != self.weights.good.number:
                self._roll_back(failure.worker)
            self.give_up("diverged", f"Worker {failure.worker} keeps failing in {what}")

    def close(self) -> None:
        """Admit nothing more. What an open synchronous round has gathered goes into the weights."""
        self.closed = True
        if self._round.members:
            self._close_round()

    def check_open(self) -> None:
        if self.closed:
            raise Refusal("run_closed", self.failure or "the run has ended")

    def give_up(self, code: str, why: str) -> None:
        self.failure_code, self.failure, self.closed = code, why, True

    def check_next(self, push: Update, last_seq: int) -> None:
        if push.rows < 1:
            raise Refusal("bad_field", "rows must be 1 or more")
        if push.seq != last_seq + 1:
            raise Refusal("wrong_seq", f"worker {push.worker}'s next seq is {last_seq + 1}")
        if self.failure:
            self.check_open()

    def snapshot(self, held: contextlib.ExitStack | None = None, *, slots: bool = True, fixed: bool = True) -> Snapshot:
        """With `held`, the tables are not copied, and it can be encoded only until that ends."""
        if slots and held:
            self._slots_lent += 1
            held.callback(lambda: setattr(self, "_slots_lent", self._slots_lent - 1))
        elif slots:
            self._slots_shared = True
        current, good = self.weights.current, self.weights.good
        if self._round.members:  # The ledger has counted these pushes, so the saved weights must hold them.
            with contextlib.suppress(Refusal):
                current = self._merge_round(self._round, copy.deepcopy(self._round.mean))
        moments = current.slots if slots else {}
        return Snapshot(
            layout=self.layout,
            weights=self.tensors_of(current, fixed=fixed, keyframe=None)[0],
            good={key: value for key, value in good.tensors.items() if value is not current.tensors[key]},
            optimizer=type(self.plan.optimizer).__name__,
            slots={f"{key}/{name}": value for key, some in moments.items() for name, value in some.items()},
            version=self.weights.current.number,  # The next number is for the whole round, not for a part.
            seed=self._seed,
            workers=self.plan.workers,
            epoch=self.ledger.closed_epoch(),
            progress={name: copy.copy(record.progress) for name, record in self.ledger.records.items()},
            shards=self.ledger.shard_progress(),
            history=copy.deepcopy(self.history),
            counters=dict(self.counters),
            tables=self.tables.contents(held, slots=slots),
            table_version=self.tables.version,
            fingerprint=self._fingerprint,
        )

    @property
    def _lone(self) -> bool:
        """Whether one worker's rounds are the server's own choice. Cutting its training up must then not change it."""
        return self.plan.workers == 1 and self.rounds.steps is not None and self.plan.optimizer.learning_rate is None

    def _note_shortfall(self, merged: float, reported: float) -> None:
        """Only of the final weights. The last worker of a wave cannot tell that another wave is to come."""
        if self._shortfall_noted or self.ledger.closed_epoch() < (self.plan.epochs or 0):
            return
        self._shortfall_noted = True
        remedy = "fewer workers or a lower learning rate" if self.rounds.steps else 'frequency="auto"'
        message = (
            f"the merged model is clearly worse than the workers reported: its loss on training rows is {merged:.4g}, "
            f"against their {reported:.4g}. Evaluate it before you use it, and try {remedy}"
        )
        self.note("worse_merged", None, message)

    def _check_turn(self, push: Push, record: Record) -> int:
        self.check_next(push, record.progress.seq)
        if push.worker in self._round.members:
            raise Refusal("wrong_seq", f"worker {push.worker} has already pushed in this synchronous round")
        self.ledger.check_rows(push)
        self._check_base(push.base)
        staleness, bound = self.weights.current.number - push.base, self.plan.max_staleness
        if bound is not None and staleness > bound:
            raise Refusal("too_stale", f"its base is {staleness} versions old, and the bound is {bound}")
        return staleness

    def _check_exists(self, base: int) -> None:
        if base > self.weights.current.number:
            raise Refusal("wrong_base", f"there is no version {base} yet")

    def _check_base(self, base: int) -> None:
        self._check_exists(base)
        if self.weights.discarded(base):
            raise Refusal("rolled_back", f"version {base} has been rolled back")

    def _merge_round(self, round_: Round, mean: Tensors, *, in_place: bool = False) -> Version:
        active = [name for name, record in self.ledger.records.items() if not self.ledger.finished(record)]
        share = len(round_.members) / len(round_.members.union(active))
        last = round_.last or share < 1 or self._lone
        step = Step(share, len(round_.members), last=last, whole_round=True, in_place=in_place)
        return self.weights.current.merged(self.layout, self.plan.optimizer, mean, step)

    def _close_round(self) -> None:
        round_, self._round = self._round, Round()
        try:
            self.weights.commit(self._merge_round(round_, round_.mean))
        except Refusal as refusal:  # Not the fault of the join or flush that happens to close the round.
            self.note(refusal.code, None, f"a synchronous round was dropped: {refusal}", refusal.tensor)

    def _roll_back(self, worker: str) -> None:
        message = f"the weights failed it, and were rolled back to version {self.weights.good.number}"
        self.weights.roll_back()
        self._round = Round()
        self._rollbacks_here += 1
        self.counters["rollbacks"] += 1
        self.note("rollback", worker, message)
