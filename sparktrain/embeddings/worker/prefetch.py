"""The worker's interface to the tables: the strategy that trains a model which has any.

While one window of batches trains, the last one's vectors are pushed and the next one's are fetched.
"""

from __future__ import annotations

import contextlib
import math
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from sparktrain.embeddings.worker.staleness import StalenessCompensation
from sparktrain.protocol.client import Client
from sparktrain.protocol.messages import GUARD_CODES, Refusal, RowPush
from sparktrain.protocol.status import ResumePosition
from sparktrain.protocol.tensors import Tensors, prefixed, under
from sparktrain.state.merging import guards
from sparktrain.worker.claims import Claims
from sparktrain.worker.config import WorkerConfig
from sparktrain.worker.strategy import RoundFailedError, Strategy

if TYPE_CHECKING:
    from sparktrain.framework.training import Caches, Trainer

WINDOW_STEPS = 32
# A window has fewer batches if the vectors that they look up, with repeats, and their data would take more than this.
WINDOW_BYTES = 32 << 20


@dataclass
class _Window:
    """The batches of one window, with the vectors that they need."""

    chunks: deque[list[np.ndarray]]
    ids: Tensors  # By table: distinct, and rising.
    counts: Tensors  # How often each is looked up.
    fetched: Future[Tensors]
    rows: int
    end: int = 0  # The rows that the loop has fed, up to its last.
    left: int = 0  # Rows not trained yet.
    boosted: float = 0.0  # The sum over its trained rows of their rate's boost.
    sample: list[np.ndarray] = field(default_factory=list)


