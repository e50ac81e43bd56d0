"""The ledger of workers: who is present, how far each has come, and which attempt speaks for it.

On Spark, the cluster manager numbers a worker's attempts. A node's process gets its number by opening a session.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import sparktrain
from sparktrain.protocol.messages import Beat, Caller, Join, Push, Refusal
from sparktrain.protocol.nodes import SessionRequest, SessionResult
from sparktrain.protocol.status import ResumePosition, SessionState
from sparktrain.state.plan import Plan
from sparktrain.state.scheduling.account import Account
from sparktrain.state.snapshot import Snapshot, WorkerProgress

MAX_WORKERS = 10_000
SILENT_SECONDS = 30.0  # A worker sends a beat every few seconds. After this long without one, it is not running.
ABSENT_SECONDS = 10.0  # After this long, others may take its rows, or another process may take a node's place.
FAILING_SECONDS = 120.0  # A worker that gets this far with a round that it had lost is no longer failing.
DEAF_SECONDS = 8.0  # If nobody is heard for this long, it is the server or the network that is absent.
PEER_ROUNDS = 3  # A worker that has finished stays a peer for this many rounds of each worker that has not.
_NO_BEAT = Beat(worker="none")

Note = Callable[[str, str | None, str], None]  # Takes an event's kind, its worker and its message.


@dataclass(frozen=True)
class Session:
    """A node's process, which holds a worker for as long as it keeps asking."""

    last: SessionRequest
    attempt: int  # To join with. It rises with each process that holds the worker, so nobody's clock matters.
    renewed: float

    def alive(self, now: float) -> bool:
        return not self.last.leaving and now - self.renewed <= ABSENT_SECONDS

    def state(self, now: float) -> SessionState:
        if self.alive(now):
            return "done" if self.last.done else "open"
        return "left" if self.last.leaving else "expired"


@dataclass
class Record:
    progress: WorkerProgress = field(default_factory=WorkerProgress)
    generation: int = 0  # 0 until it joins.
    attempt: int | None = None
    host: str | None = None
    seen: float = float("-inf")
    busy_seconds: float = 0.0  # Spent training, as opposed to starting or waiting.
    round_rows: int = 0
    # When it joined and when it last pushed, as counts of all pushes; the latest few, oldest first.
    marks: list[int] = field(default_factory=list)
    base: int | None = None  # The version that it is training from, while it is.
    began: float = -math.inf  # When it was given that version.
    round_seconds: float | None = None  # From then to its push, in its last round. None if it does not time its rounds.
    held: int = 0  # While it waits for other workers before it may train on, its number in the line.
    staleness: int = 0
    strikes: int = 0  # Rounds failed in a row.
    last_failure: str | None = None
    failed: float | None = None  # When it lost a round, if nothing of its has been applied since.
    beat: Beat = _NO_BEAT  # Its last.
    asked: float = float("-inf")  # When it last did more than beat.
    away: bool = False  # No rows are set aside for it, until it claims some.
    idle: bool = False  # It has none, and waits for some.
    fenced: bool = False  # Its claim was taken from it, and it has not joined since.

    @property
    def epochs_done(self) -> float:
        """With what it has trained and not yet pushed."""
        return max(self.progress.epochs_done, self.beat.epochs_done)

    @property
    def unpushed_rows(self) -> float:
        if self.beat.rows_trained is not None:
            return max(0, self.beat.rows_trained - self.progress.rows_trained)
        return (self.epochs_done - self.progress.epochs_done) * (self.progress.rows or 0)

    def rewind(self, epoch: int) -> None:
        """Go back to the end of `epoch`."""
        done = self.progress
        done.epoch, done.offset = epoch, 0
        done.row_epoch, done.row_offset = min(done.row_epoch, epoch), 0
        self.beat = replace(self.beat, epochs_done=0.0)

    def resume_position(self, back_off: float = 1.0) -> ResumePosition:
        """Where an attempt that has just joined goes on from."""
        done = self.progress
        return ResumePosition(
            generation=self.generation,
            seq=done.seq + 1,
            epoch=done.epoch,
            offset=done.offset,
            row_seq=done.row_seq + 1,
            row_epoch=done.row_epoch,
            row_offset=done.row_offset,
            back_off=back_off,
        )

    @property
    def guest(self) -> bool:
        """It has called, but has neither joined nor named an epoch, so no epoch can wait for it."""
        called = self.progress.seq > 0 or self.seen > float("-inf")
        return called and not (self.generation or self.progress.epoch or self.progress.offset)


