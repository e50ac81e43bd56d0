"""Training with embedding tables: while one window of batches trains, the last is pushed and the next is fetched."""

from __future__ import annotations

import contextlib
import math
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from sparktrain.embeddings.contents import prefixed, under
from sparktrain.embeddings.worker.staleness import StalenessCompensation
from sparktrain.protocol.client import Client
from sparktrain.protocol.messages import GUARD_CODES, Refusal, RowPush
from sparktrain.protocol.status import ResumePosition
from sparktrain.protocol.tensors import Tensors
from sparktrain.state import guards
from sparktrain.worker.config import WorkerConfig
from sparktrain.worker.rows import Feed
from sparktrain.worker.strategy import RoundFailedError, Strategy

if TYPE_CHECKING:
    from sparktrain.embeddings.worker.cache import Fed
    from sparktrain.worker.trainer import Trainer

WINDOW_STEPS = 32
# A window has fewer batches if the vectors that they look up, with repeats, and their data would take more than this.
WINDOW_BYTES = 32 << 20

Result = TypeVar("Result")


@dataclass
class _Span:
    """The batches of one window, with the table rows that they need."""

    chunks: deque[Fed]
    ids: Tensors  # By table: distinct, and rising.
    counts: Tensors  # How often each is looked up.
    fetched: Future[Tensors]
    rows: int
    end: int = 0  # The offset in the epoch that follows it.
    left: int = 0  # Rows not trained yet.
    boosted: float = 0.0  # The sum over its trained rows of their rate's boost.
    sample: Fed = field(default_factory=list)


