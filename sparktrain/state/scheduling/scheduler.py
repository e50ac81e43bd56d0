"""Who trains which rows. Workers claim rows of the account as they go, and a push commits those that it trained.

A worker's `progress` then describes its share at its speed. Only the account says when an epoch has closed.
"""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from sparktrain.protocol.claims import MAX_SHARDS, Claim, Grant, ShardsReady
from sparktrain.protocol.messages import Push, Refusal
from sparktrain.state.ledger import ABSENT_SECONDS, Ledger, Note, Record
from sparktrain.state.plan import Plan
from sparktrain.state.scheduling import division, stealing
from sparktrain.state.scheduling.account import Account, ShardProgress
from sparktrain.state.scheduling.spans import Span, cut, rows_in
from sparktrain.state.scheduling.stealing import Holder

OPEN_EPOCHS = 2  # Workers go on to the next epoch while the last rounds of one are under way, but no further.
# A worker that only beats, and trains no step, is absent after so many times as long as a silent one.
# Both times double for a worker that was alive after all.
STUCK_FACTOR, MOST_PATIENCE = 6, 16
ROLL_CALL_SECONDS = 0.2  # Between looks for absent workers, which every waiting one would have at each of its turns.
# A grant is a share of the worker's queue, so they shrink towards an epoch's end, within these bounds.
GRANT_SHARE, SHORTEST_GRANT_SECONDS, LONGEST_GRANT_SECONDS = 1 / 8, 0.25, 10.0
_NODES = "nodes"  # The digest of an account in which each node's shards have their own.


class _Commit(NamedTuple):
    version: int  # The first that holds its push.
    worker: str
    epoch: int
    spans: list[Span]