class Ledger:
    """In a fit, the `account` says what is trained. A standalone server has none, and takes its clients' word."""

    def __init__(self, plan: Plan, start: Snapshot, note: Note) -> None:
        self.run, self.workers, self.epochs, self._note = plan.run, plan.workers, plan.epochs, note
        self.account: Account | None = None
        # The checkpoint's account, which stands in until the shards are ready.
        self.stored, self._stored_epoch = start.shards if plan.workload else None, start.epoch
        self.records = {name: Record(replace(done)) for name, done in start.progress.items()}
        # The last that a node opened for each worker. Apart from the records, since no epoch waits for a mere session.
        self.sessions: dict[str, Session] = {}
        self._pushes = 0
        self._line = itertools.count(1)
        self.rewinds = 0
        self.last_heard = self._hearing_since = -math.inf

    def open_account(self, account: Account, workers: int) -> None:
        """The rows may be too few for all the workers that were planned."""
        for index in range(workers, self.workers):
            self.records.pop(str(index), None)
        for index in range(workers):
            self.records.setdefault(str(index), Record()).rewind(account.closed)
        self.account, self.workers = account, workers

    def join(self, join: Join, now: float) -> Record:
        """Let this attempt speak for the worker, and fence every earlier one."""
        record = self._find(join)
        if join.version:
            _require_same_version(join.version)
        if join.attempt is None or join.attempt != record.attempt:
            earlier = join.attempt is not None and record.attempt is not None and join.attempt < record.attempt
            if earlier and not (join.takeover and now - record.seen > SILENT_SECONDS):
                raise Refusal("superseded", f"a later attempt has joined as worker {join.worker}")
            record.generation += 1
            record.attempt, record.host, record.base, record.held = join.attempt, join.host, None, 0
            record.marks, record.failed = [self._pushes], None
        if not self.account:
            self._take_rows(join, record)
        record.asked = now
        return self.saw(join.worker, record, now)

    def _take_rows(self, join: Join, record: Record) -> None:
        """A client that comes back with other rows goes back as far as it takes for none to be left out."""
        done, closed = record.progress, self.closed_epoch()
        if join.rows_digest and done.rows_digest not in (None, join.rows_digest) and done.epochs_done > closed:
            record.rewind(closed)
            self.rewinds += 1
            message = f"its rows are not the ones that it had, so it goes back to the start of epoch {closed + 1}"
            self._note("rewound", join.worker, message)
        done.rows_digest = join.rows_digest
        if join.rows is not None:
            done.rows, done.rows_skipped = join.rows, join.rows_skipped

    def renew(self, request: SessionRequest, now: float) -> SessionResult:
        """Open, renew or end a node's session. A process that is alive never loses its worker to another."""
        if request.worker not in map(str, range(self.workers)):
            raise Refusal("bad_field", f"worker must be from 0 to {self.workers - 1}")
        _require_same_version(request.version)
        session = self.sessions.get(request.worker)
        own = session is not None and session.last.process == request.process
        if session and own and session.last.leaving:  # This request was overtaken by the process's last.
            return "left"
        if not own and request.leaving:
            return "left"
        if session and not own and session.alive(now):
            return "taken"
        attempt = (session.attempt if session else 0) + (not own)
        self.sessions[request.worker] = Session(request, attempt, now)
        return "left" if request.leaving else "seated"

    def identify(self, caller: Caller) -> Record:
        """The caller's record, if the caller is the attempt that speaks for it. Changes nothing."""
        record = self._find(caller)
        if (caller.generation or 0) != record.generation:
            raise Refusal(
                "superseded",
                f"worker {caller.worker} is at generation {record.generation}, not {caller.generation or 0}",
            )
        return record

    def beat(self, beat: Beat, now: float) -> Record:
        record = self.saw(beat.worker, self.identify(beat), now)
        self.heard(now)
        if beat.steps != record.beat.steps or beat.startup_seconds > record.beat.startup_seconds:
            record.asked = now  # It has trained a step, or its rows are still arriving.
        record.beat = beat
        return record

    def heard(self, now: float) -> None:
        """Of any worker, by a request that has just arrived."""
        if now - self.last_heard > DEAF_SECONDS:
            self._hearing_since = now
        self.last_heard = now

    def hearing_seconds(self, now: float) -> float:
        """For how long the server would have heard a worker that had spoken."""
        return 0.0 if now - self.last_heard > DEAF_SECONDS else now - self._hearing_since

    def saw(self, name: str, record: Record, now: float) -> Record:
        if record.base is not None:
            record.busy_seconds += now - record.seen
        record.seen = now
        self.records[name] = record
        return record

    def hold(self, record: Record) -> None:
        record.held, record.base = record.held or next(self._line), None

    def within_bound(self, record: Record, version: int, bound: int, now: float, *, merging: bool) -> bool:
        """Whether one more round can start with no push, of it or of those under way, staler than `bound`.

        At worst the oldest round under way lands after all the others. Holding a worker back before it trains,
        instead of refusing its push afterwards, wastes no work. Those that have waited longer count as under way,
        or a worker that has just pushed would take every turn itself. `merging` says that a group is open, which
        will make one more version.
        """
        if record.base is not None:  # It has been let in already, and the others have allowed for it.
            return True
        others = [other for other in self.records.values() if other is not record and self.running(other, now)]
        bases = [other.base for other in others if other.base is not None]
        bases += [version for other in others if 0 < other.held < (record.held or math.inf)]
        return version - min(bases, default=version) + len(bases) + merging <= bound

    def count(self, push: Push, record: Record, now: float) -> None:
        progress = record.progress
        progress.seq, progress.rows_trained = push.seq, progress.rows_trained + push.rows
        progress.epoch, progress.offset = push.position or (progress.epoch, progress.offset)
        self._pushes += 1
        record.marks = [*record.marks, self._pushes][-PEER_ROUNDS:]
        self.saw(push.worker, record, now)
        record.round_rows, record.strikes, record.base, record.held = push.rows, 0, None, 0
        record.failed, record.asked = None, now

    @property
    def is_pool(self) -> bool:
        """Whether work follows speed. Otherwise the run waits for its slowest worker."""
        return bool(self.account and not self.account.pinned)

    def finished(self, record: Record) -> bool:
        if self.account:
            return self.account.closed >= (self.epochs or 0)
        return record.progress.rows == 0 or (self.epochs is not None and record.progress.epoch >= self.epochs)

    def takes_part(self, record: Record) -> bool:
        """Whether the worker has a share of the epochs that are left."""
        return not (record.away or record.guest or record.progress.rows == 0 or self.finished(record))

    def running(self, record: Record, now: float) -> bool:
        return record.generation > 0 and now - record.seen <= SILENT_SECONDS and self.takes_part(record)

    def count_running(self, now: float) -> int:
        return sum(self.running(record, now) for record in self.records.values())

    def peers(self, record: Record, now: float) -> list[Record]:
        """The other workers that are moving the same weights.

        Those that have only just stopped count too. Otherwise the last pushes of a run would be applied whole, and one
        worker's noise would replace the average of them all.
        """
        since = record.marks[0] if record.marks else 0
        return [
            other
            for other in self.records.values()
            if other is not record and (self.running(other, now) or (other.round_rows and other.marks[-1] > since))
        ]

    def share(self, push: Push, record: Record, now: float, frequency: str | int | None) -> float:
        """The part of a round of all workers that this push is. It weighs as its worker's rows do."""
        if self.account and frequency == "epoch":
            return min(1.0, push.rows / self.account.rows)
        own_rows, others = record.progress.rows, []
        for peer in self.peers(record, now):
            if self.is_pool and frequency != "auto":  # Rounds are equally long.
                others.append(1.0)
            elif own_rows and peer.progress.rows is not None:
                others.append(peer.progress.rows / own_rows)
            else:
                others.append((peer.round_rows or push.rows) / push.rows)
        if not record.generation:
            # Clients that never join cannot be seen between pushes, so the announced number stands in.
            others += [1.0] * (self.workers - 1 - len(others))
        return 1 / (1 + sum(others))

    def closed_epoch(self) -> int:
        """The last epoch of which every row is pushed."""
        if self.account:
            return self.account.closed
        if self.stored:
            return self._stored_epoch
        known = [record.progress for record in self.records.values() if not record.guest]
        return min((one.epoch for one in known if one.rows != 0), default=0) if len(known) >= self.workers else 0

    def epochs_done(self) -> float:
        """With what is trained and not yet pushed."""
        if account := self.account:
            unpushed = sum(self.records[name].unpushed_rows for name in account.claims)
            return account.epochs_done(self.epochs) + unpushed / max(account.rows, 1)
        if self.stored:
            return self.closed_epoch() + self.stored.open_epochs_done
        known = [record for record in self.records.values() if not record.guest]
        done = [min(one.epochs_done, self.epochs or math.inf) for one in known if one.progress.rows != 0]
        return sum(done) / max(1, len(done) + max(0, self.workers - len(known)))

    def check_run(self, caller: Caller) -> None:
        if caller.run not in (None, self.run):
            raise Refusal("wrong_run", "this server belongs to another run")

    def _find(self, caller: Caller) -> Record:
        self.check_run(caller)
        if caller.worker not in self.records and len(self.records) >= max(MAX_WORKERS, self.workers):
            raise Refusal("too_many_workers", f"the server already knows {len(self.records)} workers")
        return self.records.get(caller.worker) or Record()


def _require_same_version(version: str | None) -> None:
    if version != sparktrain.__version__:
        theirs = f"sparktrain {version}" if version else "an earlier sparktrain"
        raise Refusal("wrong_version", f"the worker runs {theirs}, and the server {sparktrain.__version__}")