class Prefetching(Strategy):
    """One thread makes all requests, in order. So a window's vectors hold all this worker's pushes but the last."""

    def __init__(
        self,
        trainer: Trainer,
        claims: Claims,
        caches: Caches,
        client: Client,
        caller: dict[str, Any],
        config: WorkerConfig,
        position: ResumePosition,
    ) -> None:
        super().__init__(trainer, claims)
        self._caches, self._client, self._caller, self._seq = caches, client, caller, position.row_seq
        self._batch, self._gradients = config.schedule.batch_size, config.training.gradients
        self._round_steps = config.training.push_batches or WINDOW_STEPS
        # These count the loop's rows: where the round ends, what windows have taken, and whose vectors are pushed.
        self._round_end = self._taken = self._counted = 0
        self._round_rows = self._batch
        self._steps = 0  # In a window. It follows the size of the last one's batches, or at first that of one batch.
        self._compensation = {table.key: StalenessCompensation() for table in caches.tables}
        self._thread = ThreadPoolExecutor(1)
        self._current: _Window | None = None
        self._next: _Window | None = None
        self._pushing: tuple[Future[None], int] | None = None
        self._unseen: Tensors = {}  # The last push, if the next window was fetched ahead of it.

    def begin_round(self, rows: int) -> int:
        """The round's first window may have been fetched before its length was known. It must not end within that."""
        start, self._round_rows = self._claims.done, rows
        self._round_end = max(start + rows, self._taken)
        return self._round_end - start

    def train(self, rows: int, boost: float) -> dict[str, float]:
        while True:
            window = self._current or self._open()
            count = min(rows, window.left)
            metrics = self._trainer.steps.train_on(_first_rows(window.chunks, count), count)
            rows, window.left, window.boosted = rows - count, window.left - count, window.boosted + boost * count
            self._caches.require_all_found()
            if not math.isfinite(metrics.get("loss", 0.0)):
                return metrics
            if not window.left:
                self._close(window)
            if not rows:
                return metrics

    def loss(self, batch: list[np.ndarray]) -> float | None:
        self._load(self._fetch([batch], self._caches.ids_in([batch])))
        return self._trainer.loss(batch)

    def settle(self) -> None:
        if self._pushing:
            (pushed, point), self._pushing = self._pushing, None
            try:
                pushed.result()
            except Refusal as refusal:
                if refusal.code in GUARD_CODES:
                    raise RoundFailedError(str(refusal), refusal.tensor) from None
                if refusal.code == "tables_full":  # The server has closed the run for it.
                    raise Refusal("run_closed", str(refusal)) from None
                raise
            self._seq, self._counted = self._seq + 1, point

    def abandon(self) -> None:
        with contextlib.suppress(RoundFailedError):
            self.settle()
        self._current, self._next, self._unseen, self._taken = None, None, {}, self._claims.done
        # They would take a move that was thrown away for other workers' doing.
        self._compensation = {key: StalenessCompensation() for key in self._compensation}

    def _open(self) -> _Window:
        window = self._current = self._next or self._following()
        assert window
        self._next = self._following()
        self._load(window, self._unseen)
        self._unseen = {}
        return window

    def _following(self) -> _Window | None:
        """The claim's next rows. A window ends where a round does, and where a lost round's pushes did."""
        claims, taken = self._claims, self._taken
        end = min(point for point in (self._round_end, self._counted, taken + self._round_rows) if point > taken)
        end = min(end, taken + (self._steps or WINDOW_STEPS) * self._batch)
        if (rows := min(end, claims.done + claims.secure(end - claims.done)) - taken) <= 0:
            return None
        window = self._gather(rows)
        window.end = self._taken = taken + window.rows
        return window

    def _gather(self, most: int) -> _Window:
        steps, caches, feed = self._trainer.steps, self._caches, self._claims.feed
        chunks = list(steps.chunks(feed, min(most, max(1, self._steps) * self._batch)))
        seen = caches.ids_in(chunks)
        size = sum(4 * len(seen[table.key]) * table.output_dim for table in caches.tables)
        size += sum(array.nbytes for chunk in chunks for array in chunk)
        rows = sum(len(chunk[0]) for chunk in chunks)
        first, self._steps = not self._steps, max(1, min(WINDOW_STEPS, WINDOW_BYTES * rows // (size * self._batch)))
        if first and (rest := list(steps.chunks(feed, min(most, self._steps * self._batch) - rows))):
            chunks += rest
            seen = {key: np.append(seen[key], ids) for key, ids in caches.ids_in(rest).items()}
        return self._fetch(chunks, seen)

    def _fetch(self, chunks: list[list[np.ndarray]], seen: Tensors) -> _Window:
        ids, counts = {}, {}
        for key, some in seen.items():
            ids[key], counts[key] = np.unique(some, return_counts=True)
        asked = {f"{key}/ids": some for key, some in ids.items()}
        fetched = self._thread.submit(lambda: self._client.prefetch(asked, slots=True))
        rows = sum(len(chunk[0]) for chunk in chunks)
        sample = [array[: self._batch] for array in chunks[0]]
        return _Window(deque(chunks), ids, counts, fetched, rows, left=rows, sample=sample)

    def _load(self, window: _Window, unseen: Tensors | None = None) -> None:
        fetched = window.fetched.result()
        for key, ids in window.ids.items():
            if pushed := under(key, unseen or {}):
                _bring_up_to_date(ids, under(key, fetched), pushed)
        whole = min(min(self._steps, self._round_steps) * self._batch, self._claims.grant.rows)
        self._caches.load(window.ids, fetched, window.rows / max(whole, window.rows))

    def _close(self, window: _Window) -> None:
        self._current = None
        self.settle()
        if window.end - window.rows < self._counted:  # A round that was lost has pushed the vectors of these rows.
            return
        tensors, verified = self._update(window)
        if not tensors:  # Every table is frozen.
            return
        push = RowPush(**self._caller, seq=self._seq, rows=window.rows, verified=verified)
        self._pushing = self._thread.submit(lambda: self._client.push_rows(push, tensors)), window.end
        self._unseen = tensors if self._next and not self._gradients else {}

    def _update(self, window: _Window) -> tuple[Tensors, bool]:
        """What to push, and whether it is a huge move that has been shown to help."""
        fetched, huge = window.fetched.result(), None
        tensors: Tensors = {}
        # The boost makes up for the dilution of weights. Vectors are not diluted, so it is taken out of theirs.
        boost, steps = window.boosted / window.rows, math.ceil(window.rows / self._batch)
        for table in (one for one in self._caches.tables if one.trainable):
            trained = self._caches.read(key := table.key)
            before, deltas = fetched[f"{key}/vectors"], trained.pop("vectors")
            if not self._gradients:
                with np.errstate(all="ignore"):
                    deltas = (deltas - before) / np.float32(boost)
                scale = max(guards.root_mean_square(before), guards.SMALLEST_SCALE)
                if not guards.root_mean_square(deltas) <= guards.ABSURD_NORM / 2 * scale:  # The server's may differ.
                    huge = table
                # Of what others have moved a vector meanwhile, these steps would have undone the share that they fit.
                # So it is to move by deltas - fitted * (vector - before), which is the same for a lone worker.
                taken = np.minimum(window.counts[key], steps)
                trained["decays"] = self._compensation[key].shares(window.ids[key], taken, before, deltas)
                deltas = deltas + trained["decays"][:, None] * before
            tensors |= prefixed(key, {"ids": window.ids[key], "deltas": deltas, **trained})
        if huge and not self._helps(window):
            raise RoundFailedError(f"the vectors of {huge} moved absurdly far", str(huge))
        return tensors, huge is not None

    def _helps(self, window: _Window) -> bool:
        with self._caches.metrics_restored():
            after = self._trainer.loss(window.sample)
            self._load(window)
            before = self._trainer.loss(window.sample)
        return after is not None and before is not None and after < before


def _bring_up_to_date(ids: np.ndarray, fetched: Tensors, pushed: Tensors) -> None:
    """Add to fetched vectors this worker's own last push, which the server had not seen when it sent them."""
    _, here, there = np.intersect1d(ids, pushed["ids"], assume_unique=True, return_indices=True)
    before = fetched["vectors"][here]
    fetched["vectors"][here] = before + (pushed["deltas"][there] - pushed["decays"][there, None] * before)
    for name in fetched.keys() & pushed.keys():
        fetched[name][here] = pushed[name][there]


def _first_rows(chunks: deque[list[np.ndarray]], count: int) -> list[list[np.ndarray]]:
    """Take them off `chunks`."""
    taken = []
    while count:
        chunk = chunks.popleft()
        if len(chunk[0]) > count:
            chunks.appendleft([array[count:] for array in chunk])
        taken.append([array[:count] for array in chunk])
        count -= len(taken[-1][0])
    return taken