class Prefetching(Strategy):
    """One thread makes all requests, in order. So a window's rows hold all this worker's pushes but the last."""

    def __init__(
        self,
        trainer: Trainer,
        client: Client,
        caller: dict[str, Any],
        config: WorkerConfig,
        place: ResumePosition,
        count: int,
    ) -> None:
        """`count` is the rows of data in an epoch."""
        super().__init__(trainer)
        self._client, self._caller, self._count = client, caller, count
        self._batch, self._gradients = config.schedule.batch_size, config.training.gradients
        self._longest_round = (config.training.push_batches or count) * self._batch
        self._round_end, self._round_rows = 0, count
        self._seq, self._counted = place.row_seq, (place.row_epoch, place.row_offset)
        self._steps = 0  # In a window. It follows the size of the last one's batches, or at first that of one batch.
        self._fitting = {key: StalenessCompensation() for key in trainer.windows}
        self._thread = ThreadPoolExecutor(1)
        self._current: _Span | None = None
        self._next: _Span | None = None
        self._pushing: tuple[Future[None], tuple[int, int]] | None = None
        self._unseen: Tensors = {}  # The last push, if the next window was fetched ahead of it.

    def begin(self, feed: Feed, epoch: int, offset: int) -> None:
        self._feed, self._epoch, self._taken = feed, epoch, offset
        self._current, self._next, self._unseen = None, None, {}

    def begin_round(self, offset: int, rows: int) -> int:
        """The round's first window may have been fetched before its length was known. It must not end within that."""
        self._round_rows = rows
        self._round_end = max(offset + rows, self._next.end if self._next else 0)
        return self._round_end - offset

    def train(self, rows: int, boost: float) -> dict[str, float]:
        while True:
            span = self._current or self._open()
            count = min(rows, span.left)
            metrics = self._trainer.steps.train_on(_first_rows(span.chunks, count), count)
            rows, span.left, span.boosted = rows - count, span.left - count, span.boosted + boost * count
            for window in self._trainer.windows.values():
                window.require_all_found()
            if not math.isfinite(metrics.get("loss", 0.0)):
                return metrics
            if not span.left:
                self._close(span)
            if not rows:
                return metrics

    def rehearse(self, feed: Feed, rows: int) -> dict[str, float]:
        while True:
            span = self._gather(feed, rows)
            self._load(span)
            metrics, rows = self._trainer.steps.train_on(span.chunks, span.rows), rows - span.rows
            if not rows:
                return metrics

    def loss(self, batch: list[np.ndarray]) -> float | None:
        fed = self._trainer.feeder(batch, training=False)
        self._load(self._fetch([fed], self._trainer.windows.ids_in([fed])))
        return self._trainer.loss(fed)

    def settle(self) -> None:
        if self._pushing:
            (pushed, point), self._pushing = self._pushing, None
            try:
                pushed.result()
            except Refusal as refusal:
                if refusal.code in GUARD_CODES:
                    raise RoundFailedError(str(refusal), refusal.tensor) from None
                raise
            self._seq, self._counted = self._seq + 1, point

    def abandon(self) -> None:
        with contextlib.suppress(RoundFailedError):
            self.settle()
        self._current = self._next = None
        # They would take a move that was thrown away for other workers' doing.
        self._fitting = {key: StalenessCompensation() for key in self._fitting}

    def _open(self) -> _Span:
        span = self._current = self._next or self._following()
        self._next = self._following() if self._taken < self._count else None
        self._load(span, self._unseen)
        self._unseen = {}
        return span

    def _following(self) -> _Span:
        """A window ends where a round does, and where the rows that an earlier try has pushed do."""
        ends = [self._count, self._round_end if self._taken < self._round_end else self._taken + self._round_rows]
        if self._counted > (self._epoch, self._taken) and self._counted[0] == self._epoch:
            # With another batch size since, that may lie within a batch.
            ends.append(self._taken + math.ceil((self._counted[1] - self._taken) / self._batch) * self._batch)
        span = self._gather(self._feed, min(ends) - self._taken)
        span.end = self._taken = self._taken + span.rows
        return span

    def _gather(self, feed: Feed, most: int) -> _Span:
        steps, windows = self._trainer.steps, self._trainer.windows
        chunks = list(steps.chunks(feed, min(most, max(1, self._steps) * self._batch)))
        met = windows.ids_in(chunks)
        size = sum(4 * len(met[key]) * window.table.output_dim for key, window in windows.items())
        size += sum(array.nbytes for chunk in chunks for array in chunk)
        rows = sum(len(chunk[0]) for chunk in chunks)
        first, self._steps = not self._steps, max(1, min(WINDOW_STEPS, WINDOW_BYTES * rows // (size * self._batch)))
        if first and (rest := list(steps.chunks(feed, min(most, self._steps * self._batch) - rows))):
            chunks += rest
            met = {key: np.append(met[key], ids) for key, ids in windows.ids_in(rest).items()}
        return self._fetch(chunks, met)

    def _fetch(self, chunks: list[Fed], met: Tensors) -> _Span:
        ids, counts = {}, {}
        for key, some in met.items():
            ids[key], counts[key] = np.unique(some, return_counts=True)
        asked = {f"{key}/ids": some for key, some in ids.items()}
        fetched = self._later(lambda: self._client.prefetch(asked, slots=True))
        rows = sum(len(chunk[0]) for chunk in chunks)
        sample = [array[: self._batch] for array in chunks[0]]
        return _Span(deque(chunks), ids, counts, fetched, rows, left=rows, sample=sample)

    def _load(self, span: _Span, unseen: Tensors | None = None) -> None:
        fetched = span.fetched.result()
        for key, ids in span.ids.items():
            if pushed := under(key, unseen or {}):
                _bring_up_to_date(ids, under(key, fetched), pushed)
        whole = min(self._steps * self._batch, self._longest_round, self._count)
        self._trainer.load_windows(span.ids, fetched, span.rows / max(whole, span.rows))

    def _close(self, span: _Span) -> None:
        self._current = None
        self.settle()
        if (self._epoch, span.end - span.rows) < self._counted:  # These rows of data have had their say.
            return
        tensors, verified = self._update(span)
        if not tensors:  # Every table is frozen.
            return
        offset = span.end % self._count
        push = RowPush(
            **self._caller, seq=self._seq, rows=span.rows, epoch=self._epoch + 1, offset=offset, verified=verified
        )
        self._pushing = self._later(lambda: self._client.push_rows(push, tensors)), (self._epoch + (not offset), offset)
        self._unseen = {} if self._gradients else tensors

    def _update(self, span: _Span) -> tuple[Tensors, bool]:
        """What to push, and whether it is a huge move that has been shown to help."""
        fetched, trained, huge = span.fetched.result(), self._trainer.read_windows(), None
        tensors: Tensors = {}
        # The boost makes up for the dilution of weights. Rows are not diluted, so it is taken out of theirs.
        boost, steps = span.boosted / span.rows, math.ceil(span.rows / self._batch)
        for key, window in self._trainer.windows.items():
            if not (rows := under(key, trained)):
                continue
            before, deltas = fetched[f"{key}/vectors"], rows.pop("vectors")
            if not self._gradients:
                with np.errstate(all="ignore"):
                    deltas = (deltas - before) / np.float32(boost)
                scale = max(guards.root_mean_square(before), guards.SMALLEST_SCALE)
                if not guards.root_mean_square(deltas) <= guards.ABSURD_NORM / 2 * scale:  # The server's may differ.
                    huge = window.table
                # Of what others have moved a row meanwhile, these steps would have undone the share that they fit.
                # So the row is to move by deltas - fitted * (row - before), which is the same for a lone worker.
                taken = np.minimum(span.counts[key], steps)
                rows["decays"] = self._fitting[key].shares(span.ids[key], taken, before, deltas)
                deltas = deltas + rows["decays"][:, None] * before
            tensors |= prefixed(key, {"ids": span.ids[key], "deltas": deltas, **rows})
        if huge and not self._helps(span):
            raise RoundFailedError(f"the rows of {huge} moved absurdly far", str(huge))
        return tensors, huge is not None

    def _helps(self, span: _Span) -> bool:
        with self._trainer.metrics_restored():
            after = self._trainer.loss(span.sample)
            self._load(span)
            before = self._trainer.loss(span.sample)
        return after is not None and before is not None and after < before

    def _later(self, request: Callable[[], Result]) -> Future[Result]:
        return self._thread.submit(request)


def _bring_up_to_date(ids: np.ndarray, fetched: Tensors, pushed: Tensors) -> None:
    """Add to fetched rows this worker's own last push, which the server had not seen when it sent them."""
    _, here, there = np.intersect1d(ids, pushed["ids"], assume_unique=True, return_indices=True)
    rows = fetched["vectors"][here]
    fetched["vectors"][here] = rows + (pushed["deltas"][there] - pushed["decays"][there, None] * rows)
    for name in fetched.keys() & pushed.keys():
        fetched[name][here] = pushed[name][there]


def _first_rows(chunks: deque[Fed], count: int) -> list[Fed]:
    """Take them off `chunks`."""
    taken = []
    while count:
        chunk = chunks.popleft()
        if len(chunk[0]) > count:
            chunks.appendleft([array[count:] for array in chunk])
        taken.append([array[:count] for array in chunk])
        count -= len(taken[-1][0])
    return taken
