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
from sparktrain.protocol.claims import Claim, Grant, ShardsReady
from sparktrain.protocol.layout import Weight
from sparktrain.protocol.messages import (
    Beat,
    EpochDecision,
    Failure,
    Guidance,
    Join,
    LocalState,
    Pull,
    Push,
    Refusal,
    Update,
)
from sparktrain.protocol.metrics import DESCRIPTION, STATE
from sparktrain.protocol.slicing import Slicing
from sparktrain.protocol.tensors import Tensors
from sparktrain.state.decisions import NO_PARTS, Decisions, Parts
from sparktrain.state.epoch_barrier import EpochBarrier
from sparktrain.state.ledger import Ledger, Record
from sparktrain.state.merging.guards import Guard, clearly_above, require_finite
from sparktrain.state.merging.local_state import MeanState
from sparktrain.state.merging.merger import Merger
from sparktrain.state.merging.weights import Version
from sparktrain.state.plan import Plan
from sparktrain.state.scheduling.rounds import RoundPlanner
from sparktrain.state.scheduling.schedule import ScheduleClock
from sparktrain.state.scheduling.scheduler import Scheduler
from sparktrain.state.slice import Slice
from sparktrain.state.snapshot import COUNTERS, Snapshot

MAX_STRIKES = 6  # Failed rounds in a row, each at half the rate of the one before, that end the run.
MAX_ROLLBACKS = 5  # Returns to the same weights that end the run.
MAX_EVENTS = 100


class Observer:
    """Hears what a run has done, and cannot steer it. This one ignores it all; the server's is a `Monitor`."""

    def beat(self, beat: Beat, record: Record) -> None: ...

    def applied(self, push: Push, record: Record, loss: float | None, *, norm: float, seconds: float) -> None: ...

    def merged(self, version: Version) -> None: ...

    def refused(self, refusal: Refusal) -> None: ...


