"""The local training between two pushes: which rows a round takes, and at what learning rate."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, cast

from sparktrain.protocol.client import Pulled
from sparktrain.protocol.messages import Guidance
from sparktrain.protocol.status import ResumePosition
from sparktrain.protocol.tensors import Tensors
from sparktrain.worker.back_off import BackOff
from sparktrain.worker.config import WorkerConfig
from sparktrain.worker.rows import HeldRows, Passes, Rows
from sparktrain.worker.schedule import SchedulePosition
from sparktrain.worker.strategy import RoundFailedError, Strategy

if TYPE_CHECKING:
    from sparktrain.framework.training import Trainer


class Rounds:
    """For each round: `begin`, `train` and `end`; then `advance` if it is pushed, or else `abandon`."""

    def __init__(
        self,
        index: int,
        config: WorkerConfig,
        trainer: Trainer,
        strategy: Strategy,
        data: HeldRows,
        position: ResumePosition,
        clock: Callable[[], float],
        epoch_rows: int,
    ) -> None:
        self._config, self._trainer, self._strategy, self._data, self._clock = config, trainer, strategy, data, clock
        self._epoch_rows = epoch_rows
        # As of the last push.
        self.position = position if position.offset < epoch_rows else replace(position, offset=0)
        self._seed, self._batch = (config.seed, index), config.schedule.batch_size
        self._epoch_steps = math.ceil(epoch_rows / self._batch)
        self._total_steps = self._epoch_steps * config.schedule.epochs
        self._back_off = BackOff(self._epoch_steps, config.schedule.epochs, position.back_off)
        self._rate_factor = 1.0  # The server's, for the number of workers.
        self._schedule = SchedulePosition()
        self._feeding = False  # Whether the strategy has the rest of this epoch's rows.
        self._passes: Passes | None = None
        self._first_step: int | None = None  # During a round: with the trainer's count, it gives the run's step.
        self.rows, self.steps, self.seconds = 0, 0, 0.0  # Of this round.
        self._trained = 0  # Of its rows.
        self.total_seconds = 0.0

    @property
    def epochs_done(self) -> float:
        """Safe to read from another thread."""
        first = self._first_step
        return (self._step() if first is None else first + self._trainer.steps.done) / self._epoch_steps

    @property
    def next_offset(self) -> int:
        """Where this round ends. 0 is the end of the epoch."""
        return (self.position.offset + self.rows) % self._epoch_rows

    def start(self, first: Pulled, state: Callable[[], Tensors]) -> None:
        """`state` gives that of the run's optimizers."""
        self._trainer.load(first.tensors)  # An optimizer may keep a copy of the weights that it is built on.
        self._trainer.share_with(first.guidance.running)
        steered = first.guidance.schedule_step is not None or first.guidance.running > 1
        self._trainer.start(self._step(), self._total_steps, state(), steered=steered)

    def begin(self, base: Pulled) -> None:
        """Load the weights, and settle the round's rows and its learning rate."""
        self._take_rate(base.guidance)
        rows = self._rows_left()
        if batches := self._config.training.push_batches:
            rows = min(rows, batches * self._batch)
        elif most := base.guidance.round_steps:
            left = math.ceil(rows / self._batch)  # Cut into equal rounds, so that the epoch does not end with a scrap.
            rows = min(rows, math.ceil(left / math.ceil(left / most)) * self._batch)
        if not self._feeding:
            self._open_feed()
            self._feeding = True
        self._trainer.load(base.tensors)
        self._trainer.version = base.version
        self._trainer.reset_metrics()
        self._first_step = self._step() - self._trainer.steps.done
        self.rows, self._trained, self.seconds = self._strategy.begin_round(self.position.offset, rows), 0, 0.0
        self.steps = math.ceil(self.rows / self._batch)

    def train(self) -> dict[str, float]:
        """Returns the round's metrics."""
        return self._train_rows(self.rows)

    def _train_rows(self, rows: int) -> dict[str, float]:
        started, end, metrics = self._clock(), self._trained + rows, {}
        while left := end - self._trained:
            position, factor = self._schedule.at(self._step(self._trained)), self._rate_factor * self._back_off.factor
            steps = self._trainer.set_rate(position, factor, math.ceil(left / self._batch), self._schedule.stride)
            if not self._trained:
                self._trainer.follow_weights()
            count = min(left, steps * self._batch)
            metrics = self._strategy.train(count, self._rate_factor)
            self._trained += count
            if not math.isfinite(metrics.get("loss", 0.0)):
                weight = self._trainer.layout.first_non_finite(self._trainer.read())
                where = f", and so did {weight}" if weight else ", though every tensor is finite"
                raise RoundFailedError(f"the loss turned {metrics['loss']}{where}", str(weight) if weight else None)
        seconds = self._clock() - started
        self.seconds, self.total_seconds = self.seconds + seconds, self.total_seconds + seconds
        return metrics

    def end(self) -> None:
        self._strategy.settle()
        self._first_step = None

    def advance(self) -> None:
        before, offset = self.position, self.next_offset
        self.position = replace(before, seq=before.seq + 1, epoch=before.epoch + (not offset), offset=offset)
        self._back_off.pushed(self.steps)
        if not offset:
            self._feeding = False

    def abandon(self) -> None:
        self._strategy.abandon()
        self._first_step, self._feeding, self._passes = None, False, None

    def back_off(self, state: Tensors) -> None:
        """After a failed round: a lower rate, and a new optimizer with this `state`."""
        self._back_off.failed()
        self._trainer.start(self._step(), self._total_steps, state, steered=True)

    def _take_rate(self, guidance: Guidance) -> None:
        self._schedule.align(guidance, self._step())
        if guidance.learning_rate is not None:
            self._trainer.replace_own_rate(guidance.learning_rate)
        scales = self._trainer.scales_rate(set_by_callback=guidance.learning_rate is not None)
        self._rate_factor = (guidance.rate_factor or 1.0) if scales else 1.0

    def _rows_left(self) -> int:
        """In this epoch."""
        return self._epoch_rows - self.position.offset

    def _open_feed(self) -> None:
        epoch, offset = self.position.epoch, self.position.offset
        seed = self._seed if self._config.schedule.shuffle else None
        position = epoch * self._epoch_rows + offset
        if not (self._passes and self._passes.position == position):  # To open one shuffles all the rows.
            self._passes = Passes(cast(Rows, self._data), seed, position)
        self._strategy.begin(self._passes, epoch, offset)

    def _step(self, trained: int = 0) -> int:
        """The worker's step in the run, `trained` rows after its last push."""
        return self.position.epoch * self._epoch_steps + (self.position.offset + trained) // self._batch
