"""The rounds of a worker that claims its rows as it goes. A round ends early if the epoch has no more for it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from sparktrain.protocol.client import Pulled
from sparktrain.protocol.status import ResumePosition
from sparktrain.protocol.tensors import Tensors
from sparktrain.worker.back_off import BackOff
from sparktrain.worker.claims import Claims, Speed
from sparktrain.worker.config import WorkerConfig
from sparktrain.worker.rounds import Rounds
from sparktrain.worker.shard_rows import ShardRows
from sparktrain.worker.state_sender import SELDOM
from sparktrain.worker.strategy import Strategy

if TYPE_CHECKING:
    from sparktrain.framework.training import Trainer


@dataclass(frozen=True)
class WorkerState:
    """What a worker has learned about itself. It goes from one of its tasks to the next."""

    back_off: BackOff
    speed: Speed
    train_seconds: float
    exchange_seconds: float = 0.0


class Claimed(Strategy):
    """Trains the claimed rows."""

    def __init__(self, trainer: Trainer, claims: Claims) -> None:
        super().__init__(trainer)
        self.claims = claims

    def train(self, rows: int, boost: float) -> dict[str, float]:
        return self._trainer.steps.train(self.claims.feed, rows)

    def abandon(self) -> None:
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
        self._claims, self._carried = strategy.claims, carried
        if carried:
            self._back_off, self._claims.speed = carried.back_off, carried.speed
            self.total_seconds = carried.train_seconds
        self._steps_pushed = self._rows_pushed = 0
        self._started = False

    @property
    def state(self) -> WorkerState | None:
        if not self._started:
            return self._carried
        return WorkerState(self._back_off, self._claims.speed, self.total_seconds)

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

    def start(self, first: Pulled, state: Callable[[], Tensors]) -> None:
        """Call once it has claimed rows.

        A model that has lately trained in this process goes on as it is, and is not traced again. Whichever worker's
        it was, its optimizer is then as fresh as the server's copy.
        """
        self._rows_pushed, self._started = self._claims.grant.rows_trained, True
        self._steps_pushed = self._run_step()
        lately = 1 if first.guidance.schedule_step is None else SELDOM
        if not self._trainer.started or first.version - self._trainer.version > lately:
            super().start(first, state)

    def begin(self, base: Pulled) -> None:
        self.position = replace(self.position, epoch=self._claims.grant.epoch - 1)
        if not 1 / 2 < max(base.guidance.running, 1) / self._trainer.sharing_with < 2:
            self._trainer.share_with(base.guidance.running)
        super().begin(base)

    def train(self) -> dict[str, float]:
        claims, metrics = self._claims, {}
        # With frequency="epoch", rows that it takes over belong to the same round.
        end = math.inf if self._config.training.frequency == "epoch" else self.rows
        while left := end - self._trained:
            ready = claims.secure(self._trained + int(min(left, self._batch))) - self._trained
            rows = int(min(left, ready if claims.exhausted or ready >= left else ready - ready % self._batch))
            if not rows:
                break
            seconds = self.seconds
            metrics = self._train_rows(rows)
            claims.timed(rows, self.seconds - seconds)
        return metrics

    def end(self) -> None:
        self.rows, self.steps = self._trained, math.ceil(self._trained / self._batch)
        self._claims.secure(self.rows + 1)  # So that the push can say whether it is this worker's last of the epoch.
        super().end()

    def advance(self) -> None:
        super().advance()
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

    def _step(self, trained: int = 0) -> int:
        return self._steps_pushed + trained // self._batch

    def _run_step(self) -> int:
        """How far the run has come, in the steps of one worker. This one may have joined it late."""
        grant = self._claims.grant
        offset = max(0, grant.offset - self._claims.rows) * self._epoch_rows // grant.rows
        return (grant.epoch - 1) * self._epoch_steps + min(offset // self._batch, self._epoch_steps - 1)