class RunState:
    def __init__(self, plan: Plan, start: Snapshot, clock: Callable[[], float]) -> None:
        self.plan, self.layout, self.clock = plan, start.layout, clock
        self.slicing, self.decisions = Slicing(self.layout, plan.servers), Decisions(plan.servers)
        self.slice = Slice(plan, start, self.slicing.layouts[0])
        self.weights, self.tables = self.slice.weights, self.slice.tables
        self.ledger = Ledger(plan, start, self.note)
        self._scheduler: Scheduler | None = None  # From when the shards are ready.
        self.history, self.local_state = copy.deepcopy(start.history), MeanState(start.local_state)
        self.counters = dict.fromkeys(COUNTERS, 0) | start.counters | dict(plan.background.counters)
        self.tables.pushes.update(plan.background.row_pushes)
        self.observer = Observer()
        self.events = deque(plan.background.events, maxlen=MAX_EVENTS)
        self._began = clock() - plan.background.seconds
        self.ended: float | None = None  # When the driver told the run's ending.
        self.closed = False
        self.failure: str | None = None
        self.failure_code: str | None = None  # If it is the server that gave up, a code of the status.
        self._seed, self._fingerprint = start.seed, start.fingerprint
        self._guard = Guard(self.slicing.layout, gradients=isinstance(plan.optimizer, optimizers.GradientOptimizer))
        self._rollbacks_here = 0
        self.epoch_barrier = EpochBarrier(plan.barrier_plan, self.decisions)
        self.epoch_barrier.keep(self.ledger, self.weights.current)
        self.merger = Merger(
            plan, self.slice, self.decisions, self.ledger, self.epoch_barrier, lambda one: self.observer.merged(one)
        )
        self.rounds = self._round_planner()
        self.schedule = ScheduleClock(plan.workload, self.ledger, functools.partial(self.note, "schedule_over", None))

    @property
    def changing(self) -> list[Weight]:
        """The weights that a worker cannot take from its own copy of the model."""
        assigned = self.epoch_barrier.assigned
        return [one for one in self.slice.layout.weights if one.role != "fixed" or one.key in assigned]

    @property
    def seconds(self) -> float:
        """Since the run began, and until its ending."""
        return (self.clock() if self.ended is None else self.ended) - self._began

    @property
    def scheduler(self) -> Scheduler:
        if not self._scheduler:
            raise Refusal("bad_field", "this run has no shards")
        return self._scheduler

    @property
    def slots_are_needed(self) -> bool:
        """By the driver, which validates an epoch on Spark."""
        barrier = self.epoch_barrier
        return barrier.needs_slots and barrier.done < self.ledger.closed_epoch() < (self.plan.epochs or 0)

    def set_shards(self, ready: ShardsReady, sizes: Sequence[int]) -> None:
        """From the driver, once; or from each node."""
        if not self._scheduler:
            self._scheduler = Scheduler(self.plan, self.ledger, self._seed, ready, sizes, self.note)
            if self._scheduler.rewound:
                self.history.forget_after(self.ledger.closed_epoch())
            self.plan = replace(self.plan, workers=self.ledger.workers)
            self.rounds = self._round_planner()
        closed = self.ledger.closed_epoch()
        if self._scheduler.add_shards(ready, sizes):
            self.history.forget_worker(ready.node or "", after=closed)
        self._fingerprint = self._fingerprint or ready.fingerprint
        self.rounds.check_length(self.ledger.records[ready.node or "0"].progress.rows or 0, self.plan.epochs or 0)
        self.merger.reconsider(self.clock())
        self.close_group_if_due()
        self._keep_closed_epochs()

    def claim(self, claim: Claim, *, again: bool = False) -> Grant:
        self.check_open()
        if not again:
            self.ledger.heard(self.clock())
        grant = self.scheduler.claim(claim, self.clock(), self.epoch_barrier.last_open_epoch)
        self.epoch_barrier.keep(self.ledger, self.weights.current)  # An epoch with no rows closes as it opens.
        self.merger.reconsider(self.clock())
        return Grant(state="fetch") if grant.state == "wait" and not claim.have and self.slots_are_needed else grant

    def join(self, join: Join) -> Record:
        self.check_open()
        before = known.generation if (known := self.ledger.records.get(join.worker)) else 0
        record = self.ledger.join(join, self.clock())
        if self._scheduler:
            self._scheduler.joined(join.worker, record, is_new_attempt=record.generation != before)
        self._fingerprint = self._fingerprint or join.fingerprint
        self._keep_closed_epochs()
        return record

    def beat(self, beat: Beat) -> None:
        record = self.ledger.beat(beat, self.clock())
        if beat.merged_loss is not None and beat.loss is not None:
            self._fail_for_shortfall(beat.merged_loss, beat.loss)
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
        self.merger.returning.discard(pull.worker)
        if self.ledger.finished(record):
            record.held, record.base = 0, None
            return current
        if pull.base is None and self.epoch_barrier.holds(record):
            # Not in the line of the staleness bound, where others would wait for it.
            record.held, record.base = 0, None
            return None
        if pull.worker in self.merger.group.members:
            if self.plan.synchronous:  # Any other group closes in a moment, so its members count as running.
                self._hold(record)
            return None
        bound, merging = self.plan.max_staleness if pull.base is None else None, bool(self.merger.group.members)
        if bound is not None and not self.ledger.within_bound(record, current.number, bound, now, merging=merging):
            self._hold(record)
            return None
        record.held, record.base, record.began = 0, current.number, now if record.base is None else record.began
        self.schedule.settle()
        return current

    def tensors_of(
        self, version: Version, *, fixed: bool, caller: Pull | Push | None = None
    ) -> tuple[Tensors, int | None]:
        """What a reply holds. If the caller asks for few bits, also the keyframe that they count from."""
        tensors = {one.key: version.tensors[one.key] for one in (self.slice.layout.weights if fixed else self.changing)}
        few_bits = self._few_bits(caller)
        return self.slice.in_few_bits(version, tensors, *few_bits) if few_bits else (tensors, None)

    def offer(self, epoch: int | None, caller: Pull | Push | None) -> None:
        """Have the followers do as `tensors_of`, with an epoch's weights or the current ones."""
        self.decisions.add("offer_weights", epoch=epoch, few_bits=self._few_bits(caller))

    def _few_bits(self, caller: Pull | Push | None) -> tuple[str, int, float] | None:
        if caller is None or caller.keyframe is None:
            return None
        return caller.compression, caller.keyframe, self.merger.rounds

    def guidance(self, worker: str | None) -> Guidance:
        """The round length and learning rate that are sent to a worker with each pull."""
        round_steps = self.rounds.steps
        if self.plan.synchronous and worker is not None and self.ledger.account:
            round_steps = self.rounds.synchronous_steps(self.ledger.account, worker, self.weights.current.number)
        elif round_steps and self._scheduler:
            round_steps = math.ceil(round_steps * self._scheduler.round_share(worker))
        step, tick = self.schedule.read() or (None, None)
        return Guidance(
            running=self.ledger.count_running(self.clock()),
            learning_rate=self.epoch_barrier.learning_rate,
            rate_factor=self.merger.rate.value if self.plan.workload else None,
            round_steps=round_steps,
            schedule_step=step,
            schedule_tick=tick,
        )

    def push(self, push: Push, tensors: Tensors, metrics: Mapping[str, float], parts: Parts = NO_PARTS) -> None:
        """Add a push to the open group whole, once. `tensors` have passed `check_entries`, and are overwritten."""
        record = self.ledger.identify(push)
        if 1 <= push.seq <= record.progress.seq:
            self.counters["duplicate"] += 1
            return
        staleness = self._check_turn(push, record)
        metric_state = {name: tensors.pop(name) for name in (STATE, DESCRIPTION) if name in tensors}
        now = self.clock()  # Before the checks, whose time counts as part of applying the push.
        squares, reports = self.slice.measure(tensors, verified=push.verified), parts.accepted()
        all_squares = squares | {key: value for report in reports for key, value in report.squares.items()}
        weights_square = self.weights.current.square + sum(report.square for report in reports)
        clip = self._guard.judge(push, tensors, all_squares, weights_square)
        norm, loss = clip * math.sqrt(math.fsum(all_squares.values())), metrics.get("loss")
        member, version = self.merger.member(push, record, loss, now), self.weights.current.number
        prepared = self.merger.prepare(self.slice.plus(push.worker, member, tensors, squares, clip), now)

        # Nothing above changed any state, and nothing below can fail.
        self.decisions.add("add", upload=parts.upload, worker=push.worker, rows=push.rows, clip=clip)
        if self.weights.trained_well_from(push.base):
            self.decisions.add("trained_well_from", base=push.base)
            self._rollbacks_here = 0
        self.ledger.count(push, record, now)
        if self._scheduler:
            self._scheduler.commit(push, version + 1, self.weights.good.number)
        record.staleness, record.round_seconds = staleness, member.seconds
        self.merger.accept(prepared, now)
        self._guard.remember(norm, push.rows)
        if workload := self.plan.workload:
            planned = workload.steps(record.progress.rows or push.rows) * (self.plan.epochs or 1)
            self.rounds.pushed(push, share=member.share, done=workload.steps_done(record.progress), planned=planned)
        if push.epoch is not None:
            if self.plan.workload and push.epoch <= (self.plan.epochs or 0):  # Otherwise no driver will ask for it.
                self.history.add_state(push.epoch, push.worker, metric_state)
            self.history.add_within(self.plan.epochs, push.epoch, metrics, push.rows)
        self._keep_closed_epochs()
        self.observer.applied(push, record, loss, norm=norm, seconds=self.clock() - now)
        self.counters["applied"] += 1
        if clip < 1:
            self.counters["clipped"] += 1
            self.note("clipped", push.worker, f"its push was scaled by {clip:.2g}: far larger than recent ones")

    def close_group(self) -> None:
        """Merge what the open group has gathered."""
        try:
            self.merger.close(self.clock())
        except Refusal as refusal:  # Not the fault of whatever happens to close the group.
            self.note(refusal.code, None, f"a group of pushes was dropped: {refusal}", refusal.tensor)

    def close_group_if_due(self) -> None:
        """Time alone closes a group, so call this for each worker that waits for one."""
        if self.merger.is_due(self.clock()):
            self.close_group()

    def flush(self) -> None:
        """Have the weights hold every push so far, unless that would break up a synchronous group."""
        if not self.plan.synchronous:
            self.close_group()

    def take_local_state(self, sent: LocalState, tensors: Tensors) -> None:
        """Also once the run is closed, which is when a worker learns that a callback has stopped it."""
        self.ledger.identify(sent)
        if self.failure:
            self.check_open()
        self.local_state.add(sent, tensors)

    def release_epoch(
        self,
        epoch: int,
        decision: EpochDecision,
        metrics: Mapping[str, float],
        assigned: Tensors | None = None,
        parts: Parts = NO_PARTS,
    ) -> None:
        """The driver is done with an epoch. It adds `metrics`, such as the validation loss, and callbacks' weights."""
        require_finite(self.slice.layout, assigned := assigned or {})
        parts.accepted()
        if self.epoch_barrier.accept(epoch, decision.learning_rate):
            self.history.add(epoch, metrics, 1)
            if assigned or parts.upload:
                self.weights.assign(self.slice.layout, assigned)
                self.decisions.add("assign", upload=parts.upload)
                self.epoch_barrier.assigned |= assigned.keys()
            self.closed |= decision.stop
            if self.epoch_barrier.needs_slots:  # No worker is to blame for its silence meanwhile.
                self.ledger.last_heard = -math.inf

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
        what = f"epoch {self.plan.background.initial_epoch + failure.epoch}: {failure.reason}"
        self.note("round_failed", failure.worker, f"it lost a round of {what}", failure.tensor)
        if self.weights.discarded(failure.base):
            return
        record.strikes += 1
        self.merger.rate.halve()
        if failure.base > self.weights.good.number and (failure.untouched or record.strikes >= 2):
            self._roll_back(failure.worker)
        if record.strikes >= MAX_STRIKES or self._rollbacks_here >= MAX_ROLLBACKS:
            if self.weights.current.number != self.weights.good.number:
                self._roll_back(failure.worker)
            self.give_up("diverged", f"Worker {failure.worker} keeps failing in {what}")

    def close(self) -> None:
        """Admit nothing more. What an open group has gathered goes into the weights."""
        self.closed = True
        self.close_group()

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
        """With `held`, the tables are not copied, and it can be encoded only until that ends.

        It has this server's slice. The followers offer theirs under the last of the `decisions`.
        """
        self.flush()
        version, step = self.weights.current, None
        if self.merger.group.members:  # The ledger has counted an open group's pushes, so these must hold them.
            with contextlib.suppress(Refusal):
                version, step = self.merger.preview()
        self.decisions.add("offer_snapshot", slots=slots, preview=step and (step.share, step.last))
        return replace(
            self.slice.snapshot(version, held, slots=slots),
            layout=self.layout,
            weights=self.tensors_of(version, fixed=fixed)[0],
            local_state=self.local_state.tensors if slots else {},
            version=self.weights.current.number,  # The next number is for the whole group, not for a part.
            seed=self._seed,
            workers=self.plan.workers,
            epoch=self.ledger.closed_epoch(),
            progress={name: copy.copy(record.progress) for name, record in self.ledger.records.items()},
            shards=self.ledger.account.progress() if self.ledger.account else self.ledger.stored,
            history=copy.deepcopy(self.history),
            counters=dict(self.counters),
            table_version=self.tables.version,
            fingerprint=self._fingerprint,
        )

    def _hold(self, record: Record) -> None:
        """The worker may be waiting for a round that will never end."""
        self.ledger.hold(record)
        if self._scheduler and self._scheduler.replace_absent(self.clock()):
            self.merger.reconsider(self.clock())

    def _round_planner(self) -> RoundPlanner:
        return RoundPlanner(self.plan.workload, self.plan.workers, functools.partial(self.note, "long_rounds", None))

    def _fail_for_shortfall(self, merged: float, own: float) -> None:
        """Only for the final weights. A worker that came late does not know how far the loss has fallen in the run."""
        if self.failure or self.epoch_barrier.keeps_best or self.ledger.closed_epoch() < (self.plan.epochs or math.inf):
            return
        first, _ = self.history.means.get(1, {}).get("loss", (own, 0))
        if merged > clearly_above(own, first):
            why = f"its loss on training rows is {merged:.4g}, against their {own:.4g}"
            self.give_up("worse_merged", f"The merged model is clearly worse than the workers' own: {why}")

    def _keep_closed_epochs(self) -> None:
        """The weights of an epoch that the driver is to see, and those of the last, hold all its pushes."""
        if self.epoch_barrier.is_due(self.ledger) or self.ledger.closed_epoch() == self.plan.epochs:
            self.flush()
        self.epoch_barrier.keep(self.ledger, self.weights.current)

    def _check_turn(self, push: Push, record: Record) -> int:
        self.check_next(push, record.progress.seq)
        if push.worker in self.merger.group.members:
            raise Refusal("wrong_seq", f"worker {push.worker} has a push in the open group, and must pull first")
        if self._scheduler:
            self._scheduler.check_claimed(push)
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

    def _roll_back(self, worker: str) -> None:
        message = f"the weights failed it, and were rolled back to version {self.weights.good.number}"
        if self._scheduler:
            self._scheduler.discard_since(self.weights.good.number, worker)
        self.weights.roll_back()
        self.decisions.add("roll_back")
        self.epoch_barrier.roll_back(self.ledger, self.weights.current)
        self.merger.drop()
        self._rollbacks_here += 1
        self.counters["rollbacks"] += 1
        self.note("rollback", worker, message)
