"""The rounds of a worker that claims its rows as it goes. A round ends early if the epoch has no more for it."""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from sparktrain.protocol.client import Pulled
from sparktrain.protocol.status import ResumePosition
from sparktrain.worker.claims import Claims, Speed
from sparktrain.worker.config import WorkerConfig
from sparktrain.worker.rate import Rate
from sparktrain.worker.rounds import Rehearsal, Rounds
from sparktrain.worker.shard_rows import ShardRows
from sparktrain.worker.strategy import Strategy

if TYPE_CHECKING:
    from sparktrain.worker.trainer import Trainer

AHEAD_BYTES = 128 << 20  # The most of a transform's results that are kept for the trials of the rate.


@dataclass(frozen=True)
class WorkerState:
    """What a worker has learned beside the weights. It goes from one of its tasks to the next."""

    optimizer: list[np.ndarray]
    rate: Rate
    speed: Speed
    train_seconds: float
    exchange_seconds: float = 0.0


class Claimed(Strategy):
    """Trains the claimed rows. Those in `ahead` have been through the transform already."""

    def __init__(self, trainer: Trainer, claims: Claims) -> None:
        super().__init__(trainer)
        self.claims = claims
        self.ahead: deque[list[np.ndarray]] = deque()  # Whole batches.

    def train(self, rows: int, boost: float) -> dict[str, float]:
        steps, ready, rest = self._trainer.steps, [], rows
        while self.ahead and rest:
            ready.append(self.ahead.popleft())
            rest -= len(ready[-1][0])
        if not ready:
            return steps.train(self.claims.feed, rows)
        return steps.train_on(itertools.chain(ready, steps.chunks(self.claims.feed, rest)), rows)

    def abandon(self) -> None:
        self.ahead.clear()
        self.claims.rewind()


class ShardRounds(Rounds):
    def __init__(
        self,
        index: int,
        config: WorkerConfig,
        trainer: Trainer,
        strategy: Claimed,
        data: ShardRows,
        position: ResumePosition,
        clock: Callable[[], float],
        share: int,
        carried: WorkerState | None,
    ) -> None:
        """`share` is a worker's part of an epoch, in rows, if all that can run are alike."""
        super().__init__(index, config, trainer, strategy, data, position, clock, share)
        self._claims, self._ahead, self._carried = strategy.claims, strategy.ahead, carried
        if carried:
            self._rate, self._claims.speed, self.total_seconds = carried.rate, carried.speed, carried.train_seconds
        self._steps_pushed = self._reached = 0  # The first by its own count, the second in steps of `share`.
        self._rows_pushed = 0
        self._metrics: dict[str, float] = {}
        self._started = False

    @property
    def state(self) -> WorkerState | None:
        if not self._started:
            return self._carried
        return WorkerState(self._trainer.optimizer_state(), self._rate, self._claims.speed, self.total_seconds)

    @property
    def epochs_done(self) -> float:
        grant, untrained = self._claims.grant, self._claims.rows - self._under_way
        return max(0, grant.epoch - 1) + min(1.0, max(0, grant.offset - untrained) / max(grant.rows, 1))

    @property
    def rows_trained(self) -> int | None:
        return self._rows_pushed + self._under_way if self._started else None

    @property
    def next_offset(self) -> int:
        untrained = self._claims.rows - self.rows
        return max(1, self._claims.grant.offset - untrained) if untrained else 0

    def start(self, first: Pulled) -> None:
        """Call once it has claimed rows. A model that has trained in this process is not traced again."""
        self._rows_pushed, self._started = self._claims.grant.rows_trained, True
        self._steps_pushed = self._run_step(0)
        if not self._trainer.started:
            super().start(first)
        if self._carried:
            self._trainer.restore_optimizer(self._carried.optimizer)
            self._carried = None

    def begin(self, base: Pulled) -> int:
        self.position, self._metrics = replace(self.position, epoch=self._claims.grant.epoch - 1), {}
        if not 1 / 2 < max(base.guidance.running, 1) / self._trainer.sharing_with < 2:
            self._trainer.share_with(base.guidance.running)
        return super().begin(base)

    def train(self, steps: int, workers: int) -> dict[str, float]:
        claims, end = self._claims, min(self.rows, self._trained + steps * self._batch)
        # With frequency="epoch", rows that it takes over belong to the same round.
        whole_epoch = end == self.rows and self._config.training.frequency == "epoch"
        while left := math.inf if whole_epoch else end - self._trained:
            ready = claims.secure(self._trained + int(min(left, self._batch))) - self._trained
            rows = int(min(left, ready if claims.exhausted or ready >= left else ready - ready % self._batch))
            if not rows:
                break
            seconds, timed = self.seconds, not self._ahead
            self._metrics = self._train_rows(rows, workers)
            if timed:
                claims.timed(rows, self.seconds - seconds)
        return self._metrics

    def end(self) -> None:
        self.rows, self.steps = self._trained, math.ceil(self._trained / self._batch)
        self._claims.secure(self.rows + 1)  # So that the push can say whether it is this worker's last of the epoch.
        super().end()

    def advance(self, loss: float) -> None:
        super().advance(loss)
        self._claims.pushed(self.rows)
        self._steps_pushed, self._rows_pushed = self._steps_pushed + self.steps, self._rows_pushed + self.rows
        self._trained = 0

    def abandon(self) -> None:
        super().abandon()
        self._trained = 0

    @property
    def _under_way(self) -> int:
        """The rows trained in this round. Safe to read from another thread."""
        first = self._first_step
        if first is None:
            return self._trained
        return min(self._claims.rows, (first + self._trainer.steps.done - self._steps_pushed) * self._batch)

    def _rows_left(self) -> int:
        return self._claims.rows + self._claims.grant.queued

    def _open_feed(self) -> None:
        """The claims are the feed."""

    def _rehearsal(self) -> Rehearsal:
        """With a transform, trials take the batches that it is about to train, so that no row is transformed twice."""
        trainer, ahead, batch = self._trainer, self._ahead, self._batch
        if trainer.feeder.transform or trainer.feeder.preprocess:
            batches = min(self._rate.trial_steps, self._claims.secure(self._rate.trial_steps * batch) // batch)
            while len(ahead) < batches and sum(array.nbytes for one in ahead for array in one) < AHEAD_BYTES:
                ahead.extend(trainer.steps.chunks(self._claims.feed, batch))
            if ahead and len(ahead) >= batches:
                cycle = itertools.cycle(list(ahead))
                return lambda steps: trainer.steps.train_on(list(itertools.islice(cycle, steps)), steps * batch)
        return super()._rehearsal()

    def _step(self, trained: int = 0) -> int:
        return self._steps_pushed + trained // self._batch

    def _run_step(self, trained: int) -> int:
        """It follows the run, which this worker may have joined late, or may train faster than others do."""
        grant = self._claims.grant
        offset = max(0, grant.offset - (self._claims.rows - trained)) * self._epoch_rows // grant.rows
        step = (grant.epoch - 1) * self._epoch_steps + min(offset // self._batch, self._epoch_steps - 1)
        self._reached = max(self._reached, step)
        return self._reached