class Scheduler:
    def __init__(
        self, plan: Plan, ledger: Ledger, seed: int, ready: ShardsReady, sizes: Sequence[int], note: Note
    ) -> None:
        """It opens the ledger's account, and goes on from the checkpoint's if that is of the same shards."""
        if not plan.workload:
            raise Refusal("bad_field", "this run has no shards: its clients push with no claim")
        self._plan, self._workload, self._ledger, self._note = plan, plan.workload, ledger, note
        self._everywhere, self._has_nodes = ready.everywhere, ready.node is not None
        self._first_claim, self._next_roll_call, self._last_pusher = math.inf, -math.inf, ""
        self._undoable: deque[_Commit] = deque()  # Those that a rollback could discard.

        closed, stored, workers = ledger.closed_epoch(), ledger.stored, min(plan.workers, ready.workers or plan.workers)
        self._holders = {str(index): Holder() for index in range(workers)}
        rows = division.of(ready, sizes, workers, self._workload.batch_size, seed)
        digest, starting = (_NODES, workers) if self._has_nodes else (ready.digest, max(1, min(ready.slots, rows.rows)))
        self.account = Account(rows, digest, closed, self._holders if self._has_nodes else ())
        ledger.open_account(self.account, workers)
        for index, record in enumerate(map(ledger.records.__getitem__, self._holders)):
            record.away = index >= starting
        self.rewound = bool(stored and stored.digest != digest and stored.open_epochs_done)
        if self.rewound:
            self._note_rewind(None, "the rows do not fall into the checkpoint's shards, so training goes")
        elif stored and stored.digest == digest:
            self._resume(stored)
        self._share_out()

    def add_shards(self, ready: ShardsReady, sizes: Sequence[int]) -> bool:
        """A node tells of its own at each start. Returns whether it had others, so that its open epochs start again."""
        account, holder = self.account, self._holder(name := ready.node or "0")
        record = self._ledger.records[name]
        record.progress.rows_skipped = ready.rows_skipped
        if not self._has_nodes:
            return False
        had_rows = name in account.nodes
        if rewound := account.add_node(name, ready.digest, sizes) and had_rows and bool(account.queues):
            self._undoable = deque(one for one in self._undoable if one.worker != name)
            self._note_rewind(name, "its rows are not the ones that it had, or come in another order, so it goes")
        holder.shards = range(int(name) * MAX_SHARDS, (int(name) + 1) * MAX_SHARDS)
        account.missing.discard(name)
        account.close_trained()
        self._share_out()
        epoch, left = account.position(name)
        record.rewind(epoch)
        record.progress.offset = (record.progress.rows or 0) - left if left else 0
        return rewound

    def place(self, worker: str) -> list[int]:
        """The shards that the worker's next task must hold: for the open epochs, and for its part of later ones."""
        account, holder = self.account, self._holder(worker)
        spans = account.division.whole
        if not self._everywhere:
            spans = account.claimed(worker) + [one for epoch in account.queues for one in account.queue(epoch, worker)]
            if max(account.queues, default=account.closed) < (self._plan.epochs or 0):
                spans += account.division.holdings(self._weights()).get(worker, [])
        holder.shards = shards = frozenset(span.shard for span in spans)
        return sorted(shards)

    def joined(self, worker: str, record: Record, *, is_new_attempt: bool) -> None:
        if is_new_attempt:
            self.account.release(worker)
        elif record.fenced:
            self._holders[worker].patience = min(2 * self._holders[worker].patience, MOST_PATIENCE)
        record.fenced = False

    def claim(self, claim: Claim, now: float, last_epoch: int | None) -> Grant:
        """More rows for the worker, of `last_epoch` at most."""
        name, holder, account = claim.worker, self._holder(claim.worker), self.account
        record = self._ledger.saw(name, self._ledger.identify(claim), now)
        record.asked, self._first_claim = now, min(self._first_claim, now)
        if self._ledger.finished(record):
            return Grant(state="finished", last=name == self._last_pusher)
        was_away, record.away = record.away, False
        is_new = not account.pinned and (was_away or claim.rows_per_second not in (None, holder.speed))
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

    def check_claimed(self, push: Push) -> None:
        claim = self.account.claims.get(push.worker)
        if push.worker in self._holders and not (
            claim and push.epoch == claim.epoch and push.rows <= rows_in(claim.spans)
        ):
            raise Refusal("bad_field", f"worker {push.worker} has not claimed {push.rows} rows of that epoch")

    def commit(self, push: Push, version: int, good: int) -> None:
        """`version` will hold the push. No rollback goes further back than `good`."""
        if not (holder := self._holders.get(push.worker)):
            return
        account, closed, epoch = self.account, self.account.closed, push.epoch or 0
        while self._undoable and self._undoable[0].version <= good:
            self._undoable.popleft()
        self._undoable.append(_Commit(version, push.worker, epoch, cut(account.claimed(push.worker), push.rows)[0]))
        account.commit(push.worker, push.rows)
        self._last_pusher, holder.pushed = push.worker, max(holder.pushed, epoch)
        for name in self._holders if account.closed > closed else ():
            if (progress := self._ledger.records[name].progress).epoch < account.closed:
                progress.epoch, progress.offset = account.closed, 0

    def discard_since(self, version: int, worker: str) -> None:
        """The weights go back to `version`, on the word of `worker`. The rows of later pushes are trained again."""
        records, present = self._ledger.records, self._present()
        while self._undoable and (one := self._undoable.pop()).version > version:
            owners = (one.worker, worker) if self.account.pinned else (worker, one.worker)
            self.account.give_back(one.epoch, next(name for name in (*owners, *present) if name in present), one.spans)
        self._undoable.clear()
        for name in self._holders:
            if records[name].progress.epoch >= (self._plan.epochs or 0) > self.account.closed:
                records[name].rewind(self.account.closed)

    def round_share(self, worker: str | None) -> float:
        """A slower worker gets shorter rounds, so that its pushes arrive with the others'."""
        if self.account.pinned or not ((holder := self._holders.get(worker or "")) and holder.speed):
            return 1.0
        return holder.speed / max(one.speed or 0 for one in [holder, *self._present().values()])

    def replace_absent(self, now: float) -> bool:
        """Give the rows of workers that are absent to the others. Returns whether there were any."""
        if now < self._next_roll_call or self._has_nodes:
            return False
        present, self._next_roll_call = self._present(), now + ROLL_CALL_SECONDS
        absent = {name: why for name in present if (why := self._absence(name, now))}
        if len(absent) in (0, len(present)):
            return False
        for name, why in absent.items():
            record = self._ledger.records[name]
            if name in self.account.claims:  # If it is alive after all, it must join again, and its round is lost.
                record.generation, record.fenced = record.generation + 1, True
            record.away, record.base, record.held = True, None, 0
            self._note("taken_over", name, f"{why}, so the other workers take its rows")
        self._share_out()
        self.account.hand_over(list(absent), self._weights())
        return True

    def _resume(self, stored: ShardProgress) -> None:
        for name in stored.nodes.keys() & self._holders:
            self.account.add_node(name, *stored.nodes[name])
        for epoch, spans in sorted(stored.untrained.items()):
            self.account.open(epoch, self._weights(), spans)
        self.account.close_trained()

    def _note_rewind(self, worker: str | None, cause: str) -> None:
        self._ledger.rewinds += 1
        where = f"back to the start of epoch {self._plan.background.initial_epoch + self.account.closed + 1}"
        self._note("rewound", worker, f"{cause} {where}, with the weights kept")

    def _find_work(self, name: str, now: float, last_epoch: int | None) -> int | None:
        """The earliest epoch in which the worker has a queue, or can get one. A round stays within one epoch."""
        account, ahead = self.account, 1 if self._plan.synchronous else OPEN_EPOCHS
        under_way = account.claims[name].epoch if name in account.claims else None
        last = min(account.closed + ahead, self._plan.epochs or 0, last_epoch or math.inf, under_way or math.inf)
        for epoch in range(account.closed + 1, int(last) + 1):
            if epoch not in account.queues:
                account.open(epoch, self._weights())
                account.close_trained()  # Nodes may have no rows at all.
            if not account.queue(epoch, name):
                self.replace_absent(now)
            if not (account.queue(epoch, name) or account.pinned):
                self._steal(epoch, name)
            if account.queue(epoch, name):
                return epoch if under_way in (None, epoch) else None
        return None

    def _steal(self, epoch: int, name: str) -> None:
        batch, by_epoch = self._workload.batch_size, self._workload.frequency == "epoch"
        if theft := stealing.best_theft(self.account, epoch, name, self._holders, batch, one_push=by_epoch):
            self.account.steal(epoch, theft.victim, name, theft.rows, theft.among)

    def _absence(self, name: str, now: float) -> str | None:
        record, holder = self._ledger.records[name], self._holders[name]
        patience = holder.patience * ABSENT_SECONDS
        if self._ledger.hearing_seconds(now) <= patience:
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
            share = GRANT_SHARE if len(self._holders) > 1 else 1  # Nobody could take over a lone worker's rows.
            seconds = share * rows_in(self.account.queue(epoch, claim.worker)) / speed
            rows = max(rows, speed * min(max(seconds, SHORTEST_GRANT_SECONDS), LONGEST_GRANT_SECONDS))
        return math.ceil(rows / batch) * batch

    def _granted(self, name: str, spans: list[list[int]]) -> Grant:
        account, record = self.account, self._ledger.records[name]
        epoch, rows = account.claims[name].epoch, record.progress.rows or 1
        left = queued = rows_in(account.queue(epoch, name))
        if any(weight != 1 for weight in self._weights().values()):  # Its queue then says little of the epoch's end.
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
        shares = self.account.division.shares(self._weights())
        for name in self._holders.keys() - self.account.missing:
            progress, rows = self._ledger.records[name].progress, shares.get(name, 0)
            progress.offset = progress.offset * rows // (progress.rows or rows or 1)
            progress.rows = rows

    def _present(self) -> dict[str, Holder]:
        return {name: holder for name, holder in self._holders.items() if not self._ledger.records[name].away}

    def _weights(self) -> dict[str, float]:
        return {name: holder.weight for name, holder in self._present().items()}

    def _holder(self, worker: str) -> Holder:
        if worker not in self._holders:
            raise Refusal("bad_field", f"this run has no shards for worker {worker}")
        return self._holders[worker]
