"""The ledger of a run whose workers own no rows. They claim rows of shards, and a push commits those that it trained.

A worker's `progress` then describes its share at its speed. Only the account says when an epoch has closed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from sparktrain.protocol.messages import Join, Push, Refusal
from sparktrain.protocol.shards import Claim, Grant, ShardsReady
from sparktrain.state import stealing
from sparktrain.state.ledger import Ledger, Note, Record, Versions, WorkerProgress
from sparktrain.state.plan import Plan
from sparktrain.state.shards import ShardAccount, ShardProgress, Span, cut, divide, rows_in
from sparktrain.state.snapshot import Snapshot
from sparktrain.state.stealing import Holder

OPEN_EPOCHS = 2  # Workers go on to the next epoch while the last rounds of one are under way, but no further.
# A worker that has run out of rows takes all those of one that has not been heard from for this long; or that has
# beaten, and asked for nothing, for so many times as long. It doubles for a worker that was alive after all.
ABSENT_SECONDS, STUCK_FACTOR, MOST_PATIENCE = 10.0, 6, 16
ROLL_CALL_SECONDS = 0.2  # Between looks for absent workers, which every waiting one would have at each of its turns.
# A grant is a share of the worker's queue, so they shrink towards an epoch's end, within these bounds.
GRANT_SHARE, SHORTEST_GRANT_SECONDS, LONGEST_GRANT_SECONDS = 1 / 8, 0.25, 10.0


class ShardLedger(Ledger):
    def __init__(self, plan: Plan, start: Snapshot, progress: dict[str, WorkerProgress], note: Note) -> None:
        assert plan.workload
        self._workload, self._seed = plan.workload, start.seed
        self._stored, self._closed = start.shards, start.epoch  # Until the shards are ready.
        self.account: ShardAccount | None = None
        self._holders = {name: Holder() for name in map(str, range(plan.workers))}
        progress = {name: WorkerProgress(epoch=start.epoch) for name in self._holders} | progress
        super().__init__(plan.run, plan.workers, plan.epochs, progress, note)
        self._everywhere = False
        self._first_claim, self._last_pusher = math.inf, ""
        self._next_roll_call = -math.inf
        self._undoable: list[tuple[int, int, list[Span]]] = []  # The version, epoch and rows of the latest pushes.

    def set_shards(self, ready: ShardsReady, sizes: Sequence[int]) -> bool:
        """Returns whether the open epochs must start again, since these are not the shards of the checkpoint."""
        if self.account:
            return False
        self.account = account = ShardAccount(sizes, ready.digest, self._seed, self._closed, ready.epoch_rows)
        self._everywhere = ready.everywhere
        self.workers = min(self.workers, ready.workers or self.workers)
        for name in list(self._holders)[self.workers :]:
            del self._holders[name], self.records[name]
        for number, name in enumerate(self._holders):
            record = self.records[name]
            record.away = number >= max(1, min(ready.slots, account.rows))
            record.progress.rows_skipped = 0 if number else ready.rows_skipped
            record.rewind(self._closed)
        self._share_out()
        if self._stored and self._stored.digest == ready.digest:
            for epoch, spans in sorted(self._stored.untrained.items()):
                account.open(epoch, self._weights(), spans)
        elif self._stored and self._stored.open_epochs_done:
            self.rewinds += 1
            message = f"training goes back to the start of epoch {self._closed + 1}, with the weights kept"
            self._note("rewound", None, f"the rows do not fall into the checkpoint's shards, so {message}")
            return True
        return False

    def place(self, worker: str) -> list[int]:
        """The shards that the worker's next task must hold: for the open epochs, and for its part of later ones."""
        account = self._account(worker)
        spans = account.whole
        if not self._everywhere:
            spans = account.claimed(worker) + [
                span for epoch in account.queues for span in account.queue(epoch, worker)
            ]
            if max(account.queues, default=account.closed) < (self.epochs or 0):
                spans += divide(account.whole, self._weights()).get(worker, [])
        self._holders[worker].shards = shards = frozenset(span.shard for span in spans)
        return sorted(shards)

    def join(self, join: Join, now: float) -> Record:
        if join.worker not in self._holders:
            return super().join(join, now)
        account, record = self._account(join.worker), self.records[join.worker]
        generation = record.generation
        super().join(replace(join, rows=None, rows_digest=None), now)
        if record.generation != generation:
            account.release(join.worker)
        elif record.fenced:
            holder = self._holders[join.worker]
            holder.patience = min(2 * holder.patience, MOST_PATIENCE)
        record.asked, record.fenced = now, False
        return record

    def claim(self, claim: Claim, now: float, last_epoch: int | None) -> Grant:
        """More rows for the worker, of `last_epoch` at most."""
        name, account, record = claim.worker, self._account(claim.worker), self.identify(claim)
        self.saw(name, record, now)
        record.asked, self._first_claim = now, min(self._first_claim, now)
        if self.finished(record):
            return Grant(state="finished", last=name == self._last_pusher)
        holder, was_away, record.away = self._holders[name], record.away, False
        is_new = was_away or claim.rows_per_second not in (None, holder.speed)
        holder.speed, holder.fetch_seconds = claim.rows_per_second or holder.speed, claim.fetch_seconds
        if (is_new and stealing.reweigh(self._present())) or was_away:
            self._share_out()

        lacks = False
        if rows_in(account.claimed(name)) == claim.have and (epoch := self._find_work(name, now, last_epoch)):
            holder.granted = account.grant(epoch, name, self._grant_rows(epoch, claim), holder.shards)
            lacks = not holder.granted
        if spans := cut(account.claimed(name), claim.have)[1]:
            return self._granted(name, [list(span) for span in spans])
        if name not in account.claims:
            record.base, record.held = None, 0
        record.idle = name not in account.claims
        return Grant(state="fetch" if lacks else "wait")

    def hold(self, record: Record) -> None:
        """Under a staleness bound, it may be waiting for a round that will never end."""
        super().hold(record)
        if self.account:
            self._replace_absent(record.seen)

    def check_rows(self, push: Push) -> None:
        if push.worker in self._holders:
            claim = self._account(push.worker).claims.get(push.worker)
            if not claim or push.epoch != claim.epoch or push.rows > rows_in(claim.spans):
                raise Refusal("bad_field", f"worker {push.worker} has not claimed {push.rows} rows of that epoch")

    def discard_since(self, version: int, worker: str) -> None:
        """The rows of the pushes since then are trained again, even if their epoch had closed."""
        discarded, self._undoable = [one for one in self._undoable if one[0] > version], []
        for _, epoch, spans in discarded:
            self._account("0").give_back(epoch, worker if worker in self._holders else "0", spans)
        for name in self._holders:
            if self.records[name].progress.epoch >= (self.epochs or 0) > self.closed_epoch():
                self.records[name].rewind(self.closed_epoch())

    def count(self, push: Push, record: Record, now: float, versions: Versions) -> None:
        super().count(push, record, now, versions)
        if push.worker in self._holders:
            account, closed = self._account(push.worker), self.closed_epoch()
            while self._undoable and self._undoable[0][0] <= versions.good:
                del self._undoable[0]
            self._undoable.append((versions.next, push.epoch or 0, cut(account.claimed(push.worker), push.rows)[0]))
            account.commit(push.worker, push.rows)
            self._last_pusher, holder = push.worker, self._holders[push.worker]
            holder.pushed = max(holder.pushed, push.epoch or 0)
            for name in self._holders if account.closed > closed else ():
                if (progress := self.records[name].progress).epoch < account.closed:
                    progress.epoch, progress.offset = account.closed, 0

    def begins_epoch(self, record: Record) -> bool:
        return False

    def finished(self, record: Record) -> bool:
        return self.closed_epoch() >= (self.epochs or 0)

    def running(self, record: Record, now: float) -> bool:
        return not record.away and super().running(record, now)

    def share(self, push: Push, record: Record, now: float, *, recent: bool = False) -> float:
        """A push weighs as its rows do: in its epoch, or among those that the other workers train in a round."""
        peers, frequency = self.peers(record, now, recent=recent), self._workload.frequency
        if frequency == "epoch" and self.account:
            return min(1.0, push.rows / self.account.rows)
        if frequency == "auto" and (rows := record.progress.rows):
            return rows / (rows + sum(peer.progress.rows or 0 for peer in peers))
        return 1 / (1 + len(peers))

    def round_share(self, worker: str | None) -> float:
        """A slower worker gets shorter rounds, so that its pushes arrive with the others'."""
        if not ((holder := self._holders.get(worker or "")) and holder.speed):
            return 1.0
        return holder.speed / max(one.speed or 0 for one in [holder, *self._present().values()])

    def closed_epoch(self) -> int:
        return self.account.closed if self.account else self._closed

    def epochs_done(self) -> float:
        if not self.account:
            return self._closed + (self._stored.open_epochs_done if self._stored else 0.0)
        unpushed = sum(self.records[name].unpushed_rows for name in self.account.claims)
        return self.account.epochs_done(self.epochs) + unpushed / self.account.rows

    def shares(self) -> list[WorkerProgress]:
        """As if the planned workers had even shares, and had all come equally far."""
        if not self.account:
            return []
        rows = math.ceil(self.account.rows / self.workers)
        epoch, part = divmod(self.account.epochs_done(self.epochs), 1)
        return [WorkerProgress(epoch=int(epoch), offset=round(part * rows), rows=rows)] * self.workers

    def shard_progress(self) -> ShardProgress | None:
        return self.account.progress() if self.account else self._stored

    def _find_work(self, name: str, now: float, last_epoch: int | None) -> int | None:
        """The earliest epoch in which the worker has a queue, or can get one. A round stays within one epoch."""
        account = self._account(name)
        under_way = account.claims[name].epoch if name in account.claims else None
        last = min(account.closed + OPEN_EPOCHS, self.epochs or 0, last_epoch or math.inf, under_way or math.inf)
        for epoch in range(account.closed + 1, int(last) + 1):
            if epoch not in account.queues:
                account.open(epoch, self._weights())
            if not account.queue(epoch, name):
                self._replace_absent(now)
            if not account.queue(epoch, name):
                self._steal(epoch, name)
            if account.queue(epoch, name):
                return epoch if under_way in (None, epoch) else None
        return None

    def _steal(self, epoch: int, name: str) -> None:
        account, by_epoch = self._account(name), self._workload.frequency == "epoch"
        batch = self._workload.batch_size
        if theft := stealing.best_theft(account, epoch, name, self._holders, batch, one_push=by_epoch):
            account.steal(epoch, theft.victim, name, theft.rows, theft.among)

    def _replace_absent(self, now: float) -> None:
        if now < self._next_roll_call:
            return
        account, present, self._next_roll_call = self._account("0"), self._present(), now + ROLL_CALL_SECONDS
        absent = {name: why for name in present if (why := self._absence(name, now))}
        if len(absent) in (0, len(present)):
            return
        for name, why in absent.items():
            record = self.records[name]
            if name in account.claims:  # If it is alive after all, it must join again, and its round is not counted.
                record.generation, record.fenced = record.generation + 1, True
            record.away, record.base, record.held = True, None, 0
            self._note("taken_over", name, f"{why}, so the other workers take its rows")
        self._share_out()
        account.hand_over(list(absent), self._weights())

    def _absence(self, name: str, now: float) -> str | None:
        record, holder = self.records[name], self._holders[name]
        patience = holder.patience * ABSENT_SECONDS
        if self.hearing_seconds(now) <= patience:
            return None
        if not record.generation:
            return "Spark has not started it" if now - self._first_claim > patience else None
        if now - record.seen > patience:
            return f"it has been silent for {now - record.seen:.0f} s"
        usual = holder.granted / holder.speed if holder.speed else 0.0
        if now - record.asked > STUCK_FACTOR * max(patience, usual):
            return f"it has stood still for {now - record.asked:.0f} s"
        return None

    def _grant_rows(self, epoch: int, claim: Claim) -> int:
        rows, batch = float(max(claim.rows, 1)), self._workload.batch_size
        if speed := self._holders[claim.worker].speed:
            seconds = GRANT_SHARE * rows_in(self._account(claim.worker).queue(epoch, claim.worker)) / speed
            rows = max(rows, speed * min(max(seconds, SHORTEST_GRANT_SECONDS), LONGEST_GRANT_SECONDS))
        return math.ceil(rows / batch) * batch

    def _granted(self, name: str, spans: list[list[int]]) -> Grant:
        account, record, weights = self._account(name), self.records[name], self._weights()
        epoch, rows = account.claims[name].epoch, record.progress.rows or 1
        left = queued = rows_in(account.queue(epoch, name))
        if any(weight != 1 for weight in weights.values()):  # Its own queue then says little of when the epoch ends.
            left = round(sum(map(rows_in, account.queues[epoch].values())) * rows / account.rows)
        if record.progress.epoch != epoch - 1:
            record.progress.epoch, record.progress.offset = epoch - 1, 0
        record.idle = False
        return Grant(
            state="train",
            epoch=epoch,
            spans=spans,
            queued=queued,
            rows=rows,
            offset=max(1, rows - left),
            rows_trained=record.progress.rows_trained,
            pull=record.base is None,
        )

    def _share_out(self) -> None:
        assert self.account
        parts = divide([Span(0, 0, self.account.rows)], self._weights())
        for name in self._holders:
            progress, rows = self.records[name].progress, rows_in(parts.get(name, []))
            progress.offset = progress.offset * rows // (progress.rows or rows or 1)
            progress.rows = rows

    def _present(self) -> dict[str, Holder]:
        return {name: holder for name, holder in self._holders.items() if not self.records[name].away}

    def _weights(self) -> dict[str, float]:
        return {name: holder.weight for name, holder in self._present().items()}

    def _account(self, worker: str) -> ShardAccount:
        if not self.account or worker not in self._holders:
            raise Refusal("bad_field", f"this run has no shards for worker {worker}")
        return self.account
