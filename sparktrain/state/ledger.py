"""The one account of the workers: who is present, how far each has come, and which attempt speaks for it.

On Spark, the cluster manager numbers a worker's attempts. A node's process gets its number by opening a session.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from sparktrain.protocol.messages import Beat, Caller, Join, Push, Refusal
from sparktrain.protocol.nodes import SessionRequest, SessionResult
from sparktrain.protocol.status import ResumePosition, SessionState
from sparktrain.state.shards import ShardProgress

MAX_WORKERS = 10_000
SILENT_SECONDS = 30.0  # A worker sends a beat every few seconds. After this long without one, it is not running.
SESSION_SECONDS = 10.0  # A node renews its session every second. After this long without that, another may open one.
FAILING_SECONDS = 120.0  # A worker that gets this far with a round that it had lost is no longer failing.
DEAF_SECONDS = 8.0  # If nobody is heard for this long, it is the server or the network that is absent.
PEER_ROUNDS = 3  # A worker that has finished stays a peer for this many rounds of each worker that has not.
_NO_BEAT = Beat(worker="none")

Note = Callable[[str, str | None, str], None]  # Takes an event's kind, its worker and its message.


class Versions(NamedTuple):
    good: int  # No rollback goes further back.
    next: int  # The first that can hold a push which comes now.


@dataclass
class WorkerProgress:
    """The part of a worker's record that a checkpoint keeps."""

    seq: int = 0  # Of its last applied push.
    epoch: int = 0  # Epochs done.
    offset: int = 0  # Rows done of the next epoch.
    rows: int | None = None
    rows_skipped: int = 0
    rows_trained: int = 0  # In all its applied pushes.
    # The same as the first three, for its pushes of vectors. Those run ahead of its pushes of weights.
    row_seq: int = 0
    row_epoch: int = 0
    row_offset: int = 0
    # From its join: which rows it has, and the order that the offsets count in. Formats 1 and 2 have neither.
    rows_digest: str | None = None
    order_digest: str | None = None

    @property
    def epochs_done(self) -> float:
        return self.epoch + (self.offset / self.rows if self.rows else 0.0)


