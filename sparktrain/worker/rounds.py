"""The local training between two pushes: which rows a round takes, and at what learning rate."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import numpy as np

from sparktrain.protocol.client import Pulled
from sparktrain.protocol.status import ResumePosition
from sparktrain.state.guards import square
from sparktrain.state.rounds import drift_of
from sparktrain.worker.config import WorkerConfig
from sparktrain.worker.rate import Rate, Trial
from sparktrain.worker.rows import HeldRows, Passes, Rows
from sparktrain.worker.schedule import SchedulePosition
from sparktrain.worker.strategy import RoundFailedError, Strategy

if TYPE_CHECKING:
    from sparktrain.worker.trainer import Trainer


Rehearsal = Callable[[int], dict[str, float]]  # Trains that many steps, unknown to the server, and gives the metrics.


class Rounds:
    """For each round: `choose_rate`, `begin`, `train` and `end`; then `advance` if it is pushed, or else `abandon`."""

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
        self._rate = Rate(self._epoch_steps, config.schedule.epochs, scale=trainer.scales, back_off=position.back_off)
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

    def start(self, first: Pulled) -> None:
        self._trainer.load(first.tensors)  # An optimizer may keep a copy of the weights that it is built on.
        self._trainer.share_with(first.guidance.running)
        steered = first.guidance.schedule_step is not None or first.guidance.running > 1
        self._trainer.start(self._step(), self._total_steps, steered=steered)

    def choose_rate(self, base: Pulled) -> int:
        """Returns the steps that it spent on trials."""
        self._schedule.align(base.guidance, self._step())
        if base.guidance.learning_rate is not None:
            self._trainer.replace_own_rate(base.guidance.learning_rate)
            if self._config.training.scale_learning_rate == "auto":
                self._rate.stop_scaling()
        before = self._trainer.steps.done
        # A schedule is tried at its peak. In a warm-up, any factor would look safe.
        span = self._schedule.at(self._step()), self._schedule.at(self._total_steps - 1)
        peak = functools.cache(lambda: self._trainer.peak_between(*span))
        self._rate.probe(base.guidance.running, lambda factor: self._trial(base, peak(), factor))
        return self._trainer.steps.done - before

    def begin(self, base: Pulled) -> int:
        """Load the weights. Returns the round's steps."""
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
        self._trainer.model.reset_metrics()
        self._first_step = self._step() - self._trainer.steps.done
        self.rows, self._trained, self.seconds = self._strategy.begin_round(self.position.offset, rows), 0, 0.0
        self.steps = math.ceil(self.rows / self._batch)
        return self.steps

    def train(self, steps: int, workers: int) -> dict[str, float]:
        """The round's next steps, while `workers` are running. Returns its metrics so far."""
        return self._train_rows(min(self.rows - self._trained, steps * self._batch), workers)

    def _train_rows(self, rows: int, workers: int) -> dict[str, float]:
        started, end, metrics = self._clock(), self._trained + rows, {}
        while left := end - self._trained:
            step = self._step(self._trained)
            factor, steps = self._rate.at(self._run_step(self._trained), workers)
            steps = min(steps, math.ceil(left / self._batch))
            steps = self._trainer.set_rate(self._schedule.at(step), factor, steps, self._schedule.stride)
            count = min(left, steps * self._batch)
            metrics = self._strategy.train(count, self._rate.boost_in(factor))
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

    def advance(self, loss: float) -> None:
        before, offset = self.position, self.next_offset
        self.position = replace(before, seq=before.seq + 1, epoch=before.epoch + (not offset), offset=offset)
        self._rate.round_done(loss, self.steps)
        if not offset:
            self._feeding = False

    def abandon(self) -> None:
        self._strategy.abandon()
        self._first_step, self._feeding, self._passes = None, False, None

    def back_off(self) -> None:
        """After a failed round: a lower rate, and a new optimizer."""
        self._rate.failed()
        self._trainer.start(self._step(), self._total_steps, steered=True)

    def _trial(self, base: Pulled, position: float, factor: float) -> Trial:
        """A few steps at `factor` times the rate that a schedule has at `position`. They leave no trace."""
        trainer, rehearse = self._trainer, self._rehearsal()
        trainer.load(base.tensors)
        with trainer.optimizer_restored():
            trainer.set_rate(position, factor, 1)
            for _ in range(2):
                trainer.model.reset_metrics()
                if not math.isfinite(loss := rehearse(self._rate.trial_steps // 2).get("loss", math.nan)):
                    return Trial(math.inf, math.inf)
        delta, keys = trainer.update_since(base.tensors), [weight.key for weight in trainer.layout.trainable]
        norm = math.sqrt(sum(square(delta[key]) for key in keys))
        return Trial(loss, drift_of(norm, sum(square(base.tensors[key]) for key in keys)))

    def _rehearsal(self) -> Rehearsal:
        """Each one takes the same rows."""
        rng = np.random.default_rng(self._seed)
        # Rows serve one feed at a time. The round's feed is opened again at its offset.
        self._feeding, self._passes = False, None
        feed, left = self._data.epoch(rng), self._data.count

        def rehearse(steps: int) -> dict[str, float]:
            nonlocal feed, left
            while True:
                if not left:
                    feed, left = self._data.epoch(rng), self._data.count
                rows = min(left, steps * self._batch)
                metrics = self._strategy.rehearse(feed, rows)
                steps, left = steps - math.ceil(rows / self._batch), left - rows
                if not (steps and math.isfinite(metrics.get("loss", math.nan))):
                    return metrics

        return rehearse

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

    def _run_step(self, trained: int) -> int:
        """How far the run has come, in this worker's steps."""
        return self._step(trained)

    def _step(self, trained: int = 0) -> int:
        """The worker's step in the run, `trained` rows after its last push."""
        return self.position.epoch * self._epoch_steps + (self.position.offset + trained) // self._batch