@dataclass(frozen=True)
class Session:
    """A node's process, which holds a worker for as long as it keeps asking."""

    last: SessionRequest
    attempt: int  # To join with. It rises with each process that holds the worker, so nobody's clock matters.
    renewed: float

    def alive(self, now: float) -> bool:
        return not self.last.leaving and now - self.renewed <= SESSION_SECONDS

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
    joined: int = 0  # The first of those marks.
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
    # Where workers claim their rows:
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

    def rewind(self, epoch: int) -> bool:
        """Go back to the end of `epoch`, for weights and for vectors. Returns whether it had come further."""
        done = self.progress
        further = max((done.epoch, done.offset), (done.row_epoch, done.row_offset)) > (epoch, 0)
        done.epoch, done.offset = epoch, 0
        done.row_epoch, done.row_offset = min(done.row_epoch, epoch), 0
        self.beat = replace(self.beat, epochs_done=0.0)
        return further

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
    """For workers that each have rows of their own. `ShardLedger` is for those that claim them."""

    def __init__(
        self, run: str, workers: int, epochs: int | None, progress: dict[str, WorkerProgress], note: Note
    ) -> None:
        self.run, self.workers, self.epochs, self._note = run, workers, epochs, note
        self.records = {name: Record(done) for name, done in progress.items()}
        # The last that a node opened for each worker. Apart from the records, since no epoch waits for a mere session.
        self.sessions: dict[str, Session] = {}
        self._pushes = 0
        self._line = itertools.count(1)
        self._closed_at_start = self.closed_epoch()
        self.rewinds = 0
        self.last_heard = self._hearing_since = -math.inf

    def join(self, join: Join, now: float) -> Record:
        """Let this attempt speak for the worker, and fence every earlier one."""
        record = self._find(join)
        if join.attempt is None or join.attempt != record.attempt:
            earlier = join.attempt is not None and record.attempt is not None and join.attempt < record.attempt
            if earlier and not (join.takeover and now - record.seen > SILENT_SECONDS):
                raise Refusal("superseded", f"a later attempt has joined as worker {join.worker}")
            record.generation += 1
            record.attempt, record.host, record.base, record.held = join.attempt, join.host, None, 0
            record.marks, record.joined, record.failed = [self._pushes], self._pushes, None
            self._check_position(join, record, resumed=record.generation == 1)
        if join.rows is not None:
            record.progress.rows, record.progress.rows_skipped = join.rows, join.rows_skipped
        return self.saw(join.worker, record, now)

    def _check_position(self, join: Join, record: Record, *, resumed: bool) -> None:
        """Rewind as far as it takes for no row to be left out, if the worker's offset no longer means what it did."""
        done, message = record.progress, None
        if _differ(done.rows_digest, join.rows_digest) or (join.rows_digest and _differ(done.rows, join.rows)):
            # Rows may have moved between workers, so even a worker that has finished an open epoch may now hold rows
            # that nobody has trained in it. Those yet to come back from the checkpoint are rewound at once, or the
            # epoch could close without them.
            closed = self._closed_at_start if resumed else self.closed_epoch()
            absent = [one for one in self.records.values() if resumed and not (one.generation or one.guest)]
            if sum(one.rewind(closed) for one in [record, *absent]):
                message = (
                    f"its rows are not the ones that it had, so training goes back to the start of epoch {closed + 1}, "
                    "with the weights kept. To go on in mid-epoch, read the same data from files or a saved table"
                )
        elif _differ(done.order_digest, join.order_digest) and (done.offset or done.row_offset):
            record.rewind(done.epoch)
            message = (
                f"its rows come in another order, as with another shuffle or memory_budget, so it goes back to the "
                f"start of epoch {done.epoch + 1}, with the weights kept"
            )
        done.rows_digest, done.order_digest = join.rows_digest, join.order_digest
        if message:
            self.rewinds += 1
            self._note("rewound", join.worker, message)

    def renew(self, request: SessionRequest, now: float) -> SessionResult:
        """Open, renew or end a node's session. A process that is alive never loses its worker to another."""
        if request.worker not in map(str, range(self.workers)):
            raise Refusal("bad_field", f"worker must be from 0 to {self.workers - 1}")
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

    def check_rows(self, push: Push) -> None:
        """Raises Refusal if the rows were not this worker's to train."""

    def begins_epoch(self, record: Record) -> bool:
        """Whether the worker's next push is the first of all that it has to train in an epoch."""
        return not record.progress.offset

    def discard_since(self, version: int, worker: str) -> None:
        """The weights go back to `version`, on the word of `worker`."""

    def count(self, push: Push, record: Record, now: float, versions: Versions) -> None:
        progress = record.progress
        progress.seq, progress.rows_trained = push.seq, progress.rows_trained + push.rows
        progress.epoch, progress.offset = push.position or (progress.epoch, progress.offset)
        self._pushes += 1
        record.marks = [*record.marks, self._pushes][-PEER_ROUNDS:]
        self.saw(push.worker, record, now)
        record.round_rows, record.strikes, record.base, record.held = push.rows, 0, None, 0
        record.failed, record.asked = None, now

    def finished(self, record: Record) -> bool:
        progress = record.progress
        return progress.rows == 0 or (self.epochs is not None and progress.epoch >= self.epochs)

    def running(self, record: Record, now: float) -> bool:
        return record.generation > 0 and not self.finished(record) and now - record.seen <= SILENT_SECONDS

    def count_running(self, now: float) -> int:
        return sum(self.running(record, now) for record in self.records.values())

    def peers(self, record: Record, now: float, *, recent: bool = False) -> list[Record]:
        """The other workers that are moving the same weights.

        Those that have finished count too, if that was just now or if they are of its wave. Otherwise the last pushes
        of a run would be applied whole, and one worker's noise would replace the average of them all. `recent` leaves
        out those that finished long ago: a moving statistic describes the weights of now, which they have not seen.
        """
        since = record.marks[0] if record.marks else 0
        return [
            other
            for other in self.records.values()
            if other is not record
            and (
                self.running(other, now)
                or (other.round_rows > 0 and other.marks[-1] > since)
                or (not recent and self._finished_beside(other, record))
            )
        ]

    def _finished_beside(self, other: Record, record: Record) -> bool:
        """Whether `other` has finished, and did most of its pushes after `record` had joined."""
        if not (record.generation and other.round_rows and self.finished(other)):
            return False
        return other.marks[-1] - record.joined > record.joined - other.joined

    def share(self, push: Push, record: Record, now: float, *, recent: bool = False) -> float:
        """The part of a round of all workers that this push is."""
        own_rows, rows = record.progress.rows, push.rows
        others = []
        for peer in self.peers(record, now, recent=recent):
            if own_rows and peer.progress.rows is not None:
                others.append(peer.progress.rows / own_rows)
            else:
                others.append((peer.round_rows or rows) / rows)
        if not record.generation:
            # Clients that never join cannot be seen between pushes, so the announced number stands in.
            others += [1.0] * (self.workers - 1 - len(others))
        return 1 / (1 + sum(others))

    def round_share(self, worker: str | None) -> float:
        """The part of a whole round's steps that the worker is to train."""
        return 1.0

    def closed_epoch(self) -> int:
        """The last epoch that every worker with rows has pushed."""
        known = [record.progress for record in self.records.values() if not record.guest]
        return min((one.epoch for one in known if one.rows != 0), default=0) if len(known) >= self.workers else 0

    def epochs_done(self) -> float:
        """The mean over workers, with what they have not yet pushed. Those that have yet to start count too."""
        records, count = self.with_rows()
        return sum(min(record.epochs_done, self.epochs or math.inf) for record in records.values()) / count

    def shares(self) -> list[WorkerProgress]:
        """Each worker's rows, and how far it has pushed."""
        return [record.progress for record in self.records.values()]

    def shard_progress(self) -> ShardProgress | None:
        return None

    def with_rows(self) -> tuple[dict[str, Record], int]:
        """The workers that have rows to train; and how many they will be, once all that are planned have joined."""
        members = {name: record for name, record in self.records.items() if not record.guest}
        training = {name: record for name, record in members.items() if record.progress.rows != 0}
        return training, max(1, len(training) + max(0, self.workers - len(members)))

    def check_run(self, caller: Caller) -> None:
        if caller.run not in (None, self.run):
            raise Refusal("wrong_run", "this server belongs to another run")

    def _find(self, caller: Caller) -> Record:
        self.check_run(caller)
        if caller.worker not in self.records and len(self.records) >= max(MAX_WORKERS, self.workers):
            raise Refusal("too_many_workers", f"the server already knows {len(self.records)} workers")
        return self.records.get(caller.worker) or Record()


def _differ(before: object, now: object) -> bool:
    return before is not None and now is not None and before != now
